"""Building a plan: a manual region around one local convolution."""

from __future__ import annotations

import functools
import itertools
import math
from dataclasses import replace

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from hlopass.dialect_utils.conv.convolution import Window
from hlopass.dialect_utils.conv.op import build_convolution
from hlopass.dialect_utils.conv.words import keep_role
from hlopass.dialect_utils.halo.exchange import reshard_dimension
from hlopass.dialect_utils.halo.shards import CurrentShard
from hlopass.dialect_utils.ir.calls import copy_ops
from hlopass.dialect_utils.ir.ops import copy_frontend_attributes
from hlopass.dialect_utils.sharding.annotations import MHLO_SHARDING
from hlopass.dialect_utils.sharding.manual_region import Devices, Dimensions, at_border
from hlopass.dialect_utils.sharding.mesh import SDY_SHARDING, count_shards
from hlopass.dialect_utils.tensor.tensor import Tensor
from hlopass.dialect_utils.tiling.ranges import RequiredRange, TileRange
from hlopass.dialect_utils.tiling.windows import TiledTaps, convolve_tiled_taps, input_footprint
from hlopass.passes.conv_partition_parallel_dims.plan import INPUT, KERNEL, RESULT, PartitionPlan
from hlopass.passes.conv_partition_parallel_dims.reversal import erase_if_unused, plan_reversals
from hlopass.passes.lib.conv.forms.lowerings.base import precision_config
from hlopass.passes.lib.conv.forms.lowerings.products import PLANNED
from hlopass.passes.lib.conv.problem.factors import Factor

_LAYOUT_OPS = (
    stablehlo.BroadcastInDimOp,
    stablehlo.ConstantOp,
    stablehlo.ConvertOp,
    stablehlo.ReshapeOp,
    stablehlo.ReverseOp,
    stablehlo.TransposeOp,
)


def localize(op: stablehlo.ConvolutionOp, plan: PartitionPlan, devices: Devices, shardings: list[Dimensions]) -> None:
    """Replaces `op`. Its operands and its result keep `shardings`, so the rest of the program is partitioned as before.

    At the border of the region each factor is a dimension of its own, padded to whole shards.
    """
    reversals = plan_reversals(op, plan)
    padded = [
        [size * count_shards(axes) for size, axes in zip(plan.block(role, cut), cut.values(), strict=True)]
        for role, cut in enumerate(map(plan.placement, (INPUT, KERNEL, RESULT)))
    ]
    exact = [[tensor.sizes[name] for name in tensor.factors] for tensor in plan.tensors]

    def pin(role: int, x: Tensor, is_moved: bool) -> Tensor:
        is_resharded = plan.placement(role) != plan.wanted[role] or padded[role] != exact[role]
        return devices.constrain(x, shardings[role]) if is_moved or is_resharded else x

    def enter(role: int) -> tuple[Tensor, Dimensions]:
        source = reversals.sources[role]
        x = pin(role, Tensor(source), source != op.operands[role]).reverse(sorted(reversals.axes[role]))
        x = at_border(x.reshape(exact[role]), padded[role])
        return _stop_over(x, plan, role, devices), list(plan.placement(role).values())

    with ir.InsertionPoint(op), op.location:
        # Later passes can use a constant kernel only if they see it.
        is_whole = not any(plan.placement(KERNEL).values())
        constant = _constant_ops(reversals.sources[KERNEL]) if is_whole else []
        operands = {"input": enter(INPUT)} | ({} if constant else {"kernel": enter(KERNEL)})
        for loop in plan.halos.values():
            operands[str(loop.axes)] = Tensor.iota([loop.count], 0, ir.IntegerType.get_signless(32)), [loop.axes]

        def body(*blocks: Tensor) -> Tensor:
            named = dict(zip(operands, blocks, strict=True))
            shards = CurrentShard(devices, lambda axes: named[str(axes)].reshape(()))
            copies: dict[ir.Value, ir.Value] = {}
            copy_ops(constant, copies)
            if constant:
                named["kernel"] = Tensor(copies[reversals.sources[KERNEL]]).reverse(sorted(reversals.axes[KERNEL]))
            kernel = named["kernel"].reshape(plan.block(KERNEL, plan.cuts(KERNEL)))
            y = _add_up(_with_halos(op, plan, named["input"], kernel, shards), plan, devices)
            copy_frontend_attributes(op, y.value, [block.value for block in blocks])
            return y

        kind = ir.RankedTensorType.get(padded[RESULT], op.result.type.element_type)
        y = devices.run_locally(body, list(operands.values()), kind, list(plan.placement(RESULT).values()))
        y = _stop_over(y, plan, RESULT, devices)
        y = at_border(y, exact[RESULT]).reshape(op.result.type.shape)
        y = pin(RESULT, y.reverse(sorted(reversals.axes[RESULT])), bool(reversals.axes[RESULT]))
    reversals.last.results[0].replace_all_uses_with(y.value)
    erase_if_unused(reversals.last, list(reversals.sources[: 1 if constant else 2]))


def _stop_over(x: Tensor, plan: PartitionPlan, role: int, devices: Devices) -> Tensor:
    """XLA aborts on some reshardings of a dimension that axes such as 2 and 3 cut together. Those go in two steps."""
    pairs = [(axes, plan.wanted[role][name]) for name, axes in plan.placement(role).items()]
    sizes = [sorted(axis.size for axis in axes) for pair in pairs for axes in pair]
    if role not in plan.resharded or not any(
        b % a for of_dimension in sizes for a, b in itertools.pairwise(of_dimension)
    ):
        return x
    shared = (itertools.takewhile(lambda both: both[0] == both[1], zip(*pair, strict=False)) for pair in pairs)
    return devices.constrain(x, [tuple(axis for axis, _ in axes) for axes in shared])


def _constant_ops(value: ir.Value) -> list[ir.OpView]:
    """A constant and the ops that lay it out as `value`, in order. Empty if that is not what `value` is."""
    ops: list[ir.OpView] = []
    while isinstance(op := value.owner, _LAYOUT_OPS) and not {SDY_SHARDING, MHLO_SHARDING}.intersection(op.attributes):
        ops.insert(0, op)
        if isinstance(op, stablehlo.ConstantOp):
            return ops
        value = op.operands[0]
    return []


def _with_halos(
    op: stablehlo.ConvolutionOp, plan: PartitionPlan, x: Tensor, kernel: Tensor, shards: CurrentShard
) -> Tensor:
    """From even shares, to even shares."""

    def place(role: int, index: int) -> tuple[int, TileRange]:
        return plan.tensors[role].factors.index(index), TileRange.even(
            plan.axes[index], plan.tensors[role].sizes[index]
        )

    for index, loop in plan.halos.items():
        x = reshard_dimension(
            x,
            *place(INPUT, index),
            input_footprint(plan.conv.windows[index], index in plan.cut_taps).tensor_tiles(loop),
            shards,
        )
        if index in plan.cut_taps:
            kernel = reshard_dimension(kernel, *place(KERNEL, index), loop, shards)
    cut = {}
    for index in sorted(plan.halos.keys() & plan.cut_taps):
        # The kernel has been reversed already.
        window = replace(plan.conv.windows[index], reversed=False)
        taps = RequiredRange(plan.halos[index], range(window.taps), owner_only=True)
        cut[index] = TiledTaps(window, taps, place(INPUT, index)[0], place(KERNEL, index)[0])
    y = convolve_tiled_taps(x, kernel, cut, functools.partial(_convolve, op, plan), shards)
    for index in plan.halos.keys() - plan.cut_taps:
        axis, even = place(RESULT, index)
        y = reshard_dimension(y, axis, plan.halos[index], even, shards)
    return y


def _convolve(
    op: stablehlo.ConvolutionOp, plan: PartitionPlan, x: Tensor, kernel: Tensor, windows: dict[int, Window]
) -> Tensor:
    """The local convolution, from and to tensors with one dimension for each factor. `windows` replace the plan's."""
    conv, layout = plan.local
    kept = [index for index in range(plan.conv.rank) if index not in plan.as_groups]
    conv = replace(conv, windows=tuple(windows.get(index, w) for index, w in zip(kept, conv.windows, strict=True)))
    groups: list[Factor] = [*plan.as_groups, *(["groups"] if plan.conv.groups > 1 else [])]

    def arrange(axes: tuple[int, ...], dimensions: list[list[Factor]]) -> list[list[Factor]]:
        return [dimensions[axes.index(axis)] for axis in range(len(axes))]

    def merge(role: int, tensor: Tensor, dimensions: list[list[Factor]]) -> Tensor:
        place = plan.tensors[role].factors.index
        shape = [math.prod(tensor.shape[place(name)] for name in names) for names in dimensions]
        return tensor.transpose([place(name) for names in dimensions for name in names]).reshape(shape)

    spatial: list[list[Factor]] = [[index] for index in kept]
    is_batch_grouped = layout.batch_grouped if conv.groups > 1 else plan.layout.batch_grouped
    on_batch, on_features = (groups, []) if is_batch_grouped else ([], groups)
    x = merge(INPUT, x, arrange(layout.input, [[*on_batch, "batch"], *spatial, [*on_features, "inputs"]]))
    kernel = merge(KERNEL, kernel, arrange(layout.kernel, [*spatial, ["inputs"], [*groups, "outputs"]]))
    y = build_convolution(conv, layout, x, kernel, op.result.type.element_type, precision_config(plan.precision))
    for name in op.attributes:
        if name.startswith("hlopass."):
            y.value.owner.attributes[name] = op.attributes[name]
    keep_role(op, y.value.owner)
    if plan.keeps_parallel:
        y.value.owner.attributes[PLANNED] = ir.UnitAttr.get()
    order = [name for names in arrange(layout.result, [["batch"], *spatial, [*groups, "outputs"]]) for name in names]
    sizes = dict(zip(plan.tensors[RESULT].factors, plan.block(RESULT, plan.cuts(RESULT)), strict=True))
    sizes |= {index: loop.size for index, loop in plan.halos.items() if index not in plan.cut_taps}
    return y.reshape([sizes[name] for name in order]).transpose(list(map(order.index, sizes)))


def _add_up(y: Tensor, plan: PartitionPlan, devices: Devices) -> Tensor:
    left = plan.summed
    for name, axes in plan.scattered.items():
        y = devices.reduce_scatter(y, axes, plan.tensors[RESULT].factors.index(name))
        left = tuple(axis for axis in left if axis not in axes)
    return devices.all_reduce(y, left) if left else y
