"""Measure what 4-bit weights and 8-bit moments save, and what they cost.

Prints Markdown tables. It downloads SmolLM2-135M-Instruct.
"""

import argparse
import statistics
import sys
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "common"))

import runs
from processes import Failed, execute

SMOLLM2 = "hf:HuggingFaceTB/SmolLM2-135M-Instruct"
DOLLY = {
    "lora_rank": 16,
    "seq_len": 256,
    "data.on_bad_sample": "skip",
    "train.steps": 40,
    "train.global_batch": 4,
    "train.micro_batch": 4,
    "eval.max_samples": 48,
    "eval.answers": 0,
}
# A run measures only after a step, and a step this small leaves the model as it was.
STILL = {"train.steps": 1, "optimizer.lr": 1e-12}


@dataclass(frozen=True)
class Result:
    loss: float
    tokens_per_s: float
    peak_mib: float
    state_bytes: int


def train(recipec: str, words: Sequence[object], settings: Mapping[str, object]) -> Result:
    with tempfile.TemporaryDirectory() as folder:
        plan, out = Path(folder) / "plan.json", Path(folder) / "run"
        # Apart from the run, so that compiling the recipe is in no peak.
        build = [recipec, "build", *words, "--out", plan, *runs.flags(settings)]
        execute(build, {}).require_success()
        ended = execute([recipec, "run", plan, "--json", "--devices", "cpu", "--out", out], {})
        last = runs.require_sound(ended, gpu=False)["last_step"]
        steps = runs.metrics(out, last)
        speed = statistics.median(step["tokens_per_s"] for step in steps)
        state = out / "checkpoints" / f"step-{last}" / "optimizer.safetensors"
        return Result(steps[-1]["val_loss"], speed, ended.peak_mib, state.stat().st_size)


def compare_weights(recipec: str, data: Path) -> None:
    words = ["finetune", "--input", f"model={SMOLLM2}"]
    words += ["--input", f"data={data / 'chat' / 'dolly_3000.jsonl'}"]
    print("| `quantize` | Loss before | After | Tokens/s | Over plain | Peak MiB |")
    print("|---|--:|--:|--:|--:|--:|")
    speeds = []
    for kind in ("none", "nf4"):
        before, after = (
            train(recipec, words, {**DOLLY, "quantize": kind, **own}) for own in (STILL, {})
        )
        speeds.append(after.tokens_per_s)
        print(
            f"| `{kind}` | {before.loss:.3f} | {after.loss:.3f} | {speeds[-1]:.0f} | "
            f"{speeds[-1] / speeds[0]:.2f} | {after.peak_mib:,.0f} |",
            flush=True,
        )


def compare_optimizers(recipec: str, data: Path) -> None:
    words = ["gpt", "--input", f"data={data / 'text' / 'tinyshakespeare.txt'}"]
    print("| `optimizer.kind` | Validation loss | Over AdamW's | State over AdamW's |")
    print("|---|--:|--:|--:|")
    results = []
    for kind in ("adamw", "adamw8bit"):
        results.append(train(recipec, words, {"optimizer.kind": kind}))
        adamw, own = results[0], results[-1]
        print(
            f"| `{kind}` | {own.loss:.4f} | {own.loss / adamw.loss - 1:+.2%} | "
            f"{own.state_bytes / adamw.state_bytes:.3f} |",
            flush=True,
        )


def main() -> None:
    tables = {"weights": compare_weights, "optimizers": compare_optimizers}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--recipec", required=True)
    parser.add_argument("--data", type=Path, required=True, help="the real data's folder")
    parser.add_argument("--only", nargs="+", choices=tables, default=list(tables))
    args = parser.parse_args()
    for name in args.only:
        tables[name](args.recipec, args.data)
        print()


if __name__ == "__main__":
    try:
        main()
    except Failed as failure:
        sys.exit(str(failure))
