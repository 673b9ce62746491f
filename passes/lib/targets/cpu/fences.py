"""Fusion fences, which keep XLA:CPU from fusing the data movement of a convolution's form.

XLA:CPU fuses any chain of pads, transposes, gathers and reshapes into one loop. That loop divides to find each index
and cannot be vectorised: it took 3 to 10 times as long as the same ops run apart. The CPU target therefore puts fences
into each form once it is built.

A fence is a call that XLA may not inline, of a function that only flattens its operand. That ends the fusion and fixes
the layout, and copies nothing. An `optimization_barrier` does not serve: JAX 0.10 drops it before fusing, and later
versions move transposes past it.
"""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Collection
from functools import cached_property

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import func, stablehlo

from hlopass.dialect_utils.ir.ops import FRONTEND_ATTRIBUTES, is_op, ops_between
from hlopass.dialect_utils.tensor.tensor import Tensor

# A smaller tensor is not worth a loop of its own.
_MIN_ELEMENTS = 1 << 13
# The start of the name of each function that a fence calls.
_PREFIX = "hlopass.flatten."
_NEVER_FUSED = (
    func.CallOp,
    stablehlo.DotGeneralOp,
    stablehlo.ConvolutionOp,
    stablehlo.WhileOp,
    stablehlo.IfOp,
    stablehlo.CustomCallOp,
)


class Fences:
    """Adds fences, and the functions that they call, to one module."""

    def __init__(self, module: ir.Module) -> None:
        self._module = module

    def add(self, result: ir.Value, operands: Collection[ir.Value]) -> ir.Value:
        """Put fences among the ops that compute `result` from `operands`, and return the value to use in place of
        `result`.
        """
        # First, fence the operand of each op that would otherwise divide to find its indices: a gather, or a reshape
        # that merges dimensions. Then fence the results of transposes, and values that several slices read.
        ops = ops_between(result, operands, _usual_regions)
        for op in ops:
            is_gather = isinstance(op, stablehlo.GatherOp)
            if is_gather or (isinstance(op, stablehlo.ReshapeOp) and _merges_axes(op)):
                source = _before_reshapes(op.operands[0])
                # One of the form's own operands is fenced only for a gather. A reshape may fuse with its producer.
                if _is_worth_fencing(source) and (is_gather or source not in operands):
                    with ir.InsertionPoint(op), op.location:
                        op.operands[0] = self.fenced(op.operands[0])
        for op in ops:
            value = op.results[0]
            # A call is a fence already, such as one from the loop above.
            uses = [use for use in value.uses if not isinstance(use.owner, func.CallOp)]
            # What is fused into a sum of slices is computed again for each of them.
            is_shifted = sum(isinstance(use.owner, stablehlo.SliceOp) for use in uses) > 1
            # A transpose with no such uses needs no fence, unless it is the result, whose users come later.
            is_transposed = isinstance(op, stablehlo.TransposeOp) and (uses or value == result)
            if (is_shifted or is_transposed) and _is_worth_fencing(_before_reshapes(value)):
                with ir.InsertionPoint.after(op), op.location:
                    fenced = self.fenced(value)
                for use in uses:
                    use.owner.operands[use.operand_number] = fenced
                result = fenced if value == result else result
        return result

    def fenced(self, value: ir.Value) -> ir.Value:
        """Build a fence at the insertion point, and return a value with the same elements and shape as `value`."""
        shape = value.type.shape
        element_type = value.type.element_type
        flat = ir.RankedTensorType.get([math.prod(shape)], element_type)
        # For `tensor<2x3xcomplex<f32>>`, the name is `hlopass.flatten.2x3xcomplex_f32`.
        type_name = str(element_type).replace("<", "_").rstrip(">")
        name = f"{_PREFIX}{'x'.join(map(str, shape))}x{type_name}"
        if name not in self._symbols:
            with ir.InsertionPoint(self._module.body), ir.Location.unknown():
                function = func.FuncOp(name, ([value.type], [flat]), visibility="private")
                with ir.InsertionPoint(function.add_entry_block()):
                    func.return_([stablehlo.reshape(flat, function.arguments[0])])
            self._symbols.add(name)
        call = func.CallOp([flat], name, [value])
        call.attributes[FRONTEND_ATTRIBUTES] = ir.DictAttr.get({"inlineable": ir.StringAttr.get("false")})
        return Tensor(call.result).reshape(shape).value

    @cached_property
    def _symbols(self) -> set[str]:
        """The names of the module's functions. All fences of one tensor type share a function."""
        return {op.sym_name.value for op in self._module.body.operations if isinstance(op, func.FuncOp)}


def is_fence(op: ir.OpView | ir.Block) -> bool:
    """Tell whether an op is the call of a fence. Its result is then its operand, flattened."""
    return isinstance(op, func.CallOp) and op.callee.value.startswith(_PREFIX)


def _usual_regions(op: ir.OpView) -> list[ir.Region]:
    """Return the regions to put fences into. A NaN guard's fallback seldom runs, and compiles faster with none."""
    # An `if` in a form is a NaN guard, whose false branch is the fallback.
    return [op.true_branch] if isinstance(op, stablehlo.IfOp) else list(op.regions)


def _before_reshapes(value: ir.Value) -> ir.Value:
    """Return the value that a chain of reshapes starts from."""
    while isinstance(value.owner, stablehlo.ReshapeOp):
        value = value.owner.operand
    return value


def _is_worth_fencing(value: ir.Value) -> bool:
    """Tell whether a value is large, and XLA would otherwise fuse its producer."""
    is_fusible = not isinstance(value.owner, ir.Block) and not is_op(value.owner, *_NEVER_FUSED)
    return is_fusible and math.prod(value.type.shape) >= _MIN_ELEMENTS


def _merges_axes(op: stablehlo.ReshapeOp) -> bool:
    """Tell whether a reshape removes a boundary between dimensions: (2, 3) to (6,) does, and (6,) to (2, 3)
    does not.
    """

    def boundaries(value: ir.Value) -> set[int]:
        """Return the products of the leading dimensions: {1, 2, 6} for the shape (2, 3)."""
        return {1, *itertools.accumulate(value.type.shape, operator.mul)}

    return not boundaries(op.operand) <= boundaries(op.result)
