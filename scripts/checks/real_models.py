"""Check tokens, pixels and three AdamW steps of published models against transformers.

Downloads distilgpt2, pythia-70m, SmolLM2-135M-Instruct, and the 256M SmolVLM and SmolVLM2.
"""

import itertools
import json
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from PIL import Image
from transformers import (
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoTokenizer,
    PreTrainedModel,
    PreTrainedTokenizerFast,
    ProcessorMixin,
)

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "common"))
sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "fixtures"))

import harness
from harness import Recipec, Report
from random_vision_models import load_processor
from tiny import encoding, oracle
from tiny.conversations import Conversation

LANGUAGE_MODELS = {
    "distilgpt2": "distilbert/distilgpt2",
    "pythia": "EleutherAI/pythia-70m",
    "smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct",
}
VISION_MODELS = {
    "smolvlm": "HuggingFaceTB/SmolVLM-256M-Instruct",
    "smolvlm2": "HuggingFaceTB/SmolVLM2-256M-Video-Instruct",
}
STEPS, SEQ_LEN = 3, 32
SETTINGS = {
    "dropout": 0,
    "train.steps": STEPS,
    "train.micro_batch": 1,
    "optimizer.lr": 5e-5,
    # With the usual 1e-8, Adam turns the rounding in a near-zero gradient into a full step.
    "optimizer.eps": 1e-5,
    "optimizer.weight_decay": 0.1,
    "optimizer.clip": 1,
    "optimizer.schedule.kind": "constant",
    "optimizer.schedule.warmup_steps": 0,
}
# Digits after spaces, which is where the tokenizer classes differ.
PREFACE = "Act 3, scene  12, as printed in 1623.\n\n"
PHOTO = "000000522418.jpg"
TURNS = [
    "<image>\nDescribe the image briefly.",
    "A woman wearing a net on her head cutting a cake.",
    "How many slices are there?",
    "About  24 of them.",
]


def faithful_tokenizer(repository: str) -> PreTrainedTokenizerFast:
    """AutoTokenizer would drop the Digits step of the Smol models' tokenizer.json."""
    return PreTrainedTokenizerFast.from_pretrained(repository)


def check_tokens(
    report: Report,
    name: str,
    ours: Sequence[dict[str, torch.Tensor]],
    theirs: Sequence[oracle.Sample],
) -> None:
    expected = []
    for sample in theirs:
        pairs = zip(sample.ids, sample.supervised, strict=True)
        labels = [token if counts else harness.UNSUPERVISED for token, counts in pairs]
        # A sample ends with its last label.
        end = max(place for place, counts in enumerate(sample.supervised) if counts)
        expected.append((sample.ids[:end], labels[1 : end + 1]))
    found = [(sample["tokens"].tolist(), sample["labels"].tolist()) for sample in ours]
    count = sum(len(ids) for ids, _ in expected)
    verdict = "are identical" if found == expected else f"differ:\n{found}\n{expected}"
    report.check(found == expected, f"{name}: {count} ids and their labels {verdict}")


def check_steps(
    report: Report,
    name: str,
    recipec: Recipec,
    model: PreTrainedModel,
    mean_loss: Callable[[], torch.Tensor],
    tolerance: float,
    norm_tolerances: Sequence[float] = (),
) -> None:
    """Train plan.json, whose every batch is all of the data.

    `norm_tolerances` are for the first gradient norms, where those differ from the losses'.
    """
    ours = recipec.train("run", "plan.json")
    plan = json.loads((recipec.folder / "plan.json").read_text())["optimizer"]
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    groups = [
        {"params": [p for p in trained if p.ndim > 1], "weight_decay": plan["weight_decay"]},
        {"params": [p for p in trained if p.ndim == 1], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(groups, lr=plan["lr"], betas=plan["betas"], eps=plan["eps"])
    model.eval()
    for step, metrics in zip(range(1, STEPS + 1), ours, strict=True):
        optimizer.zero_grad()
        loss = mean_loss()
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(trained, plan["clip"])
        optimizer.step()
        report.close(f"{name}: step {step} loss", metrics["loss"], loss.item(), tolerance)
        for bound in (norm_tolerances or [tolerance] * STEPS)[step - 1 : step]:
            report.close(f"{name}: step {step} grad_norm", metrics["grad_norm"], norm.item(), bound)


def language_model(report: Report, recipec: Recipec, name: str, data: Path) -> None:
    repository = LANGUAGE_MODELS[name]
    text = PREFACE + (data / "text" / "tinyshakespeare.txt").read_text()[:220]
    path = recipec.folder / "text.txt"
    path.write_bytes(text.encode())
    ids = faithful_tokenizer(repository).encode(text, add_special_tokens=False)
    ids.append(AutoTokenizer.from_pretrained(repository).eos_token_id)
    windows = [ids[start : start + SEQ_LEN + 1] for start in range(0, len(ids) - 1, SEQ_LEN)]
    samples = [oracle.Sample(window, [1] * len(window)) for window in windows]
    batch = [sample for sample in samples if len(sample.ids) > SEQ_LEN]

    inputs = {"model": f"hf:{repository}", "data": path, "validation": path}
    settings = {**SETTINGS, "seq_len": SEQ_LEN, "train.global_batch": len(batch)}
    check_tokens(report, name, recipec.samples("gpt", *harness.choices(inputs, settings)), samples)
    # Pythia's scores are so large that in f32 PyTorch's own kernels differ by 2e-3 in the third
    # loss, and by 4% in the later norms.
    dtype, norms = (torch.float64, [1e-2]) if name == "pythia" else (torch.float32, [])
    model = AutoModelForCausalLM.from_pretrained(repository, dtype=dtype)
    check_steps(report, name, recipec, model, lambda: oracle.mean_loss(model, batch), 1e-3, norms)


def smolvlm_processor(repository: str, *, tiling: bool) -> ProcessorMixin:
    processor = load_processor(repository)
    processor.image_processor.do_image_splitting = tiling
    processor.tokenizer = faithful_tokenizer(repository)
    return processor


def check_sample(
    report: Report, recipec: Recipec, model: str, picture: Path, *, tiling: bool
) -> oracle.Sample:
    """`picture` lies in a folder called images."""
    conversation = Conversation(TURNS, [picture.name])
    record = {"messages": conversation.messages(), "images": conversation.images}
    records = recipec.write_records("records.jsonl", [record])
    inputs = {
        "model": f"hf:{VISION_MODELS[model]}",
        "data": records,
        "validation": records,
        "images": picture.parent,
    }
    settings = {**SETTINGS, "tiling": json.dumps(tiling), "train.global_batch": 1}
    ours = recipec.samples("llava", *harness.choices(inputs, settings))

    processor = smolvlm_processor(VISION_MODELS[model], tiling=tiling)
    theirs = encoding.encode(processor, conversation, "<end_of_utterance>", picture.parents[1])
    pixels = theirs.image_inputs["pixel_values"][0]
    name = f"{model}, {picture.suffix} in {len(pixels)} tile(s)"
    check_tokens(report, name, ours, [theirs])
    std = max(processor.image_processor.image_std)
    report.pixels(name, ours[0]["pixels"], pixels, std, lossy=picture.suffix == ".jpg")
    return theirs


def smolvlm(report: Report, recipec: Recipec, name: str, photo: Path) -> None:
    sample = check_sample(report, recipec, name, photo, tiling=False)
    model = AutoModelForImageTextToText.from_pretrained(VISION_MODELS[name], dtype=torch.float32)
    model.model.vision_model.requires_grad_(False)
    check_steps(report, name, recipec, model, lambda: oracle.mean_loss(model, [sample]), 1e-2)


def tiling(report: Report, recipec: Recipec, photo: Path) -> None:
    lossless = recipec.folder / "images" / "photo.png"
    lossless.parent.mkdir()
    Image.open(photo).save(lossless)
    for name, picture in itertools.product(VISION_MODELS, (lossless, photo)):
        check_sample(report, recipec, name, picture, tiling=True)


def main() -> None:
    names = [*LANGUAGE_MODELS, *VISION_MODELS, "tiling"]
    parser = harness.parser(__doc__, data=True)
    parser.add_argument("--only", nargs="+", choices=names, default=names)
    args = parser.parse_args()
    photo = args.data / "coco" / "images" / PHOTO

    report = Report()
    for name in args.only:
        with report.case(name, args.recipec) as recipec:
            if name in VISION_MODELS:
                smolvlm(report, recipec, name, photo)
            elif name == "tiling":
                tiling(report, recipec, photo)
            else:
                language_model(report, recipec, name, args.data)
    report.finish()


if __name__ == "__main__":
    main()
