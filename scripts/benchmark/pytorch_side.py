"""Train one workload with PyTorch and transformers, and write OUT/metrics.jsonl."""

import argparse
import json
import sys
from dataclasses import replace
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "common"))

from pytorch_batches import UNSUPERVISED, build_loader
from pytorch_clock import clock
from pytorch_models import build_model
from workloads import BETAS, CLIP, LEARNING_RATE, WEIGHT_DECAY, WORKS, Work


def build_optimizer(trained: list[torch.nn.Parameter]) -> torch.optim.AdamW:
    groups = [
        {"params": [p for p in trained if p.dim() > 1], "weight_decay": WEIGHT_DECAY},
        {"params": [p for p in trained if p.dim() == 1], "weight_decay": 0.0},
    ]
    return torch.optim.AdamW(groups, lr=LEARNING_RATE, betas=BETAS, fused=True)


def loss_of(
    model: torch.nn.Module, inputs: dict[str, torch.Tensor], labels: torch.Tensor
) -> torch.Tensor:
    # In a function of its own, so that the logits are freed before the backward pass, and so that
    # the compiler can fuse the loss with the head.
    head = {"logits_to_keep": labels.shape[1]} if "pixel_values" in inputs else {}
    outputs = model(**inputs, **head, use_cache=False)
    loss = torch.nn.functional.cross_entropy(
        outputs.logits.flatten(0, 1), labels.flatten(), ignore_index=UNSUPERVISED
    )
    balance = getattr(outputs, "aux_loss", None)
    return loss if balance is None else loss + model.config.router_aux_loss_coef * balance


def train(
    work: Work, folder: Path, out: Path, device: torch.device, *, bf16: bool, compiled: bool
) -> None:
    torch.manual_seed(0)
    model, load = build_model(work, folder).to(device).train(), build_loader(work, folder)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    print(json.dumps({"trained_parameters": sum(parameter.numel() for parameter in trained)}))
    optimizer = build_optimizer(trained)
    forward = torch.compile(loss_of) if compiled else loss_of

    out.mkdir(parents=True, exist_ok=True)
    with (out / "metrics.jsonl").open("w") as metrics:
        for step in range(1, work.steps + 1):
            start = clock(device)
            batch = load()
            inputs = {name: tensor.to(device) for name, tensor in batch.inputs.items()}
            with torch.autocast(device.type, torch.bfloat16, enabled=bf16):
                loss = forward(model, inputs, batch.labels.to(device))
            loss.backward()
            torch.nn.utils.clip_grad_norm_(trained, CLIP)
            optimizer.step()
            optimizer.zero_grad()
            speed = batch.tokens / (clock(device) - start)
            tokens = step * batch.tokens
            line = {"step": step, "loss": loss.item(), "tokens": tokens, "tokens_per_s": speed}
            print(json.dumps(line), file=metrics, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", choices=WORKS, required=True)
    parser.add_argument("--steps", type=int, required=True)
    parser.add_argument("--inputs", type=Path, required=True, help="the folder of the work's files")
    parser.add_argument("--device", type=torch.device, required=True)
    parser.add_argument("--precision", choices=["f32", "bf16"], required=True)
    parser.add_argument("--mode", choices=["eager", "compiled"], required=True)
    parser.add_argument("--threads", type=int, required=True)
    parser.add_argument("--out", type=Path, required=True)
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    if args.device.type == "cuda":
        torch.cuda.set_device(args.device)
    work = replace(WORKS[args.work], steps=args.steps)
    bf16, compiled = args.precision == "bf16", args.mode == "compiled"
    train(work, args.inputs, args.out, args.device, bf16=bf16, compiled=compiled)


if __name__ == "__main__":
    main()
