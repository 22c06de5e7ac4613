"""Check that FP8 and MXFP4 checkpoints train and export as transformers decodes them."""

import json
import math
import sys
from collections.abc import Callable
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "common"))

import family_cases
import harness
import language_models
import random_models
from family_cases import Config
from harness import Recipec, Report

Tensors = dict[str, torch.Tensor]
# What is stored in place of a tensor, and what that decodes to.
Quantizer = Callable[[str, torch.Tensor], tuple[Tensors, torch.Tensor] | None]
# It divides some sizes and not others, as 128 does DeepSeek-V3's.
BLOCK = [6, 8]


def is_projection(name: str) -> bool:
    return (
        ".layers." in name and "_proj" in name and name.endswith(".weight") and "vision" not in name
    )


def fp8_blocks(name: str, tensor: torch.Tensor) -> tuple[Tensors, torch.Tensor] | None:
    if not is_projection(name):
        return None
    grid = [math.ceil(size / step) for size, step in zip(tensor.shape, BLOCK, strict=True)]
    scales = 0.005 * (1 + torch.rand(grid))
    spread = torch.kron(scales, torch.ones(BLOCK))[: tensor.shape[0], : tensor.shape[1]]
    stored = (tensor / spread).to(torch.float8_e4m3fn)
    return {name: stored, f"{name}_scale_inv": scales}, stored.float() * spread


def fp8_whole(name: str, tensor: torch.Tensor) -> tuple[Tensors, torch.Tensor] | None:
    if not is_projection(name):
        return None
    scale = (tensor.abs().max() / 400).bfloat16()
    stored = (tensor / scale).to(torch.float8_e4m3fn)
    scales = {f"{name}_scale_inv": scale, name.replace("weight", "activation_scale"): scale.clone()}
    return {name: stored, **scales}, stored.float() * scale.float()


def mxfp4(name: str, tensor: torch.Tensor) -> tuple[Tensors, torch.Tensor] | None:
    if not name.endswith(("gate_up_proj", "down_proj")):
        return None
    experts, inputs, outputs = tensor.shape
    blocks = torch.randint(256, [experts, outputs, inputs // 32, 16], dtype=torch.uint8)
    scales = torch.randint(121, 125, blocks.shape[:3], dtype=torch.uint8)
    decoded = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    return {f"{name}_blocks": blocks, f"{name}_scales": scales}, decoded.contiguous()


FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic"}
CASES: dict[str, tuple[Quantizer, Config, Config]] = {
    "deepseek_v3": (fp8_blocks, {**FP8, "fmt": "e4m3", "weight_block_size": BLOCK}, {}),
    "mistral3": (fp8_whole, {**FP8, "activation_scheme": "static", "weight_block_size": None}, {}),
    "gpt_oss": (mxfp4, {"quant_method": "mxfp4"}, {"hidden_size": 64, "intermediate_size": 32}),
}


def quantize(folder: Path, quantizer: Quantizer, settings: Config) -> Tensors:
    """Rewrite the model in two shards, with the scales apart. Return what it decodes to."""
    tensors = load_file(folder / "model.safetensors")
    if "model.layers.1.mlp.gate.weight" in tensors:
        # A layer for multi-token prediction.
        tensors["model.layers.2.eh_proj.weight"] = torch.randn(16, 32) / 4
        tensors["model.layers.2.enorm.weight"] = torch.randn(16).bfloat16()
    (folder / "model.safetensors").unlink()
    shards: dict[str, Tensors] = {"a.safetensors": {}, "b.safetensors": {}}
    decoded = {}
    for name, tensor in tensors.items():
        stored, decoded[name] = quantizer(name, tensor) or ({name: tensor}, tensor)
        for shard, (key, value) in zip([*shards, *shards], stored.items(), strict=False):
            shards[shard][key] = value
    for shard, content in shards.items():
        save_file(content, folder / shard)
    index = {"weight_map": {key: shard for shard, content in shards.items() for key in content}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps({**config, "quantization_config": settings}))
    return decoded


def check(report: Report, name: str, recipec: Recipec) -> None:
    quantizer, settings, sizes = CASES[name]
    folder, samples = language_models.prepare(family_cases.CASES[name] | sizes, recipec)
    theirs = quantize(folder, quantizer, settings)
    # The adapters start at zero, and this rate leaves them there.
    idle = {"train.steps": 1, "lora_rank": 1, "optimizer.lr": 1e-30, "data.split": 100}
    (metrics,) = recipec.train("run", *language_models.on_corpus(folder, idle))
    recipec("export", "run", "--out", "export", "--dtype", "f32")
    export = recipec.folder / "export"
    ours = load_file(export / "model.safetensors")
    differing = [
        key
        for key in theirs
        if key not in ours
        or ours[key].dtype != theirs[key].dtype
        or not torch.allclose(ours[key], theirs[key], rtol=0, atol=1e-20)
    ]
    report.check(
        not differing and len(ours) == len(theirs),
        f"{name}: of {len(ours)} exported tensors, {differing or 'none'} differ",
    )

    save_file({key: it for key, it in ours.items() if ".layers.2." not in key}, folder / "own")
    (folder / "own").replace(export / "model.safetensors")
    model = random_models.load(export)
    loss = torch.stack([random_models.loss(model, sample) for sample in samples]).mean()
    report.close(f"{name}: loss", metrics["loss"], loss.item(), language_models.TOLERANCE)


def main() -> None:
    args = harness.parser(__doc__, data=False).parse_args()
    torch.set_grad_enabled(False)
    report = Report()
    for name in CASES:
        with report.case(name, args.recipec) as recipec:
            check(report, name, recipec)
    report.finish()


if __name__ == "__main__":
    main()
