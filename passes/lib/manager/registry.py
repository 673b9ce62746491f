"""The passes by name."""

from __future__ import annotations

import functools
import importlib.metadata
import inspect
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, TypeVar

_Function = TypeVar("_Function", bound=Callable[..., None])

ENTRY_POINT_GROUP = "hlopass.passes"
# In a pipeline, this name stands for all the default passes.
DEFAULT = "default"


@dataclass(frozen=True)
class Pass:
    name: str
    function: Callable[..., None]
    needs: frozenset[str]

    @property
    def documentation(self) -> str:
        return inspect.getdoc(self.function) or ""

    @property
    def summary(self) -> str:
        return self.documentation.partition("\n")[0]

    @property
    def is_plugin(self) -> bool:
        return not self.function.__module__.startswith("hlopass.")

    @property
    def defaults(self) -> dict[str, Any]:
        """The default of each option, by its parameter's name."""
        return {parameter.name: parameter.default for parameter in _options_of(self.function)}

    @property
    def option_types(self) -> dict[str, Any]:
        """The type of each option: its annotation, or else the type of its default."""
        namespace = inspect.unwrap(self.function).__globals__
        types = {}
        for parameter in _options_of(self.function):
            annotation = parameter.annotation
            if annotation is parameter.empty:
                annotation = str if parameter.default is None else type(parameter.default)
            # `get_type_hints` would also evaluate the other parameters' types, which need not be importable.
            types[parameter.name] = eval(annotation, namespace) if isinstance(annotation, str) else annotation
        return types


PASSES: dict[str, Pass] = {}


def register_pass(name: str, *, needs: Iterable[str] = ()) -> Callable[[_Function], _Function]:
    """Registers a function `(module, run)` as the pass `name`.

    It runs where a pipeline names it: `hlopass.enable(passes="name,default")` or `hlopass-opt --name`.
    Its keyword-only parameters, with their defaults, are the pass's options: `name{some-option=3}` in a pipeline.
    If `needs` lists op names, JAX's modules that hold none of them skip the pass.
    Registering a name again replaces the pass, as a notebook cell that is run twice does.
    """
    if not isinstance(name, str):
        raise TypeError('register_pass takes the name of the pass: write @register_pass("my-pass")')
    if not re.fullmatch(r"[a-z][a-z0-9]*(-[a-z0-9]+)*", name):
        raise ValueError(f"'{name}' cannot name a pass: use lower-case words joined by hyphens")
    if name == DEFAULT or (name in PASSES and not PASSES[name].is_plugin):
        raise ValueError(f"the pass name '{name}' is taken by hlopass: give your pass another name")
    op_names = frozenset([needs] if isinstance(needs, str) else needs)

    def register(function: _Function) -> _Function:
        try:
            inspect.signature(function).bind("module", "run")
        except TypeError:
            raise TypeError(
                f"the pass '{name}' must take (module, run), and keyword-only options that all have defaults"
            ) from None
        PASSES[name] = Pass(name, function, op_names)
        return function

    return register


@functools.cache
def load_installed_plugins() -> None:
    """Imports the modules that installed packages list as entry points, which registers their passes."""
    for entry_point in importlib.metadata.entry_points(group=ENTRY_POINT_GROUP):
        try:
            entry_point.load()
        except Exception as error:
            raise ValueError(f"cannot load the installed pass plugin '{entry_point.value}': {error!r}") from error


def _options_of(function: Callable[..., None]) -> list[inspect.Parameter]:
    parameters = inspect.signature(function).parameters.values()
    return [parameter for parameter in parameters if parameter.kind is parameter.KEYWORD_ONLY]
