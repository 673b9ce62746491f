"""The passes by name."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TypeVar

_Function = TypeVar("_Function", bound=Callable[..., None])


@dataclass(frozen=True)
class Pass:
    name: str
    function: Callable[..., None]
    needs: frozenset[str]


PASSES: dict[str, Pass] = {}


def register_pass(name: str, *, needs: Iterable[str] = ()) -> Callable[[_Function], _Function]:
    """Registers a function `(module, run)` as the pass `name`.

    Its keyword-only parameters, with their defaults, are the pass's options: `name{some-option=3}` in a pipeline.
    If `needs` lists op names, JAX's modules that hold none of them skip the pass.
    """

    def register(function: _Function) -> _Function:
        PASSES[name] = Pass(name, function, frozenset(needs))
        return function

    return register
