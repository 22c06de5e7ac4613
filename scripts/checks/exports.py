"""Check that transformers loads each export, and continues a prompt as recipec does.

Trains a tiny model of each family, or with --run takes an existing vision-language run.
"""

import json
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import torch
from PIL import Image, ImageOps
from transformers import (
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForSeq2SeqLM,
    AutoProcessor,
    AutoTokenizer,
    ProcessorMixin,
)

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "fixtures"))

import harness
from harness import FAMILIES, Recipec, Report
from tiny import conversations

IMAGES = FAMILIES / "images"
# Enough that the weights move and some answers end, and too few for every answer to be learned.
TRAINING = {
    "train.steps": 40,
    "train.global_batch": 3,
    "train.micro_batch": 3,
    "optimizer.lr": 0.01,
}


@dataclass(frozen=True)
class Prompt:
    text: str
    images: Sequence[Path] = ()


@dataclass(frozen=True)
class Case:
    recipe: str
    inputs: dict[str, object] = field(default_factory=dict)
    settings: dict[str, object] = field(default_factory=dict)


def cases() -> dict[str, Case]:
    found = {}
    for family in ("gpt2", "llama", "mistral", "qwen2"):
        found[family] = Case("gpt", {"model": FAMILIES / family}, {"seq_len": 32})
    for family in ("llava-clip", "llava-siglip", "idefics3"):
        found[family] = Case("llava", {"model": FAMILIES / family})
    # The qwen2 fixture has no chat template, and the Qwen2 inside llava-siglip has one.
    for template, language in (("model", "llava-siglip"), ("plain", "qwen2"), ("v1", "qwen2")):
        parts: dict[str, object] = {"vision": FAMILIES / "clip", "language": FAMILIES / language}
        found[f"clip-qwen2-{template}"] = Case("llava", parts, {"template": template, "stage": 2})
    for style in ("gpt2", "llama"):
        found[f"fresh-{style}"] = Case("gpt", {}, {"size": "tiny", "style": style, "seq_len": 48})
    found["fresh-llava"] = Case("llava")
    found["mixtral"] = Case("mixtral", {"model": FAMILIES / "mixtral"}, {"seq_len": 32})
    found["fresh-mixtral"] = Case("mixtral", {}, {"size": "tiny", "seq_len": 48})
    for family in ("t5", "t5-gated"):
        found[family] = Case("translate", {"model": FAMILIES / family})
    found["fresh-t5"] = Case("translate", {}, {"size": "tiny", "style": "t5"})
    return found


def train(recipec: Recipec, case: Case) -> list[Prompt]:
    """Train into `run`, and return prompts that suit it."""
    inputs: dict[str, object]
    if case.recipe == "translate":
        source, target = (FAMILIES / "t5" / "expected" / f"pairs.{end}" for end in ("src", "tgt"))
        inputs = harness.parallel(source, target)
        prompts = [Prompt(text) for text in [*harness.lines(source), "the other"]]
    elif case.recipe in ("gpt", "mixtral"):
        data = recipec.folder / "text.txt"
        data.write_text(" ".join(turn for each in conversations.ALL for turn in each.turns) * 4)
        inputs = {"data": data, "validation": data}
        prompts = [Prompt("What is"), Prompt("the other"), Prompt("No. 12,\n")]
    else:
        prompts = [
            Prompt("What is in the picture?", [IMAGES / "plump.png"]),
            Prompt("Is it wide?", [IMAGES / "wide.png", IMAGES / "tall.png"]),
        ]
        # `plain` takes one question about a picture, and one answer.
        is_plain = case.settings.get("template") == "plain"
        chosen = conversations.ALL[:1] * 3 if is_plain else conversations.ALL
        prompts += [] if is_plain else [Prompt("Name the third month.")]
        records = [{"messages": each.messages(), "images": each.images} for each in chosen]
        data = recipec.write_records("records.jsonl", records)
        inputs = {"data": data, "validation": data, "images": IMAGES}
    words = harness.choices({**inputs, **case.inputs}, {**TRAINING, **case.settings})
    recipec.train("run", case.recipe, *words)
    return prompts


def ask(processor: ProcessorMixin, prompt: Prompt) -> dict[str, torch.Tensor]:
    pictures = [ImageOps.exif_transpose(Image.open(path)) for path in prompt.images]
    content = [{"type": "image", "image": picture} for picture in pictures]
    content.append({"type": "text", "text": prompt.text})
    inputs = processor.apply_chat_template(
        [{"role": "user", "content": content}],
        add_generation_prompt=True,
        tokenize=True,
        return_dict=True,
        return_tensors="pt",
    )
    return dict(inputs)


def compare(
    report: Report, name: str, recipec: Recipec, run: Path, prompts: Sequence[Prompt], limit: int
) -> None:
    folder = recipec.folder / "export"
    recipec("export", run, "--out", folder)
    config = json.loads((folder / "config.json").read_text())
    sees, translates = "vision_config" in config, config["model_type"] == "t5"
    auto = AutoModelForImageTextToText if sees else AutoModelForCausalLM
    auto = AutoModelForSeq2SeqLM if translates else auto
    model, loading = auto.from_pretrained(folder, output_loading_info=True)
    faults = {kind: keys for kind, keys in loading.items() if keys}
    report.check(not faults, f"{name}: {type(model).__name__} loads {faults or 'every tensor'}")
    processor = AutoProcessor.from_pretrained(folder, backend="pil") if sees else None
    tokenizer = processor.tokenizer if processor else AutoTokenizer.from_pretrained(folder)
    ends = model.generation_config.eos_token_id
    ends = ends if isinstance(ends, list) else [ends]

    for prompt in prompts:
        images = [word for path in prompt.images for word in ("--image", path)]
        options = ["--greedy", "--max-tokens", limit, "--prompt", prompt.text, *images]
        (result,) = recipec("generate", run, *options)
        ours = (result["text"], result["tokens"])

        if processor:
            inputs = ask(processor, prompt)
        else:
            inputs = tokenizer(prompt.text, return_tensors="pt")
        start = 1 if translates else inputs["input_ids"].shape[1]
        greedy = {"do_sample": False, "max_new_tokens": limit, "use_cache": not translates}
        ids = model.generate(**inputs, **greedy)[0].tolist()
        if ids[-1] in ends:
            ids.pop()
        # Decoded after the prompt, because some decoders drop the space that starts a text.
        text = tokenizer.decode(ids)[len(tokenizer.decode(ids[:start])) :]
        # The space that starts an answer belongs to the template, or to the tokenizer.
        theirs = (text.lstrip() if sees or translates else text, len(ids) - start)
        verdict = "from both" if ours == theirs else f"from recipec, {theirs} from transformers"
        report.check(ours == theirs, f"{name}: {prompt.text!r} gives {ours} {verdict}")


def first_questions(path: Path, images: Path, count: int) -> list[Prompt]:
    prompts = []
    for record in json.loads(path.read_text(encoding="utf-8"))[:count]:
        text = conversations.MARKER.sub("", record["conversations"][0]["value"])
        prompts.append(Prompt(text, [images / record["image"]] if "image" in record else []))
    return prompts


def main() -> None:
    known = cases()
    parser = harness.parser(__doc__, data=False)
    parser.add_argument("--only", nargs="+", choices=known, default=list(known))
    parser.add_argument("--run", type=harness.absolute, help="an existing run to check instead")
    parser.add_argument("--questions", type=harness.absolute, help="LLaVA JSON, for --run")
    parser.add_argument("--images", type=harness.absolute, help="its pictures' folder")
    parser.add_argument("--count", type=int, default=5, help="how many of its records to ask")
    parser.add_argument("--max-tokens", type=int, default=20)
    args = parser.parse_args()
    if not bool(args.run) == bool(args.questions) == bool(args.images):
        parser.error("--run, --questions and --images go together")
    if min(args.count, args.max_tokens) < 1:
        parser.error("--count and --max-tokens are at least 1")

    report = Report()
    if args.run:
        prompts = first_questions(args.questions, args.images, args.count)
        with report.case(args.run.name, args.recipec) as recipec:
            compare(report, args.run.name, recipec, args.run, prompts, args.max_tokens)
    else:
        for name in args.only:
            with report.case(name, args.recipec) as recipec:
                prompts = train(recipec, known[name])
                compare(report, name, recipec, recipec.folder / "run", prompts, args.max_tokens)
    report.finish()


if __name__ == "__main__":
    main()
