"""Choosing a form by timing a few on the real device.

The winner comes from the tuning file if it is there. Otherwise the candidates are compiled and timed, and the winner is
stored. The hosts of a distributed job then agree on one winner, since they must all build the same module. Throughout
this module, a candidate's name is its *stored name*, the frozen text that stands for it in the tuning file
(`stored_names.py`).
"""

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

# About how long each candidate is timed.
_SECONDS_EACH = 0.1
# A run this long is not repeated: warming up is a small part of it.
_LONG_RUN_SECONDS = 2
# A form must be this many times as fast as the op itself, since that compiles faster, and XLA may know
# more of its neighbours.
_MIN_TIMED_GAIN = 1.05
# What a host tells the others, in place of a stored name, if it could not time the op.
_UNTIMED = "the cost model's choice"


@dataclass(frozen=True)
class TuningResult:
    """The winner of tuning."""

    form: Form | None
    """The fastest form, or None if the op as it is won."""
    gain: float | None
    """The winner's speedup over the op as it is, or None if this host lacks either time."""


def tune(site: ConvSite, forms: Sequence[Form | None]) -> TuningResult | None:
    """Return the fastest of `forms`, which come best first. None among them is the op as it is.

    Return None if the cost model must choose: there is no device, it lacks the memory, no candidate runs, or another
    host chose a form that this one does not have.
    """
    precision = site.op.precision_config and str(site.op.precision_config)
    by_name = {stored_name(form): form for form in forms}
    key = op_key(site.task, precision, site.target)
    entry = _find_or_time(site, by_name, key)
    # A host that could not time the op must still build what the others do.
    name = _agree_across_hosts(f"{site.target.platform}/{key}", entry["form"] if entry else _UNTIMED)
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
    gain = times[ORIGINAL] / times[name] if ORIGINAL in times and name in times else None
    return TuningResult(by_name[name], gain)


def device_of(platform: str) -> Any:
    """Return the device on which forms are timed. Raise `RuntimeError` if the platform has none here."""
    return jax.local_devices(backend=platform)[0]


def _find_or_time(site: ConvSite, forms: dict[str, Form | None], op_hash: str) -> store.Entry | None:
    """Return the op's entry in the tuning file, or None if it has none and cannot be timed.

    If the entry is missing, or its winner is not among `forms`, the first few of those are timed and stored.
    """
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
    # The op itself is timed in addition to the target's number of forms.
    count = site.target.max_timed_forms + (1 if ORIGINAL in forms else 0)
    try:
        # Even under a trace, the arrays must be real.
        with jax.ensure_compile_time_eval(), jax.enable_x64():
            times = _time_candidates(site, dict(list(forms.items())[:count]), device)
    except (jax.errors.JaxRuntimeError, ValueError, MemoryError) as error:
        warnings.warn(f"hlopass: cannot tune on {device.device_kind}, so the cost model chooses: {error}", stacklevel=2)
        return None
    if not times:
        return None
    # The op itself gets a head start.
    winner = min(times, key=lambda name: times[name] / (_MIN_TIMED_GAIN if name == ORIGINAL else 1))
    listed = ", ".join(
        f"{seconds * 1e3:.3g} ms" + (" (original)" if name == ORIGINAL else "") for name, seconds in times.items()
    )
    print(f"hlopass: the fastest is: {_describe(forms[winner])}. The times were {listed}.", file=sys.stderr)
    return store.put(key, {"form": winner, "seconds": times}, replacing=entry)


def _agree_across_hosts(key: str, name: str) -> str:
    """Propose `name` to the other hosts of the job, and return the proposal of whichever host was first.

    No host waits for another, as some may never lower this op.
    """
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
    # The key is set by now, so this does not wait for another host.
    timeout_ms = 60_000
    return client.blocking_key_value_get(shared, timeout_ms)


def _time_candidates(site: ConvSite, forms: dict[str, Form | None], device: Any) -> dict[str, float]:
    """Return the time of each candidate that runs, and whose result matches that of the first one to run."""
    task = site.task
    rng = np.random.default_rng(0)
    dtype = _numpy_dtype(site.op.lhs.type.element_type)
    # Sums of small whole numbers are exact in any order, so a wrong form stands out.
    x, kernel = (rng.integers(-1, 2, shape, np.int8).astype(dtype) for shape in operand_shapes(task))
    if site.kernel is not None:
        # Forms may rely on a constant kernel's zeros, so the real one is used, as it was before any reverse.
        # A layout lists the kernel's spatial axes, and then its two feature axes.
        reversed_dims = task.problem.layout().kernel[:-2] if task.reversed_kernel else ()
        kernel = np.flip(site.kernel, reversed_dims).astype(dtype)
    x, kernel = jax.device_put((x, kernel), device)
    times = {}
    expected = None
    for count, (name, form) in enumerate(forms.items(), 1):
        description = _describe(form)
        print(f"hlopass: tuning {x.shape} * {kernel.shape}, {count} of {len(forms)}: {description}", file=sys.stderr)
        try:
            executable = Executable(module_text(task, site.target, form), device)
            start = time.perf_counter()
            y = np.asarray(executable(x, kernel))
            first_run_seconds = time.perf_counter() - start
        except jax.errors.JaxRuntimeError as error:
            warnings.warn(f"hlopass: '{description}' does not run on {device.device_kind}: {error}", stacklevel=2)
            continue
        expected = y if expected is None else expected
        if _results_match(y, expected, task):
            is_long = first_run_seconds > _LONG_RUN_SECONDS
            times[name] = first_run_seconds if is_long else executable.seconds(x, kernel, _SECONDS_EACH)
        else:
            baseline = _describe(forms[next(iter(times))])
            warnings.warn(f"hlopass: '{description}' disagrees with '{baseline}', and is not used", stacklevel=2)
    return times


def _describe(form: Form | None) -> str:
    """Return a candidate's description for a message. None is the op as it is."""
    return "original" if form is None else str(form)


def _results_match(y: np.ndarray, expected: np.ndarray, task: Task) -> bool:
    """Return whether two candidates' results are the same: exactly for integers, and but for rounding otherwise."""
    if task.result_type.kind == "integer":
        return np.array_equal(y, expected)
    # One type serves both real and complex results.
    y = y.astype(np.complex64)
    expected = expected.astype(np.complex64)
    # A library may round, with an FFT or in a low-precision result.
    scale = np.abs(expected[np.isfinite(expected)]).max(initial=0)
    tolerance = 2e-2 if task.result_type.bits < 32 else 1e-3
    return np.allclose(y, expected, rtol=0, atol=scale * tolerance, equal_nan=True)


def _numpy_dtype(element_type: ir.Type) -> np.dtype:
    """Return the NumPy dtype of an MLIR element type."""
    # JAX converts only from dtypes to MLIR types, so try each of its scalar types, such as `jnp.float32`.
    scalars = (value for value in vars(jnp).values() if isinstance(value, type(jnp.float32)))
    return next(dtype for dtype in map(np.dtype, scalars) if dtype_to_ir_type(dtype) == element_type)
