"""Check each language family against transformers and peft, on a small random model."""

import json
import re
import shutil
import sys
from collections.abc import Mapping
from pathlib import Path

import torch
from transformers import AutoTokenizer

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "common"))

import adapters
import gradients
import harness
import indexed_dataset
import random_models
from family_cases import CASES, Config
from harness import FAMILIES, Batch, Recipec, Report

TOLERANCE = 1e-4
# Longer than the windows, and than a chunk of a recurrence.
SEQ_LEN = 70
SAMPLES = 3
PROCESSOR = "preprocessor_config.json"
WAYS = {
    "tuned": [],
    "portable": ["--kernels", "portable"],
    "recomputed and fully sharded": [
        "--devices",
        "cpu:2",
        *harness.choices({}, {"train.recompute": "true", "parallel.shard": "full"}),
    ],
}
OTHER_SHARDINGS = {
    f"sharding {shard}": ["--devices", "cpu:2", "--set", f"parallel.shard={shard}"]
    for shard in ("none", "optimizer")
}
# Between them, these have every operation that carries something along a sequence.
IN_DEPTH = ["phi3", "gemma4_text", "qwen3_5_moe_text", "lfm2", "nemotron_h"]


def prepare(config: Config, recipec: Recipec) -> tuple[Path, list[torch.Tensor]]:
    """Write the model and a corpus, and return the model's folder and the samples."""
    folder = recipec.folder / "model"
    random_models.save(config, folder)
    for file in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(FAMILIES / "qwen3" / file, folder)
    if "vision_config" in config:
        (folder / PROCESSOR).write_text(json.dumps({"image_mean": [0.25] * 3}))
    ids = torch.randint(100, [SAMPLES * SEQ_LEN + 1])
    indexed_dataset.write(recipec.folder / "corpus", [ids.tolist()], 128)
    return folder, list(ids.unfold(0, SEQ_LEN + 1, SEQ_LEN))


def on_corpus(model: Path, settings: Mapping[str, object], **inputs: object) -> list[str]:
    sizes = {"seq_len": SEQ_LEN, "train.global_batch": SAMPLES, "train.micro_batch": 2}
    return [
        "gpt",
        *harness.choices({"model": model, "data": "corpus", **inputs}, {**sizes, **settings}),
    ]


def check_gradients(
    report: Report, name: str, recipec: Recipec, folder: Path, samples: list[torch.Tensor]
) -> None:
    model = random_models.load(folder)
    with torch.enable_grad():
        loss = torch.stack([random_models.loss(model, sample) for sample in samples]).mean()
        loss.backward()
    ways = WAYS | OTHER_SHARDINGS if name in IN_DEPTH else WAYS
    gradients.compare(report, name, recipec, on_corpus(folder, {}), (model, loss.item()), ways)


def check_saved_config(report: Report, name: str, recipec: Recipec, folder: Path) -> None:
    """As transformers spells it, the config describes the same model."""
    copy = Path(shutil.copytree(folder, recipec.folder / "respelled"))
    (copy / "saved_config.json").replace(copy / "config.json")
    recipec("build", *on_corpus(copy, gradients.ONE_STEP), "--out", "respelled.json")
    ours, theirs = (
        json.loads((recipec.folder / plan).read_text())["model"]["decoder"]
        for plan in ("plan.json", "respelled.json")
    )
    report.check(ours == theirs, f"{name}: the config that transformers saves means the same")


def check_lora(
    report: Report, name: str, recipec: Recipec, folder: Path, samples: list[torch.Tensor]
) -> None:
    settings = {"lora_rank": 2, "train.steps": 3, "optimizer.lr": 0.03}
    ours = recipec.train("run", *on_corpus(folder, settings, validation="corpus"))[-1]["val_loss"]
    batches = [Batch({"input_ids": sample[None, :-1]}, sample[1:]) for sample in samples]
    model = adapters.compare(report, name, recipec, random_models.load(folder), batches)
    report.close(f"{name}: val_loss", ours, harness.mean_loss(model, batches).item(), TOLERANCE)

    merged = recipec.folder / "merged"
    tokenizer, prompt = AutoTokenizer.from_pretrained(merged), "the cat sat on"
    ids = tokenizer(prompt, return_tensors="pt")["input_ids"]
    # Without its cache, transformers heeds LongRoPE's change of factors in every family.
    whole = random_models.load(merged).generate(
        ids, do_sample=False, max_new_tokens=20, use_cache=False
    )
    theirs = whole[0, ids.shape[1] :].tolist()
    theirs = theirs[: len(theirs) - (theirs[-1] == tokenizer.eos_token_id)]
    (found,) = recipec("generate", "run", "--prompt", prompt, "--greedy", "--max-tokens", 20)
    is_same = (found["text"], found["tokens"]) == (tokenizer.decode(theirs), len(theirs))
    report.check(is_same, f"{name}: the same {len(theirs)} greedy tokens")


def check_carried(report: Report, name: str, recipec: Recipec, folder: Path) -> None:
    """Also through a second run, which starts from the first."""
    recipec.train("second", *on_corpus(recipec.folder / "run", {"train.steps": 1}))
    recipec("export", "second", "--out", "twice", "--dtype", "f32")
    source, export = (
        random_models.load(each).state_dict() for each in (folder, recipec.folder / "twice")
    )
    others = [key for key in source if not re.search("language_model|text_model|lm_head", key)]
    is_same = bool(others) and all(torch.equal(source[key], export[key]) for key in others)
    report.check(is_same, f"{name}: the other parts' {len(others)} tensors are exported unchanged")
    processors = [
        json.loads((each / PROCESSOR).read_text()) for each in (folder, recipec.folder / "twice")
    ]
    report.check(processors[0] == processors[1], f"{name}: so is the processor")
    (costs,) = recipec("explain", "plan.json")
    ours, theirs = costs["carried_parameters"], sum(source[key].numel() for key in others)
    report.check(ours == theirs, f"{name}: {ours} parameters are counted apart, against {theirs}")


def check_packing(report: Report, name: str, recipec: Recipec, folder: Path) -> None:
    """Conversations in one pack count as each does alone, on both sides of LongRoPE's length."""
    records = [{"instruction": "a" * count, "output": "the cat"} for count in range(1, 9)]
    data = recipec.write_records("chats.jsonl", records)
    config = json.loads((folder / "config.json").read_text())
    words = harness.choices(
        {"model": folder, "data": data, "validation": data}, {"template": "molmo", "seq_len": 200}
    )
    samples = recipec.samples("finetune", *words)
    if "original_max_position_embeddings" in config:
        config["original_max_position_embeddings"] = len(samples[3]["tokens"])
        (folder / "config.json").write_text(json.dumps(config))
    batches = [
        Batch(
            {"input_ids": torch.cat([it["tokens"], it["labels"][-1:].clamp(min=0)])[None].long()},
            torch.cat([it["labels"], torch.tensor([harness.UNSUPERVISED])]).long(),
        )
        for it in samples
    ]
    settings = {"packing": "true", "train.steps": 1, "optimizer.lr": 1e-12, "eval.answers": 0}
    ours = recipec.train("packed", "finetune", *words, *harness.choices({}, settings))[-1][
        "val_loss"
    ]
    report.close(
        f"{name}: packed loss",
        ours,
        harness.mean_loss(random_models.load(folder), batches).item(),
        TOLERANCE,
    )


def main() -> None:
    parser = harness.parser(__doc__, data=False)
    parser.add_argument("--only", nargs="+", choices=CASES, default=list(CASES))
    args = parser.parse_args()

    torch.set_grad_enabled(False)
    torch.set_num_threads(1)
    report = Report()
    for name in args.only:
        with report.case(name, args.recipec) as recipec:
            folder, samples = prepare(CASES[name], recipec)
            check_gradients(report, name, recipec, folder, samples)
            check_saved_config(report, name, recipec, folder)
            check_lora(report, name, recipec, folder, samples)
            if "vision_config" in CASES[name]:
                check_carried(report, name, recipec, folder)
            if name in IN_DEPTH:
                check_packing(report, name, recipec, folder)
    report.finish()


if __name__ == "__main__":
    main()
