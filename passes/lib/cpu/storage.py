"""A model of XLA:CPU's fusion: which tensors get a buffer, and which are computed where they are read.

`profitability.py` uses it to charge a generated kernel for the buffers that it forces into being. XLA has two kinds of
fusion, which were read from what JAX 0.10.2 and 0.12.2 compile:

- A *loop fusion* takes in elementwise ops and data movement, and duplicates them for each consumer.
- A *library fusion* runs in YNNPACK. It ends in a reduction, or in a pool whose windows do not overlap. It takes in the
  arithmetic, the matmul and the ungrouped 2-D convolutions before that, but only ops that have no other consumer. A
  small classifier can so run without storing any activation.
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

# `malloc` maps a buffer of this size afresh in every run, so that each of its pages faults and is cleared.
MMAP_THRESHOLD_BYTES = 32 << 20

_LAYOUT_OPS = {"broadcast_in_dim", "reshape", "slice", "pad"}
_LOOP_FUSIBLE = {*ELEMENTWISE, *_LAYOUT_OPS, "concatenate", "dynamic_slice", "gather", "iota", "reverse", "transpose"}
_LIBRARY_FUSIBLE = {*ELEMENTWISE, *_LAYOUT_OPS} - {"and", "clamp", "compare", "is_finite", "not", "or", "select", "xor"}
# XLA fuses no concatenation along the last of several dimensions, if its rows are this long. Newer versions
# leave even shorter ones alone.
_MIN_UNFUSED_COLUMNS = 128
# The operands and results of these ops always have buffers.
_STORING = ("stablehlo.custom_call", "stablehlo.while")
# A search that has visited this many ops gives up.
_MAX_OPS = 64


def size_in_bytes(value: ir.Value | ir.Type) -> int:
    """Return the size of a tensor, or 0 if it has no static shape or does not hold numbers."""
    kind = value.type if isinstance(value, ir.Value) else value
    if not isinstance(kind, ir.RankedTensorType) or not kind.has_static_shape:
        return 0
    is_number = isinstance(kind.element_type, ir.FloatType | ir.IntegerType | ir.ComplexType)
    return math.prod(kind.shape) * DType.from_ir(kind.element_type).bytes if is_number else 0


def suits_library(conv: Convolution) -> bool:
    """Tell whether YNNPACK takes a convolution of this shape. Its type and its layout must suit as well."""
    fits = all(max(w.output, w.taps) <= w.size and w.input_dilation == 1 and not w.reversed for w in conv.windows)
    features_on_wider_side = conv.groups * max(conv.inputs, conv.outputs)
    return conv.rank == 2 and fits and features_on_wider_side > 16


def fuses_in_library(op: ir.OpView | None) -> bool:
    """Tell whether an op is a dense convolution that the library fuses with a reduction after it."""
    if op is None or not is_op(op, stablehlo.ConvolutionOp) or why_untouchable(op):
        return False
    conv, layout = read_convolution(op)
    # `layout.result` has the axes of (batch, *spatial, feature). In another layout, a transpose ends the fusion.
    is_channels_last = layout.result == (0, 1, 2, 3)
    is_float = isinstance(op.result.type.element_type, ir.FloatType)
    return is_float and is_channels_last and conv.groups == 1 and suits_library(conv)


class Storage:
    """Answers questions about which values of one module XLA will store. It sees through calls, as XLA inlines them."""

    def __init__(self, module: ir.Module, graph: CallGraph) -> None:
        self._module = module
        self._graph = graph

    def is_stored(self, value: ir.Value, apart_from: ir.OpView) -> bool:
        """Tell whether a value has a buffer whatever becomes of the op `apart_from`, which reads or defines it.

        That is so if it is an argument, or if another op that no loop fusion takes in defines it, unless it stays
        inside a library fusion. Any other value is stored if a consumer besides `apart_from` cannot fuse its producer.
        """
        cursor = Cursor(self._graph, value)
        if value.owner != apart_from and all(map(_makes_buffer, _origins(cursor))):
            return not self._stays_in_library(cursor)
        uses = list(_uses(cursor))
        return any(use.op != apart_from and not _fuses_operand(use, is_only_use=len(uses) == 1) for use in uses)

    def reduction_inputs(self, operand: ir.Value) -> list[ir.Value]:
        """Return the values that the library fusion around a reduction of `operand` reads from buffers.

        For `(a * b + c).sum()` they are `a`, `b` and `c`. All are values of the function that holds `operand`.
        """
        inputs, _ = self._library_fusion(operand)
        return inputs

    def has_fused_convolution(self, operand: ir.Value) -> bool:
        """Tell whether the library computes a convolution as part of its reduction of `operand`."""
        _, products = self._library_fusion(operand)
        return any(map(fuses_in_library, products))

    def _library_fusion(self, operand: ir.Value) -> tuple[list[ir.Value], list[ir.OpView]]:
        """Walk back from a reduction's operand, and return the fusion's inputs, and its matmuls and convolutions."""
        found: list[ir.Value] = []
        products: list[ir.OpView] = []
        # Each entry is a value, and the last value on the way to it that is not inside a called function. If the walk
        # stops inside a call, that outer value stands for it.
        pending = [(Cursor(self._graph, operand), operand)]
        for _ in range(_MAX_OPS):
            if not pending:
                break
            cursor, outer = pending.pop()
            outer = outer if cursor.calls else cursor.value
            if len({use.op for use in cursor.uses()}) > 1:
                # The library does not take in an op that has a second consumer.
                found.append(outer)
            elif (source := cursor.through_call()) is not None:
                pending.append((source, outer))
            elif cursor.op is None or not _is_library_fusible(cursor.op):
                found.append(outer)
            elif is_op(cursor.op, stablehlo.DotGeneralOp, stablehlo.ConvolutionOp):
                # The walk ends at a product. Its operands are inputs, but inside a call they cannot be reported, as
                # they are values of another function.
                products.append(cursor.op)
                if not cursor.calls:
                    found += cursor.op.operands
            else:
                # A scalar is too small to count.
                operands = (source for source in dict.fromkeys(cursor.operands) if source.value.type.rank)
                pending += [(source, outer) for source in operands]
        return found, products

    def is_fused_into_reduction(self, result: ir.Value) -> bool:
        """Tell whether the library reduces the result of a matmul or a convolution as it computes it, with no
        buffer.
        """
        return any(map(_is_library_reduction, self._fused_users(result)))

    def feeds_fused_convolution(self, result: ir.Value) -> bool:
        """Tell whether a library fusion takes a result to another convolution, with no pool or sum between them."""
        return any(map(fuses_in_library, self._fused_users(result)))

    def _fused_users(self, result: ir.Value) -> Iterator[ir.OpView]:
        """Yield the chain of sole users of a result that a library fusion could take in, up to its first reduction."""
        cursor = Cursor(self._graph, result)
        for _ in range(_MAX_OPS):
            uses = list(cursor.uses())
            if len({use.op for use in uses}) != 1:
                return
            user = uses[0].op
            if _is_library_reduction(user):
                yield user
                return
            if short_name(user) not in _LIBRARY_FUSIBLE and not fuses_in_library(user):
                return
            yield user
            cursor = uses[0].result

    def fused_convolutions_before(self, operand: ir.Value) -> list[ir.OpView]:
        """Return the convolutions that a library fusion computes on its way to `operand`, through pools too."""
        found = []
        pending = [Cursor(self._graph, operand)]
        for _ in range(_MAX_OPS):
            if not pending:
                break
            for origin in pending.pop().origins():
                if origin.op is None or len({use.op for use in origin.uses()}) > 1:
                    continue
                if fuses_in_library(origin.op):
                    found.append(origin.op)
                if _is_library_fusible(origin.op) or _is_library_reduction(origin.op):
                    pending += [source for source in dict.fromkeys(origin.operands) if source.value.type.rank]
        return found

    def _stays_in_library(self, cursor: Cursor) -> bool:
        """Tell whether a value passes between a convolution and a pool, or back, inside one fusion."""
        if fuses_in_library(cursor.op):
            return self.is_fused_into_reduction(cursor.value)
        if cursor.op is None or not _is_library_reduction(cursor.op):
            return False
        readers = [use.op for use in cursor.uses()]
        return len(readers) == 1 and fuses_in_library(readers[0]) and self.is_fused_into_reduction(readers[0].result)

    @functools.cached_property
    def largest(self) -> int:
        """The size in bytes of the largest tensor that the program is sure to hold."""
        values = [value for op in find_ops_by_name(self._module, _STORING) for value in (*op.operands, *op.results)]
        # The arguments and results of the entry points, which are the functions that have no caller, are stored too.
        entries = (function.type for function in self._graph.functions.values() if not self._graph.callers(function))
        kinds = [kind for entry in entries for kind in (*entry.inputs, *entry.results)]
        return max(map(size_in_bytes, [*values, *kinds]), default=0)


def _origins(cursor: Cursor) -> Iterator[Cursor]:
    """Yield the values that a value comes from, looking through calls and reshapes, which share their operand's
    buffer.
    """
    for origin in cursor.origins():
        yield from _origins(origin.operands[0]) if _is_reshape(origin.op) else [origin]


def _uses(cursor: Cursor) -> Iterator[Use]:
    """Yield the uses of a value, looking through calls and reshapes."""
    for use in cursor.uses():
        yield from _uses(use.result) if _is_reshape(use.op) else [use]


def _is_reshape(op: ir.OpView | None) -> bool:
    """Tell whether an op is a reshape, or a broadcast that only adds dimensions of size 1."""
    if op is None or not is_op(op, stablehlo.ReshapeOp, stablehlo.BroadcastInDimOp):
        return False
    return size_in_bytes(op.operands[0]) == size_in_bytes(op.results[0])


def _makes_buffer(origin: Cursor) -> bool:
    """Tell whether a value is an argument, or the result of an op that no loop fusion takes in."""
    return origin.op is None or not _is_loop_fusible(origin.op)


def _is_loop_fusible(op: ir.OpView) -> bool:
    """Tell whether a loop fusion can take in an op."""
    if (
        is_op(op, stablehlo.ConcatenateOp)
        and (shape := op.result.type.shape)[1:]
        and op.dimension.value == len(shape) - 1
    ):
        return shape[-1] < _MIN_UNFUSED_COLUMNS
    return short_name(op) in _LOOP_FUSIBLE or op.operation.name.startswith("chlo.")


def _is_library_fusible(op: ir.OpView) -> bool:
    """Tell whether a library fusion can take in an op that comes before its reduction."""
    return short_name(op) in _LIBRARY_FUSIBLE or is_op(op, stablehlo.DotGeneralOp) or fuses_in_library(op)


def _is_library_reduction(op: ir.OpView) -> bool:
    """Tell whether an op can end a library fusion: it is a `reduce`, or a pool whose windows do not overlap."""
    if is_op(op, stablehlo.ReduceWindowOp):
        return op.window_strides == op.window_dimensions
    return is_op(op, stablehlo.ReduceOp)


def _fuses_operand(use: Use, *, is_only_use: bool) -> bool:
    """Tell whether a consumer can compute its operand itself, so that the operand needs no buffer."""
    return _is_loop_fusible(use.op) or (is_only_use and _is_library_reduction(use.op))
