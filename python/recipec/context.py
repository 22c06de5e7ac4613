"""What a recipe or plugin is given."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from typing import Any, cast

from .exchange import Draft, ModelParts, ProcessorHandle, Source, TokenizerHandle
from .host import Host, RecordFormat
from .plain import to_json
from .problems import Problem, stop_on_error
from .schema import Json, Model

# What the host calls the recipe that this one extends.
BASE = "(base)"


class Context:
    """Reads bound sources, in which the path "" is the source itself."""

    def __init__(self, host: Host) -> None:
        self._host = host
        self.problems: list[Problem] = []

    def report(self, problem: Problem) -> None:
        """Carry on, so that the user sees all problems at once. An error still fails the build."""
        self.problems.append(problem)

    def entries(self, source: Source, path: str = "") -> list[str]:
        """The sorted names in a folder. Those of folders end in `/`."""
        return self._host.entries(source.id, path)

    def size(self, source: Source, path: str = "") -> int:
        """A file's size in bytes."""
        return self._host.size(source.id, path)

    def read(self, source: Source, path: str = "") -> bytes:
        """A whole file."""
        return self._host.read(source.id, path)

    def records(
        self, source: Source, path: str = "", *, format: RecordFormat = "json"
    ) -> Iterator[Any]:
        """Stream a file through the host's own reader.

        `json` gives dictionaries, `lines` strings, and `csv` lists of strings, the header first.
        """
        return self._host.records(source.id, path, format)

    def read_object(self, source: Source, name: str) -> Json | None:
        """The JSON object in a file of a folder, or None if there is no such file."""
        if source.kind != "folder" or name not in self.entries(source):
            return None
        at, hint = f"{source.input}: {name}", "copy the file again, as UTF-8"
        try:
            value = json.loads(self.read(source, name).decode().removeprefix("\ufeff"))
        except ValueError as error:
            raise Problem("invalid-json", f"not JSON: {error}", at=at, hint=hint) from error
        if not isinstance(value, dict):
            raise Problem("invalid-json", "not a JSON object", at=at, hint=hint)
        return value


class PluginContext(Context):
    """A plugin's view of one request."""

    def __init__(self, host: Host, request: Json) -> None:
        super().__init__(host)
        # The only sources that the plugin may read.
        self.sources = [Source.of(source) for source in request.get("sources", [])]
        self.options: Json = request.get("options", {})
        # When asked for an export: the `config` that each of the model's sources came with.
        self.source_configs: list[Json] = request.get("source_configs", [])


class RecipeContext(Context):
    """A recipe's view of the build. It may call the plugins that `@recipe` lists."""

    def __init__(self, host: Host, request: Json) -> None:
        super().__init__(host)
        self._inputs: dict[str, list[Json]] = request.get("inputs", {})

    def input(self, name: str) -> list[Source]:
        """The sources that the user bound to an input; none if it is unbound."""
        return [Source.of(source) for source in self._inputs.get(name, [])]

    def bound(self, name: str) -> str | None:
        """The input's name, if it is bound."""
        return name if name in self._inputs else None

    def base(self, **defaults: object) -> Draft:
        """The draft of the built-in recipe that `extends` names.

        `defaults` are values for its parameters, over which the user's `--set` wins.
        """
        return cast(Draft, self._describe(BASE, (), defaults))

    def tokenizer(
        self,
        plugin: str,
        sources: Sequence[Source] = (),
        *,
        options: Mapping[str, object] | None = None,
        add_tokens: Sequence[str] = (),
        add_ends: bool = False,
    ) -> TokenizerHandle:
        """Have a plugin describe a tokenizer.

        The host adds the special tokens in `add_tokens`, and with `add_ends` a start token and an
        end token, where the tokenizer lacks them.
        """
        handles = self._describe(plugin, sources, options, add_tokens=add_tokens, add_ends=add_ends)
        return TokenizerHandle.of(_part(handles, "tokenizer", sources))

    def processor(
        self,
        plugin: str,
        sources: Sequence[Source] = (),
        *,
        options: Mapping[str, object] | None = None,
    ) -> ProcessorHandle:
        """Have a plugin describe an image processor."""
        handles = self._describe(plugin, sources, options)
        return ProcessorHandle.of(_part(handles, "processor", sources))

    def model(self, plugin: str, sources: Sequence[Source]) -> ModelParts:
        """Have a plugin describe a stored model. The parts that it lacks have no key."""
        parts = _part(self._describe(plugin, sources, None), "model", sources)
        return cast(ModelParts, {name: part for name, part in parts.items() if part is not None})

    def export(
        self,
        plugin: str,
        model: Model,
        tokenizer: TokenizerHandle,
        processor: ProcessorHandle | None = None,
    ) -> Json | None:
        """Ask a plugin how to export a finished model. None if it knows no such architecture."""
        # A live object is named by its place in the draft, not in this request.
        to_json(model, "model")
        options = {
            "export": model,
            "tokenizer": asdict(tokenizer),
            "processor": processor and asdict(processor),
        }
        return self._describe(plugin, (), options).get("export")

    def _describe(
        self,
        plugin: str,
        sources: Sequence[Source],
        options: Mapping[str, object] | None,
        **rest: object,
    ) -> Json:
        request = {"sources": list(map(asdict, sources)), "options": dict(options or {}), **rest}
        value, problems = self._host.describe(plugin, to_json(request))
        if value is None:
            stop_on_error(problems)
        self.problems += problems
        return cast(Json, json.loads(value or "{}"))


def _part(handles: Json, name: str, sources: Sequence[Source]) -> Json:
    if handles.get(name) is None:
        at, hint = sources[0].input if sources else None, "bind a model that has one"
        raise Problem("unsupported-input", f"this input has no {name}", at=at, hint=hint)
    return cast(Json, handles[name])
