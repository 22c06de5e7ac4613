"""The usual positions, readers and codecs, in short. `recipec.schema` exports them."""

from typing import Any, TypedDict, Unpack

Json = dict[str, Any]


def rope(base: float = 10_000.0, *, max_len: int | None = None) -> Json:
    """Rotary positions."""
    return {"kind": "rope", "base": base, "max_len": max_len}


def learned(max_len: int) -> Json:
    """A trained table of positions."""
    return {"kind": "learned", "max_len": max_len}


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


def pipeline(**stages: Json) -> Json:
    """The codec made of the stages of a `tokenizer.json`, such as `pre_tokenizer` and `model`."""
    return {"kind": "hugging_face", "pipeline": stages}
