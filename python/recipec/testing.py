"""Runs a recipe or plugin natively, against files in memory.

It does not validate a draft or a description: `recipec build` does.
"""

import csv
import io
import json
from collections.abc import Iterator, Mapping
from dataclasses import asdict
from typing import Any, cast

from .components import Component, Plugin, Recipe
from .context import BASE, Context, PluginContext, RecipeContext
from .exchange import Description, Draft, Source
from .host import RecordFormat, Reply
from .problems import Problem, stop_on_error
from .schema import Json

_BYTES = {"tokenizer": {"id": "tokenizer-1", "vocab_size": 257, "special": {"eos": 256}}}


class FakeHost:
    """Bind inputs with `file` and `folder`, then call `build` or `run_plugin`.

    An error raises its `Problem`, and any other exception passes through.
    """

    def __init__(self) -> None:
        # What each plugin gives a recipe: any of `tokenizer`, `processor`, `model` and `export`.
        self.answers: dict[str, Json] = {"bytes": _BYTES, "hf-model": {}}
        # What `context.base` gives a recipe that extends a built-in one.
        self.base: Draft | None = None
        # What `run_plugin` gives a plugin as its `context.source_configs`.
        self.source_configs: list[Json] = []
        # What the last call reported.
        self.problems: list[Problem] = []
        self._sources: list[Source] = []
        self._files: dict[str, dict[str, bytes]] = {}
        self._declared: list[str] = []

    def file(self, input: str, name: str, content: str | bytes) -> Source:
        return self._bind(input, "file", name, {"": content})

    def folder(self, input: str, files: Mapping[str, str | bytes]) -> Source:
        """`files` has the content of each path."""
        return self._bind(input, "folder", "", files)

    def build(self, recipe: Recipe[...], /, **parameters: object) -> Draft:
        inputs: dict[str, list[Json]] = {}
        for source in self._sources:
            declared = (input["name"] for input in recipe.manifest["inputs"])
            if source.input not in declared and not recipe.manifest["extends"]:
                raise Problem("unknown-key", f"the recipe has no input `{source.input}`")
            inputs.setdefault(source.input, []).append(asdict(source))
        self._declared = recipe.manifest["plugins"]
        return cast(Draft, self._call(recipe, RecipeContext(self, {"inputs": inputs}), parameters))

    def run_plugin(self, plugin: Plugin[...], /, **options: object) -> Description:
        """The plugin is given every bound source."""
        sources = list(map(asdict, self._sources))
        request = {"sources": sources, "options": options, "source_configs": self.source_configs}
        return cast(Description, self._call(plugin, PluginContext(self, request), options))

    def _call(self, component: Component[..., Any], context: Context, values: Json) -> object:
        self.problems = context.problems
        answer = component.answer(context, values)
        stop_on_error(self.problems)
        return json.loads(answer)

    def _bind(self, input: str, kind: str, name: str, files: Mapping[str, str | bytes]) -> Source:
        source = Source(f"{input}/{len(self._sources)}", kind, input, name)
        self._sources.append(source)
        self._files[source.id] = {
            path: content.encode() if isinstance(content, str) else content
            for path, content in files.items()
        }
        return source

    def entries(self, source: str, path: str) -> list[str]:
        prefix = path.rstrip("/") + "/" if path else ""
        inside = (name[len(prefix) :] for name in self._files[source] if name.startswith(prefix))
        return sorted({"".join(name.partition("/")[:2]) for name in inside if name})

    def size(self, source: str, path: str) -> int:
        return len(self.read(source, path))

    def read(self, source: str, path: str) -> bytes:
        if path not in self._files[source]:
            raise Problem("missing-input", f"`{source}` has no file `{path}`")
        return self._files[source][path]

    def records(self, source: str, path: str, format: RecordFormat) -> Iterator[Any]:
        text = self.read(source, path).decode("utf-8-sig")
        if format == "csv":
            rows = list(csv.reader(io.StringIO(text)))
            return (row for row in rows if len(row) == len(rows[0]))
        lines = (line.rstrip("\r\n") for line in io.StringIO(text))
        if format == "lines":
            return lines
        if text.lstrip().startswith("["):
            return iter(list(json.loads(text)))
        return (json.loads(line) for line in lines if line.strip())

    def describe(self, plugin: str, request: str) -> Reply:
        if plugin == BASE and self.base:
            return Reply(json.dumps(self.base), [])
        if plugin == BASE:
            problem = Problem("unknown-component", "`FakeHost.base` has no draft")
        elif plugin not in self._declared:
            problem = Problem("access-denied", f"`plugins` does not list `{plugin}`")
        elif plugin not in self.answers:
            problem = Problem("unknown-component", f"`FakeHost.answers` has no `{plugin}`")
        else:
            return Reply(json.dumps(self.answers[plugin]), [])
        return Reply(None, [problem])
