"""Running a program with and without the passes, against a reference."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any, Unpack

import jax
import numpy as np

from hlopass._check.comparison import Comparison, ComparisonInput, compare
from hlopass._check.compile_only import compare_compiled, unchecked
from hlopass._check.devices import OfflineDevice, device_named
from hlopass._check.profile import with_roles
from hlopass._diagnostics import summarize_error
from hlopass._program import LoweredProgram, TracedProgram
from hlopass._report import show
from hlopass._settings import OptionKeywords, effective_options
from hlopass.passes.lib.manager.runner import Pipeline


def check(
    fn: Callable[..., Any], /, *args: Any, compile_for: str | None = None, **options: Unpack[OptionKeywords]
) -> Comparison:
    """Runs `fn(*args)` with stock JAX and with hlopass, and prints and returns the error, time and memory of both.

    The reference is stock JAX without shardings, on CPU if the device cannot run it. The result is true if
    hlopass agrees with it. The options are those of `enable`, but a pass that fails always raises.

    `compile_for` names a device that the machine need not have, such as `"h100"`. Both programs are then compiled
    for it, and their values are checked on CPU.
    """
    pipeline = Pipeline.from_options(effective_options(options))
    device = None if compile_for is None else device_named(compile_for)
    program = TracedProgram("check", fn, args)
    if device:
        lowering = program.lower(device.platform)
        rewritten = lowering.rewritten(pipeline, is_native=False)[0]
        comparison: Comparison = compare_compiled(
            device, lowering.module, rewritten, _on_cpu(program, pipeline, device)
        )
    elif program.is_abstract:
        raise TypeError("check runs the function, so it needs arrays, not jax.ShapeDtypeStruct")
    else:
        lowering = program.lower()
        lowering.module = with_roles(lowering.module)
        comparison = compare(_subject(program, lowering, pipeline))
    show(comparison)
    return comparison


def _on_cpu(program: TracedProgram, pipeline: Pipeline, device: OfflineDevice) -> Comparison:
    """Of the module that JAX lowers for CPU, with the rewrites that the device gets."""
    if program.is_abstract:
        return unchecked("an argument is a jax.ShapeDtypeStruct")
    try:
        lowering = program.lower("cpu")
    except (ValueError, NotImplementedError) as error:
        return unchecked(summarize_error(error))
    lowering.platforms = (device.platform,)
    return compare(replace(_subject(program, lowering, pipeline, is_native=False), platform="cpu", is_timed=False))


def _subject(
    program: TracedProgram, lowering: LoweredProgram, pipeline: Pipeline, is_native: bool = True
) -> ComparisonInput:
    tokens = [np.zeros(0, bool)] * lowering.token_count
    return ComparisonInput(
        stock=lowering.module,
        rewritten=lowering.rewritten(pipeline, is_native)[0],
        stock_for_cpu=lambda: program.lower("cpu").module,
        platform=lowering.platforms[0],
        inputs=[*tokens, *map(_host_array, [*lowering.constants, *program.arrays])],
        output_names=["token"] * len(tokens)
        + [f"result{jax.tree_util.keystr(path)}" for path in lowering.output_paths],
        host_callbacks=lowering.host_callbacks,
    )


def _host_array(array: Any) -> np.ndarray:
    if jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key):
        array = jax.random.key_data(array)
    return np.asarray(array, jax.dtypes.canonicalize_dtype(array.dtype))
