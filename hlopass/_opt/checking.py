"""`--check` and `--compile-for`: running a file's functions before and after the passes, on random inputs."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator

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
from hlopass.dialect_utils.ir.modules import copy_module

# The count cannot change once the CPU backend has started, so it is set before the first module is known.
CPU_DEVICES = 64

_FLOATS = ["bfloat16", "float16", "float32", "float64", "float8_e4m3fn", "float8_e5m2", "complex64", "complex128"]
_INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (4, 8, 16, 32, 64)]


def prepare_devices() -> None:
    with contextlib.suppress(RuntimeError):
        jax.config.update("jax_num_cpu_devices", CPU_DEVICES)


def check_functions(
    before: ir.Module, after: ir.Module, platform: str, file: str, device: OfflineDevice | None = None
) -> Iterator[Diagnostic]:
    """Prints a comparison for each public function, and yields an error for each that fails it."""
    if device or platform not in backend.backends():
        platform = "cpu"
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
        names = [f"result {index}" for index in range(len(function.type.results))]
        stock, rewritten = _entered_at(before, name), _entered_at(after, name)
        comparison = compare(
            ComparisonInput(stock, rewritten, lambda: stock, platform, inputs, names, is_timed=not device)
        )  # noqa: B023
        if device:
            comparison = compare_compiled(device, stock, rewritten, comparison)
        print(f"@{name}\n{comparison}\n", file=sys.stderr)
        if not comparison.ok:
            yield Diagnostic(position, "error", f"@{name} fails the check: {comparison.rewritten.problem}")


def _is_private(function: ir.OpView) -> bool:
    return function.sym_visibility is not None and function.sym_visibility.value != "public"


def _random_inputs(function: ir.OpView) -> list[np.ndarray]:
    with function.context:
        dtypes = {dtype_to_ir_type(jnp.dtype(name)): jnp.dtype(name) for name in ["bool", *_FLOATS, *_INTEGERS]}
    generator = np.random.default_rng(0)
    inputs = []
    for kind in function.type.inputs:
        if not isinstance(kind, ir.RankedTensorType) or not kind.has_static_shape or kind.element_type not in dtypes:
            raise ValueError(f"no input can be drawn for {kind}")
        dtype = dtypes[kind.element_type]
        if jnp.issubdtype(dtype, jnp.complexfloating):
            values = generator.standard_normal(kind.shape) + 1j * generator.standard_normal(kind.shape)
        elif jnp.issubdtype(dtype, jnp.floating):
            values = generator.standard_normal(kind.shape)
        else:
            values = generator.integers(0, 2 if dtype.kind == "b" else 4, kind.shape)
        inputs.append(np.asarray(values).astype(dtype))
    return inputs


def _entered_at(original: ir.Module, name: str) -> ir.Module:
    """A copy whose entry point is the function `name`."""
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
    for op in module.body.operations:
        ir.SymbolTable.replace_all_symbol_uses(function.name.value, name, op)
    ir.SymbolTable.set_symbol_name(function, name)
