"""Train one workload with PyTorch and transformers, and write OUT/metrics.jsonl."""

import argparse
import json
import sys
import time
from pathlib import Path

import torch
from transformers import AttentionInterface, GPT2Config, GPT2LMHeadModel
from transformers.integrations.sdpa_attention import sdpa_attention_forward

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "common"))

import indexed_dataset
from workloads import WORKS, Work


def build_model(work: Work) -> torch.nn.Module:
    # Under torch.compile, `sdpa` gets a mask tensor, which rules out flash attention. The same
    # function under another name gets none, and passes `is_causal`, as it does eagerly.
    AttentionInterface.register("causal", sdpa_attention_forward)
    config = GPT2Config(
        vocab_size=work.vocabulary,
        n_layer=work.layers,
        n_embd=work.width,
        n_head=work.heads,
        n_inner=work.ffn,
        n_positions=work.seq_len,
        # The same function as the default `gelu_new`, but one kernel instead of a chain of them.
        activation_function="gelu_pytorch_tanh",
        embd_pdrop=0.0,
        attn_pdrop=0.0,
        resid_pdrop=0.0,
        bos_token_id=None,
        eos_token_id=None,
        use_cache=False,
        attn_implementation="causal",
    )
    return GPT2LMHeadModel(config).train()


def build_optimizer(model: torch.nn.Module) -> torch.optim.AdamW:
    groups = [
        {"params": [p for p in model.parameters() if p.dim() == 2], "weight_decay": 0.1},
        {"params": [p for p in model.parameters() if p.dim() != 2], "weight_decay": 0.0},
    ]
    return torch.optim.AdamW(groups, lr=3e-4, betas=(0.9, 0.95), fused=True)


def loss_of(model: torch.nn.Module, batch: torch.Tensor) -> torch.Tensor:
    # In a function of its own, so that the logits are freed before the backward pass, and so that
    # the compiler can fuse the loss with the head.
    logits = model(batch[:, :-1]).logits
    return torch.nn.functional.cross_entropy(logits.flatten(0, 1), batch[:, 1:].flatten())


def clock(device: torch.device) -> float:
    """The time, once the device has done all that it was given."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()


def train(
    work: Work, data: Path, out: Path, device: torch.device, *, bf16: bool, compiled: bool
) -> None:
    torch.manual_seed(0)
    model = build_model(work).to(device)
    optimizer = build_optimizer(model)
    forward = torch.compile(loss_of) if compiled else loss_of
    # `read` checks the pair; the steps then take their rows from a memory map, as Megatron does.
    count = len(indexed_dataset.read(data))
    dtype = torch.uint16 if Path(f"{data}.bin").stat().st_size == 2 * count else torch.int32
    tokens = torch.from_file(f"{data}.bin", size=count, dtype=dtype)
    windows = tokens.unfold(0, work.seq_len + 1, work.seq_len)
    order = torch.randperm(len(windows))[: work.steps * work.batch].view(work.steps, work.batch)

    out.mkdir(parents=True, exist_ok=True)
    with (out / "metrics.jsonl").open("w") as metrics:
        for step, rows in enumerate(order.tolist(), start=1):
            start = clock(device)
            batch = torch.stack([windows[row].long() for row in rows]).to(device)
            with torch.autocast(device.type, torch.bfloat16, enabled=bf16):
                loss = forward(model, batch)
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            speed = work.batch * work.seq_len / (clock(device) - start)
            line = {"step": step, "loss": loss.item(), "tokens_per_s": speed}
            print(json.dumps(line), file=metrics, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", choices=WORKS, required=True)
    parser.add_argument("--data", type=Path, required=True, help="a Megatron prefix")
    parser.add_argument("--device", type=torch.device, required=True)
    parser.add_argument("--precision", choices=["f32", "bf16"], required=True)
    parser.add_argument("--mode", choices=["eager", "compiled"], required=True)
    parser.add_argument("--threads", type=int, required=True)
    parser.add_argument("--out", type=Path, required=True)
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    if args.device.type == "cuda":
        torch.cuda.set_device(args.device)
    bf16, compiled = args.precision == "bf16", args.mode == "compiled"
    train(WORKS[args.work], args.data, args.out, args.device, bf16=bf16, compiled=compiled)


if __name__ == "__main__":
    main()
