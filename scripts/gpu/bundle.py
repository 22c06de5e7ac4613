"""The rows about the bundle: whether its recipec and this machine's PyTorch start."""

import gzip
import json
import platform
import re
import sys
from pathlib import Path

from libraries import loader_environment
from machine import Machine
from processes import Failed

BUNDLE = Path(__file__).resolve().parents[1]
SURVEY = """
import json, torch, importlib.metadata as m
print(json.dumps([torch.__version__, m.version("transformers"), torch.cuda.device_count()]))
"""


def install(machine: Machine) -> str:
    machine.binary.write_bytes(gzip.decompress((BUNDLE / "recipec.gz").read_bytes()))
    machine.binary.chmod(0o755)
    needed = re.findall(r"glibc (\S+)", (BUNDLE / "NEEDS.txt").read_text())[0]
    found = platform.libc_ver()[1]
    glibc = f"needs glibc {needed}, and this machine has {found or 'none'}"
    if [*map(int, re.findall(r"\d+", found))] < [*map(int, needed.split("."))]:
        raise Failed(f"recipec {glibc}; pack the bundle on an older system")
    machine.environment |= loader_environment(machine.session, machine.binary)
    return f"{machine.recipec('--version').require_success().stdout.strip()} {glibc}"


def survey(machine: Machine) -> str:
    ended = machine.session.execute([sys.executable, "-c", SURVEY], {}).require_success()
    torch, transformers, machine.gpus = json.loads(ended.stdout.splitlines()[-1])
    if machine.is_gpu and machine.gpus == 0:
        raise Failed(f"torch {torch} sees no GPU")
    return f"torch {torch}, transformers {transformers}, GPUs: {machine.gpus}"
