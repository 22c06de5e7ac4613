"""A small run that some launcher trains: its processes, and whether it came out as it should."""

import contextlib
import os
import signal
from dataclasses import dataclass
from pathlib import Path

import runs
from namespaces import LIMIT_SECONDS
from processes import Failed, execute

# Enough that a run is still training when a check acts on it.
STEPS = 500
SETTINGS = {
    "size": "tiny",
    "seq_len": 16,
    "dropout": 0.1,
    "train.steps": STEPS,
    "train.global_batch": 4,
    "eval.max_samples": 4,
    "parallel.shard": "full",
}
TIMINGS = {"time", "tokens_per_s", "flops_per_s", "data_wait_s"}


@dataclass(frozen=True)
class Workspace:
    """The folder that all hosts share."""

    binary: Path
    folder: Path

    @property
    def plan(self) -> Path:
        return self.folder / "plan.json"

    @property
    def environment(self) -> dict[str, str]:
        # Launchers give their ranks different numbers of cores.
        return {"RECIPEC_CACHE": str(self.folder / "cache"), "RAYON_NUM_THREADS": "1"}

    def build(self) -> None:
        command = [self.binary, "build", "gpt", "--out", self.plan, *runs.flags(SETTINGS)]
        execute(command, self.environment, limit=LIMIT_SECONDS).require_success()

    def run(self, name: str) -> "Run":
        return Run(self, self.folder / name)

    def reference(self, ranks: int) -> "Run":
        run = self.run(f"cpu-{ranks}")
        ended = execute(run.command(f"cpu:{ranks}"), self.environment, limit=LIMIT_SECONDS)
        runs.require_sound(ended, gpu=False, ranks=ranks)
        return run


@dataclass(frozen=True)
class Run:
    workspace: Workspace
    out: Path

    def command(self, devices: str = "cpu") -> list[object]:
        binary, plan = self.workspace.binary, self.workspace.plan
        return [binary, "run", plan, "--json", "--devices", devices, "--out", self.out]

    def steps_taken(self) -> int:
        path = self.out / "metrics.jsonl"
        return path.read_bytes().count(b"\n") if path.exists() else 0

    def tensors(self, step: int) -> dict[str, bytes]:
        files = (self.out / "checkpoints" / f"step-{step}").glob("*.safetensors")
        if found := {file.name: file.read_bytes() for file in files}:
            return found
        raise Failed(f"{self.out.name} has no checkpoint of step {step}")

    def require_same(self, reference: "Run") -> None:
        pairs = zip(runs.metrics(self.out, STEPS), runs.metrics(reference.out, STEPS), strict=True)
        for ours, theirs in pairs:
            if any(ours.get(key) != theirs.get(key) for key in {*ours, *theirs} - TIMINGS):
                raise Failed(f"step {ours['step']} is not {reference.out.name}'s\n{ours}\n{theirs}")
        if self.tensors(STEPS) != reference.tensors(STEPS):
            raise Failed(f"the metrics are {reference.out.name}'s, but the last checkpoint is not")

    def ranks(self) -> dict[int, "Process"]:
        """The processes that `srun` or `recipec run` has started for it, by rank."""
        found = {}
        for folder in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                if bytes(self.out) not in (folder / "cmdline").read_bytes().split(b"\0"):
                    continue
                entries = os.fsdecode((folder / "environ").read_bytes()).split("\0")
                variables = dict(entry.partition("=")[::2] for entry in entries)
                # A job's script has SLURM_PROCID too, but is no rank.
                name = "SLURM_PROCID" if "SLURM_STEP_ID" in variables else "RECIPEC_RANK"
                if name in variables:
                    found[int(variables[name])] = Process(int(folder.name))
        return found


@dataclass(frozen=True)
class Process:
    pid: int

    def send(self, number: signal.Signals) -> None:
        os.kill(self.pid, number)

    def awaits_signal(self) -> bool:
        """Whether it is stopped, and no signal is pending."""
        try:
            lines = Path(f"/proc/{self.pid}/status").read_text().splitlines()
        except (FileNotFoundError, ProcessLookupError):
            return False
        status = dict(line.partition(":\t")[::2] for line in lines)
        return status["State"].startswith("T") and int(status["ShdPnd"], 16) == 0
