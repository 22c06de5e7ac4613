"""Print the rates of a few large matrix products: PyTorch's, and on the CPU NumPy's.

On x86, those are MKL's and OpenBLAS's.
"""

import argparse
import json
import time
from collections.abc import Callable

import numpy
import torch

from pytorch_clock import clock

# Rows, inner length and columns.
SHAPES = [(1024, 768, 3072), (2048, 2048, 2048), (4096, 1024, 4096)]
# A GPU needs far larger products to be kept busy.
GPU_SCALE = 4
REPEATS = 2

Product = Callable[[torch.Tensor, torch.Tensor, torch.Tensor], object]
PRODUCTS: dict[str, Product] = {
    "PyTorch": lambda left, right, out: torch.mm(left, right, out=out),
    "NumPy": lambda left, right, out: numpy.matmul(left.numpy(), right.numpy(), out=out.numpy()),
}


def rates_of(
    product: Product, shape: list[int], device: torch.device, dtype: torch.dtype
) -> list[float]:
    rows, inner, columns = shape
    left, right, out = (
        torch.randn(size, device=device, dtype=dtype)
        for size in ((rows, inner), (inner, columns), (rows, columns))
    )
    seconds = []
    for layout in (right, right.T.contiguous().T) * REPEATS:
        start = clock(device)
        product(left, layout, out)
        seconds.append(clock(device) - start)
    return [2 * rows * inner * columns / each for each in seconds]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, required=True)
    parser.add_argument("--precision", choices=["f32", "bf16"], required=True)
    parser.add_argument("--threads", type=int, required=True)
    args = parser.parse_args()
    is_emulated = args.device.type == "cpu" and not torch.ops.mkldnn._is_mkldnn_bf16_supported()
    if args.precision == "bf16" and is_emulated:
        parser.error("PyTorch would take hours in bf16 on this processor; use --precision f32")
    torch.set_num_threads(args.threads)
    dtype = torch.bfloat16 if args.precision == "bf16" else torch.float32
    scale = GPU_SCALE if args.device.type == "cuda" else 1
    shapes = [[scale * side for side in shape] for shape in SHAPES]
    names = list(PRODUCTS) if (scale, dtype) == (1, torch.float32) else ["PyTorch"]
    rates = {}
    for name in names:
        rates[name] = [
            rate for shape in shapes for rate in rates_of(PRODUCTS[name], shape, args.device, dtype)
        ]
        # A library's threads spin for a while after their work.
        time.sleep(0.3)
    print(json.dumps(rates))


if __name__ == "__main__":
    main()
