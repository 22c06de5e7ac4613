"""Check that peft loads each LoRA adapter, and computes what the merged export and recipec do."""

import json
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path

import torch
from peft import LoraConfig, PeftModel, get_peft_model  # type: ignore[import-not-found]
from safetensors.torch import load_file
from transformers import (
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForSeq2SeqLM,
    AutoTokenizer,
    PreTrainedModel,
)

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "common"))

import harness
import indexed_dataset
from harness import FAMILIES, Batch, Recipec, Report

RECIPES = {
    "llama": "gpt",
    "gemma3": "gpt",
    "gpt2": "gpt",
    "t5": "translate",
    "t5-gated": "translate",
    "mixtral": "mixtral",
    "llava-clip": "llava",
    "idefics3": "llava",
}
# Adapters for peft to make.
MADE_BY_PEFT = {
    "llama": LoraConfig(r=4, use_rslora=True, layers_to_transform=[1], modules_to_save=["lm_head"]),
    "gpt2": LoraConfig(r=2, lora_alpha=3, fan_in_fan_out=True),
    "gpt_oss": LoraConfig(r=2, target_parameters=["experts.gate_up_proj", "experts.down_proj"]),
    "t5": LoraConfig(r=2),
    "idefics3": LoraConfig(r=2, target_modules=["q_proj", "down_proj"]),
}
TRAINING = {"lora_rank": 2, "train.steps": 4, "train.global_batch": 3, "optimizer.lr": 0.03}
SEQ_LEN = 20
TOLERANCE = 1e-4


def text(family: str) -> tuple[list[str], list[Batch]]:
    corpus = FAMILIES / family / "expected" / "corpus"
    ids = torch.tensor(indexed_dataset.read(corpus))
    windows = [ids[start : start + SEQ_LEN + 1] for start in range(0, len(ids) - 1, SEQ_LEN)]
    batches = [Batch({"input_ids": window[None, :-1]}, window[1:]) for window in windows]
    return harness.choices({"data": corpus, "validation": corpus}, {"seq_len": SEQ_LEN}), batches


def pairs(family: str) -> tuple[list[str], list[Batch]]:
    source, target = (FAMILIES / family / "expected" / f"pairs.{end}" for end in ("src", "tgt"))
    tokenizer = AutoTokenizer.from_pretrained(FAMILIES / family)
    lines = zip(harness.lines(source), harness.lines(target), strict=True)
    batches = [Batch.of_pair(tokenizer, *pair) for pair in lines]
    return harness.choices(harness.parallel(source, target), {}), batches


def conversations(family: str) -> tuple[list[str], list[Batch]]:
    """The ids and pixels are those that transformers' processor gave for the fixture."""
    expected = FAMILIES / family / "expected"
    pixels = load_file(expected / "pixels.safetensors")
    batches = []
    for index, sample in enumerate(json.loads((expected / "values.json").read_text())["samples"]):
        ids, supervised = torch.tensor(sample["ids"]), torch.tensor(sample["supervised"])
        inputs = {"input_ids": ids[None, :-1]}
        if (tiles := pixels.get(f"sample.{index}")) is not None:
            inputs["pixel_values"] = tiles[None] if family == "idefics3" else tiles
        batches.append(Batch(inputs, ids.masked_fill(supervised == 0, harness.UNSUPERVISED)[1:]))
    data = FAMILIES / "conversations.jsonl"
    files = {"data": data, "validation": data, "images": FAMILIES / "images"}
    return harness.choices(files, {}), batches


def load(source: Path | str, recipe: str) -> PreTrainedModel:
    special = {"translate": AutoModelForSeq2SeqLM, "llava": AutoModelForImageTextToText}
    auto = special.get(recipe, AutoModelForCausalLM)
    return auto.from_pretrained(source, dtype=torch.float32)


def distance(ours: Sequence[torch.Tensor], theirs: Sequence[torch.Tensor]) -> float:
    """The largest difference, as a share of the largest logit."""
    found, expected = torch.cat(list(ours)), torch.cat(list(theirs))
    return float((found - expected).abs().max() / expected.abs().max())


def compare(
    report: Report, name: str, recipec: Recipec, base: PreTrainedModel, batches: Sequence[Batch]
) -> PeftModel:
    """Export `run` both ways, and return `base` with the adapter on it."""
    adapter, merged = recipec.folder / "adapter", recipec.folder / "merged"
    recipec("export", "run", "--out", adapter, "--adapter")
    recipec("export", "run", "--out", merged, "--dtype", "f32")
    attention = base.config._attn_implementation
    whole = type(base).from_pretrained(merged, dtype=torch.float32, attn_implementation=attention)
    expected = [batch.logits(whole) for batch in batches]
    moved = distance([batch.logits(base) for batch in batches], expected)
    report.check(moved > 100 * TOLERANCE, f"{name}: training moves the logits by {moved:.1e}")

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model = PeftModel.from_pretrained(base, adapter)
    said = [str(warning.message) for warning in caught if "peft" in warning.filename]
    report.check(not said, f"{name}: peft loads the adapter with {said or 'no warning'}")
    # Loading it again is the way to learn which keys peft looked for, after its own renaming.
    keys = model.load_adapter(adapter, "default")
    faults = [*keys.missing_keys, *keys.unexpected_keys]
    report.check(not faults, f"{name}: missing or unexpected keys: {faults or 'none'}")
    error = distance([batch.logits(model) for batch in batches], expected)
    report.check(
        error <= TOLERANCE,
        f"{name}: peft's and the merged logits differ by {error:.1e} (bound {TOLERANCE:g})",
    )
    return model


def check(report: Report, recipec: Recipec, family: str) -> None:
    recipe = RECIPES[family]
    words, batches = {"translate": pairs, "llava": conversations}.get(recipe, text)(family)
    words += harness.choices({"model": FAMILIES / family}, TRAINING)
    ours = recipec.train("run", recipe, *words)[-1]["val_loss"]
    model = compare(report, family, recipec, load(FAMILIES / family, recipe), batches)
    report.close(f"{family}: val_loss", ours, harness.mean_loss(model, batches).item(), TOLERANCE)


def check_going_on(report: Report, recipec: Recipec, family: str, config: LoraConfig) -> None:
    """From an adapter that peft has made, to one that it loads."""
    recipe = RECIPES.get(family, "gpt")
    words, batches = {"translate": pairs, "llava": conversations}.get(recipe, text)(family)
    torch.manual_seed(0)
    theirs = get_peft_model(load(FAMILIES / family, recipe), config).eval()
    for weight in (it for it in theirs.parameters() if it.requires_grad):
        weight += 0.05 * torch.randn_like(weight)
    theirs.save_pretrained(recipec.folder / "theirs")

    settings = {key: value for key, value in TRAINING.items() if key != "lora_rank"}
    words += harness.choices({"model": FAMILIES / family, "adapter": "theirs"}, settings)
    steps = recipec.train("run", recipe, *words)
    name, before = f"{family}, going on", harness.mean_loss(theirs, batches).item()
    report.close(f"{name}: initial_val_loss", steps[0]["initial_val_loss"], before, TOLERANCE)
    model = compare(report, name, recipec, load(FAMILIES / family, recipe), batches)
    after = harness.mean_loss(model, batches).item()
    report.close(f"{name}: val_loss", steps[-1]["val_loss"], after, TOLERANCE)


def main() -> None:
    parser = harness.parser(__doc__, data=False)
    parser.add_argument("--only", nargs="+", choices=RECIPES, default=list(RECIPES))
    args = parser.parse_args()

    torch.set_grad_enabled(False)
    report = Report()
    for family in args.only:
        with report.case(family, args.recipec) as recipec:
            check(report, recipec, family)
    for family, config in MADE_BY_PEFT.items():
        with report.case(f"{family}, going on", args.recipec) as recipec:
            check_going_on(report, recipec, family, config)
    report.finish()


if __name__ == "__main__":
    main()
