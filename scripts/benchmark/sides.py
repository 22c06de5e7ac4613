"""One measured run of a workload, by recipec or by a PyTorch peer."""

import math
import os
import shutil
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

import runs
from gpu_memory import GpuMemory
from inputs import write_inputs
from processes import Ended, Failed, execute
from recipec_recipes import recipe_arguments
from runs import Record
from workloads import Family, Pretrained, Seeing, Translation, Work

PEERS = ["eager", "compiled"]
# recipec itself, as a peer of its bf16.
OWN_F32 = "f32"
WARM_UP_STEPS = 1
# Relative, and wide enough for bf16.
LOSS_TOLERANCE = 0.01
# What holds recipec, PyTorch, MKL, oneDNN and OpenBLAS to an older instruction set.
ISA_LIMITS = {
    "native": {},
    "avx2": {
        "RECIPEC_MAX_ISA": "avx2",
        "ATEN_CPU_CAPABILITY": "avx2",
        "MKL_ENABLE_INSTRUCTIONS": "AVX2",
        "ONEDNN_MAX_CPU_ISA": "AVX2",
        "OPENBLAS_CORETYPE": "Haswell",
    },
}

Execute = Callable[..., Ended]


@dataclass(frozen=True)
class Setup:
    recipec: str
    device: str
    precision: str
    threads: int
    # For what recipec and torch.compile keep between runs.
    cache: Path
    # For recipec alone: PyTorch must keep the libraries that it came with.
    recipec_environment: Mapping[str, str] = field(default_factory=dict)
    isa: str = "native"

    def environment(self, side: str) -> dict[str, str]:
        return {
            "RAYON_NUM_THREADS": str(self.threads),
            "OMP_NUM_THREADS": str(self.threads),
            "RECIPEC_CACHE": str(self.cache / "recipec"),
            # Kernels that were compiled for one instruction set corrupt memory under another.
            "TORCHINDUCTOR_CACHE_DIR": str(self.cache / "inductor" / self.isa),
            **ISA_LIMITS[self.isa],
            **(self.recipec_environment if side == "recipec" else {}),
        }


@dataclass(frozen=True)
class Sample:
    # The lines of metrics.jsonl.
    steps: list[Record]
    trained_parameters: int
    # Of the GPU if one is used, and then 0 if it is not known.
    peak_mib: float
    # As recipec names it; empty for a peer.
    device: str

    @property
    def tokens_per_s(self) -> list[float]:
        return [step["tokens_per_s"] for step in self.steps[WARM_UP_STEPS:]]

    @property
    def tokens_per_step(self) -> int:
        return int(self.steps[0]["tokens"])


def usable_cpus() -> int:
    if sys.platform == "linux":
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def lasting_cache() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "recipec-benchmark"


def script_command(name: str, **options: object) -> list[str]:
    """PyTorch always gets a process of its own, because a child's peak starts from its parent's."""
    script = str(Path(__file__).with_name(name))
    return [sys.executable, script, *(f"--{key}={value}" for key, value in options.items())]


def read_steps(out: Path, count: int) -> list[Record]:
    steps = runs.records((out / "metrics.jsonl").read_text())
    if len(steps) != count or not all(math.isfinite(step["loss"]) for step in steps):
        raise Failed(f"expected {count} steps with a finite loss in metrics.jsonl\n{steps}")
    return steps


def require_same_work(work: Work, ours: Sample, theirs: Sample) -> None:
    counts = {
        "trained parameters": (ours.trained_parameters, theirs.trained_parameters),
        "tokens in a step": (ours.tokens_per_step, theirs.tokens_per_step),
    }
    for name, (own, other) in counts.items():
        if own != other:
            raise Failed(f"recipec has {own:,} {name}, and PyTorch {other:,}")
    # In the other works, each side draws some weights of its own.
    if isinstance(work, Family | Pretrained | Seeing | Translation):
        own_loss, other_loss = ours.steps[0]["loss"], theirs.steps[0]["loss"]
        if not math.isclose(own_loss, other_loss, rel_tol=LOSS_TOLERANCE):
            raise Failed(f"the first loss is {own_loss} in recipec, and {other_loss} in PyTorch")


class Bench:
    """Leaves the work's inputs and plan in `folder`. PyTorch finds the work by its `name`."""

    def __init__(
        self, name: str, work: Work, setup: Setup, folder: Path, data: Path | None = None
    ) -> None:
        self.name, self.work, self.setup, self.folder = name, work, setup, folder
        self.data = data
        self.plan, self.out = folder / "plan.json", folder / "run"
        self.recipe = recipe_arguments(work, folder, setup.precision)
        self.explanation: Record = {}
        write_inputs(work, data, folder)

    def recipec(self, *words: object, execute: Execute = execute) -> Ended:
        command = [self.setup.recipec, *words]
        return execute(command, self.setup.environment("recipec")).require_success()

    def prepare(self, execute: Execute = execute) -> Record:
        """Builds the plan and fetches its weights, once. Returns what `explain` says of it."""
        if not self.explanation:
            self.recipec("build", *self.recipe, "--out", self.plan, execute=execute)
            self.recipec("fetch", self.plan, execute=execute)
            explained = self.recipec("explain", self.plan, "--json", execute=execute)
            (self.explanation,) = runs.records(explained.stdout)
        return self.explanation

    def flops_per_token(self) -> float:
        explanation = self.prepare()
        return float(explanation["flops"] / explanation["tokens"])

    def command(self, side: str) -> list[str]:
        setup = self.setup
        if side == "recipec":
            return [setup.recipec, "run", str(self.plan), "--json", "--devices", setup.device]
        return script_command(
            "pytorch_side.py",
            work=self.name,
            steps=self.work.steps,
            inputs=self.folder,
            device=setup.device,
            precision=setup.precision,
            mode=side,
            threads=setup.threads,
        )

    def measure(self, side: str, execute: Execute = execute) -> Sample:
        setup = self.setup
        if side == OWN_F32:
            plain = replace(setup, precision="f32")
            bench = Bench(self.name, self.work, plain, self.folder / side, self.data)
            return bench.measure("recipec", execute)
        if side == "recipec":
            self.prepare(execute)
        # recipec would find a finished run there and do nothing.
        shutil.rmtree(self.out, ignore_errors=True)

        gpu = None if setup.device == "cpu" else GpuMemory()
        watching = {"watch": gpu.watch} if gpu else {}
        command = [*self.command(side), "--out", self.out]
        ended = execute(command, setup.environment(side), **watching)
        if side == "recipec":
            start = runs.require_sound(ended, gpu=bool(gpu), ranks=1, precision=setup.precision)
            device, model = start["device"], self.explanation
        else:
            device, model = "", runs.records(ended.require_success().stdout)[0]
        # Both sides time each step themselves, which leaves out recipec's last checkpoint.
        steps = read_steps(self.out, self.work.steps)
        shutil.rmtree(self.out)
        peak_mib = gpu.peak_mib if gpu else ended.peak_mib
        return Sample(steps, model["trained_parameters"], peak_mib, device)
