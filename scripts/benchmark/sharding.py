"""Measure each CPU rank's peak memory under every sharding, on a model whose state dominates.

Prints a Markdown table. It needs Linux, the standard library and about 8 GiB of memory.
"""

import argparse
import contextlib
import re
import shutil
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "common"))

import runs
from processes import Failed, execute

RANKS = [1, 2, 4, 8]
# The bytes of a parameter that stay whole and that are divided: an f32 weight, its gradient and
# two moments.
BYTES = {"none": (16, 0), "optimizer": (8, 8), "full": (0, 16)}
MODEL = {"layers": 64, "width": 256, "heads": 4}
BASELINE = {"layers": 1, "width": 16, "heads": 1}
SAVE_AT, STEPS = 2, 3
SETTINGS = {
    "seq_len": 8,
    "data.split": 100,
    "train.steps": STEPS,
    "train.global_batch": max(RANKS),
    # Activations are then the same for any number of ranks.
    "train.micro_batch": 1,
}


@dataclass(frozen=True)
class Peaks:
    """In MiB, for each rank."""

    fresh: list[float]
    resumed: list[float]
    parameters: int


class Watcher:
    """Reads the high-water marks of the ranks until they end."""

    def __init__(self, ranks: int) -> None:
        self.ranks = ranks
        self.peaks: dict[int, float] = {}

    def rank_processes(self, pid: int) -> list[str]:
        # With several ranks, the command itself only supervises.
        children = Path(f"/proc/{pid}/task/{pid}/children")
        return children.read_text().split() if self.ranks > 1 else [str(pid)]

    def watch(self, pid: int) -> None:
        for process in self.rank_processes(pid):
            # It may end at any moment. The latest mark counts: until `exec`, it is the parent's.
            with contextlib.suppress(OSError):
                for kib in re.findall(
                    r"VmHWM:\s+(\d+)", Path(f"/proc/{process}/status").read_text()
                ):
                    self.peaks[int(process)] = int(kib) / 1024


def measure(recipec: str, folder: Path, model: dict[str, int], ranks: int, shard: str) -> Peaks:
    plan, out = folder / "plan.json", folder / "run"
    environment = {"RECIPEC_CACHE": str(folder / "cache"), "RAYON_NUM_THREADS": "1"}
    settings = runs.flags({**model, **SETTINGS, "parallel.shard": shard})
    # Apart from the run, so that compiling the recipe is in no peak.
    built = execute([recipec, "build", "gpt", "--json", "--out", plan, *settings], environment)
    parameters = runs.records(built.require_success().stdout)[0]["parameters"]

    def train(first: int, last: int) -> list[float]:
        watcher = Watcher(ranks)
        command = [recipec, "run", plan, "--json", "--devices", f"cpu:{ranks}", "--out", out]
        ended = execute([*command, "--stop-after", last], environment, watch=watcher.watch)
        sharding = {"shard": shard} if ranks > 1 else {}
        runs.require_sound(ended, gpu=False, ranks=ranks, resumed_at=first, **sharding)
        if len(watcher.peaks) != ranks:
            raise Failed(f"saw {len(watcher.peaks)} processes of {ranks} ranks")
        return list(watcher.peaks.values())

    peaks = Peaks(train(0, SAVE_AT), train(SAVE_AT, STEPS), parameters)
    shutil.rmtree(out)
    return peaks


def above(peaks: list[float], baselines: list[float]) -> list[float]:
    return [peak - baseline for peak, baseline in zip(peaks, baselines, strict=True)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    default = Path(__file__).resolve().parents[2] / "target/release/recipec"
    parser.add_argument("--recipec", default=str(default))
    recipec = parser.parse_args().recipec
    if not shutil.which(recipec):
        parser.error(f"{recipec} is not a program; build it with `cargo build --release`")

    print("| Sharding | Ranks | Ideal MiB | Fresh MiB | Resumed MiB | Share of one rank | 1/N |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    cases = [("none", 1), *((shard, ranks) for shard in BYTES for ranks in RANKS[1:])]
    highest, baselines = [], []
    for shard, ranks in cases:
        with tempfile.TemporaryDirectory() as folder:
            tiny = measure(recipec, Path(folder), BASELINE, ranks, shard)
            large = measure(recipec, Path(folder), MODEL, ranks, shard)
        phases = [above(large.fresh, tiny.fresh), above(large.resumed, tiny.resumed)]
        highest.append(max(map(max, phases)))
        baselines += tiny.fresh + tiny.resumed
        whole, divided = BYTES[shard]
        ideal = large.parameters * (whole + divided / ranks) / 2**20
        spans = " | ".join(f"{min(phase):.0f}–{max(phase):.0f}" for phase in phases)
        shares = f"{highest[-1] / highest[0]:.3f} | {1 / ranks:.3f}"
        print(f"| `{shard}` | {ranks} | {ideal:.0f} | {spans} | {shares} |", flush=True)
    print(
        f"\n{large.parameters:,} parameters. Ranges are from the lowest rank to the highest, above "
        f"a tiny model's {min(baselines):.0f}–{max(baselines):.0f} MiB."
    )


if __name__ == "__main__":
    try:
        main()
    except Failed as failure:
        sys.exit(str(failure))
