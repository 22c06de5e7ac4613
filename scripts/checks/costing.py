"""Check the parameter counts that `explain` gives for large models, from their configs alone."""

import json
import math
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

import harness
from molmo_7b import shape_of

CLASSES = {
    "Llama-3-8B": AutoModelForCausalLM,
    "Mixtral-8x7B": AutoModelForCausalLM,
    "Qwen2.5-7B-Instruct": AutoModelForCausalLM,
    "qwen3-0.6b": AutoModelForCausalLM,
    "gemma-3-text": AutoModelForCausalLM,
    "llava-1.5-7b-hf": AutoModelForImageTextToText,
}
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
    with torch.device("meta"):
        model = CLASSES[published.name].from_config(AutoConfig.from_pretrained(published))
    return json.loads((published / "config.json").read_text()), model.num_parameters()


def main() -> None:
    names = [*CLASSES, MOLMO]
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
