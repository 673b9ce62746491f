"""Which tensors XLA:CPU keeps in a buffer, and which it computes where they are read.

It fuses elementwise ops and data movement into loops, and copies them into each loop that reads them. A reduction, and
a pool whose windows do not overlap, go to a library. That takes in the arithmetic, the product and the dense 2-D
convolutions before them, but only an op that nothing else reads. A small classifier so stores no activation at all.
This was read from what JAX 0.10.2 and 0.12.2 compile.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from hlopass.dialect_utils.conv.convolution import Convolution
from hlopass.dialect_utils.conv.op import read_convolution, why_untouchable
from hlopass.dialect_utils.ir.call_graph import CallGraph
from hlopass.dialect_utils.ir.cursor import Cursor, Use
from hlopass.dialect_utils.ir.dtypes import DType
from hlopass.dialect_utils.ir.ops import ELEMENTWISE, find_ops_by_name, is_op, short_name

_MOVES = {"broadcast_in_dim", "reshape", "slice", "pad"}
_IN_LOOPS = {*ELEMENTWISE, *_MOVES, "concatenate", "dynamic_slice", "gather", "iota", "reverse", "transpose"}
_IN_LIBRARY = {*ELEMENTWISE, *_MOVES} - {"and", "clamp", "compare", "is_finite", "not", "or", "select", "xor"}
_STORING = ("stablehlo.custom_call", "stablehlo.while")
# A search that has met this many ops takes the rest to be stored.
_MOST_OPS = 64


def size_of(value: ir.Value | ir.Type) -> int:
    """In bytes. It is 0 for what is no tensor of numbers, or has no static shape."""
    kind = value.type if isinstance(value, ir.Value) else value
    if not isinstance(kind, ir.RankedTensorType) or not kind.has_static_shape:
        return 0
    is_number = isinstance(kind.element_type, ir.FloatType | ir.IntegerType | ir.ComplexType)
    return math.prod(kind.shape) * DType.from_ir(kind.element_type).bytes if is_number else 0


def suits_library(conv: Convolution) -> bool:
    """Tell whether YNNPACK takes a convolution of this shape. Its type and its layout must suit as well."""
    fits = all(max(w.output, w.taps) <= w.size and w.input_dilation == 1 and not w.reversed for w in conv.windows)
    return conv.rank == 2 and fits and conv.groups * max(conv.inputs, conv.outputs) > 16


def fuses_in_library(op: ir.OpView | None) -> bool:
    """Tell whether an op is a dense convolution that the library fuses with a reduction after it."""
    if op is None or not is_op(op, stablehlo.ConvolutionOp) or why_untouchable(op):
        return False
    conv, layout = read_convolution(op)
    # In another layout, a transpose of the result ends the fusion.
    is_channels_last = layout.result == (0, 1, 2, 3)
    is_float = isinstance(op.result.type.element_type, ir.FloatType)
    return is_float and is_channels_last and conv.groups == 1 and suits_library(conv)


class Storage:
    def __init__(self, module: ir.Module, graph: CallGraph) -> None:
        self._module, self._graph = module, graph

    def is_stored(self, value: ir.Value, apart_from: ir.OpView) -> bool:
        """Whether it has a buffer, whatever becomes of the op `apart_from`, which reads or makes it."""
        cursor = Cursor(self._graph, value)
        if value.owner != apart_from and all(map(_makes_buffer, _origins(cursor))):
            return not self._stays_in_library(cursor)
        uses = list(_uses(cursor))
        return any(use.op != apart_from and not _computes_operand(use, len(uses) == 1) for use in uses)

    def read_by_library(self, operand: ir.Value) -> list[ir.Value]:
        """The values that must be stored for a reduction of `operand`, as its function knows them."""
        return self._library_fusion(operand)[0]

    def is_convolved_at_once(self, operand: ir.Value) -> bool:
        """Tell whether the library computes a convolution as part of its reduction of `operand`."""
        return any(map(fuses_in_library, self._library_fusion(operand)[1]))

    def _library_fusion(self, operand: ir.Value) -> tuple[list[ir.Value], list[ir.OpView]]:
        """Return the values that a reduction of `operand` reads, and the products and convolutions that it takes in."""
        found, products = list[ir.Value](), list[ir.OpView]()
        # Each is a value, and the latest on the way to it that is in no called function.
        pending = [(Cursor(self._graph, operand), operand)]
        for _ in range(_MOST_OPS):
            if not pending:
                break
            cursor, outer = pending.pop()
            outer = outer if cursor.calls else cursor.value
            if len({use.op for use in cursor.uses()}) > 1:
                found.append(outer)
            elif (source := cursor.through_call()) is not None:
                pending.append((source, outer))
            elif cursor.op is None or not _is_taken_in(cursor.op):
                found.append(outer)
            elif is_op(cursor.op, stablehlo.DotGeneralOp, stablehlo.ConvolutionOp):
                products.append(cursor.op)
                found += [] if cursor.calls else list(cursor.op.operands)
            else:
                # A scalar is too small to count.
                operands = (source for source in dict.fromkeys(cursor.operands) if source.value.type.rank)
                pending += [(source, outer) for source in operands]
        return found, products

    def is_reduced_at_once(self, result: ir.Value) -> bool:
        """Whether the library reduces the result of a product or a convolution as it computes it."""
        cursor = Cursor(self._graph, result)
        for _ in range(_MOST_OPS):
            uses = list(cursor.uses())
            if len({use.op for use in uses}) != 1:
                return False
            if _is_library_reduction(uses[0].op):
                return True
            if short_name(uses[0].op) not in _IN_LIBRARY and not fuses_in_library(uses[0].op):
                return False
            cursor = uses[0].result
        return False

    def _stays_in_library(self, cursor: Cursor) -> bool:
        """Tell whether a value passes between a convolution and a pool, or back, inside one fusion."""
        if fuses_in_library(cursor.op):
            return self.is_reduced_at_once(cursor.value)
        if cursor.op is None or not _is_library_reduction(cursor.op):
            return False
        readers = [use.op for use in cursor.uses()]
        return len(readers) == 1 and fuses_in_library(readers[0]) and self.is_reduced_at_once(readers[0].result)

    @functools.cached_property
    def largest(self) -> int:
        """The bytes of the largest tensor that the program is sure to hold."""
        values = [value for op in find_ops_by_name(self._module, _STORING) for value in (*op.operands, *op.results)]
        entries = (function.type for function in self._graph.functions.values() if not self._graph.callers(function))
        kinds = [kind for entry in entries for kind in (*entry.inputs, *entry.results)]
        return max(map(size_of, [*values, *kinds]), default=0)


def _origins(cursor: Cursor) -> Iterator[Cursor]:
    for origin in cursor.origins():
        yield from _origins(origin.operands[0]) if _is_reshape(origin.op) else [origin]


def _uses(cursor: Cursor) -> Iterator[Use]:
    for use in cursor.uses():
        yield from _uses(use.result) if _is_reshape(use.op) else [use]


def _is_reshape(op: ir.OpView | None) -> bool:
    if op is None or not is_op(op, stablehlo.ReshapeOp, stablehlo.BroadcastInDimOp):
        return False
    return size_of(op.operands[0]) == size_of(op.results[0])


def _makes_buffer(origin: Cursor) -> bool:
    return origin.op is None or not _is_fused(origin.op)


def _is_fused(op: ir.OpView) -> bool:
    return short_name(op) in _IN_LOOPS or op.operation.name.startswith("chlo.")


def _is_taken_in(op: ir.OpView) -> bool:
    return short_name(op) in _IN_LIBRARY or is_op(op, stablehlo.DotGeneralOp) or fuses_in_library(op)


def _is_library_reduction(op: ir.OpView) -> bool:
    if is_op(op, stablehlo.ReduceWindowOp):
        return op.window_strides == op.window_dimensions
    return is_op(op, stablehlo.ReduceOp)


def _computes_operand(use: Use, is_only: bool) -> bool:
    """Whether the op may get its operand from no buffer."""
    return _is_fused(use.op) or (is_only and _is_library_reduction(use.op))
