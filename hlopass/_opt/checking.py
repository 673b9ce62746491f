"""`--check` and `--compile-for`: run a file's functions before and after the passes, on random inputs.

This does for a module what `hlopass.check` does for a JAX function, with the same comparison and the same report.
"""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import backend
from jax.extend.mlir import ir, passmanager
from jax.extend.mlir.dialects import func
from jax.interpreters.mlir import dtype_to_ir_type

from hlopass._check.comparison import ComparisonInput, compare
from hlopass._check.compile_only import compare_compiled
from hlopass._check.devices import OfflineDevice
from hlopass._diagnostics import Diagnostic, position_of
from hlopass.dialect_utils.ir.copying import copy_module
from hlopass.passes.lib.manager.run import Run

# The number of CPU devices cannot change once the backend has started, so it is set before the first module is known.
CPU_DEVICES = 64

# The dtypes for which inputs can be drawn, beside `bool`.
_FLOATS = ["bfloat16", "float16", "float32", "float64", "float8_e4m3fn", "float8_e5m2", "complex64", "complex128"]
_INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (4, 8, 16, 32, 64)]


def prepare_devices() -> None:
    """Ask JAX for enough CPU devices to run a sharded module. If the backend has started, its devices must do."""
    with contextlib.suppress(RuntimeError):
        jax.config.update("jax_num_cpu_devices", CPU_DEVICES)


def check_functions(
    before: ir.Module, after: ir.Module, run: Run, file: str, device: OfflineDevice | None, *, verbose: bool
) -> Iterator[Diagnostic]:
    """Print a comparison for each public function, and yield an error for each one that fails it.

    `run` is the run of the passes that turned `before` into `after`. `device` is that of `--compile-for`, if any.
    """
    # The CPU stands in for a platform that this machine lacks, and for the device of `--compile-for`, which cannot run
    # anything. For that device, only values are compared on the CPU, and `compare_compiled` supplies the rest.
    platform = "cpu" if device or run.platform not in backend.backends() else run.platform
    for function in before.body.operations:
        if not isinstance(function, func.FuncOp) or function.is_external or _is_private(function):
            continue
        name = function.name.value
        position = position_of(function.location, file)
        try:
            if name not in ir.SymbolTable(after.operation):
                raise ValueError("the passes removed it")
            inputs = _random_inputs(function)
        except (ValueError, MemoryError) as error:
            yield Diagnostic(position, "error", f"cannot check @{name}: {error}")
            continue
        stock = _with_entry_point(before, name)
        rewritten = _with_entry_point(after, name)
        subject = ComparisonInput(
            stock,
            rewritten,
            stock_for_cpu=lambda: stock,  # noqa: B023  It is called only within this iteration.
            platform=platform,
            inputs=inputs,
            output_names=[f"result {index}" for index in range(len(function.type.results))],
            remarks=run.remarks,
            values_only=device is not None,
        )
        comparison = compare(subject)
        if device:
            comparison = compare_compiled(device, stock, rewritten, comparison, run.remarks)
        print(f"@{name}\n{replace(comparison, verbose=verbose)}\n", file=sys.stderr)
        if not comparison.ok:
            yield Diagnostic(position, "error", f"@{name} fails the check: {comparison.rewritten.problem}")


def _is_private(function: ir.OpView) -> bool:
    """Return whether the function cannot be called from outside the module."""
    return function.sym_visibility is not None and function.sym_visibility.value != "public"


def _random_inputs(function: ir.OpView) -> list[np.ndarray]:
    """Draw the function's arguments from a fixed seed. Raise `ValueError` for a type that has no such values."""
    with function.context:
        dtypes = {dtype_to_ir_type(jnp.dtype(name)): jnp.dtype(name) for name in ["bool", *_FLOATS, *_INTEGERS]}
    generator = np.random.default_rng(0)
    inputs = []
    for type_ in function.type.inputs:
        if not isinstance(type_, ir.RankedTensorType) or not type_.has_static_shape or type_.element_type not in dtypes:
            raise ValueError(f"no input can be drawn for {type_}")
        dtype = dtypes[type_.element_type]
        if jnp.issubdtype(dtype, jnp.complexfloating):
            values = generator.standard_normal(type_.shape) + 1j * generator.standard_normal(type_.shape)
        elif jnp.issubdtype(dtype, jnp.floating):
            values = generator.standard_normal(type_.shape)
        else:
            # Small integers fit every dtype, and are likely to be valid as indices.
            values = generator.integers(0, 2 if dtype.kind == "b" else 4, type_.shape)
        inputs.append(np.asarray(values).astype(dtype))
    return inputs


def _with_entry_point(original: ir.Module, name: str) -> ir.Module:
    """Return a copy in which the function `name` is `main`, and the functions that it does not call are gone."""
    module = copy_module(original)
    with module.context:
        symbols = ir.SymbolTable(module.operation)
        entry = symbols[name]
        if name != "main":
            if "main" in symbols:
                _rename(module, symbols["main"], "main.replaced")
            _rename(module, entry, "main")
        for function in module.body.operations:
            if isinstance(function, func.FuncOp) and function != entry:
                function.attributes["sym_visibility"] = ir.StringAttr.get("private")
        passmanager.PassManager.parse("builtin.module(symbol-dce)").run(module.operation)
    return module


def _rename(module: ir.Module, function: ir.OpView, name: str) -> None:
    """Rename a function, and update the calls to it."""
    for op in module.body.operations:
        ir.SymbolTable.replace_all_symbol_uses(function.name.value, name, op)
    ir.SymbolTable.set_symbol_name(function, name)
