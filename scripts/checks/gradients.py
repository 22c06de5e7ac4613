"""Reads a run's first gradient back from its export, and compares it with PyTorch's."""

from collections.abc import Mapping, Sequence

import torch
from transformers import PreTrainedModel

import harness
import random_models
from harness import Recipec, Report

TOLERANCE = 1e-4
# One step of this AdamW moves each weight by RATE * g / (|g| + eps), which gives g back.
RATE = 0.5
ONE_STEP = {
    "train.steps": 1,
    "optimizer.lr": RATE,
    "optimizer.clip": "null",
    "optimizer.weight_decay": 0,
    "optimizer.schedule.kind": "constant",
    "optimizer.schedule.warmup_steps": 0,
    "optimizer.schedule.min_lr_ratio": "null",
    "data.split": 100,
}


def epsilon(model: PreTrainedModel) -> float:
    """With it, rounding the moved weights spoils neither the largest gradients nor the smallest."""
    return max(float(it.grad.abs().max()) for it in model.parameters() if it.grad is not None) / 10


def gradient_error(
    before: PreTrainedModel, after: PreTrainedModel, eps: float
) -> tuple[float, str]:
    """The worst of any parameter, in the measure that TOLERANCE bounds."""
    new = dict(after.named_parameters())
    theirs = {
        name: torch.zeros_like(old) if old.grad is None else old.grad
        for name, old in before.named_parameters()
    }
    overall = torch.cat([grad.flatten() for grad in theirs.values()]).norm()
    errors = []
    for name, old in before.named_parameters():
        ratio = (old.double() - new[name].double()) / RATE
        error = (eps * ratio / (1 - ratio.abs()) - theirs[name]).norm()
        errors.append((float(error / (theirs[name].norm() + 1e-6 / TOLERANCE * overall)), name))
    return max(errors)


def compare(
    report: Report,
    name: str,
    recipec: Recipec,
    recipe: Sequence[str],
    expected: tuple[PreTrainedModel, float],
    ways: Mapping[str, list[str]],
) -> None:
    """Build plan.json, and run it each way. `expected` is a model with gradients, and a loss."""
    model, loss = expected
    eps = epsilon(model)
    settings = harness.choices({}, {**ONE_STEP, "optimizer.eps": eps})
    recipec("build", *recipe, *settings, "--out", "plan.json")
    for number, (way, words) in enumerate(ways.items()):
        (metrics,) = recipec.train(f"step{number}", "plan.json", *words)
        report.close(f"{name}, {way}: loss", metrics["loss"], loss, TOLERANCE)
        recipec("export", f"step{number}", "--out", f"moved{number}", "--dtype", "f32")
        moved = random_models.load(recipec.folder / f"moved{number}")
        error, worst = gradient_error(model, moved, eps)
        report.check(
            error <= TOLERANCE,
            f"{name}, {way}: gradients within {error:.1e} at {worst} (bound {TOLERANCE:g})",
        )
