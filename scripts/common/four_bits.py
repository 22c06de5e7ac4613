"""bitsandbytes' 4-bit weights, as its reference kernels make them."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from bitsandbytes import functional
from transformers import AutoModelForCausalLM, BitsAndBytesConfig, PreTrainedModel
from transformers.pytorch_utils import Conv1D

NESTED_NF4 = {"bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}


@contextmanager
def reproducibly() -> Iterator[None]:
    """Takes out the two things in which bitsandbytes differs from itself between devices.

    Its CPU kernel looks a scale's code up in a coarse table, where its default kernel takes the
    nearest. And the last bit of the scales' mean depends on the order of PyTorch's sum.
    """
    default = torch.library.get_kernel("bitsandbytes::quantize_blockwise", "XPU")
    keys = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)

    def nearest(scales: torch.Tensor, blocksize: int) -> tuple[torch.Tensor, Any]:
        code = functional.create_dynamic_map()
        codes, sizes = default.call_boxed(keys, scales, code, blocksize)
        return codes, functional.QuantState(
            sizes, blocksize=blocksize, code=code, dtype=scales.dtype
        )

    with (
        mock.patch.object(functional, "quantize_blockwise", nearest),
        mock.patch.object(torch.Tensor, "mean", lambda x: torch.mean(x.double()).float()),
    ):
        yield


def decoded(codes: torch.Tensor, state: Any) -> torch.Tensor:
    """As one row, since the CPU kernel wants rows of whole blocks."""
    flat = copy.copy(state)
    flat.shape, flat.dtype = torch.Size([1, state.shape.numel()]), torch.float32
    return functional.dequantize_4bit(codes, flat).reshape(state.shape)


def quantize_in_place(model: PreTrainedModel) -> None:
    """Each linear layer but the head, and each expert's matrices, get their 4-bit values."""
    for name, weight in model.named_parameters():
        module = model.get_submodule(name.rpartition(".")[0])
        is_linear = (
            isinstance(module, torch.nn.Linear) and module is not model.get_output_embeddings()
        )
        if ".experts." in name:
            parts = weight.data.view(
                -1, weight.shape[1] // (1 + ("gate_up" in name)), weight.shape[2]
            )
        elif weight.ndim == 2 and (is_linear or isinstance(module, Conv1D)):
            parts = (weight.data if is_linear else weight.data.T)[None]
        else:
            continue
        for part in parts:
            with reproducibly():
                stored = functional.quantize_4bit(
                    part.contiguous(), quant_type="nf4", compress_statistics=True
                )
            part[:] = decoded(*stored)


def save(source: Path, folder: Path, settings: dict[str, Any]) -> PreTrainedModel:
    """As transformers quantizes a model and saves it."""
    config = BitsAndBytesConfig(load_in_4bit=True, **settings)
    model = AutoModelForCausalLM.from_pretrained(
        source, quantization_config=config, dtype=torch.float32, device_map="cpu"
    )
    model.save_pretrained(folder)
    return model
