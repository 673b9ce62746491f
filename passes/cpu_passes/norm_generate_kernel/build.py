"""A planned pass as a kernel, and as ops."""

from __future__ import annotations

from jax.extend.mlir import ir

from hlopass.dialect_utils.ir.ops import copy_frontend_attributes
from hlopass.dialect_utils.tensor.tensor import Tensor
from hlopass.passes.cpu_passes.norm_generate_kernel.graph import FusionNode, Result
from hlopass.passes.cpu_passes.norm_generate_kernel.plan import FusedLoop
from hlopass.passes.cpu_passes.norm_generate_kernel.shapes import LoopShape
from hlopass.passes.lib.cpu.kernels.loop_fusion import OF_COLUMNS, OF_ROWS, WHOLE, LoopFusionKernel, stretch_for


def kernel_of(sweep: FusedLoop, cut: LoopShape, number: str, bits: int) -> LoopFusionKernel:
    leaves, program, places = sweep.leaves, list[str](), dict[FusionNode, int]()

    def write(node: FusionNode) -> None:
        if sweep.reads(node):
            program.append(str(leaves.index(node)))
        elif node.operands and node in places:
            program.append(f"@{places[node]}")
        else:
            for operand in node.operands:
                write(operand)
            places[node] = len(program)
            program.append(node.word)

    for result in sweep.results:
        write(result.node)
    operands = tuple(WHOLE if leaf.pattern is None else cut.axes(leaf.pattern) for leaf in leaves)
    kinds = (
        WHOLE if r.pattern is None else OF_ROWS if "r" in cut.axes(r.pattern) else OF_COLUMNS for r in sweep.results
    )
    stretch = stretch_for(cut.outer * cut.rows, cut.columns, program)
    return LoopFusionKernel(number, bits, *cut, stretch, operands, tuple(program), tuple(kinds))


def anchor_of(sweep: FusedLoop) -> ir.OpView:
    """The op that it takes its place and its line of source from."""
    return _first_value(sweep.results[0]).owner


def build(sweep: FusedLoop, kernel: LoopFusionKernel) -> dict[ir.Value, ir.Value]:
    """What stands for each value. It reads the module's own values, and some of them may come after it."""
    cut, op, found = LoopShape(kernel.outer, kernel.rows, kernel.columns), anchor_of(sweep), {}
    with ir.InsertionPoint(op), op.location:
        operands = [_operand(leaf, axes, cut) for leaf, axes in zip(sweep.leaves, kernel.operands, strict=True)]
        shapes = [
            _first_value(result).type.shape if axes == WHOLE else [kernel.sizes[axis] for axis in axes]
            for result, axes in zip(sweep.results, kernel.results, strict=True)
        ]
        kinds = [
            ir.RankedTensorType.get(shape, ir.Type.parse(r.dtype))
            for shape, r in zip(shapes, sweep.results, strict=True)
        ]
        for result, axes, y in zip(sweep.results, kernel.results, kernel.call_for(operands, kinds), strict=True):
            y = y if axes == WHOLE else _finished(y, axes, result, cut)
            # Other sweeps read a stored node by its first value.
            for value in dict.fromkeys([*result.values, *filter(None, [result.node.value] * (axes == WHOLE))]):
                if value.type.element_type == y.element_type or value not in found:
                    found[value] = y.reshape(value.type.shape).convert(value.type.element_type).value
        copy_frontend_attributes(op, y.value, [leaf.value for leaf in sweep.leaves])
    return found


def _first_value(result: Result) -> ir.Value:
    return result.values[0] if result.values else result.node.value


def _operand(leaf: FusionNode, axes: str, cut: LoopShape) -> Tensor:
    source = Tensor(leaf.value)
    pieces = [] if leaf.pattern is None else [piece for piece in cut.pieces(leaf.pattern) or () if piece.axis in axes]
    if all(piece.is_kept for piece in pieces):
        return source
    kept = [axis for axis, piece in enumerate(pieces) if piece.is_kept]
    return source.reshape([pieces[axis].size for axis in kept]).broadcast([piece.size for piece in pieces], kept)


def _finished(partial: Tensor, axes: str, result: Result, cut: LoopShape) -> Tensor:
    """XLA adds up what is left, which is small."""
    pieces = cut.pieces(result.pattern or ()) or []
    sizes: list[tuple[int, bool]] = []
    for axis, size in zip(axes, partial.shape, strict=True):
        sizes += [(size, False)] if axis == "s" else [piece[1:] for piece in pieces if piece.axis == axis]
    summed = [axis for axis, (_, is_kept) in enumerate(sizes) if not is_kept]
    return partial.reshape([size for size, _ in sizes]).sum(summed)
