"""The rows in which something goes wrong. All but the kill need the stand-ins."""

import os
import signal
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import runs
from machine import STAND_IN, Machine
from processes import Ended, Failed
from session import SKIPPED

SETTINGS = {
    "seq_len": 16,
    "train.steps": 6,
    "train.global_batch": 6,
    "train.micro_batch": 6,
    "eval.max_samples": 2,
    "checkpoint.every": 2,
    "parallel.stall_seconds": 10,
}
# The check at start-up launches `cross_entropy` three times, and each step once.
IN_STEP_4 = "cross_entropy 7"


@dataclass(frozen=True)
class Run:
    machine: Machine
    name: str
    ranks: int = 1
    shard: str = "auto"

    @property
    def out(self) -> Path:
        return self.machine.folder / self.name.replace(" ", "-")

    def words(self, **settings: object) -> list[object]:
        flags = runs.flags({**SETTINGS, "parallel.shard": self.shard, **settings})
        devices = self.machine.devices(self.ranks)
        return ["run", "gpt", "--json", "--out", self.out, "--devices", devices, *flags]

    def finish(self, resumed_at: int) -> list[bytes]:
        """Returns the last checkpoint's tensors."""
        ended = self.machine.recipec(*self.words())
        runs.require_sound(ended, gpu=True, resumed_at=resumed_at)
        files = sorted((self.out / "checkpoints" / "step-6").glob("*.safetensors"))
        return [file.read_bytes() for file in files]

    def require_resumes(self, step: int) -> None:
        unbroken = Run(self.machine, f"{self.name} unbroken", self.ranks, self.shard).finish(0)
        if not unbroken or self.finish(step) != unbroken:
            raise Failed("the resumed run ends otherwise than an unbroken one")


def require_error(ended: Ended, code: str, *phrases: str) -> str:
    """The run has failed with that error, and with no other kind before it."""
    errors = [said for said in runs.records(ended.stderr) if said.get("severity") == "error"]
    if ended.status != 1 or not errors or errors[0]["code"] != code:
        raise Failed(f"expected error[{code}], and it ended with {ended.status}\n{ended.stderr}")
    told = f"{errors[0]['message']}\n{errors[0]['hint']}"
    if missing := [phrase for phrase in phrases if phrase not in told]:
        raise Failed(f"the error lacks {missing}\n{told}")
    return told


def process_of(rank: int, supervisor: int) -> int:
    for child in Path(f"/proc/{supervisor}/task/{supervisor}/children").read_text().split():
        if f"RECIPEC_RANK={rank}".encode() in Path(f"/proc/{child}/environ").read_bytes():
            return int(child)
    raise Failed(f"rank {rank} is not running")


def kill_one(machine: Machine, ranks: int) -> str:
    run, killed = Run(machine, f"killed among {ranks}", ranks, "full"), list[int]()

    def kill_after_a_save(supervisor: int) -> None:
        if not killed and any(run.out.glob("checkpoints/step-*")):
            killed.append(process_of(1, supervisor))
            os.kill(killed[0], signal.SIGKILL)

    ended = machine.recipec(*run.words(**{"train.steps": 10**6}), watch=kill_after_a_save)
    return require_error(ended, "rank-failed", "rank 1 died")


def check_killing(machine: Machine) -> None:
    for ranks in (2, 3):
        name = f"one of {ranks} ranks is killed"
        if machine.devices(ranks):
            machine.session.check(name, partial(kill_one, machine, ranks))
        else:
            machine.session.add(name, SKIPPED, "there are not so many GPUs")


def planted(run: Run, fault: str, objection: str, *phrases: str) -> str:
    """A mistake of the program: a stand-in says what it is, and the run fails."""
    ended = run.machine.attempt(*run.words(), variables={"STAND_IN_FAULT": fault})
    said = [line for line in ended.stderr.splitlines() if line.startswith(STAND_IN)]
    if not any(objection in line for line in said):
        raise Failed(f"no stand-in said `{objection}`\n{ended.stderr}")
    require_error(ended, "device-failed", *phrases)
    return said[0].removeprefix(STAND_IN)


def injected(run: Run, fault: str, saved: int, code: str, *phrases: str) -> str:
    """A failure of the machine: recipec explains it, and resumes from step `saved`."""
    ended = run.machine.recipec(*run.words(), variables={"STAND_IN_FAULT": fault})
    told = require_error(ended, code, *phrases)
    run.require_resumes(saved)
    return told


def busy_gpu(machine: Machine) -> str:
    run = Run(machine, "busy")
    ended = machine.recipec(*run.words(), variables={"STAND_IN_FREE_MIB": "500"})
    told = require_error(ended, "out-of-memory", "has 500 MiB", "GPU 0 has 24.0 GiB in all")
    if run.out.exists():
        raise Failed("the run folder was made")
    return told


def sharding_stays(machine: Machine) -> str:
    """With 1,100 MiB free, `auto` is `full`. It must not change when more is free."""
    run = Run(machine, "crowded", 2)
    for free, stop in (("1100", 2), ("20000", 4)):
        words = [*run.words(), "--stop-after", stop]
        ended = machine.recipec(*words, variables={"STAND_IN_FREE_MIB": free})
        runs.require_sound(ended, gpu=True, shard="full")
    runs.require_sound(
        machine.recipec(*Run(machine, "roomy", 2).words()), gpu=True, shard="optimizer"
    )
    return "`auto` goes by free memory, and stays as it was on resuming"


def machine_code(machine: Machine) -> str:
    for capability, status in (("80", 0), ("90", 0), ("120", 1)):
        variables = {"STAND_IN_CAPABILITY": capability, "CUDA_DISABLE_PTX_JIT": "1"}
        ended = machine.recipec(*Run(machine, f"sm {capability}").words(), variables=variables)
        if ended.status != status:
            raise Failed(f"capability {capability} ended with {ended.status}\n{ended.stderr}")
    words = Run(machine, "compiled").words()
    runs.require_sound(machine.recipec(*words, variables={"STAND_IN_CAPABILITY": "120"}), gpu=True)
    return "8.0 and 9.0 compile nothing, and 12.0 compiles the PTX"


def check_faults(machine: Machine) -> None:
    def run(name: str, ranks: int = 1, shard: str = "auto") -> Run:
        return Run(machine, name, ranks, shard)

    rows: dict[str, Callable[[], str]] = {
        "planted: an out-of-bounds store": partial(
            planted,
            run("store"),
            "out-of-bounds 0 attend_32 4",
            "is out of bounds",
            "CUDA_ERROR_ILLEGAL_ADDRESS in the kernel `attend_32`",
        ),
        "planted: a missing wait between the streams": partial(
            planted, run("wait", 2), f"missing-wait 1 {IN_STEP_4}", "a wait is missing", "rank 1"
        ),
        "planted: a wrong leading dimension": partial(
            planted, run("leading"), f"leading-dimension 0 {IN_STEP_4}", "gemm: Read"
        ),
        "planted: collectives out of order": partial(
            planted,
            run("order", 2, "full"),
            f"collective-order 1 {IN_STEP_4}",
            "out of order",
            "NCCL",
        ),
        "a GPU hangs": partial(
            injected, run("hang", 3), f"hang 1 {IN_STEP_4}", 2, "stalled", "wait for rank 1\n"
        ),
        "a link fails": partial(
            injected, run("link", 2), f"link 1 {IN_STEP_4}", 2, "device-failed", "rank 1: NCCL"
        ),
        "a GPU is mostly taken": partial(busy_gpu, machine),
        "less memory is free than before": partial(sharding_stays, machine),
        "machine code": partial(machine_code, machine),
    }
    for ranks, shard in ((1, "auto"), (2, "none"), (2, "optimizer"), (3, "full")):
        rows[f"out of memory: {ranks} of them, {shard}"] = partial(
            injected,
            run(f"memory {shard}", ranks, shard),
            f"out-of-memory {ranks - 1} attend_32 8",
            3,
            "out-of-memory",
            "`train.micro_batch`",
        )
    machine.session.together(partial(machine.session.check, *row) for row in rows.items())
