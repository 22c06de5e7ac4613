"""Check that `mixtral` trains on real Megatron files, and has Mixtral-8x7B's shapes.

Downloads GPT-2's tokenizer.
"""

import json
import shutil
from pathlib import Path

import torch
from huggingface_hub import hf_hub_download
from transformers import AutoConfig, MixtralForCausalLM
from transformers.core_model_loading import revert_weight_conversion

import harness
from harness import FAMILIES, Recipec, Report
from llava_7b import write_weights

STEPS = 20


def megatron(report: Report, recipec: Recipec, data: Path) -> None:
    tokenizer = recipec.folder / "tokenizer"
    tokenizer.mkdir()
    for name in ("vocab.json", "merges.txt"):
        shutil.copyfile(hf_hub_download("openai-community/gpt2", name), tokenizer / name)
    inputs = {"data": data / "megatron" / "shakespeare_text_document", "tokenizer": tokenizer}
    settings = {
        "size": "tiny",
        "data.split": "90,5,5",
        "train.steps": STEPS,
        "eval.max_samples": 32,
    }
    steps = recipec.train("run", "mixtral", *harness.choices(inputs, settings))
    for key in ("val_loss", "test_loss"):
        first, last = steps[0]["loss"], steps[-1][key]
        report.check(
            len(steps) == STEPS and last < first - 1,
            f"megatron: {key} {last:.3f} after {len(steps)} steps, from a loss of {first:.3f}",
        )


def published(report: Report, recipec: Recipec, data: Path) -> None:
    """One block of the 32, because `build` would read all 93 GB of zeros for their digest."""
    folder = recipec.folder / "model"
    folder.mkdir()
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(FAMILIES / "mixtral" / name, folder / name)
    config = json.loads((data / "configs" / "Mixtral-8x7B" / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps({**config, "num_hidden_layers": 1}))
    with torch.device("meta"):
        model = MixtralForCausalLM(AutoConfig.from_pretrained(folder))
    stored = revert_weight_conversion(model, model.state_dict())
    shapes = {name: list(tensor.shape) for name, tensor in stored.items()}
    write_weights(folder, dict.fromkeys(shapes, "model-00001-of-00001.safetensors"), shapes)
    inputs = {"model": folder, "data": data / "text" / "tinyshakespeare.txt"}
    ours = recipec("build", "mixtral", *harness.choices(inputs, {}))[-1]["parameters"]
    theirs = model.num_parameters()
    report.check(ours == theirs, f"8x7b: {len(shapes)} tensors, {ours} parameters against {theirs}")


def main() -> None:
    cases = {"megatron": megatron, "8x7b": published}
    parser = harness.parser(__doc__, data=True)
    parser.add_argument("--only", nargs="+", choices=cases, default=list(cases))
    args = parser.parse_args()

    report = Report()
    for name in args.only:
        with report.case(name, args.recipec) as recipec:
            cases[name](report, recipec, args.data)
    report.finish()


if __name__ == "__main__":
    main()
