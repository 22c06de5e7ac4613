"""What a context needs of the host. `guest` and `testing` each provide it."""

from collections.abc import Iterator
from typing import Any, Literal, NamedTuple, Protocol

from .problems import Problem

RecordFormat = Literal["json", "lines", "csv"]


class Reply(NamedTuple):
    """JSON, problems, or both. Without JSON, one of the problems is an error."""

    value: str | None
    problems: list[Problem]


class Host(Protocol):
    """`source` is a source's id. A failure raises a `Problem`, except in `describe`."""

    def entries(self, source: str, path: str) -> list[str]: ...

    def size(self, source: str, path: str) -> int: ...

    def read(self, source: str, path: str) -> bytes: ...

    def records(self, source: str, path: str, format: RecordFormat) -> Iterator[Any]: ...

    def describe(self, plugin: str, request: str) -> Reply: ...
