"""One measured run of a workload, by recipec or by a PyTorch peer."""

import os
import shutil
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import runs
from gpu_memory import GpuMemory
from inputs import write_corpus, write_tokenizer
from processes import Ended, execute
from workloads import WORKS

PEERS = ["eager", "compiled"]
WARM_UP_STEPS = 2


@dataclass(frozen=True)
class Setup:
    recipec: str
    device: str
    precision: str
    threads: int
    # For recipec alone: PyTorch must keep the libraries that it came with.
    recipec_environment: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Sample:
    tokens_per_s: list[float]
    # Of the GPU if one is used, and then 0 if it is not known.
    peak_mib: float
    # As recipec names it; empty for a peer.
    device: str


def usable_cpus() -> int:
    if sys.platform == "linux":
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


class Bench:
    def __init__(self, name: str, setup: Setup, folder: Path) -> None:
        self.name, self.work, self.setup, self.folder = name, WORKS[name], setup, folder
        self.data, self.tokenizer = folder / "corpus", folder / "tokenizer.json"
        write_corpus(self.work, self.data)
        write_tokenizer(self.work, self.tokenizer)

    def recipec_command(self) -> list[str]:
        work, setup = self.work, self.setup
        settings = {
            "layers": work.layers,
            "width": work.width,
            "heads": work.heads,
            "ffn": work.ffn,
            "seq_len": work.seq_len,
            "dropout": 0,
            "data.split": 100,
            "train.steps": work.steps,
            "train.global_batch": work.batch,
            "train.micro_batch": work.batch,
            "train.precision": setup.precision,
        }
        command = [setup.recipec, "run", "gpt.wasm", "--json", "--devices", setup.device]
        command += ["--input", f"data={self.data}", "--input", f"tokenizer={self.tokenizer}"]
        return command + runs.flags(settings)

    def pytorch_command(self, peer: str) -> list[str]:
        options = {
            "work": self.name,
            "data": self.data,
            "device": self.setup.device,
            "precision": self.setup.precision,
            "mode": peer,
            "threads": self.setup.threads,
        }
        script = str(Path(__file__).with_name("pytorch_side.py"))
        return [sys.executable, script, *(f"--{key}={value}" for key, value in options.items())]

    def measure(self, side: str, execute: Callable[..., Ended] = execute) -> Sample:
        setup, out = self.setup, self.folder / "run"
        environment = {
            "RAYON_NUM_THREADS": str(setup.threads),
            "OMP_NUM_THREADS": str(setup.threads),
            "RECIPEC_CACHE": str(self.folder / "cache"),
            "TORCHINDUCTOR_CACHE_DIR": str(self.folder / "inductor"),
            **(setup.recipec_environment if side == "recipec" else {}),
        }
        command = self.recipec_command() if side == "recipec" else self.pytorch_command(side)
        # recipec would find a finished run there and do nothing.
        shutil.rmtree(out, ignore_errors=True)

        gpu = None if setup.device == "cpu" else GpuMemory()
        watching = {"watch": gpu.watch} if gpu else {}
        ended = execute([*command, "--out", out], environment, **watching)
        device = ""
        if side == "recipec":
            start = runs.require_sound(ended, gpu=bool(gpu), ranks=1, precision=setup.precision)
            device = start["device"]
        ended.require_success()
        speeds = [step["tokens_per_s"] for step in runs.metrics(out, self.work.steps)]
        return Sample(speeds[WARM_UP_STEPS:], gpu.peak_mib if gpu else ended.peak_mib, device)
