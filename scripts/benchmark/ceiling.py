"""Print the best rate that PyTorch reaches on a few large matrix products."""

import argparse
import json

import torch

from pytorch_clock import clock

# Rows, inner length and columns.
SHAPES = [(1024, 768, 3072), (2048, 2048, 2048), (4096, 1024, 4096)]
# A GPU needs far larger products to be kept busy.
GPU_SCALE = 4
REPEATS = 4


def best_rate(shape: list[int], device: torch.device, dtype: torch.dtype) -> float:
    rows, inner, columns = shape
    left, right, product = (
        torch.randn(size, device=device, dtype=dtype)
        for size in ((rows, inner), (inner, columns), (rows, columns))
    )
    seconds = []
    for layout in (right, right.T.contiguous().T) * REPEATS:
        start = clock(device)
        torch.mm(left, layout, out=product)
        seconds.append(clock(device) - start)
    return 2 * rows * inner * columns / min(seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, required=True)
    parser.add_argument("--precision", choices=["f32", "bf16"], required=True)
    parser.add_argument("--threads", type=int, required=True)
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    dtype = torch.bfloat16 if args.precision == "bf16" else torch.float32
    scale = GPU_SCALE if args.device.type == "cuda" else 1
    rates = [best_rate([scale * side for side in shape], args.device, dtype) for shape in SHAPES]
    print(json.dumps({"flops_per_s": max(rates)}))


if __name__ == "__main__":
    main()
