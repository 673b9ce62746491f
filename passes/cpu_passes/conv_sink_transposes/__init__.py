from __future__ import annotations

import math
from collections.abc import Sequence

from jax.extend.mlir import ir

from hlopass.dialect_utils.ir.call_graph import CallGraph
from hlopass.dialect_utils.ir.constants import Constants
from hlopass.dialect_utils.ir.dead_code import replace_values
from hlopass.dialect_utils.ir.ops import copy_frontend_attributes, only_user
from hlopass.dialect_utils.ir.ordering import sort_in_block_order
from hlopass.dialect_utils.tensor.tensor import Tensor
from hlopass.passes.cpu_passes.conv_sink_transposes.region import Region, keeps_order, swap_of
from hlopass.passes.cpu_passes.norm_generate_kernel.shapes import LoopShape, Piece
from hlopass.passes.lib.cpu.fusion.activations import inline_activations
from hlopass.passes.lib.cpu.fusion.broadcasts import pattern_of
from hlopass.passes.lib.cpu.kernels.convolutions import conv_kernel_calls, problem_of
from hlopass.passes.lib.manager.registry import register_pass
from hlopass.passes.lib.manager.run import Run, shared_shardings
from hlopass.passes.lib.targets.cpu.fences import Fences


@register_pass("conv-sink-transposes", needs=["stablehlo.custom_call"])
def sink_transposes(module: ir.Module, run: Run) -> None:
    """Keep a channels-first network's tensors in its generated kernels' layout from one layer to the next.

        transpose(f(transpose(kernel(x, k))))  ->  f(kernel(x, k))

    `f` is any elementwise ops, broadcasts and sums, such as a norm, an activation and their gradients. Equinox and
    ports from PyTorch have their features first, and a wide layer's kernel has them last. Small functions, such as
    `relu`, are inlined first.

    Left alone: every op without generated kernels; ops that would need as many transposes as they save; sharded ops.
    """
    layers = [op for op, kernel in conv_kernel_calls(module) if not problem_of(kernel).is_kernel_gradient]
    constants, fences, seen = Constants(CallGraph(module)), Fences(module), set[ir.Value]()
    layers = [op for op in layers if _transposed(op.result, constants)]
    inline_activations(module, [_transposed(op.result, constants) for op in layers], run)
    constants, is_local = Constants(CallGraph(module)), shared_shardings(module, run).is_local
    regions = []
    for op in layers:
        if (
            (start := _transposed(op.result, constants)) is not None
            and start not in seen
            and (swap := swap_of(start.owner))
        ):
            region = Region(LoopShape(swap.outer, swap.columns, swap.rows), constants)
            region.grow(start, is_local)
            seen.update(region.inputs)
            if region.saved > 0:
                run.rewrote(op, f"the ops after it run in its layout, which saves {region.saved} of their transposes")
                regions.append(_Swap(region, op.result.type.shape, fences))
    replaced = {value: new for swap in regions for value, new in swap.build().items()}
    replace_values(replaced)


def _transposed(value: ir.Value, constants: Constants) -> ir.Value | None:
    """The result of the transpose that alone reads it."""
    while op := only_user(value):
        if not keeps_order(op, constants):
            return op.results[0] if swap_of(op) else None
        value = op.results[0]
    return None


class _Swap:
    """Builds a region again, on tensors of this shape."""

    def __init__(self, region: Region, shape: Sequence[int], fences: Fences) -> None:
        self._region, self._shape, self._fences = region, shape, fences
        self._known: dict[ir.Value, Tensor] = {}

    def build(self) -> dict[ir.Value, ir.Value]:
        """What stands for each of the module's values."""
        region, found = self._region, dict[ir.Value, ir.Value]()
        for op in sort_in_block_order(region.ops):
            with ir.InsertionPoint(op), op.location:
                self._known[value := op.results[0]] = new = self._copy(op)
                readers = [use.owner for use in value.uses if use.owner in region.readers]
                if any(not region.is_exit(reader) and not region.sums(reader) for reader in readers):
                    found[value] = (
                        self._swapped(new, region.cut.columns, region.cut.rows).reshape(value.type.shape).value
                    )
                for reader in readers:
                    if region.is_exit(reader):
                        found[reader.result] = new.reshape(reader.result.type.shape).value
                    elif total := region.sums(reader):
                        found[total[0]] = _sum(new, total[1]).reshape(total[0].type.shape).value
                        copy_frontend_attributes(reader, found[total[0]], [new.value])
        return found

    def _copy(self, op: ir.OpView) -> Tensor:
        if keeps_order(op, self._region.constants):
            return self._operand(op.operands[0])
        operands = [self._operand(value).value if value.type.rank else value for value in op.operands]
        copy = op.operation.clone().opview
        for number, operand in enumerate(operands):
            copy.operands[number] = operand
        copy.results[0].set_type(ir.RankedTensorType.get(list(self._shape), op.results[0].type.element_type))
        return Tensor(copy.results[0])

    def _operand(self, value: ir.Value) -> Tensor:
        region = self._region
        if value in self._known:
            return self._known[value]
        if region.is_entry(value):
            source = value.owner.operand
            while keeps_order(source.owner, region.constants):
                source = source.owner.operands[0]
            new = Tensor(source).reshape(self._shape)
        elif small := region.spreads(value):
            new = _spread(Tensor(small[0]), small[1], self._shape)
        else:
            new = self._swapped(Tensor(value), region.cut.rows, region.cut.columns).reshape(self._shape)
        return self._known.setdefault(value, new)

    def _swapped(self, x: Tensor, rows: int, columns: int) -> Tensor:
        y = x.reshape([self._region.cut.outer, rows, columns]).transpose([0, 2, 1])
        return Tensor(self._fences.add(y.value, [x.value]))


def _new_order(pieces: Sequence[Piece]) -> list[int]:
    return sorted(range(len(pieces)), key=lambda number: "ocr".index(pieces[number].axis))


def _spread(small: Tensor, pieces: Sequence[Piece], shape: Sequence[int]) -> Tensor:
    kept = [piece for piece in pieces if piece.is_kept]
    small = small.reshape([piece.size for piece in kept]).transpose(_new_order(kept))
    pieces = [pieces[number] for number in _new_order(pieces)]
    sizes, axes = [piece.size for piece in pieces], [axis for axis, piece in enumerate(pieces) if piece.is_kept]
    # An epilogue reads only a broadcast to the kernel's own shape.
    pattern = pattern_of(sizes, axes)
    whole = [axis for axis in range(len(shape)) if any(a <= math.prod(shape[axis + 1 :]) < b for a, b in pattern)]
    if pattern_of(shape, whole) == pattern:
        sizes, axes = list(shape), whole
    return small.reshape([sizes[axis] for axis in axes]).broadcast(sizes, axes).reshape(shape)


def _sum(x: Tensor, pieces: Sequence[Piece]) -> Tensor:
    moved = [pieces[number] for number in _new_order(pieces)]
    total = x.reshape([piece.size for piece in moved]).sum(
        [axis for axis, piece in enumerate(moved) if not piece.is_kept]
    )
    order = _new_order([piece for piece in pieces if piece.is_kept])
    return total.transpose([order.index(number) for number in range(len(order))])
