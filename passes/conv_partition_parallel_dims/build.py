"""Emitting a `PartitionPlan`: a manual region in which each device runs one local convolution.

    outside the region   constrain, reverse, reshape to factors, pad to even shards
    inside the region    exchange halos, convolve, redistribute the outputs, reduce-scatter or all-reduce
    outside the region   crop, reshape back, reverse, constrain

Tensors cross the border of the region in *factored* shape, with one dimension for each factor, so that groups and
features can be sharded separately. A *factor* is one loop of the convolution: "batch", "groups", "inputs" or "outputs"
(the features of a group), or a spatial dimension, by its index. A *role* is `INPUT`, `KERNEL` or `RESULT`.

A *placement* gives the mesh axes that shard each factor, and each tensor has three: the *outside* one in the program
around the op, the *border* one at the region's edge, and the *local* one at the convolution. The last two differ only
for a result that is reduce-scattered.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import replace

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from hlopass.dialect_utils.conv.convolution import Window
from hlopass.dialect_utils.conv.op import build_convolution
from hlopass.dialect_utils.conv.roles import keep_role
from hlopass.dialect_utils.halo.exchange import reshard_dimension
from hlopass.dialect_utils.halo.shards import CurrentShard
from hlopass.dialect_utils.ir.copying import copy_ops
from hlopass.dialect_utils.ir.ops import copy_frontend_attributes
from hlopass.dialect_utils.sharding.annotations import MHLO_SHARDING
from hlopass.dialect_utils.sharding.manual_region import DimensionAxes, MeshContext, pad_or_crop_at_border
from hlopass.dialect_utils.sharding.mesh import SDY_SHARDING, Axes, count_shards
from hlopass.dialect_utils.tensor.tensor import Tensor
from hlopass.dialect_utils.tiling.ranges import RequiredRange, TileRange
from hlopass.dialect_utils.tiling.windows import TiledTaps, convolve_tiled_taps
from hlopass.passes.conv_partition_parallel_dims.plan import INPUT, KERNEL, RESULT, PartitionPlan
from hlopass.passes.conv_partition_parallel_dims.reversal import erase_if_unused, plan_reversals
from hlopass.passes.lib.conv.forms.lowerings.base import precision_config
from hlopass.passes.lib.conv.forms.lowerings.products import PLANNED
from hlopass.passes.lib.conv.problem.factors import Factor

# The ops that may make up a constant kernel: the constant itself, and cheap ops that rearrange or convert it.
_CONSTANT_KERNEL_OPS = (
    stablehlo.BroadcastInDimOp,
    stablehlo.ConstantOp,
    stablehlo.ConvertOp,
    stablehlo.ReshapeOp,
    stablehlo.ReverseOp,
    stablehlo.TransposeOp,
)


def build_partitioned_convolution(
    op: stablehlo.ConvolutionOp, plan: PartitionPlan, devices: MeshContext, shardings: list[DimensionAxes]
) -> None:
    """Replace `op` with the manual region that `plan` describes.

    `shardings` has the sharding of each role's tensor before the rewrite. The operands and the result keep those, so
    the rest of the program is partitioned as before.
    """
    # The program's reverses next to `op` are replaced too, since they may cancel those that the region needs. So the
    # rewrite starts from the values `reversals.sources`, and ends at the op `reversals.last`.
    reversals = plan_reversals(op, plan)
    factored_shapes = [[tensor.sizes[name] for name in tensor.factors] for tensor in plan.tensors]
    padded_shapes = [_padded_shape(plan, role) for role in (INPUT, KERNEL, RESULT)]

    def keep_sharding(role: int, x: Tensor, *, is_reversed: bool) -> Tensor:
        """Constrain `x` to its original sharding, unless the region's border already implies that sharding."""
        is_resharded = plan.border_placement(role) != plan.outside_placements[role]
        is_padded = padded_shapes[role] != factored_shapes[role]
        return devices.constrain(x, shardings[role]) if is_reversed or is_resharded or is_padded else x

    def prepare_operand(role: int) -> tuple[Tensor, DimensionAxes]:
        """Bring the input or the kernel to the border of the region, and return it with its sharding there."""
        source = reversals.sources[role]
        x = keep_sharding(role, Tensor(source), is_reversed=source != op.operands[role])
        x = x.reverse(sorted(reversals.axes[role]))
        x = pad_or_crop_at_border(x.reshape(factored_shapes[role]), padded_shapes[role])
        return _reshard_in_two_steps(x, plan, role, devices), list(plan.border_placement(role).values())

    with ir.InsertionPoint(op), op.location:
        # A constant kernel is rebuilt inside the region, where later passes can see its values and exploit them.
        is_kernel_replicated = not any(plan.border_placement(KERNEL).values())
        constant_ops = _constant_kernel_ops(reversals.sources[KERNEL]) if is_kernel_replicated else []
        operands = {"input": prepare_operand(INPUT)}
        if not constant_ops:
            operands["kernel"] = prepare_operand(KERNEL)
        # A halo exchange needs each device's shard index. A sharded iota gives every device its own.
        for tile in plan.halo_dims.values():
            operands[str(tile.axes)] = Tensor.iota([tile.count], 0, ir.IntegerType.get_signless(32)), [tile.axes]

        def body(*arguments: Tensor) -> Tensor:
            """Build the inside of the region, from one device's shards of `operands`."""
            local = dict(zip(operands, arguments, strict=True))
            shards = CurrentShard(devices, lambda axes: local[str(axes)].reshape(()))
            if constant_ops:
                copies: dict[ir.Value, ir.Value] = {}
                copy_ops(constant_ops, copies)
                local["kernel"] = Tensor(copies[reversals.sources[KERNEL]]).reverse(sorted(reversals.axes[KERNEL]))
            kernel = local["kernel"].reshape(plan.shard_shape(KERNEL, plan.local_placement(KERNEL)))
            y = _convolve_with_halos(op, plan, local["input"], kernel, shards)
            y = _sum_across_devices(y, plan, devices)
            copy_frontend_attributes(op, y.value, [argument.value for argument in arguments])
            return y

        result_type = ir.RankedTensorType.get(padded_shapes[RESULT], op.result.type.element_type)
        y = devices.run_locally(
            body, list(operands.values()), result_type, list(plan.border_placement(RESULT).values())
        )
        y = _reshard_in_two_steps(y, plan, RESULT, devices)
        y = pad_or_crop_at_border(y, factored_shapes[RESULT]).reshape(op.result.type.shape)
        y = y.reverse(sorted(reversals.axes[RESULT]))
        y = keep_sharding(RESULT, y, is_reversed=bool(reversals.axes[RESULT]))
    reversals.last.results[0].replace_all_uses_with(y.value)
    # Erase the old ops, back to the sources. A kernel that was copied into the region goes too, if it is now unused.
    kept_roles = [INPUT] if constant_ops else [INPUT, KERNEL]
    erase_if_unused(reversals.last, [reversals.sources[role] for role in kept_roles])


def _padded_shape(plan: PartitionPlan, role: int) -> list[int]:
    """Return a tensor's factored shape, rounded up to even shards: 6 groups on 4 devices become 8."""
    placement = plan.border_placement(role)
    shard_shape = plan.shard_shape(role, placement)
    return [size * count_shards(axes) for size, axes in zip(shard_shape, placement.values(), strict=True)]


def _reshard_in_two_steps(x: Tensor, plan: PartitionPlan, role: int, devices: MeshContext) -> Tensor:
    """Add an intermediate sharding to a tensor at the region's border, if XLA might abort on resharding it directly.

    That happens to some dimensions that are sharded along axes whose sizes do not divide one another, such as 2 and 3.
    The intermediate sharding has only the major axes that both sides of the border share.
    """
    if role not in plan.resharded:
        return x
    pairs = [(axes, plan.outside_placements[role][name]) for name, axes in plan.border_placement(role).items()]
    if not any(_has_indivisible_sizes(axes) for pair in pairs for axes in pair):
        return x
    return devices.constrain(x, [_common_prefix(border, outside) for border, outside in pairs])


def _has_indivisible_sizes(axes: Axes) -> bool:
    """Return whether two of `axes` have sizes of which neither divides the other."""
    sizes = sorted(axis.size for axis in axes)
    return any(larger % smaller for smaller, larger in itertools.pairwise(sizes))


def _common_prefix(first: Axes, second: Axes) -> Axes:
    """Return the major axes that both lists start with."""
    equal_pairs = itertools.takewhile(lambda pair: pair[0] == pair[1], zip(first, second, strict=False))
    return tuple(axis for axis, _ in equal_pairs)


def _constant_kernel_ops(value: ir.Value) -> list[ir.OpView]:
    """Return a constant and the chain of ops that turn it into `value`, in program order.

    The list is empty if `value` is not made that way, or if one of the ops states a sharding.
    """
    ops: list[ir.OpView] = []
    while isinstance(op := value.owner, _CONSTANT_KERNEL_OPS):
        if SDY_SHARDING in op.attributes or MHLO_SHARDING in op.attributes:
            break
        ops.insert(0, op)
        if isinstance(op, stablehlo.ConstantOp):
            return ops
        value = op.operands[0]
    return []


def _convolve_with_halos(
    op: stablehlo.ConvolutionOp, plan: PartitionPlan, x: Tensor, kernel: Tensor, shards: CurrentShard
) -> Tensor:
    """Exchange halos and convolve. The operands arrive, and the result leaves, as even shards in factored shape.

    `plan.halo_dims` has the sharded spatial dimensions that are not parallel. Along each, a device has a tile of the
    outputs or, if it is in `plan.tap_sharded_dims`, a tile of the taps, which gives a partial sum for all outputs.
    """

    def axis_of(role: int, dim: int) -> int:
        return plan.tensors[role].factors.index(dim)

    def even_shards(role: int, dim: int) -> TileRange:
        return TileRange.even(plan.factor_axes[dim], plan.tensors[role].sizes[dim])

    # Give each device the inputs that it reads, and the taps that it applies.
    for dim, tile in plan.halo_dims.items():
        x = reshard_dimension(x, axis_of(INPUT, dim), even_shards(INPUT, dim), plan.input_range(dim), shards)
        if dim in plan.tap_sharded_dims:
            kernel = reshard_dimension(kernel, axis_of(KERNEL, dim), even_shards(KERNEL, dim), tile, shards)

    sharded_taps = {}
    for dim in sorted(plan.halo_dims.keys() & plan.tap_sharded_dims):
        # The kernel has been reversed already.
        window = replace(plan.conv.windows[dim], reversed=False)
        # Each tap must count in exactly one device's sum, and the spare positions of the last tiles in none.
        taps = RequiredRange(plan.halo_dims[dim], range(window.taps), owner_only=True)
        sharded_taps[dim] = TiledTaps(window, taps, axis_of(INPUT, dim), axis_of(KERNEL, dim))
    y = convolve_tiled_taps(x, kernel, sharded_taps, functools.partial(_convolve_locally, op, plan), shards)

    # With an input dilation, a tile may have more outputs than an even shard has, so pass those on to their owners.
    for dim in plan.halo_dims.keys() - plan.tap_sharded_dims:
        y = reshard_dimension(y, axis_of(RESULT, dim), plan.halo_dims[dim], even_shards(RESULT, dim), shards)
    return y


def _convolve_locally(
    op: stablehlo.ConvolutionOp, plan: PartitionPlan, x: Tensor, kernel: Tensor, windows: dict[int, Window]
) -> Tensor:
    """Build one device's convolution. The operands and the result are in factored shape.

    `windows` overrides the plan's window for some spatial dimensions, namely those whose taps are sharded.
    """
    conv, layout = plan.local_convolution
    # Parallel dimensions usually become groups, so the local convolution may have fewer spatial dimensions than `op`.
    spatial_dims = [dim for dim in range(plan.conv.rank) if dim not in plan.dims_as_groups]
    planned_windows = zip(spatial_dims, conv.windows, strict=True)
    conv = replace(conv, windows=tuple(windows.get(dim, window) for dim, window in planned_windows))

    def in_layout_order(axes: Sequence[int], dimensions: list[list[Factor]]) -> list[list[Factor]]:
        """Reorder the dimensions of a tensor, of which dimension `i` belongs at position `axes[i]`."""
        return [dimensions[axes.index(axis)] for axis in range(len(axes))]

    def merge_factors(role: int, tensor: Tensor, dimensions: list[list[Factor]]) -> Tensor:
        """Transpose and reshape a tensor in factored shape, so that each dimension holds the listed factors."""
        axis_of = plan.tensors[role].factors.index
        shape = [math.prod(tensor.shape[axis_of(name)] for name in names) for names in dimensions]
        return tensor.transpose([axis_of(name) for names in dimensions for name in names]).reshape(shape)

    # List the factors in each dimension of the local op's tensors. The groups go with the input's batch or features.
    groups: list[Factor] = list(plan.dims_as_groups)
    if plan.conv.groups > 1:
        groups.append("groups")
    spatial: list[list[Factor]] = [[dim] for dim in spatial_dims]
    # If a device has one group, its factors have size 1 and may go on either side, so they stay where `op` has them.
    is_batch_grouped = layout.batch_grouped if conv.groups > 1 else plan.layout.batch_grouped
    on_batch, on_features = (groups, []) if is_batch_grouped else ([], groups)
    input_factors = in_layout_order(layout.input, [[*on_batch, "batch"], *spatial, [*on_features, "inputs"]])
    kernel_factors = in_layout_order(layout.kernel, [*spatial, ["inputs"], [*groups, "outputs"]])
    result_factors = in_layout_order(layout.result, [["batch"], *spatial, [*groups, "outputs"]])

    x = merge_factors(INPUT, x, input_factors)
    kernel = merge_factors(KERNEL, kernel, kernel_factors)
    y = build_convolution(conv, layout, x, kernel, op.result.type.element_type, precision_config(plan.precision))
    for name in op.attributes:
        if name.startswith("hlopass."):
            y.value.owner.attributes[name] = op.attributes[name]
    # This is another sense of "role": whether remarks call the op a layer's output or one of its gradients.
    keep_role(op, y.value.owner)
    if plan.keeps_parallel:
        # Otherwise a later pass would turn the parallel dimensions into groups after all.
        y.value.owner.attributes[PLANNED] = ir.UnitAttr.get()

    # Split the result into its factors again, and put those in the plan's order.
    order = [name for names in result_factors for name in names]
    shard_shape = plan.shard_shape(RESULT, plan.local_placement(RESULT))
    sizes = dict(zip(plan.tensors[RESULT].factors, shard_shape, strict=True))
    # Where the outputs are sharded, the device has computed its whole tile, which may be longer than an even shard.
    sizes |= {dim: tile.size for dim, tile in plan.halo_dims.items() if dim not in plan.tap_sharded_dims}
    return y.reshape([sizes[name] for name in order]).transpose([order.index(name) for name in sizes])


def _sum_across_devices(y: Tensor, plan: PartitionPlan, devices: MeshContext) -> Tensor:
    """Add up the devices' partial results: by reduce-scatter where the plan allows it, and by all-reduce otherwise."""
    remaining = plan.summed_axes
    for name, axes in plan.scattered_axes.items():
        y = devices.reduce_scatter(y, axes, plan.tensors[RESULT].factors.index(name))
        remaining = tuple(axis for axis in remaining if axis not in axes)
    return devices.all_reduce(y, remaining) if remaining else y
