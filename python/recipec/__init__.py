"""Write recipec recipes and plugins in Python.

A recipe is a function from a context and its parameters to a `Draft`, marked with `@recipe`. A
plugin is a function from a context and its options to a `Description`, marked with `@plugin`.
`recipec.schema` has the parts of both, `recipec.graph` writes layers, and `recipec.testing` runs
recipes and plugins natively.
"""

from .components import Input, Plugin, Recipe, plugin, recipe
from .context import PluginContext, RecipeContext
from .exchange import Description, Draft, ModelParts, ProcessorHandle, Source, TokenizerHandle
from .parameters import parameter
from .problems import Problem

__all__ = [
    "Description",
    "Draft",
    "Input",
    "ModelParts",
    "Plugin",
    "PluginContext",
    "Problem",
    "ProcessorHandle",
    "Recipe",
    "RecipeContext",
    "Source",
    "TokenizerHandle",
    "parameter",
    "plugin",
    "recipe",
]
