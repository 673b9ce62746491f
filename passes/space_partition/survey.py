"""A first look, which spares most sharded programs the whole analysis."""

from __future__ import annotations

from collections.abc import Iterable

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from hlopass.dialect_utils.conv.convolution import is_trivial
from hlopass.dialect_utils.conv.op import read_convolution, why_untouchable
from hlopass.dialect_utils.indexing.band import BandedProductMatcher
from hlopass.dialect_utils.indexing.dimension_numbers import GatherScatterDims
from hlopass.dialect_utils.ir.call_graph import CallGraph
from hlopass.dialect_utils.ir.constants import Constants
from hlopass.dialect_utils.ir.ops import (
    find_ops,
    find_ops_by_name,
    has_static_shape,
    is_op,
    short_name,
    terminator_operands,
)
from hlopass.dialect_utils.loops.batched import batch_predicate
from hlopass.dialect_utils.sharding.annotations import AttributeSite
from hlopass.dialect_utils.sharding.manual_region import REGION_BORDER
from hlopass.dialect_utils.sharding.mesh import SDY_SHARDING
from hlopass.dialect_utils.sharding.module_shardings import ModuleShardings
from hlopass.dialect_utils.windows.read import read_windows

_NAMES = "concatenate convolution dot_general dynamic_slice dynamic_update_slice gather pad reduce_window reverse"
SPATIAL = [*(f"stablehlo.{name}" for name in f"{_NAMES} scatter select_and_scatter slice".split()), "chlo.scan"]
_FEW_CELLS = 8


def spatial_axes(
    module: ir.Module, shardings: ModuleShardings, within: ir.OpView | None = None
) -> dict[str, ir.OpView]:
    """The mesh axes that halos cross, each with the first op that asks for one."""
    bands, found = BandedProductMatcher(Constants(CallGraph(module))), dict[str, ir.OpView]()
    for op in find_ops_by_name(module if within is None else within, SPATIAL):
        number, axes = near_axes(op, bands)
        for site in shardings.at_call_sites(op) if axes else ():
            is_alike = op.results[0].type.rank == op.operands[number].type.rank and short_name(op) != "convolution"
            known = (site.operands[number], site.results[0] if is_alike else None)
            for sharding in filter(None, () if site.manual else known):
                found = {part.name: op for axis in axes for part in sharding.dimensions[axis]} | found
    return found


def waiting_in_loops(module: ir.Module, shardings: ModuleShardings, with_lanes: bool) -> bool:
    """Whether some loop reads a single cell of a sharded dimension, or tests lanes that are sharded."""
    graph, read = CallGraph(module), list[tuple[ir.OpView, Iterable[int]]]()
    for op in find_ops(module, stablehlo.WhileOp, stablehlo.SliceOp, stablehlo.DynamicSliceOp):
        if not all(map(has_static_shape, op.results)):
            continue
        if not is_op(op, stablehlo.WhileOp):
            sizes = enumerate(zip(op.operand.type.shape, op.result.type.shape, strict=True))
            axes = [axis for axis, (size, kept) in sizes if kept == 1 < size]
            read += [(op, axes)] * (
                bool(axes) and REGION_BORDER not in op.attributes and graph.is_in_loop_or_branch(op)
            )
        elif with_lanes and (lanes := batch_predicate(op)) is not None:
            read += [(use.owner, range(lanes.type.rank)) for use in lanes.uses if use.operand_number == 0]
    sites = ((site, axes) for op, axes in read for site in shardings.at_call_sites(op) if not site.manual)
    return any((found := site.operands[0]) and found.dimensions[axis] for site, axes in sites for axis in axes)


def near_axes(op: ir.OpView, bands: BandedProductMatcher, *, with_far: bool = False) -> tuple[int, list[int]]:
    """An operand by its number, and its axes along which an op reads nearby cells, or also those of `far_axes`."""
    is_static = all(map(has_static_shape, (*op.operands, *op.results)))
    if op.operation.name not in SPATIAL or REGION_BORDER in op.attributes or not is_static:
        return 0, []
    (number, axes), far = _reached(op, bands), far_axes(op)
    return number, [axis for axis in axes if with_far or axis not in far]


def far_axes(op: ir.OpView) -> list[int]:
    """Along these it changes a length by much, as a split of features does. XLA deals those out as well as may be."""
    name = short_name(op)
    if name not in ("concatenate", "pad", "slice"):
        return []
    after = op.result.type.shape
    before = map(max, zip(*(value.type.shape for value in op.operands if value.type.rank), strict=True))
    is_plain = [True] * len(after) if name == "concatenate" else _is_dense(op)
    sizes = enumerate(zip(before, after, is_plain, strict=True))
    return [axis for axis, (old, new, plain) in sizes if plain and abs(new - old) > max(old, new) // 4 + _FEW_CELLS]


def _is_dense(op: ir.OpView) -> list[bool]:
    return [step == 1 for step in op.strides] if short_name(op) == "slice" else [not n for n in op.interior_padding]


def has_parallel_dimension(module: ir.Module, shardings: ModuleShardings) -> bool:
    """Whether a convolution is sharded along one. Its reversals then cancel, which only its own pass knows."""
    for op in find_ops(module, stablehlo.ConvolutionOp):
        if not why_untouchable(op):
            conv, layout = read_convolution(op)
            parallel = [index for index, window in enumerate(conv.windows) if window.parallel()]
            places = layout.input[1:], layout.kernel, layout.result[1:]
            for site in shardings.at_call_sites(op) if parallel else ():
                pairs = zip(site.operands + site.results, places, strict=True)
                if any(found and found.dimensions[axes[index]] for found, axes in pairs for index in parallel):
                    return True
    return False


def contested_result(module: ir.Module, shardings: ModuleShardings) -> int | None:
    """Returns the number of a result whose sharding in stock JAX cannot be foreseen, and so not be kept."""
    symbols = ir.SymbolTable(module.operation)
    if "main" not in symbols or len((main := symbols["main"]).body.blocks) != 1:
        return None
    for number, value in enumerate(terminator_operands(main.entry_block)):
        if AttributeSite(main, "result", number).get(SDY_SHARDING) is None and shardings.depends_on_conflict(value):
            return number
    return None


def _reached(op: ir.OpView, bands: BandedProductMatcher) -> tuple[int, list[int]]:
    """An operand by its number, and its axes along which cells move."""
    match short_name(op):
        case "convolution":
            return 0, stablehlo.ConvDimensionNumbers(op.dimension_numbers).input_spatial_dimensions
        case "dot_general":
            found = bands.product(op)
            return (list(op.operands).index(found.source), [found.axis]) if found else (0, [])
        case "reverse":
            return 0, list(op.dimensions)
        case "concatenate" | "chlo.scan":
            return 0, [op.attributes["dimension"].value]
        case "reduce_window" | "select_and_scatter":
            return 0, [axis for axis, window in enumerate(read_windows(op)) if not is_trivial(window)]
        case "gather" | "scatter":
            return 0, GatherScatterDims.from_op(op).indexed if len(op.results) == 1 else []
    part = op.update if short_name(op) == "dynamic_update_slice" else op.results[0]
    lows = list(op.edge_padding_low) if short_name(op) == "pad" else [0] * part.type.rank
    sizes = zip(op.operands[0].type.shape, part.type.shape, lows, strict=True)
    return 0, [axis for axis, (size, other, low) in enumerate(sizes) if size != other or low]
