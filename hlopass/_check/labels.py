"""Trace the instructions of a compiled program back to the StableHLO ops that they came from.

XLA copies the name in an op's location into the `op_name` metadata of each instruction that it makes of the op. So
before a module is compiled, each op is given a unique number, its *label*, as its name. When XLA inlines a call, it
joins the names, so an instruction carries the labels of the calls that lead to its op, and then the op's own.
"""

from __future__ import annotations

import re

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import func, stablehlo

from hlopass._diagnostics import SourcePosition, source_frames
from hlopass._locations import ROLE_SEPARATOR, OpOrigin, library_source_of, origin_of
from hlopass.dialect_utils.conv.roles import role_of
from hlopass.dialect_utils.ir.copying import copy_module
from hlopass.dialect_utils.ir.ops import find_ops, is_op, jax_op_name, nested_ops

# The labels of one instruction, outermost call first. An instruction that XLA added may have none.
Labels = tuple[int, ...]


class LabelledModule:
    """A copy of a module in which each op is named by its label. `module` is the copy, which is to be compiled."""

    def __init__(self, original: ir.Module) -> None:
        self.module = copy_module(original)
        # The label of an op is its index in these lists. Functions become no instruction, so they get none, and nor
        # does the module itself, which is the last of the nested ops.
        self._ops = [op for op in nested_ops(self.module)[:-1] if not isinstance(op, func.FuncOp)]
        self._locations = [op.location for op in self._ops]
        with self.module.context:
            for label, op in enumerate(self._ops):
                op.operation.location = ir.Location.name(f"hlopass_{label}_", op.location)

    def op(self, labels: Labels) -> ir.OpView | None:
        """Return the op that an instruction came from, or None if XLA added the instruction."""
        return self._ops[labels[-1]] if labels else None

    def origin(self, labels: Labels) -> OpOrigin:
        """Return the source line, the layer and the primitive that an instruction came from."""
        return origin_of([self._locations[label] for label in labels])

    def position(self, labels: Labels) -> SourcePosition | None:
        """Return the innermost file, line and column that an instruction came from, or None if it has none."""
        return next(source_frames(self._locations[labels[-1]]), None) if labels else None

    def library_source(self, labels: Labels) -> str:
        """Return the line of an installed package that an instruction came from, or an empty string."""
        return library_source_of(*(self._locations[label] for label in labels))


def parse_labels(instruction_text: str) -> Labels:
    """Return the labels in the text of an HLO instruction. Where XLA has merged several ops, the first one counts."""
    # The metadata looks like `op_name="hlopass_7_/hlopass_3_;hlopass_5_" source_file=...`, which gives (7, 3).
    _, _, from_names_on = instruction_text.partition("op_name=")
    merged_names, _, _ = from_names_on.partition(" ")
    first_name, _, _ = merged_names.partition(";")
    return tuple(map(int, re.findall(r"hlopass_(\d+)_", first_name)))


def with_roles(original: ir.Module) -> ir.Module:
    """Return a copy in which the name of each convolution and matmul ends with its role, such as `input gradient`.

    JAX gives both gradients of a layer the same name, so a profile could not tell them apart. The ops that replace
    them inherit the longer names.
    """
    module = copy_module(original)
    with module.context:
        for op in find_ops(module, stablehlo.ConvolutionOp, stablehlo.DotGeneralOp):
            role = role_of(op) if is_op(op, stablehlo.ConvolutionOp) else _role_of_matmul(op)
            if role:
                op.operation.location = ir.Location.name(
                    f"{jax_op_name(op.location)}{ROLE_SEPARATOR}{role}", op.location
                )
    return module


def _role_of_matmul(op: ir.OpView) -> str | None:
    """Return which gradient of a dense layer a matmul would be, or None if it has batch dimensions.

    The input gradient contracts the features, which are the last dimension, and the kernel gradient contracts the
    batch. A forward matmul gets an answer too, but `origin_of` shows a role only in the backward pass.
    """
    numbers = stablehlo.DotDimensionNumbers(op.attributes["dot_dimension_numbers"])
    if numbers.lhs_batching_dimensions:
        return None
    last_dimension = op.operands[0].type.rank - 1
    return "input gradient" if last_dimension in numbers.lhs_contracting_dimensions else "kernel gradient"
