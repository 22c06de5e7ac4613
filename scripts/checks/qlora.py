"""Check 4-bit weights against bitsandbytes, and adapters beside them against peft."""

import copy
import json
import shutil
import sys
from pathlib import Path
from typing import Any

import bitsandbytes
import torch
from peft import LoraConfig, PeftModel, get_peft_model  # type: ignore[import-not-found]
from safetensors.torch import load_file
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "common"))

import adapters
import family_cases
import four_bits
import gradients
import harness
import language_models
import random_models
from family_cases import Config
from harness import FAMILIES, Recipec, Report

TOLERANCE = 1e-4
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Their matrices have several blocks of scales, and a last one that is not whole.
WIDE = {"hidden_size": 192, "intermediate_size": 200, "num_attention_heads": 2, "vocab_size": 128}
CASES: dict[str, Config] = {
    "llama": {"model_type": "llama", "num_hidden_layers": 2, **WIDE, "intermediate_size": 201},
    # One stored matrix holds the queries, keys and values: transposed, and by turns.
    "gpt2": {"model_type": "gpt2", "n_embd": 192, "n_layer": 2, "n_head": 2, "vocab_size": 128},
    "gpt_neox": {"model_type": "gpt_neox", "num_hidden_layers": 2, **WIDE},
    "qwen3_moe": family_cases.CASES["qwen3_moe"],
}
CHECKPOINTS: dict[str, dict[str, Any]] = {
    "nf4, nested": four_bits.NESTED_NF4,
    "fp4": {
        "bnb_4bit_quant_type": "fp4",
        "llm_int8_skip_modules": ["lm_head", "embed_out", ".*1.mlp"],
    },
    "nf4 for FSDP": {"bnb_4bit_quant_type": "nf4", "bnb_4bit_quant_storage": "bfloat16"},
}
IDLE = {"train.steps": 1, "lora_rank": 1, "optimizer.lr": 1e-30, "data.split": 100}


def check_weights(
    report: Report, name: str, recipec: Recipec, words: list[str], theirs: PreTrainedModel
) -> None:
    """Equal numbers can only come from equal codes and scales."""
    for folder in ("idle", "decoded"):
        shutil.rmtree(recipec.folder / folder, ignore_errors=True)
    recipec.train("idle", *words)
    recipec("export", "idle", "--out", "decoded", "--dtype", "f32")
    ours = random_models.load(recipec.folder / "decoded").state_dict()
    differing = [
        key
        for key, weight in theirs.named_parameters()
        if not torch.allclose(ours[key], weight, rtol=0, atol=1e-20)
    ]
    report.check(not differing, f"{name}: {differing or 'none'} of {len(ours)} tensors differ")


def check_gradients(
    report: Report, name: str, recipec: Recipec, base: PreTrainedModel, samples: list[torch.Tensor]
) -> None:
    """In the second step, when both halves of an adapter have one. Without momentum, it moves each
    weight as `gradients` expects."""
    eps = 0.05
    settings = {
        **gradients.ONE_STEP,
        "train.steps": 2,
        "optimizer.betas": "0,0",
        "optimizer.eps": eps,
    }
    settings |= {"lora_rank": 2, "lora_alpha": 0.2, "quantize": "nf4", "checkpoint.every": 1}
    recipec(
        "build",
        *language_models.on_corpus(recipec.folder / "model", settings),
        "--out",
        "plan.json",
    )
    for number, (way, words) in enumerate(language_models.WAYS.items()):
        ours = recipec.train(f"run{number}", "plan.json", *words)[-1]["loss"]
        models = []
        for step in (1, 2):
            adapter = recipec.folder / f"adapter{number}-{step}"
            recipec("export", f"run{number}/checkpoints/step-{step}", "--adapter", "--out", adapter)
            models.append(
                PeftModel.from_pretrained(copy.deepcopy(base), adapter, is_trainable=True).eval()
            )
        with torch.enable_grad():
            loss = torch.stack([random_models.loss(models[0], it) for it in samples]).mean()
            loss.backward()
        # Where projections share a stored matrix, peft trains the zeros between their adapters too.
        for weight in (it for it in models[0].parameters() if it.grad is not None):
            weight.grad *= weight != 0
        report.close(f"{name}, {way}: loss", ours, loss.item(), TOLERANCE)
        error, worst = gradients.gradient_error(models[0], models[1], eps)
        report.check(error <= TOLERANCE, f"{name}, {way}: gradients within {error:.1e} at {worst}")


def check_checkpoint(report: Report, name: str, recipec: Recipec, settings: dict[str, Any]) -> None:
    source, folder = recipec.folder / "model", recipec.folder / "quantized"
    shutil.rmtree(folder, ignore_errors=True)
    model = four_bits.save(source, folder, settings)
    for file in source.glob("tokenizer*"):
        shutil.copy(file, folder)

    theirs = random_models.load(source)
    for key, module in model.named_modules():
        if isinstance(module, bitsandbytes.nn.Linear4bit):
            weight, own = (
                four_bits.decoded(module.weight.data, module.weight.quant_state),
                theirs.get_submodule(key),
            )
            own.weight.data = weight.T if isinstance(own, Conv1D) else weight
    for kind, own in {"kept": {}, "decoded": {"quantize": "none"}}.items():
        words = language_models.on_corpus(folder, {**IDLE, **own})
        check_weights(report, f"{name}, {kind}", recipec, words, theirs)
        is_kept = "quantized_parameters" in recipec("explain", "idle")[0]
        config_of_export = json.loads((recipec.folder / "decoded" / "config.json").read_text())
        is_right = is_kept == (kind == "kept") and "quantization_config" not in config_of_export
        report.check(is_right, f"{name}, {kind}: it trains so, and its export is plain")


def check_all_linear(report: Report, recipec: Recipec, family: str) -> None:
    """It has peft's adapters, but for layers whose output the model does not use."""
    data = {"data": FAMILIES / "conversations.jsonl", "images": FAMILIES / "images"}
    settings = {**IDLE, "lora_targets": "all-linear", "lora_dropout": 0.1, "quantize": "nf4"}
    recipec.train("run", "llava", *harness.choices({"model": FAMILIES / family, **data}, settings))
    recipec("export", "run", "--adapter", "--out", "adapter")
    stored = load_file(recipec.folder / "adapter" / "adapter_model.safetensors")
    ours = {key.removesuffix(".lora_A.weight") for key in stored if "lora_A" in key}

    base = adapters.load(FAMILIES / family, "llava")
    model = get_peft_model(copy.deepcopy(base), LoraConfig(r=1, target_modules="all-linear"))
    theirs = {
        key.removesuffix(".lora_A") for key, _ in model.named_modules() if key.endswith("lora_A")
    }
    layer = getattr(base.config, "vision_feature_layer", -1)
    unused = (
        f"vision_tower.encoder.layers.{base.config.vision_config.num_hidden_layers - 1}."
        if layer == -2
        else "?"
    )
    differing = sorted(ours ^ {key for key in theirs if unused not in key})
    is_right = not differing and len(stored) == 2 * len(ours)
    report.check(
        is_right, f"{family}: of all-linear's {len(ours)} adapters, {differing or 'none'} differ"
    )
    PeftModel.from_pretrained(base, recipec.folder / "adapter")


def main() -> None:
    parser = harness.parser(__doc__, data=False)
    parser.add_argument("--real", action="store_true", help=f"also quantize {SMOLLM2}")
    args = parser.parse_args()
    torch.set_grad_enabled(False)
    torch.set_num_threads(1)

    report = Report()
    for name, config in CASES.items():
        with report.case(name, args.recipec) as recipec:
            still = {"attn_pdrop": 0, "embd_pdrop": 0, "resid_pdrop": 0} if name == "gpt2" else {}
            folder, samples = language_models.prepare(config | still, recipec)
            base = random_models.load(folder)
            words = language_models.on_corpus(folder, {**IDLE, "quantize": "nf4"})
            four_bits.quantize_in_place(base)
            check_weights(report, name, recipec, words, base)
            check_gradients(report, name, recipec, base, samples)
            for kind, settings in CHECKPOINTS.items() if "moe" not in name else ():
                check_checkpoint(report, f"{name} in {kind}", recipec, settings)
    for family in [
        "llava-clip",
        "idefics3",
        *(it.name for it in sorted(FAMILIES.glob("vision-*"))),
    ]:
        with report.case(family, args.recipec) as recipec:
            check_all_linear(report, recipec, family)
    if args.real:
        with report.case(SMOLLM2, args.recipec) as recipec:
            base = adapters.load(SMOLLM2, "gpt")
            words = harness.choices(
                {"model": f"hf:{SMOLLM2}"}, {**IDLE, "quantize": "nf4", "seq_len": 8}
            )
            four_bits.quantize_in_place(base)
            check_weights(report, SMOLLM2, recipec, ["gpt", *words], base)
    report.finish()


if __name__ == "__main__":
    main()
