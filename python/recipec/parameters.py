"""Turns a dataclass into the JSON Schema of a manifest, and JSON into an instance of it."""

import copy
import dataclasses
import operator
from collections.abc import Mapping
from types import EllipsisType, NoneType, UnionType
from typing import Any, Literal, TypeVar, Union, cast, get_args, get_origin, get_type_hints

from .problems import Problem, stop_on_error
from .schema import Json

T = TypeVar("T")

_SCALARS = {bool: "boolean", int: "integer", float: "number", str: "string"}
_NAMES = {**_SCALARS, list: "array", NoneType: "null"}
_BOUNDS = {
    "minimum": ("at least", operator.ge),
    "maximum": ("at most", operator.le),
    "exclusiveMinimum": ("above", operator.gt),
    "exclusiveMaximum": ("below", operator.lt),
}


def parameter(
    default: T | EllipsisType,
    about: str,
    *,
    minimum: float | None = None,
    maximum: float | None = None,
    above: float | None = None,
    below: float | None = None,
) -> T:
    """A field with a description, and bounds for its numbers. A default of `...` requires it."""
    bounds = zip(_BOUNDS, (minimum, maximum, above, below), strict=True)
    metadata = {"about": about, "bounds": {key: at for key, at in bounds if at is not None}}
    if default is ...:
        return cast(T, dataclasses.field(metadata=metadata, kw_only=True))
    return dataclasses.field(default_factory=lambda: copy.copy(default), metadata=metadata)


def schema_of(parameters: type) -> Json:
    if not dataclasses.is_dataclass(parameters):
        raise TypeError(f"`{parameters.__name__}` holds parameters, and must be a @dataclass")
    hints, properties, required = get_type_hints(parameters), {}, []
    for field in dataclasses.fields(parameters):
        schema = _schema(hints[field.name], field.name, field.metadata.get("bounds", {}))
        if "about" in field.metadata:
            schema["description"] = field.metadata["about"]
        if field.default_factory is not dataclasses.MISSING:
            schema["default"] = field.default_factory()
        elif field.default is not dataclasses.MISSING:
            schema["default"] = field.default
        else:
            required.append(field.name)
        if "default" in schema:
            # The host sends only what the user set, so nothing else would check a default.
            _checked(schema["default"], schema, f"the default of `{field.name}`")
        properties[field.name] = schema
    return {"type": "object", "properties": properties, "required": required}


def _schema(hint: Any, name: str, bounds: Json) -> Json:
    origin, arguments = get_origin(hint), get_args(hint)
    if origin in (Union, UnionType) and len(arguments) == 2 and NoneType in arguments:
        schema = _schema(next(each for each in arguments if each is not NoneType), name, bounds)
        schema["type"] = [schema["type"], "null"]
        schema.get("enum", []).append(None)
        return schema
    if origin is Literal and all(isinstance(choice, str) for choice in arguments):
        return {"type": "string", "enum": list(arguments)}
    if origin is list and arguments:
        return {"type": "array", "items": _schema(arguments[0], name, bounds)}
    if hint in _SCALARS:
        return {"type": _SCALARS[hint], **bounds}
    raise TypeError(
        f"the parameter `{name}` has the type {hint}: use int, float, bool, str, "
        "a Literal of strings, or a list[...] or `... | None` of these"
    )


def load(parameters: type[T], schema: Json, values: Mapping[str, object]) -> T:
    """The host checks a recipe's parameters, but not a plugin's options or a test's values."""
    known, checked = schema["properties"], {}
    problems = [
        Problem("missing-key", f"`{name}` is required", at=name, hint="set it")
        for name in schema["required"]
        if name not in values
    ]
    for name, value in values.items():
        try:
            if name not in known:
                hint = f"the keys are {', '.join(known)}" if known else "leave it out"
                raise Problem("unknown-key", f"unknown key `{name}`", at=name, hint=hint)
            checked[name] = _checked(value, known[name], name)
        except Problem as problem:
            problems.append(problem)
    stop_on_error(problems)
    return parameters(**checked)


def _checked(value: Any, schema: Json, at: str) -> Any:
    types = schema["type"] if isinstance(schema["type"], list) else [schema["type"]]
    if type(value) is int and "number" in types:
        value = float(value)
    if _NAMES.get(type(value)) not in types:
        hint = f"its type is {' or '.join(types)}"
        raise Problem("wrong-type", f"{value!r} has the wrong type", at=at, hint=hint)
    if isinstance(value, list):
        return [_checked(item, schema["items"], f"{at}[{n}]") for n, item in enumerate(value)]
    if "enum" in schema and value not in schema["enum"]:
        raise Problem("invalid-value", f"{value!r} is not one of {schema['enum']}", at=at)
    for key, (relation, holds) in _BOUNDS.items():
        if key in schema and isinstance(value, int | float) and not holds(value, schema[key]):
            hint = f"use a number that is {relation} {schema[key]}"
            raise Problem("invalid-value", f"{value} is out of range", at=at, hint=hint)
    return value
