"""Running a program with and without the passes, against a reference."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Unpack

import jax
import numpy as np

from hlopass._check.comparison import Comparison, Subject, compare
from hlopass._program import Program
from hlopass._settings import Keywords, effective_options
from hlopass._table import show
from hlopass.passes.manager.runner import Pipeline


def check(fn: Callable[..., Any], /, *args: Any, **options: Unpack[Keywords]) -> Comparison:
    """Runs `fn(*args)` with stock JAX and with hlopass, and prints and returns the error, time and memory of both.

    The reference is stock JAX without shardings, on CPU if the device cannot run it. The result is true if
    hlopass agrees with it. The options are those of `enable`, but a pass that fails always raises.
    """
    pipeline = Pipeline.of(effective_options(options))
    program = Program("check", fn, args)
    if any(isinstance(array, jax.ShapeDtypeStruct) for array in program.arrays):
        raise TypeError("check runs the function, so it needs arrays, not jax.ShapeDtypeStruct")
    lowering = program.lower()
    tokens = [np.zeros(0, bool)] * lowering.token_count
    subject = Subject(
        stock=lowering.module,
        rewritten=lowering.rewritten(pipeline)[0],
        stock_for_cpu=lambda: program.lower("cpu").module,
        platform=lowering.platforms[0],
        inputs=[*tokens, *map(_host_array, [*lowering.constants, *program.arrays])],
        output_names=["token"] * len(tokens)
        + [f"result{jax.tree_util.keystr(path)}" for path in lowering.output_paths],
        host_callbacks=lowering.host_callbacks,
    )
    comparison = compare(subject)
    show(comparison)
    return comparison


def _host_array(array: Any) -> np.ndarray:
    if jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key):
        array = jax.random.key_data(array)
    return np.asarray(array, jax.dtypes.canonicalize_dtype(array.dtype))
