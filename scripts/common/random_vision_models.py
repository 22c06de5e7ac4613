"""Small vision-language models with their tokenizers and processors, and their inputs."""

import json
import re
from pathlib import Path
from typing import Any

import torch
import transformers
from PIL import Image
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoProcessor, BatchFeature, ProcessorMixin

import random_models
from vision_cases import TOKENS, Case

TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}[{{ m.role }}]\n{% for part in m.content %}"
    "{{ MARKER if part.type == 'image' else part.text }}{% endfor %}<end>{% endfor %}"
    "{% if add_generation_prompt %}[assistant]\n{% endif %}"
)
CONTROL_TOKEN = re.compile(r"<\|[a-z_]+\|?>|<[a-z_]+\|>|</s>|<\w+_of_turn>")


def tokenizer(special: list[str]) -> Tokenizer:
    """Of bytes. Two line ends merge, as they do around Gemma 3's pictures."""
    names = [*special, *sorted(pre_tokenizers.ByteLevel.alphabet()), "ĊĊ"]
    found = Tokenizer(models.BPE({name: n for n, name in enumerate(names)}, [("Ċ", "Ċ")]))
    found.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    found.decoder = decoders.ByteLevel()
    found.add_special_tokens(special)
    return found


def in_a_gap(numbers: torch.Tensor) -> torch.Tensor:
    """A bound that some numbers pass and none is near, since the gradient jumps there."""
    largest = numbers.unique()[-numbers.numel() // 100 :][:100]
    place = largest.diff().argmax()
    return largest[place : place + 2].mean()


def set_bounds(model: Any, folder: Path, images: list[Image.Image]) -> None:
    """Of the projections that clamp, each by what it meets in these pictures."""

    def bound(module: Any, inputs: tuple[torch.Tensor]) -> None:
        (x,) = inputs
        module.input_min, module.input_max = -in_a_gap(-x), in_a_gap(x)
        y = module.linear(x.clamp(module.input_min, module.input_max))
        module.output_min, module.output_max = -in_a_gap(-y), in_a_gap(y)

    clamping = [module for module in model.modules() if hasattr(module, "input_min")]
    for module in clamping:
        module.register_forward_pre_hook(bound)
    if clamping:
        pixels = load_processor(folder).image_processor(images, return_tensors="pt")
        with torch.no_grad():
            model.get_image_features(pixels["pixel_values"], pixels["image_position_ids"])


def save(case: Case, folder: Path, images: list[Image.Image], template: str | None = None) -> None:
    """`images` are those that it will be checked on."""
    save_processor(case, folder, template)
    random_models.save(case.config, folder, lambda model: set_bounds(model, folder, images))


def save_processor(case: Case, folder: Path, template: str | None) -> None:
    folder.mkdir(parents=True)
    template = template or TEMPLATE.replace("MARKER", json.dumps(case.marker))
    special = list(dict.fromkeys([*TOKENS, *case.tokens, *CONTROL_TOKEN.findall(template)]))
    tokenizer(special).save(str(folder / "tokenizer.json"))
    ends = {"bos_token": "<bos>", "eos_token": "<eos>", "pad_token": "<pad>"}
    files = {
        "tokenizer_config.json": {"tokenizer_class": "PreTrainedTokenizerFast"}
        | ends
        | case.tokenizer,
        "preprocessor_config.json": case.image_processor,
        "processor_config.json": case.processor,
        "chat_template.json": {"chat_template": template},
    }
    for name, content in files.items():
        if content:
            (folder / name).write_text(json.dumps(content, indent=2) + "\n")


def load_processor(folder: Path | str) -> ProcessorMixin:
    """With Pillow's resampling, which recipec follows."""
    processor = AutoProcessor.from_pretrained(folder)
    own = processor.image_processor
    pil = getattr(transformers, type(own).__name__ + "Pil")
    processor.image_processor = pil.from_pretrained(folder)
    return processor


def encode(
    processor: ProcessorMixin, messages: list[Any], images: list[Image.Image], **options: object
) -> BatchFeature:
    prompt = processor.apply_chat_template(messages, tokenize=False, **options)
    nested = [images] if images else None
    return processor(text=[prompt], images=nested, add_special_tokens=False, return_tensors="pt")


def supervised(
    processor: ProcessorMixin, messages: list[Any], images: list[Image.Image]
) -> list[int]:
    """For each id, 1 if it is of an answer: it follows the prompt for that turn."""
    marks: list[int] = []
    for end in range(2, len(messages) + 1, 2):
        count = sum(part["type"] == "image" for it in messages[:end] for part in it["content"])
        asked = encode(processor, messages[: end - 1], images[:count], add_generation_prompt=True)
        answered = encode(processor, messages[:end], images[:count])
        marks += [0] * (asked["input_ids"].shape[1] - len(marks))
        marks += [1] * (answered["input_ids"].shape[1] - len(marks))
    return marks


def tiles(processor: ProcessorMixin, inputs: BatchFeature) -> list[torch.Tensor]:
    """The pixels that reach the patch embedding, each tile as [3, height, width]."""
    pixels = inputs.get("pixel_values")
    if pixels is None:
        return []
    if (grids := inputs.get("image_grid_thw")) is not None:
        side, merge = processor.image_processor.patch_size, processor.image_processor.merge_size
        return [
            own.view(h // merge, w // merge, merge, merge, 3, -1, side, side)[:, :, :, :, :, 0]
            .permute(4, 0, 2, 5, 1, 3, 6)
            .reshape(3, h * side, w * side)
            for own, (_, h, w) in zip(pixels.split(grids.prod(1).tolist()), grids, strict=True)
        ]
    if (places := inputs.get("image_position_ids")) is not None:
        side = processor.image_processor.patch_size
        return [
            (2 * own[: h * w] - 1)
            .view(h, w, side, side, 3)
            .permute(4, 0, 2, 1, 3)
            .reshape(3, h * side, w * side)
            for own, (w, h) in zip(pixels, places.amax(1) + 1, strict=True)
        ]
    if pixels.ndim == 4 and (sizes := inputs.get("image_sizes")) is not None:
        return [own[:, :h, :w] for own, (h, w) in zip(pixels, sizes, strict=True)]
    # Tiles of zeros fill a batch up.
    return [tile for tile in pixels.flatten(0, -4) if tile.any()]
