"""What passes between the host and a recipe or plugin."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any, Required, Self, TypedDict

from .schema import (
    Checkpoint,
    Connector,
    Data,
    Decoder,
    Encoder,
    Eval,
    Export,
    Json,
    Model,
    Objective,
    Optimizer,
    Parallel,
    Pretrained,
    Processor,
    SpecialTokens,
    TensorRule,
    Tokenizer,
    Train,
    Vision,
)


@dataclass(frozen=True)
class _FromHost:
    @classmethod
    def of(cls, value: Mapping[str, Any]) -> Self:
        """Skips the keys that later releases add."""
        return cls(**{each.name: value[each.name] for each in fields(cls) if each.name in value})


@dataclass(frozen=True)
class Source(_FromHost):
    """One thing that the user bound to an input. Its path stays with the host."""

    id: str
    # `file`, `folder` (a hub repository too), `megatron` or `run`.
    kind: str
    input: str = ""
    # A file's name; empty for other kinds.
    name: str = ""


@dataclass(frozen=True)
class TokenizerHandle(_FromHost):
    """A tokenizer's id in the plan, and the facts that a recipe needs."""

    id: str
    vocab_size: int
    special: SpecialTokens = field(default_factory=lambda: SpecialTokens())
    # The ids of the tokens that `add_tokens` named.
    added: dict[str, int] = field(default_factory=dict)
    has_chat_template: bool = False
    # For a table: the tokens of one row, and the rows that it was fitted to.
    row_len: int | None = None
    rows: int | None = None
    # Equal where two tokenizers give each id the same text.
    vocabulary: str = ""
    # Its chat template, and the special tokens that this names.
    chat_template: str | None = None
    template_tokens: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class ProcessorHandle(_FromHost):
    """An image processor's id in the plan, and the facts that a recipe needs."""

    id: str
    # The token that stands for a picture.
    token: str
    config: Json = field(default_factory=dict)
    orientation: str | None = None
    deep_gray: str | None = None


class ModelParts(TypedDict, total=False):
    """The parts that a stored model has, for a recipe to join and edit."""

    vision: Vision | Json
    connector: Connector | Json
    encoder: Encoder | Json
    decoder: Decoder
    pretrained: Pretrained | Json
    starts: Json
    # Other names for parameters. The host takes each rule whose tensor the files hold.
    other_layouts: list[TensorRule]
    # The host keeps it, and gives it back in `source_configs` with a request for an export.
    config: Json
    export: Export | Json


class InlineFile(TypedDict):
    name: str
    text: str


class Draft(TypedDict, total=False):
    """A recipe's answer: a plan without what only the host may write."""

    model: Required[Model]
    data: Required[Data]
    objective: Objective
    train: Train
    optimizer: Optimizer
    parallel: Parallel | Json
    eval: Eval
    checkpoint: Checkpoint
    # Small generated files for inputs that the user left unbound.
    inline: dict[str, list[InlineFile]]
    # Data made of a bound input, to be read in its place. The host saves it beside the plan.
    derived: dict[str, list[InlineFile]]


class Description(TypedDict, total=False):
    """A plugin's answer."""

    tokenizer: Tokenizer
    # Keys of `tokenizer_config.json` that the tokenizer's class implies. An export states them.
    tokenizer_defaults: Json
    processor: Processor | Json
    model: ModelParts
    export: Export | Json | None
