"""The recipec under test, with its devices, and the row that compares its kernels."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import runs
from processes import Ended, Failed
from session import Session

STAND_IN = "stand-in: "


@dataclass
class Machine:
    session: Session
    folder: Path
    binary: Path
    # What trains on the CPU, for comparison.
    reference: Path
    is_gpu: bool = True
    gpus: int = 0
    # The major one, once `compare_kernels` has found it.
    capability: int | None = None
    environment: dict[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.device = "cuda:0" if self.is_gpu else "cpu"
        self.environment["RECIPEC_CACHE"] = str(self.folder / "cache")

    def devices(self, ranks: int) -> str | None:
        """What `--devices` calls so many ranks, if there can be so many."""
        if not self.is_gpu:
            return f"cpu:{ranks}"
        return "cuda:" + ",".join(map(str, range(ranks))) if ranks <= self.gpus else None

    def attempt(
        self,
        *words: object,
        variables: Mapping[str, str] | None = None,
        watch: Callable[[int], None] = lambda pid: None,
    ) -> Ended:
        environment = {**self.environment, **(variables or {})}
        return self.session.execute([self.binary, *words], environment, watch)

    def recipec(
        self,
        *words: object,
        variables: Mapping[str, str] | None = None,
        watch: Callable[[int], None] = lambda pid: None,
    ) -> Ended:
        """It fails if a stand-in objects, even to a call whose error recipec ignores."""
        ended = self.attempt(*words, variables=variables, watch=watch)
        if STAND_IN in ended.stderr:
            raise Failed(ended.stderr[ended.stderr.index(STAND_IN) :])
        return ended

    def on_cpu(self, *words: object) -> Ended:
        return self.session.execute([self.reference, *words, "--devices", "cpu"], self.environment)

    def compare_kernels(self) -> str:
        ended = self.recipec("doctor", "--devices", self.device, "--json")
        if not ended.stdout:
            ended.require_success()
        [found] = runs.records(ended.stdout)
        [device] = found["devices"]
        checks = device["checks"]
        self.capability = device["capability"] and device["capability"][0]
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
