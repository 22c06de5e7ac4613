"""Check the preference losses against TRL, and distillation and Muon against PyTorch."""

import copy
import json
import shutil
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from transformers import AutoProcessor, AutoTokenizer, PreTrainedModel

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "common"))

import harness
import indexed_dataset
import objective_oracles as oracles
import random_models
from harness import FAMILIES, Recipec, Report
from objective_oracles import Record

TOLERANCE = 1e-4
STEPS = 3
# With this `eps` a step is nearly in proportion to the gradient, and so shows a fault in it.
SETTINGS = oracles.steady(STEPS, lr=0.02, eps=0.1)
WAYS = {
    "tuned": ["--set", "train.micro_batch=2"],
    "portable": ["--kernels", "portable"],
    "fully sharded": ["--devices", "cpu:2", "--set", "parallel.shard=full"],
}
# Ours, and TRL's.
METRICS = {
    "reward_chosen": "rewards/chosen",
    "reward_rejected": "rewards/rejected",
    "reward_margin": "rewards/margins",
    "reward_accuracy": "rewards/accuracies",
    "kl": "kl",
}


def worst_change(start: PreTrainedModel, ours: PreTrainedModel, theirs: PreTrainedModel) -> float:
    """The largest error in what training has added to a parameter."""
    changes = [
        [new.detach().double() - old.detach() for new in news]
        for old, *news in zip(*(it.parameters() for it in (start, ours, theirs)), strict=True)
    ]
    overall = torch.cat([expected.flatten() for _, expected in changes]).norm()
    return max(
        float((found - expected).norm() / (expected.norm() + 1e-6 / TOLERANCE * overall))
        for found, expected in changes
    )


def compare(
    report: Report,
    name: str,
    recipec: Recipec,
    models: Sequence[PreTrainedModel],
    expected: Mapping[str, Sequence[float]],
) -> list[Record]:
    """Run plan.json each way. `models` are the oracle's, before and after its steps."""
    for number, (way, words) in enumerate(WAYS.items()):
        steps = recipec.train(f"run{number}", "plan.json", *words)
        error = max(
            abs(step[key] / value - 1)
            for key, values in expected.items()
            for step, value in zip(steps, values, strict=True)
        )
        recipec("export", f"run{number}", "--out", f"moved{number}", "--dtype", "f32")
        moved = worst_change(
            models[0], random_models.load(recipec.folder / f"moved{number}"), models[1]
        )
        report.check(
            max(error, moved) <= TOLERANCE,
            f"{name}, {way}: losses and norms within {error:.1e}, updates within {moved:.1e}",
        )
    return steps


def orders(recipec: Recipec, count: int) -> list[list[int]]:
    """For each step, an order of the records with the run's mismatched pairs."""
    found: list[list[int]] = []
    for step in range(1, STEPS + 1):
        # Alone in its folder, a step's pairs are all in the file.
        (recipec.folder / "order" / "reference.json").unlink(missing_ok=True)
        recipec("run", "plan.json", "--out", "order", "--stop-after", step)
        entries = json.loads((recipec.folder / "order" / "reference.json").read_text())["entries"]
        known = {(prompt, answer) for part, prompt, answer, *_ in entries if part == 0}
        after = {answer: prompt for prompt, answer in known if prompt != answer}
        found.append([0])
        while len(found[-1]) < count:
            found[-1].append(after[found[-1][-1]])
    return found


def check_preference(
    report: Report, name: str, recipec: Recipec, loss: str, records: list[Record], **own: object
) -> None:
    sees = "images" in records[0]
    folder = Path(
        shutil.copytree(FAMILIES / ("idefics3" if sees else "llama"), recipec.folder / "m")
    )
    inputs: dict[str, Any] = {"model": folder, "data": recipec.write_records("all.jsonl", records)}
    inputs["validation"] = inputs["data"]
    if sees:
        inputs["images"] = FAMILIES / "images"
        template = (folder / "chat_template.jinja").read_text()
        (folder / "chat_template.jinja").write_text(oracles.without_last_line_end(template))
        tokenizer = AutoProcessor.from_pretrained(folder, backend="pil")
        records = [
            {**it, "images": [Image.open(inputs["images"] / it["images"][0])]} for it in records
        ]
    else:
        (folder / "chat_template.jinja").write_text(oracles.TEMPLATE)
        tokenizer = AutoTokenizer.from_pretrained(folder, pad_token="<unk>")
    settings = {**SETTINGS, "loss": loss, "beta": 0.3, "train.global_batch": len(records), **own}
    recipec("build", "preference", *harness.choices(inputs, settings), "--out", "plan.json")

    model = random_models.load(folder)
    start = copy.deepcopy(model)
    theirs = {key: value for key, value in own.items() if key.endswith("weight")}
    trl = oracles.Preferences(loss, model, tokenizer, {"beta": 0.3, **theirs})
    order = orders(recipec, len(records)) if loss == "kto" else [list(range(len(records)))] * STEPS
    expected = oracles.train(
        model, lambda step: trl.loss([records[place] for place in order[step]]), STEPS, SETTINGS
    )
    in_training = trl.metrics
    last = compare(report, name, recipec, [start, model], expected)[-1]

    with torch.no_grad():
        held_out = trl.loss(records).item()
    report.close(f"{name}: val_loss", last["val_loss"], held_out, TOLERANCE)
    report.close(f"{name}: eval", recipec("eval", "run0")[0]["loss"], held_out, TOLERANCE)
    errors = {
        part + ours: abs(last[part + ours] - logged[key])
        for part, logged in (("", in_training), ("val_", trl.metrics))
        for ours, key in METRICS.items()
        if key in logged
    }
    worst = max(errors.values())
    report.check(worst <= TOLERANCE, f"{name}: {len(errors)} metrics are within {worst:.1e}")
    if loss == "kto":
        report.check(last["kl"] > 0.01, f"{name}: the KL term is {last['kl']:.3f}, and so counts")


def check_text(
    report: Report, name: str, recipec: Recipec, families: Sequence[str], settings: Record
) -> None:
    """`families` are the model's, and any teacher's."""
    corpus = FAMILIES / families[0] / "expected" / "corpus"
    ids = torch.tensor(indexed_dataset.read(corpus))
    windows = ids.unfold(0, 21, 20)
    inputs = dict(zip(("model", "teacher"), (FAMILIES / it for it in families), strict=False))
    sizes = {"seq_len": 20, "train.global_batch": len(windows)}
    words = harness.choices({**inputs, "data": corpus}, {**settings, **sizes})
    recipec("build", "gpt", *words, "--out", "plan.json")

    model, *teacher = (random_models.load(folder) for folder in inputs.values())
    start = copy.deepcopy(model)

    def loss(_: int) -> torch.Tensor:
        if teacher:
            mix = settings["teacher_weight"], settings["teacher_temperature"]
            return oracles.distillation_loss(model, teacher[0], windows, *mix)
        return torch.stack([random_models.loss(model, window) for window in windows]).mean()

    compare(report, name, recipec, [start, model], oracles.train(model, loss, STEPS, settings))


def main() -> None:
    args = harness.parser(__doc__, data=False).parse_args()
    torch.set_num_threads(1)
    pairs = oracles.pairs()
    plain = [
        {"prompt": question, "chosen": f" {chosen}", "rejected": f" {rejected}"}
        for question, chosen, rejected in oracles.EXCHANGES
    ]
    implicit = [{side: it["prompt"] + it[side] for side in ("chosen", "rejected")} for it in plain]
    pictured = [
        {**it, "images": [name]} for it, name in zip(pairs, ["wide.png", "tall.png"], strict=False)
    ]
    for record in pictured:
        parts = [{"type": "image"}, {"type": "text", "text": record["prompt"][0]["content"]}]
        record["prompt"] = [{"role": "user", "content": parts}]
    preferences: dict[str, tuple[str, list[Record], Record]] = {
        **{loss: (loss, pairs, {}) for loss in ("dpo", "ipo", "orpo", "simpo")},
        "kto": ("kto", oracles.labelled(pairs), {"desirable_weight": 3, "undesirable_weight": 0.5}),
        "dpo on plain text": ("dpo", plain, {"template": "plain"}),
        "dpo on implicit plain text": ("dpo", implicit, {}),
        "dpo with pictures": ("dpo", pictured, {"freeze": "[]"}),
    }
    taught = {**SETTINGS, "teacher_weight": 0.7, "teacher_temperature": 2.0}
    texts = {
        "distillation": (["llama", "mistral"], taught),
        "distillation with soft-caps": (["gemma2", "gemma4_text"], {**taught, "teacher_weight": 1}),
        "muon": (["llama"], {**oracles.steady(STEPS, 0.02, 0.1, 0.1), "optimizer.kind": "muon"}),
    }

    report = Report()
    for name, (loss, records, own) in preferences.items():
        with report.case(name, args.recipec) as recipec:
            check_preference(report, name, recipec, loss, records, **own)
    for name, (families, settings) in texts.items():
        with report.case(name, args.recipec) as recipec:
            check_text(report, name, recipec, families, settings)
    report.finish()


if __name__ == "__main__":
    main()
