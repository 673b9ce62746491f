"""Runs the passes on every module that JAX lowers."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import jax

from hlopass._jax_private import lowering
from hlopass.passes.options import Options
from hlopass.passes.pipeline import run_pipeline
from hlopass.passes.run import Run

_state = jax.make_user_context(None)
_lower = lowering.lower_jaxpr_to_module


def _lower_and_rewrite(*args: Any, **kwargs: Any) -> Any:
    result = _lower(*args, **kwargs)
    if _state.value is not None:
        run_pipeline(result.module, Run(kwargs["platforms"][0], _state.value))
    return result


lowering.lower_jaxpr_to_module = _lower_and_rewrite


@contextlib.contextmanager
def enable(**options: Any) -> Iterator[None]:
    with _state(Options(**options)):
        yield
