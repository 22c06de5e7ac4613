"""A Llama-style decoder that sizes itself to its data.

recipec new sized-llama --lang python
cp python_recipe.py sized-llama/app.py && sized-llama/build.sh
recipec run sized-llama/sized-llama.wasm --input data=corpus.txt
"""

import math
from dataclasses import dataclass
from typing import Literal

from recipec import Draft, Problem, RecipeContext, Source, parameter, recipe
from recipec.schema import (
    Attention,
    Blocks,
    Data,
    Decoder,
    Mlp,
    Model,
    Norm,
    Optimizer,
    Schedule,
    Train,
    rope,
    text,
)

HEAD_DIM = 16
# A block has about this many weights for each square of its width.
BLOCK_WEIGHTS = 12
# A rough figure for English under a subword tokenizer.
BYTES_PER_TOKEN = 4


@dataclass
class Parameters:
    layers: int = parameter(2, "The number of blocks.", minimum=1, maximum=128)
    width: int | None = parameter(None, "The model's width; from the data unless set.", minimum=1)
    tokens_per_weight: float = parameter(20.0, "How much data a weight should get.", above=0)
    attention: Literal["grouped", "full"] = parameter(
        "grouped", "Whether pairs of heads share keys."
    )
    seq_len: int = parameter(128, "Tokens in one sample.", minimum=1)
    epochs: float = parameter(1.0, "Passes over the data.", above=0)


@recipe(
    name="sized-llama",
    summary="A Llama-style decoder that sizes itself to its data",
    inputs={
        "data": "Uncompressed text files, or folders of them",
        "tokenizer": "A Hugging Face tokenizer; bytes if unbound",
    },
    plugins=["bytes", "hf-tokenizer", "hf-model"],
)
def build(context: RecipeContext, parameters: Parameters) -> Draft:
    if not context.input("data"):
        hint = "add `--input data=FILE`"
        raise Problem("missing-input", "there is no text to train on", at="data", hint=hint)
    if sources := context.input("tokenizer"):
        tokenizer, bytes_per_token = context.tokenizer("hf-tokenizer", sources), BYTES_PER_TOKEN
    else:
        tokenizer, bytes_per_token = context.tokenizer("bytes"), 1

    width = parameters.width or fitting_width(context, parameters, bytes_per_token)
    if width % (2 * HEAD_DIM):
        message = f"a width of {width} is not a whole number of pairs of heads"
        hint = f"use a multiple of {2 * HEAD_DIM}"
        raise Problem("not-divisible", message, at="width", hint=hint)
    heads = width // HEAD_DIM
    kv_heads = heads // 2 if parameters.attention == "grouped" else heads
    blocks = Blocks(
        layers=parameters.layers,
        width=width,
        norm=Norm(kind="rms", eps=1e-5),
        attention=Attention(heads=heads, kv_heads=kv_heads, head_dim=HEAD_DIM),
        mlp=Mlp(kind="gated", ffn=3 * width, activation="silu"),
    )
    positions = rope(max_len=parameters.seq_len)
    model = Model(
        decoder=Decoder(vocab_size=tokenizer.vocab_size, positions=positions, blocks=blocks)
    )
    model["export"] = context.export("hf-model", model, tokenizer)

    schedule = Schedule(kind="cosine", warmup_ratio=0.05, min_lr_ratio=0.1)
    return Draft(
        model=model,
        data=Data(
            reader=text(tokenizer.id), train="data", seq_len=parameters.seq_len, split="95,5"
        ),
        train=Train(epochs=parameters.epochs, global_batch=16),
        # Wider models need smaller steps.
        optimizer=Optimizer(lr=min(0.3 / width, 5e-3), schedule=schedule),
    )


def fitting_width(context: RecipeContext, parameters: Parameters, bytes_per_token: int) -> int:
    tokens = sum(size(context, source) for source in context.input("data")) // bytes_per_token
    weights = tokens * parameters.epochs / parameters.tokens_per_weight
    exact = math.sqrt(weights / (BLOCK_WEIGHTS * parameters.layers))
    width = 2 * HEAD_DIM * max(1, round(exact / (2 * HEAD_DIM)))
    message = f"about {tokens:,} tokens suit a width of {width}"
    context.report(Problem("sized", message, hint="set `width` to choose another", severity="note"))
    return width


def size(context: RecipeContext, source: Source, path: str = "") -> int:
    """The bytes in a file, or in all the visible files under a folder."""
    if source.kind != "folder" or (path and not path.endswith("/")):
        return context.size(source, path)
    names = context.entries(source, path.rstrip("/"))
    return sum(size(context, source, path + name) for name in names if not name.startswith("."))
