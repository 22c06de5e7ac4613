"""The `my-project` recipe."""

from dataclasses import dataclass

from recipec import Draft, Problem, RecipeContext, parameter, recipe
from recipec.schema import (
    Attention,
    Blocks,
    Data,
    Decoder,
    Mlp,
    Model,
    Norm,
    Optimizer,
    Train,
    rope,
    text,
)


@dataclass
class Parameters:
    layers: int = parameter(2, "The number of blocks.", minimum=1)
    heads: int = parameter(4, "Attention heads, each of which adds 16 to the width.", minimum=1)


@recipe(
    name="my-project",
    summary="A small byte-level decoder",
    inputs={"data": "Text to train on"},
    plugins=["bytes"],
)
def build(context: RecipeContext, parameters: Parameters) -> Draft:
    if not context.input("data"):
        hint = "add `--input data=FILE`"
        raise Problem("missing-input", "there is no text to train on", at="data", hint=hint)
    tokenizer = context.tokenizer("bytes")
    width = 16 * parameters.heads
    blocks = Blocks(
        layers=parameters.layers,
        width=width,
        norm=Norm(kind="rms", eps=1e-5),
        attention=Attention(heads=parameters.heads, kv_heads=parameters.heads, head_dim=16),
        mlp=Mlp(kind="gated", ffn=3 * width, activation="silu"),
    )
    decoder = Decoder(vocab_size=tokenizer.vocab_size, positions=rope(), blocks=blocks)
    return Draft(
        model=Model(decoder=decoder),
        data=Data(reader=text(tokenizer.id), train="data", seq_len=128),
        train=Train(steps=200),
        optimizer=Optimizer(lr=3e-3),
    )
