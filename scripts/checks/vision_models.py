"""Check each vision-language family against transformers and peft, from the picture's file on."""

import json
import shutil
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoProcessor, BatchFeature, ProcessorMixin

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "common"))
sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "fixtures"))

import adapters
import gradients
import harness
import random_models
import random_vision_models
from gradients import TOLERANCE
from harness import FAMILIES, Batch, Recipec, Refused, Report
from random_vision_models import encode, load_processor
from tiny import conversations, pictures
from tiny.conversations import Conversation
from vision_cases import CASES, Case

Sample = dict[str, torch.Tensor]

# With a conversation for each of three ranks, one has no picture.
WAYS = {
    "tuned": [],
    "portable": ["--kernels", "portable"],
    "recomputed and fully sharded": [
        *("--devices", "cpu:3", "--set", "parallel.shard=full", "--set", "train.recompute=true")
    ],
    "optimizer sharded": ["--devices", "cpu:3", "--set", "parallel.shard=optimizer"],
    "on three ranks": ["--devices", "cpu:3", "--set", "parallel.shard=none"],
}
PAIR = ["wide.png", "tall.png"]
# One of each processor.
EXTREMES = ["llava_next", "smolvlm", "qwen3_vl", "gemma3", "gemma4", "mistral3"]
EXTREME_SIZES = [(1, 5000), (5000, 1), (400, 2), (2, 402), (1, 1), (2, 5), (500, 333)]


def recipe(model: Path, settings: Mapping[str, object], root: Path = FAMILIES) -> list[str]:
    data = root / "conversations.jsonl"
    inputs = {"model": model, "data": data, "validation": data, "images": root / "images"}
    usual = {"train.global_batch": 3, "train.micro_batch": 3, "eval.answers": 0}
    return ["llava", *harness.choices(inputs, usual | dict(settings))]


def encoded(
    processor: ProcessorMixin, conversation: Conversation, root: Path = FAMILIES
) -> BatchFeature:
    return encode(processor, conversation.typed_messages(), conversation.load_images(root))


def difference(processor: ProcessorMixin, ours: Sample, theirs: BatchFeature) -> str | None:
    ids = [*ours["tokens"].tolist(), int(ours["labels"][-1])]
    expected = theirs["input_ids"][0].tolist()
    if ids != expected[: len(ids)] or processor.decode(expected[len(ids) :]).strip():
        return f"the ids differ:\n{processor.decode(ids)!r}\n{processor.decode(expected)!r}"
    count = sum(key.startswith("tile") for key in ours)
    own = list(ours.get("pixels", [ours[f"tile{number}"] for number in range(count)]))
    other = random_vision_models.tiles(processor, theirs)
    shapes = [[tuple(tile.shape) for tile in each] for each in (own, other)]
    if shapes[0] != shapes[1]:
        return f"the tiles are {shapes[0]}, not {shapes[1]}"
    error = max((float((a - b).abs().max()) for a, b in zip(own, other, strict=True)), default=0)
    return f"pixels differ by {error:.1e}" if error > TOLERANCE else None


def check_samples(report: Report, name: str, folder: Path, ours: Sequence[Sample]) -> list[Batch]:
    """Return transformers' inputs, by the processor in `folder`."""
    processor = load_processor(folder)
    batches, faults = [], []
    for sample, conversation in zip(ours, conversations.ALL, strict=True):
        inputs = encoded(processor, conversation)
        faults.append(difference(processor, sample, inputs))
        labels = torch.full_like(inputs["input_ids"][0], harness.UNSUPERVISED)
        labels[: len(sample["labels"])] = sample["labels"][: len(labels)]
        batches.append(Batch(dict(inputs), labels))
    fault = next(filter(None, faults), None)
    report.check(fault is None, f"{name}: {fault or 'the same ids and pixels'}")
    return batches


def check_training(
    report: Report, name: str, recipec: Recipec, folder: Path, batches: Sequence[Batch]
) -> None:
    model = random_models.load(folder)
    with torch.enable_grad():
        loss = harness.mean_loss(model, batches)
        loss.backward()
    everything = recipe(folder, {"freeze": "[]"})
    gradients.compare(report, name, recipec, everything, (model, loss.item()), WAYS)
    one_pack = {"packing": "true", "train.global_batch": 1, "train.micro_batch": 1}
    (metrics,) = recipec.train("packed", *recipe(folder, one_pack | {"train.steps": 1}))
    report.close(f"{name}: packed loss", metrics["loss"], loss.item(), TOLERANCE)


def check_saved_files(
    report: Report, name: str, recipec: Recipec, folder: Path, expected: Sequence[Batch]
) -> None:
    """The other spellings: transformers 5's config and processor, and transposed experts."""
    copy = recipec.folder / "respelled"
    AutoProcessor.from_pretrained(folder).save_pretrained(copy)
    shutil.copy(folder / "saved_config.json", copy / "config.json")
    tensors = load_file(folder / "model.safetensors")
    if name == "qwen3_vl_moe":
        stacks = [key for key in tensors if ".experts." in key]
        tensors |= {key: tensors[key].transpose(1, 2).contiguous() for key in stacks}
    save_file(tensors, copy / "model.safetensors")
    (metrics,) = recipec.train("other", *recipe(copy, {"train.steps": 1}))
    loss = harness.mean_loss(random_models.load(folder), expected).item()
    report.close(f"{name}, as transformers 5 saves it: loss", metrics["loss"], loss, TOLERANCE)


def check_lora(
    report: Report, name: str, recipec: Recipec, folder: Path, ours: Sequence[Sample]
) -> None:
    settings = {"lora_rank": 2, "lora_targets": "vision,decoder"}
    settings |= {"train.steps": 3, "optimizer.lr": 0.03}
    loss = recipec.train("run", *recipe(folder, settings))[-1]["val_loss"]
    batches = check_samples(report, name, folder, ours)
    model = adapters.compare(report, name, recipec, random_models.load(folder), batches)
    report.close(f"{name}: val_loss", loss, harness.mean_loss(model, batches).item(), TOLERANCE)
    for export in ("merged", "adapter"):
        check_samples(report, f"{name}, {export}", recipec.folder / export, ours)


def check_answer(report: Report, name: str, recipec: Recipec) -> None:
    merged = recipec.folder / "merged"
    processor, asked = load_processor(merged), Conversation(["<image>and<image>?"], PAIR)
    inputs = encode(
        processor, asked.typed_messages(), asked.load_images(FAMILIES), add_generation_prompt=True
    )
    whole = random_models.load(merged).generate(**inputs, do_sample=False, max_new_tokens=16)
    theirs = whole[0, inputs["input_ids"].shape[1] :].tolist()
    theirs = theirs[: len(theirs) - (theirs[-1] == processor.tokenizer.eos_token_id)]
    images = [word for file in PAIR for word in ("--image", FAMILIES / "images" / file)]
    question = ("--prompt", asked.turns[0], *images, "--greedy", "--max-tokens", 16)
    (found,) = recipec("generate", "run", *question)
    expected = processor.decode(theirs)
    is_same = (found["text"].strip(), found["tokens"]) == (expected.strip(), len(theirs))
    report.check(is_same, f"{name}: the same {len(theirs)} greedy tokens")


def check_cap(
    report: Report, name: str, recipec: Recipec, most: int, uncapped: Sequence[Sample]
) -> None:
    """From an earlier run, whose export must then prepare pictures as it did."""
    words = recipe(recipec.folder / "run", {"max_pixels": most, "train.steps": 1})
    ours = recipec.samples(*words)
    before, after = (sum(len(it["tokens"]) for it in each) for each in (uncapped, ours))
    report.check(after < before, f"{name}: max_pixels leaves {after} of {before} tokens")
    loss = recipec.train("capped", *words)[-1]["val_loss"]
    recipec("export", "capped", "--out", "small", "--dtype", "f32")
    batches = check_samples(report, f"{name}, capped", recipec.folder / "small", ours)
    theirs = harness.mean_loss(random_models.load(recipec.folder / "small"), batches).item()
    report.close(f"{name}, capped: val_loss", loss, theirs, TOLERANCE)


def check_extremes(report: Report, name: str, recipec: Recipec, folder: Path) -> None:
    root = recipec.folder / "extreme"
    (root / "images").mkdir(parents=True)
    processor, model = load_processor(folder), random_models.load(folder)
    for width, height in EXTREME_SIZES:
        file = f"{width}x{height}.png"
        pictures.noisy(width, height, 0).save(root / "images" / file)
        conversation = Conversation(["<image>What?", "this."], [file])
        record = {"messages": conversation.messages(), "images": [file]}
        (root / "conversations.jsonl").write_text(json.dumps(record))
        try:
            theirs = encoded(processor, conversation, root)
        except (ValueError, RuntimeError):
            theirs = None
        words = recipe(folder, {"train.steps": 1, "train.global_batch": 1}, root)
        try:
            (ours,) = recipec.samples(*words)
        except Refused as error:
            is_right = theirs is None and file in str(error)
            report.check(
                is_right,
                f"{name}: {file} is refused: {'so it is in transformers' if is_right else error}",
            )
            continue
        fault = difference(processor, ours, theirs) if theirs else "transformers refuses it"
        report.check(fault is None, f"{name}, {file}: {fault or 'the same ids and pixels'}")
        if theirs and not fault and max(width, height) == 5000:
            labels = torch.cat([ours["labels"], torch.tensor([harness.UNSUPERVISED])])
            loss = harness.mean_loss(model, [Batch(dict(theirs), labels)]).item()
            (metrics,) = recipec.train(file, "plan.json")
            report.close(f"{name}, {file}: loss", metrics["loss"], loss, TOLERANCE)


def check_template(report: Report, name: str, recipec: Recipec, case: Case, file: Path) -> None:
    folder = recipec.folder / "published" / "model"
    random_vision_models.save(case, folder, conversations.images(FAMILIES), file.read_text())
    ours = recipec.samples(*recipe(folder, {}))
    check_samples(report, f"{name}, with its published template", folder, ours)


def main() -> None:
    parser = harness.parser(__doc__, data=False)
    parser.add_argument("--only", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--templates", type=harness.absolute, help="published chat templates")
    args = parser.parse_args()

    torch.set_grad_enabled(False)
    torch.set_num_threads(1)
    report = Report()
    for name in args.only:
        case = CASES[name]
        with report.case(name, args.recipec) as recipec:
            folder = recipec.folder / "model"
            random_vision_models.save(case, folder, conversations.images(FAMILIES))
            ours = recipec.samples(*recipe(folder, {}))
            batches = check_samples(report, name, folder, ours)
            check_training(report, name, recipec, folder, batches)
            check_saved_files(report, name, recipec, folder, batches)
            check_lora(report, name, recipec, folder, ours)
            check_answer(report, name, recipec)
            if case.max_pixels:
                check_cap(report, name, recipec, case.max_pixels, ours)
            if name in EXTREMES:
                check_extremes(report, name, recipec, folder)
            if case.template and args.templates:
                check_template(
                    report, name, recipec, case, args.templates / f"{case.template}.jinja"
                )
    if not args.templates:
        print("SKIPPED the published chat templates: there is no --templates")
    report.finish()


if __name__ == "__main__":
    main()
