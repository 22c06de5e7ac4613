"""The module that componentize-py is given. It joins `app.py` to the generated bindings.

It is imported once, while the component is built. Each call then starts from that state.
"""

import importlib
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from componentize_py_types import Err
from wit_world import exports
from wit_world.imports import inputs, types

from .components import Component, Plugin, Recipe
from .context import Context, PluginContext, RecipeContext
from .host import RecordFormat, Reply
from .problems import Problem
from .schema import Json
from .tracebacks import Sources

_READ_BYTES = 1 << 20
_RECORDS_AT_ONCE = 4096

_is_recipe = hasattr(exports, "Builder")
_plugins: Any = importlib.import_module("wit_world.imports.plugins") if _is_recipe else None
_app = importlib.import_module("app")
_sources = Sources(Path(_app.__file__ or "").parent)


def _find(kind: type[Component[..., Any]]) -> Component[..., Any]:
    found = {each for each in vars(_app).values() if isinstance(each, kind)}
    # One that is only imported may be what the app's own builds on.
    found = {each for each in found if each.function.__module__ == _app.__name__} or found
    if len(found) != 1:
        name = kind.__name__.lower()
        raise TypeError(f"app.py must mark one function with @{name}, and it marks {len(found)}")
    return found.pop()


_component = _find(Recipe if _is_recipe else Plugin)


def _lift(raw: Any) -> Problem:
    severity = raw.severity.name.lower()
    return Problem(raw.code, raw.message, at=raw.at, hint=raw.hint, severity=severity)


def _lower(problem: Problem) -> Any:
    def text(value: object) -> str:
        # Anything but valid text would trap at the boundary, and lose the message.
        return str(value).encode(errors="backslashreplace").decode()

    severity = types.Severity.__members__.get(text(problem.severity).upper(), types.Severity.ERROR)
    at, hint = (text(part) if part else None for part in (problem.at, problem.hint))
    return types.Problem(severity, text(problem.code), text(problem.message), at, hint)


@contextmanager
def _refusals() -> Iterator[None]:
    try:
        yield
    except Err as error:
        raise _lift(error.value) from None


class _Host:
    def entries(self, source: str, path: str) -> list[str]:
        with _refusals():
            return list(inputs.entries(source, path))

    def size(self, source: str, path: str) -> int:
        with _refusals(), inputs.open(source, path) as file:
            return int(file.size())

    def read(self, source: str, path: str) -> bytes:
        with _refusals(), inputs.open(source, path) as file:
            return b"".join(file.read(at, _READ_BYTES) for at in range(0, file.size(), _READ_BYTES))

    def records(self, source: str, path: str, format: RecordFormat) -> Iterator[Any]:
        options = json.dumps({"format": format})
        with _refusals(), inputs.open_records(source, path, options) as records:
            while (batch := records.next(_RECORDS_AT_ONCE)) is not None:
                yield from json.loads(batch)

    def describe(self, plugin: str, request: str) -> Reply:
        reply = _plugins.describe(plugin, request)
        return Reply(reply.value, [_lift(problem) for problem in reply.problems])


def _reply(context: Context, values: Json) -> Any:
    value = None
    try:
        value = _component.answer(context, values)
    except Problem as problem:
        problem.severity = "error"
        context.problems += [problem, *problem.others]
    except BaseException as error:
        context.report(_sources.problem(error))
    return types.Reply(value, [_lower(problem) for problem in context.problems])


class Builder:
    def manifest(self) -> str:
        return json.dumps(_component.manifest)

    def build(self, request: str) -> Any:
        parsed = json.loads(request)
        return _reply(RecipeContext(_Host(), parsed), parsed.get("parameters", {}))


class Describer:
    def manifest(self) -> str:
        return json.dumps(_component.manifest)

    def describe(self, request: str) -> Any:
        context = PluginContext(_Host(), json.loads(request))
        return _reply(context, context.options)
