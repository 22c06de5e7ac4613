"""Set up a `recipec run --json`, and read what it reports."""

import json
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from processes import Ended, Failed

Record = dict[str, Any]


def flags(settings: Mapping[str, object]) -> list[str]:
    return [word for key, value in settings.items() for word in ("--set", f"{key}={value}")]


def records(text: str) -> list[Record]:
    """Launchers and libraries print lines of their own among recipec's."""
    return [json.loads(line) for line in text.split("\n") if line.startswith('{"')]


def require_sound(ended: Ended, *, gpu: bool, **expected: object) -> Record:
    """Returns the `start` event, if it is as expected and the run had no kernel replaced."""
    said = records(ended.stderr)
    for record in said:
        if record.get("severity") == "error" or record.get("code") == "kernel-mismatch":
            raise Failed(f"{record['code']}: {record['message']}\n{ended.stderr}")
    ended.require_success()
    starts = [record for record in said if record.get("event") == "start"]
    if len(starts) != 1:
        raise Failed(f"it started {len(starts)} times")
    if (starts[0]["device"] != "CPU") != gpu:
        raise Failed(f"it ran on {starts[0]['device']}")
    for key, value in expected.items():
        if starts[0][key] != value:
            raise Failed(f"it ran with {key}={starts[0][key]}, not {value}")
    return starts[0]


def metrics(out: Path, steps: int) -> list[Record]:
    found = records((out / "metrics.jsonl").read_text())
    if [record["step"] for record in found] != list(range(1, steps + 1)):
        raise Failed(f"expected steps 1 to {steps} in metrics.jsonl, found {len(found)} lines")
    numbers = (value for record in found for value in record.values() if isinstance(value, float))
    if not all(map(math.isfinite, numbers)):
        raise Failed(f"metrics.jsonl has a number that is not finite\n{found}")
    return found


def require_close(ours: Sequence[Record], theirs: Sequence[Record], tolerance: float) -> str:
    """Losses are compared absolutely and gradient norms relatively. Returns the differences."""
    pairs = list(zip(ours, theirs, strict=True))
    if any(a.keys() != b.keys() or a["tokens"] != b["tokens"] for a, b in pairs):
        raise Failed(f"the runs differ in their tokens or in what they measure\n{pairs}")
    loss = max(abs(a[key] - b[key]) for a, b in pairs for key in b if key.endswith("loss"))
    # AdamW hides a gradient of the wrong scale from the losses.
    norm = max(abs(a["grad_norm"] / b["grad_norm"] - 1) for a, b in pairs)
    summary = f"loss {loss:.1e}, gradient norm {norm:.1e}, allowed {tolerance:.0e}"
    if max(loss, norm) > tolerance:
        raise Failed(summary)
    return summary
