"""The `--mlir-print-*`, `--emit-bytecode` and `--mlir-timing` flags.

Both classes have an `observe` method, which the driver hands to the runner as an observer of each pass.
"""

from __future__ import annotations

import argparse
import collections
import contextlib
import io
import sys
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager

from jax.extend.mlir import ir

from hlopass.passes.lib.manager.pipeline import PipelineStep


class ModulePrinter:
    """Prints modules in the way that the command line asks for."""

    def __init__(self, arguments: argparse.Namespace) -> None:
        self.arguments = arguments

    def serialize(self, module: ir.Module) -> bytes:
        """Return the command's output for a module: text, or bytecode with `--emit-bytecode`."""
        if not self.arguments.emit_bytecode:
            return f"{self._text(module)}\n".encode()
        stream = io.BytesIO()
        module.operation.write_bytecode(stream)
        return stream.getvalue()

    @contextlib.contextmanager
    def observe(self, step: PipelineStep, module: ir.Module) -> Iterator[None]:
        """Print the module to standard error before and after a pass, if the flags ask for that."""
        flags = self.arguments
        if flags.mlir_print_ir_before_all or step.name in flags.mlir_print_ir_before:
            print(f"// -----// IR Dump Before {step.name} //----- //\n{self._text(module)}", file=sys.stderr)
        # No text equals None, so without `--mlir-print-ir-after-change` even an unchanged module is printed.
        before = self._text(module) if flags.mlir_print_ir_after_change else None
        yield
        wanted = flags.mlir_print_ir_after_all or step.name in flags.mlir_print_ir_after
        if wanted and (after := self._text(module)) != before:
            print(f"// -----// IR Dump After {step.name} //----- //\n{after}", file=sys.stderr)

    def _text(self, module: ir.Module) -> str:
        """Return the module as text that ends with exactly one newline."""
        text = module.operation.get_asm(
            enable_debug_info=self.arguments.mlir_print_debuginfo,
            print_generic_op_form=self.arguments.mlir_print_op_generic,
            use_local_scope=self.arguments.mlir_print_local_scope,
            large_elements_limit=self.arguments.mlir_elide_elementsattrs_if_larger,
        )
        return text.rstrip("\n") + "\n"


class PassTimer:
    """Adds up the wall time of each pass, and of parsing and printing."""

    def __init__(self) -> None:
        self.seconds: dict[str, float] = collections.defaultdict(float)

    @contextlib.contextmanager
    def measure(self, name: str) -> Iterator[None]:
        """Add the time of the block to the entry `name`."""
        start = time.perf_counter()
        try:
            yield
        finally:
            self.seconds[name] += time.perf_counter() - start

    def observe(self, step: PipelineStep, module: ir.Module) -> AbstractContextManager[None]:
        """Time one pass."""
        return self.measure(step.name)

    def report(self) -> str:
        """Return the table of times, laid out as by `mlir-opt --mlir-timing`."""
        total = sum(self.seconds.values())
        rule = f"==={'-' * 73}==="
        lines = [rule, "... Execution time report ...".center(len(rule)).rstrip(), rule]
        lines += [f"  Total Execution Time: {total:.4f} seconds", "", "  ----Wall Time----  ----Name----"]
        for name, seconds in [*self.seconds.items(), ("Total", total)]:
            lines.append(f"  {seconds:8.4f} ({100 * seconds / total:5.1f}%)  {name}")
        return "\n".join(lines)
