"""Choosing a form by timing a few on the real device."""

from __future__ import annotations

import sys
import time
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.mlir import ir
from jax.interpreters.mlir import dtype_to_ir_type

from hlopass._jax_private import distributed_client
from hlopass.passes.lib.conv.forms.form import Form
from hlopass.passes.lib.conv.problem.task import Task
from hlopass.passes.lib.conv.rewrite.site import ConvSite
from hlopass.passes.lib.conv.search.tuning import store
from hlopass.passes.lib.conv.search.tuning.module import Executable, module_text, operand_shapes
from hlopass.passes.lib.conv.search.tuning.stored_names import ORIGINAL, op_key, stored_name

_SECONDS_EACH = 0.1
# A run this long is not repeated: warming up is a small part of it.
_LONG_SECONDS = 2
# The op as it is wins a near tie: it compiles faster, and XLA may know more of its neighbours.
_TIE = 1.05
_UNTIMED = "the cost model's choice"


@dataclass(frozen=True)
class Timed:
    form: Form | None
    gain: float | None


def tune(site: ConvSite, forms: Sequence[Form | None]) -> Timed | None:
    """The fastest of `forms`, which come best first. None among them is the op as it is.

    Returns None if the cost model is to choose: there is no device, it lacks the memory, or no candidate runs.
    """
    precision = site.op.precision_config and str(site.op.precision_config)
    by_name = {stored_name(form): form for form in forms}
    key = op_key(site.task, precision, site.target)
    entry = _entry(site, by_name, key)
    # A host that could not time the op must still build what the others do.
    name = _agreed(f"{site.target.platform}/{key}", entry["form"] if entry else _UNTIMED)
    if name == _UNTIMED:
        return None
    if name not in by_name:
        warnings.warn(
            f"hlopass: another host of this job chose the form '{name}', which this one does not have, so the "
            "cost model chooses here: do all run the same hlopass?",
            stacklevel=2,
        )
        return None
    times = entry["seconds"] if entry else {}
    return Timed(by_name[name], times[ORIGINAL] / times[name] if {ORIGINAL, name} <= set(times) else None)


def device_of(platform: str) -> Any:
    """The one on which forms are timed. Raises `RuntimeError` if there is none."""
    return jax.local_devices(backend=platform)[0]


def _entry(site: ConvSite, forms: dict[str, Form | None], op_hash: str) -> store.Entry | None:
    """From the tuning file, or timed now and put there."""
    platform = site.target.platform
    try:
        device = device_of(platform)
    except RuntimeError:
        warnings.warn(f"hlopass: cannot tune for {platform}, which has no device here", stacklevel=2)
        return None
    key = f"{device.device_kind} | jax {jax.__version__} | {op_hash}"
    entry = store.lookup(key)
    if entry is not None and entry["form"] in forms:
        return entry
    try:
        # Even under a trace, the arrays must be real.
        with jax.ensure_compile_time_eval(), jax.enable_x64():
            times = _time(site, dict(list(forms.items())[: site.target.most_timed + (ORIGINAL in forms)]), device)
    except (jax.errors.JaxRuntimeError, ValueError, MemoryError) as error:
        warnings.warn(f"hlopass: cannot tune on {device.device_kind}, so the cost model chooses: {error}", stacklevel=2)
        return None
    if not times:
        return None
    winner = min(times, key=lambda name: times[name] / (_TIE if name == ORIGINAL else 1))
    listed = ", ".join(
        f"{seconds * 1e3:.3g} ms" + f" ({name})" * (name == ORIGINAL) for name, seconds in times.items()
    )
    print(f"hlopass: the fastest is: {winner}. The times were {listed}.", file=sys.stderr)
    return store.put(key, {"form": winner, "seconds": times}, replacing=entry)


def _agreed(key: str, name: str) -> str:
    """The choice of whichever host of the job spoke first. No host waits, as some may never lower this op."""
    client = distributed_client()
    if client is None:
        return name
    # Hosts may differ in their kind of device, but not in their program.
    shared = f"hlopass/tuning/{key}"
    try:
        client.key_value_set(shared, name)
    except jax.errors.JaxRuntimeError as error:
        if "ALREADY_EXISTS" not in str(error):
            raise
    return client.blocking_key_value_get(shared, 60_000)


def _time(site: ConvSite, forms: dict[str, Form | None], device: Any) -> dict[str, float]:
    """The time of each candidate that runs and agrees with the first."""
    task, rng = site.task, np.random.default_rng(0)
    dtype = _dtype(site.op.lhs.type.element_type)
    # Sums of small whole numbers are exact in any order, so a wrong form stands out.
    x, kernel = (rng.integers(-1, 2, shape, np.int8).astype(dtype) for shape in operand_shapes(task))
    if site.kernel is not None:
        kernel = np.flip(site.kernel, task.problem.layout().kernel[:-2] * task.reversed_kernel).astype(dtype)
    x, kernel = jax.device_put((x, kernel), device)
    times, expected = {}, None
    for count, (name, form) in enumerate(forms.items(), 1):
        print(f"hlopass: tuning {x.shape} * {kernel.shape}, {count} of {len(forms)}: {name}", file=sys.stderr)
        try:
            executable = Executable(module_text(task, site.target, form), device)
            start = time.perf_counter()
            y = np.asarray(executable(x, kernel))
            first = time.perf_counter() - start
        except jax.errors.JaxRuntimeError as error:
            warnings.warn(f"hlopass: '{name}' does not run on {device.device_kind}: {error}", stacklevel=2)
            continue
        expected = y if expected is None else expected
        if _agree(y, expected, task):
            times[name] = first if first > _LONG_SECONDS else executable.seconds(x, kernel, _SECONDS_EACH)
        else:
            warnings.warn(f"hlopass: '{name}' disagrees with '{next(iter(times))}', and is not used", stacklevel=2)
    return times


def _agree(y: np.ndarray, expected: np.ndarray, task: Task) -> bool:
    if task.result_type.kind == "integer":
        return np.array_equal(y, expected)
    y, expected = y.astype(np.complex64), expected.astype(np.complex64)
    # A library may round, with an FFT or in a narrow result.
    scale = np.abs(expected[np.isfinite(expected)]).max(initial=0)
    return np.allclose(y, expected, rtol=0, atol=scale * (2e-2 if task.result_type.bits < 32 else 1e-3), equal_nan=True)


def _dtype(element_type: ir.Type) -> np.dtype:
    scalars = (value for value in vars(jnp).values() if isinstance(value, type(jnp.float32)))
    return next(dtype for dtype in map(np.dtype, scalars) if dtype_to_ir_type(dtype) == element_type)
