"""The rows about the machine: whether recipec and PyTorch start, and the kernel comparison."""

import gzip
import json
import platform
import re
import sys
from pathlib import Path

import runs
from libraries import loader_environment
from processes import Ended, Failed
from session import Session

SURVEY = """
import json, torch, importlib.metadata as m
print(json.dumps([torch.__version__, m.version("transformers"), torch.cuda.device_count()]))
"""


class Machine:
    def __init__(self, session: Session, bundle: Path, folder: Path, *, rehearsal: bool) -> None:
        self.session, self.bundle, self.folder = session, bundle, folder
        self.is_gpu = not rehearsal
        self.device = "cpu" if rehearsal else "cuda:0"
        self.binary = folder / "recipec"
        self.environment = {"RECIPEC_CACHE": str(folder / "cache")}
        # What `--devices` calls two ranks, if there can be two.
        self.pair = "cpu:2" if rehearsal else None

    def recipec(self, *words: object) -> Ended:
        return self.session.execute([self.binary, *words], self.environment)

    def install(self) -> str:
        self.binary.write_bytes(gzip.decompress((self.bundle / "recipec.gz").read_bytes()))
        self.binary.chmod(0o755)
        needed = re.findall(r"glibc (\S+)", (self.bundle / "NEEDS.txt").read_text())[0]
        found = platform.libc_ver()[1]
        glibc = f"needs glibc {needed}, and this machine has {found or 'none'}"
        if [*map(int, re.findall(r"\d+", found))] < [*map(int, needed.split("."))]:
            raise Failed(f"recipec {glibc}; pack the bundle on an older system")
        self.environment |= loader_environment(self.session, self.binary)
        return f"{self.recipec('--version').require_success().stdout.strip()} {glibc}"

    def survey(self) -> str:
        ended = self.session.execute([sys.executable, "-c", SURVEY], {}).require_success()
        torch, transformers, gpus = json.loads(ended.stdout.splitlines()[-1])
        if self.is_gpu and gpus == 0:
            raise Failed(f"torch {torch} sees no GPU")
        if self.is_gpu and gpus >= 2:
            self.pair = "cuda:0,1"
        return f"torch {torch}, transformers {transformers}, GPUs: {gpus}"

    def compare_kernels(self) -> str:
        ended = self.recipec("doctor", "--devices", self.device, "--json")
        if not ended.stdout:
            ended.require_success()
        [found] = runs.records(ended.stdout)
        [device] = found["devices"]
        checks = device["checks"]
        wrong = [f"{check['op']} ({check['precision']})" for check in checks if not check["passed"]]
        if wrong or not checks:
            raise Failed(f"{len(wrong)} of {len(checks)} disagree: {', '.join(wrong)}")
        ended.require_success()
        worst = max(check["disagreement"] for check in checks)
        portable = sum(check["portable_because"] is not None for check in checks)
        libraries = "".join(f", {name} {version}" for name, version in found["libraries"])
        return (
            f"{len(checks)} agree ({portable} portable), at most {worst:.2f} of what is allowed; "
            f"{device['name']}{libraries}"
        )
