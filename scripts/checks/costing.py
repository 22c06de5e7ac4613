"""Check the parameter counts that `explain` gives for large models, from their configs alone."""

import json
import math
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

import harness
from molmo_7b import shape_of

CONFIGS = [
    "Llama-3-8B",
    "Mixtral-8x7B",
    "Qwen2.5-7B-Instruct",
    "deepseek-v2-lite",
    "deepseek-v3",
    "devstral-small-2-24b",
    "gemma-2-2b",
    "gemma-3-4b",
    "gemma-3-text",
    "gemma-4-26b-a4b",
    "gemma-4-e2b",
    "gpt-oss-20b",
    "llava-1.5-7b-hf",
    "nemotron-3-nano-30b-a3b",
    "olmo-3.1-32b",
    "phi-3",
    "qwen2-vl-2b",
    "qwen2.5-vl-7b",
    "qwen3-0.6b",
    "qwen3-30b-a3b",
    "qwen3-vl-2b",
    "qwen3-vl-30b-a3b",
    "qwen3.5-0.8b",
    "qwen3.5-27b",
    "qwen3.5-35b-a3b",
]
MOLMO = "Molmo-7B-D"


def molmo(published: Path) -> tuple[dict[str, Any], int]:
    """transformers has no Molmo to count, so the names of a 4-bit export stand in."""
    config = json.loads((published / "config.nf4.json").read_text())
    del config["quantization_config"]
    index = json.loads((published / "model.safetensors.index.nf4.json").read_text())["weight_map"]
    # The quantisation state of X.weight is in X.weight.absmax and the like.
    return config, sum(math.prod(shape_of(name)) for name in index if ".weight." not in name)


def config_and_count(published: Path) -> tuple[dict[str, Any], int]:
    if published.name == MOLMO:
        return molmo(published)
    config = AutoConfig.from_pretrained(published)
    auto = AutoModelForImageTextToText if config.sub_configs else AutoModelForCausalLM
    with torch.device("meta"):
        model = auto.from_config(config)
    count = sum(it.numel() for name, it in model.named_parameters() if "audio" not in name)
    return json.loads((published / "config.json").read_text()), count


def main() -> None:
    names = [*CONFIGS, MOLMO]
    parser = harness.parser(__doc__, data=True)
    parser.add_argument("--only", nargs="+", choices=names, default=names)
    args = parser.parse_args()

    report = harness.Report()
    for name in args.only:
        config, theirs = config_and_count(args.data / "configs" / name)
        with report.case(name, args.recipec) as recipec:
            folder = recipec.folder / "model"
            folder.mkdir()
            (folder / "config.json").write_text(json.dumps(config))
            (costs,) = recipec("explain", folder)
            ours = costs["parameters"]
            report.check(ours == theirs, f"{name}: {ours} parameters against {theirs}")
    report.finish()


if __name__ == "__main__":
    main()
