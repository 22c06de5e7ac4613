"""The decorators that make a function a recipe or a plugin."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any, Generic, ParamSpec, TypeVar, get_type_hints

from .context import Context
from .exchange import Description, Draft
from .parameters import load, schema_of
from .plain import to_json
from .problems import Problem
from .schema import Json

FORMAT = 1

Arguments = ParamSpec("Arguments")
Answer = TypeVar("Answer")


@dataclass(frozen=True)
class Input:
    """An input with a `default`: an `hf:ORG/REPO` that is bound if the user binds nothing."""

    summary: str
    default: str | None = None


class Component(Generic[Arguments, Answer]):
    """A function and its manifest. It can still be called, so that others can build on it."""

    def __init__(self, function: Callable[Arguments, Answer], manifest: Json) -> None:
        self.function = function
        self._parameters = _second_argument(function)
        schema = schema_of(self._parameters) if self._parameters else {"properties": {}}
        # Descriptions stay dictionaries, so no field of theirs is lost.
        fixed = {"format": FORMAT, "keeps_unknown_fields": True}
        self.manifest: Json = {**fixed, **manifest, "parameters": schema}

    def __call__(self, *arguments: Arguments.args, **named: Arguments.kwargs) -> Answer:
        return self.function(*arguments, **named)

    def answer(self, context: Context, values: Mapping[str, object]) -> str:
        """Call the function with `values` as its parameters, and return its answer as JSON."""
        function: Callable[..., object] = self.function
        if self._parameters:
            answer = function(context, load(self._parameters, self.manifest["parameters"], values))
        else:
            answer = function(context)
        if not isinstance(answer, dict):
            message = f"`{function.__name__}` returned {type(answer).__name__}, not a dictionary"
            hint = "return a Draft from a recipe, and a Description from a plugin"
            raise Problem("guest-failed", message, hint=hint)
        return to_json(answer)


class Recipe(Component[Arguments, Draft]):
    """What `@recipe` makes."""


class Plugin(Component[Arguments, Description]):
    """What `@plugin` makes."""


def recipe(
    *,
    name: str,
    summary: str,
    inputs: Mapping[str, str | Input] | None = None,
    plugins: Sequence[str] = (),
    extends: str | None = None,
) -> Callable[[Callable[Arguments, Draft]], Recipe[Arguments]]:
    """Mark `def build(context: RecipeContext, parameters: Parameters) -> Draft`.

    `Parameters` is a dataclass, whose fields are the `--set` keys; a recipe without any omits the
    argument. `inputs` describes what the user may bind, and `plugins` names those that it calls.
    `extends` takes over those of a built-in recipe, and its parameters, for `context.base`.
    """
    declared = [
        {"name": key, **(asdict(about) if isinstance(about, Input) else {"summary": about})}
        for key, about in (inputs or {}).items()
    ]
    manifest = {"name": name, "summary": summary, "inputs": declared, "plugins": list(plugins)}
    return lambda function: Recipe(function, {**manifest, "extends": extends})


def plugin(
    *, name: str, summary: str
) -> Callable[[Callable[Arguments, Description]], Plugin[Arguments]]:
    """Mark `def describe(context: PluginContext, options: Options) -> Description`.

    `Options` is a dataclass. Without that argument, `context.options` has them unchecked.
    """
    return lambda function: Plugin(function, {"name": name, "summary": summary})


def _second_argument(function: Callable[..., object]) -> type[Any] | None:
    names = list(inspect.signature(function).parameters)
    if len(names) == 1:
        return None
    hint = get_type_hints(function).get(names[1]) if len(names) == 2 else None
    if not isinstance(hint, type):
        raise TypeError(
            f"`{function.__name__}` must take a context, and at most one more argument, "
            "which is annotated with a dataclass"
        )
    return hint
