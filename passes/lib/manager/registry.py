"""The table of passes by name, and the decorator `register_pass` that fills it.

Importing `hlopass.passes` registers the built-in passes. A *plugin* is a pass that a user has written. `pipeline.py`
looks names up here.
"""

from __future__ import annotations

import functools
import importlib.metadata
import inspect
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, TypeVar

PassFunction = TypeVar("PassFunction", bound=Callable[..., None])

# An installed package lists the modules that define its passes as entry points of this group.
ENTRY_POINT_GROUP = "hlopass.passes"
# In a pipeline, this name stands for all the default passes.
DEFAULT_PIPELINE_NAME = "default"


@dataclass(frozen=True)
class RegisteredPass:
    """A pass that is written in Python, as `register_pass` has recorded it."""

    name: str
    function: Callable[..., None]
    """The pass itself, which is called as `function(module, run, **options)`."""
    needs: frozenset[str]
    """The names of the ops that give the pass work in a module from JAX. If this set is empty, it always runs."""

    @property
    def documentation(self) -> str:
        """The function's docstring, which is the pass's section in `docs/passes.md`."""
        return inspect.getdoc(self.function) or ""

    @property
    def summary(self) -> str:
        """The first line of the docstring."""
        return self.documentation.partition("\n")[0]

    @property
    def is_plugin(self) -> bool:
        """Whether the pass was defined outside hlopass."""
        return not self.function.__module__.startswith("hlopass.")

    @property
    def defaults(self) -> dict[str, Any]:
        """The default of each option, by the name of its parameter."""
        return {parameter.name: parameter.default for parameter in _option_parameters(self.function)}

    @property
    def option_types(self) -> dict[str, Any]:
        """The type of each option: its annotation, or else the type of its default."""
        namespace = inspect.unwrap(self.function).__globals__
        types = {}
        for parameter in _option_parameters(self.function):
            annotation = parameter.annotation
            if annotation is parameter.empty:
                annotation = str if parameter.default is None else type(parameter.default)
            # `get_type_hints` would also evaluate the other parameters' types, which need not be importable.
            types[parameter.name] = eval(annotation, namespace) if isinstance(annotation, str) else annotation
        return types


PASSES: dict[str, RegisteredPass] = {}


def register_pass(name: str, *, needs: Iterable[str] = ()) -> Callable[[PassFunction], PassFunction]:
    """Return a decorator that registers a function `(module, run)` as the pass `name`.

    The function edits the module in place. It runs where a pipeline names it, as in
    `hlopass.enable(passes="name,default")` or `hlopass-opt --name`. The name is lower-case words joined by hyphens, and
    must not be that of a built-in pass. Registering a name again replaces the pass, as when a notebook runs the same
    code twice, and JAX then recompiles.

    The function's keyword-only parameters, which must have defaults, are the pass's options: `some_option` is set by
    `name{some-option=3}` in a pipeline. An option may have these types:

    - `bool`, `int`, `float`, `str` or a `Literal`;
    - `tuple[T, ...]`, which is written `1,2,3`;
    - one of those `| None`, where None is written `none`.

    `needs` lists the names of ops, such as `stablehlo.transpose`. A module from JAX that has none of them skips the
    pass. If `needs` is empty, the pass always runs.
    """
    if not isinstance(name, str):
        raise TypeError('register_pass takes the name of the pass: write @register_pass("my-pass")')
    if not re.fullmatch(r"[a-z][a-z0-9]*(-[a-z0-9]+)*", name):
        raise ValueError(f"'{name}' cannot name a pass: use lower-case words joined by hyphens")
    if name == DEFAULT_PIPELINE_NAME or (name in PASSES and not PASSES[name].is_plugin):
        raise ValueError(f"the pass name '{name}' is taken by hlopass: give your pass another name")
    op_names = frozenset([needs] if isinstance(needs, str) else needs)

    def register(function: PassFunction) -> PassFunction:
        try:
            # The strings are placeholders. This only checks that a call with two arguments is possible.
            inspect.signature(function).bind("module", "run")
        except TypeError:
            raise TypeError(
                f"the pass '{name}' must take (module, run), and keyword-only options that all have defaults"
            ) from None
        PASSES[name] = RegisteredPass(name, function, op_names)
        return function

    return register


@functools.cache
def load_installed_plugins() -> None:
    """Import, once, the modules that installed packages list as entry points, which registers their passes."""
    for entry_point in importlib.metadata.entry_points(group=ENTRY_POINT_GROUP):
        try:
            entry_point.load()
        except Exception as error:
            raise ValueError(f"cannot load the installed pass plugin '{entry_point.value}': {error!r}") from error


def _option_parameters(function: Callable[..., None]) -> list[inspect.Parameter]:
    """Return the keyword-only parameters of a pass's function, which are its options."""
    parameters = inspect.signature(function).parameters.values()
    return [parameter for parameter in parameters if parameter.kind is parameter.KEYWORD_ONLY]
