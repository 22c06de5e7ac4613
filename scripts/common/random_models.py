"""Small models whose every number is disturbed, as transformers saves them."""

import copy
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from family_cases import Config

STORED_BUFFERS = ("e_score_correction_bias", "layer_scalar", "std_bias", "std_scale")


def auto_class(config: Config) -> Any:
    return AutoModelForImageTextToText if "vision_config" in config else AutoModelForCausalLM


def disturb(model: transformers.PreTrainedModel) -> None:
    buffers = [pair for pair in model.named_buffers() if pair[0].endswith(STORED_BUFFERS)]
    for name, tensor in [*model.named_parameters(), *buffers]:
        noise = torch.randn_like(tensor)
        if name.endswith("dt_bias"):
            # Slow enough for a state to outlast a chunk.
            tensor.data = noise - 3
        elif name.endswith(("A_log", "std_bias", "std_scale")):
            tensor.data = noise
        elif tensor.ndim > 1:
            tensor.data = 0.3 * noise
        else:
            tensor.data += 0.3 * noise
        # Gemma 4 leaves its scores to these to scale. At full size, PyTorch's own gradients in f32
        # and f64 differ by 7e-4.
        if name.endswith("q_norm.weight") and model.config.model_type.startswith("gemma4"):
            tensor.data *= 0.3


def save(config: Config, folder: Path, adjust: Callable[[Any], None] | None = None) -> None:
    """`config` stays as it is spelled. transformers' own spelling goes in `saved_config.json`."""
    torch.manual_seed(0)
    model = auto_class(config).from_config(AutoConfig.for_model(**copy.deepcopy(config)))
    disturb(model)
    if adjust:
        adjust(model)
    model.save_pretrained(folder)
    (folder / "config.json").rename(folder / "saved_config.json")
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")
    (folder / "generation_config.json").unlink()


def load(folder: Path) -> transformers.PreTrainedModel:
    """Only eager attention applies soft-caps and sinks."""
    auto = auto_class(json.loads((folder / "config.json").read_text()))
    model, found = auto.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
    )
    faults = {kind: keys for kind, keys in found.items() if keys}
    if faults:
        raise ValueError(f"{folder} does not load whole: {faults}")
    return model


def loss(model: transformers.PreTrainedModel, window: torch.Tensor) -> torch.Tensor:
    """Of one sample, with the balancing loss where the config asks for it."""
    inputs, labels = window[None, :-1], window[None, 1:]
    return model(input_ids=inputs, labels=labels, shift_labels=labels, use_cache=False).loss
