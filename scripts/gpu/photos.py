"""The row of the main job: LLaVA on real photos, on two GPUs."""

import statistics
from pathlib import Path

import runs
from machine import Machine
from processes import Failed
from training import TOLERANCES

STEPS = 30
SETTINGS = {
    "train.steps": STEPS,
    "train.global_batch": 8,
    "train.micro_batch": 4,
    "eval.answers": 1,
}
# From a guess among 258 tokens, at 5.6, to about the letters' frequencies.
LEAST_FALL = 2.0


def train_on_photos(machine: Machine, coco: Path, ranks: int) -> str:
    plan, out = machine.folder / "photos.json", machine.folder / f"photos-{ranks}"
    inputs = ["--input", f"data={coco / 'llava.json'}", "--input", f"images={coco / 'images'}"]
    flags = runs.flags(SETTINGS)
    machine.recipec("build", "llava.wasm", *inputs, *flags, "--out", plan).require_success()
    ended = machine.recipec(
        "run", plan, "--json", "--out", out, "--devices", machine.devices(ranks)
    )
    runs.require_sound(ended, gpu=True, ranks=ranks, precision="bf16")
    if notes := [
        said for said in runs.records(ended.stderr) if said.get("code") == "portable-form"
    ]:
        raise Failed(notes[0]["message"])

    steps = runs.metrics(out, STEPS)
    first, last = steps[0]["loss"], statistics.mean(step["loss"] for step in steps[-5:])
    summary = f"the loss falls from {first:.2f} to {last:.2f}"
    if first - last < LEAST_FALL:
        raise Failed(summary)
    machine.on_cpu("run", plan, "--out", f"{out}-cpu").require_success()
    ours, theirs = steps[-1]["val_loss"], runs.metrics(Path(f"{out}-cpu"), STEPS)[-1]["val_loss"]
    summary += f"; held out {ours:.4f}, and on the CPU {theirs:.4f}"
    if abs(ours / theirs - 1) > TOLERANCES["bf16"]:
        raise Failed(summary)
    return summary
