"""Writes JSON, and names the place of whatever is not plain data."""

import json
import math
from collections.abc import Iterator

from .problems import Problem, stop_on_error

_HINT = 'use only dicts, lists, strings, numbers, booleans and None: "silu", not a function'


def to_json(value: object, at: str = "") -> str:
    stop_on_error(list(_faults(value, at, ())))
    return json.dumps(value)


def _faults(value: object, at: str, within: tuple[int, ...]) -> Iterator[Problem]:
    if id(value) in within:
        yield Problem("invalid-value", "this value contains itself", at=at, hint="use a copy")
    elif isinstance(value, dict):
        for key, item in value.items():
            if isinstance(key, str):
                yield from _faults(item, f"{at}.{key}" if at else key, (*within, id(value)))
            else:
                message = f"a key is {_described(key)}"
                yield Problem("wrong-type", message, at=at, hint="use strings as keys")
    elif isinstance(value, list | tuple):
        for index, item in enumerate(value):
            yield from _faults(item, f"{at}[{index}]", (*within, id(value)))
    elif isinstance(value, float) and not math.isfinite(value):
        yield Problem("invalid-value", f"{value} is not a finite number", at=at, hint="use one")
    elif not isinstance(value, str | int | float | None):
        yield Problem("wrong-type", f"{_described(value)} is not plain data", at=at, hint=_HINT)


def _described(value: object) -> str:
    # Not `repr`, which shows addresses and may be huge.
    if callable(value) and hasattr(value, "__name__"):
        return f"the {'class' if isinstance(value, type) else 'function'} `{value.__name__}`"
    return f"an object of type `{type(value).__name__}`"
