"""The parts of a plan, as typed dictionaries.

They check nothing when they run, and have no defaults of their own: the host validates the draft
and fills in what is absent. `recipec schema` describes every field. Where a type is `Json`, write
a plain dictionary.
"""

from typing import Any, Literal, Required, TypedDict, Unpack

Json = dict[str, Any]


class Norm(TypedDict, total=False):
    kind: Required[Literal["layer", "rms"]]
    eps: Required[float]
    bias: bool


class Attention(TypedDict, total=False):
    heads: Required[int]
    kv_heads: Required[int]
    head_dim: Required[int]
    qkv_bias: bool
    output_bias: bool
    window: int | None
    scale: float | None
    dropout: float


class Experts(TypedDict, total=False):
    count: Required[int]
    top_k: Required[int]
    renormalize: bool
    balance: float


class Mlp(TypedDict, total=False):
    kind: Required[Literal["plain", "gated"]]
    ffn: Required[int]
    activation: Required[Literal["gelu", "gelu_tanh", "quick_gelu", "relu", "silu"]]
    bias: bool
    dropout: float
    experts: Experts | None


class Blocks(TypedDict, total=False):
    layers: Required[int]
    width: Required[int]
    norm: Required[Norm]
    attention: Required[Attention]
    mlp: Required[Mlp]
    residual_dropout: float
    output_dropout: float


def rope(base: float = 10_000.0, *, max_len: int | None = None) -> Json:
    """Rotary positions."""
    return {"kind": "rope", "base": base, "max_len": max_len}


def learned(max_len: int) -> Json:
    """A trained table of positions."""
    return {"kind": "learned", "max_len": max_len}


class Decoder(TypedDict, total=False):
    vocab_size: Required[int]
    positions: Required[Json]
    blocks: Required[Blocks]
    added_rows: int
    input_only_rows: int
    padding_id: int | None
    embedding_dropout: float
    tied_head: bool
    head_scale: float | None
    init_std: float
    family: str | None


class Lora(TypedDict, total=False):
    rank: Required[int]
    alpha: Required[float]
    targets: Required[list[str]]
    modules_to_save: list[str]


class Model(TypedDict, total=False):
    decoder: Required[Decoder]
    vision: Json | None
    connector: Json | None
    encoder: Json | None
    lora: Lora | None
    pretrained: list[Json]
    frozen: list[str]
    export: Json | None


def text(tokenizer: str) -> Json:
    """The reader of documents, which are joined and cut into windows. It takes a tokenizer's id."""
    return {"kind": "text", "tokenizer": tokenizer}


class ChatOptions(TypedDict, total=False):
    template: str | None
    end_of_turn: str | None
    packing: bool
    processor: str | None
    images: str | None
    caption_prompt: str


def conversations(tokenizer: str, **options: Unpack[ChatOptions]) -> Json:
    """The reader of chats, of which only the answers are supervised."""
    return {"kind": "conversations", "tokenizer": tokenizer, **options}


class Data(TypedDict, total=False):
    reader: Required[Json]
    train: Required[str]
    seq_len: Required[int]
    validation: str | None
    test: str | None
    split: str
    weights: list[float] | None
    fields: Json
    encoding: str
    delimiter: str | None
    allow_overlap: bool
    on_bad_sample: Literal["error", "skip"]


class Train(TypedDict, total=False):
    steps: int | None
    epochs: float | None
    global_batch: int
    micro_batch: int
    rampup: Json | None
    seed: int
    precision: Literal["auto", "f32", "bf16"]
    label_smoothing: float
    recompute: bool


class Schedule(TypedDict, total=False):
    kind: Literal["constant", "cosine", "linear", "inverse_sqrt"]
    warmup_steps: int | None
    warmup_ratio: float | None
    constant_steps: int
    min_lr: float | None
    min_lr_ratio: float | None


class Optimizer(TypedDict, total=False):
    lr: float
    betas: tuple[float, float]
    eps: float
    weight_decay: float
    clip: float | None
    groups: list[Json]
    schedule: Schedule


class Eval(TypedDict, total=False):
    every: int | None
    max_samples: int | None
    answers: int
    patience: int | None


class Checkpoint(TypedDict, total=False):
    every: int | None
    every_minutes: float | None
    keep: int | None
    keep_best: bool


class SpecialTokens(TypedDict, total=False):
    bos: int | None
    eos: int | None
    pad: int | None
    unk: int | None


class AddedToken(TypedDict, total=False):
    id: Required[int]
    content: Required[str]
    special: bool
    single_word: bool
    lstrip: bool
    rstrip: bool
    normalized: bool


def pipeline(**stages: Json) -> Json:
    """The codec made of the stages of a `tokenizer.json`, such as `pre_tokenizer` and `model`."""
    return {"kind": "hugging_face", "pipeline": stages}


class Tokenizer(TypedDict, total=False):
    vocab_size: Required[int]
    codec: Required[Json]
    special: SpecialTokens
    add_bos: bool
    added_tokens: list[AddedToken]
    chat_template: str | None
