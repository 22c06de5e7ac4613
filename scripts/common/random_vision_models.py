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


def save(case: Case, folder: Path, template: str | None = None) -> None:
    random_models.save(case.config, folder)
    (folder / "saved_config.json").replace(folder.parent / "saved_config.json")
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
