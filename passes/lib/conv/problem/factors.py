"""A convolution's dimensions as *factors*, in Shardy's sense: the iteration dimensions that its tensors share.

One dimension of a tensor may be made of two factors, as the features of a grouped convolution are (groups, inputs).
`conv-partition-parallel-dims` plans with factors, and `parallel_rule` tells sharding propagation of them.

A spatial dimension is *parallel* if each output reads one input and one tap of its own, so that it acts as a batch
dimension of all three tensors. See `Window.parallel`.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import sdy, stablehlo

from hlopass.dialect_utils.conv.convolution import Convolution
from hlopass.dialect_utils.conv.op import Layout, read_convolution, why_untouchable
from hlopass.dialect_utils.sharding.mesh import Axes, count_shards

# "batch", "groups", "inputs", "outputs", or the index of a spatial dimension.
Factor = str | int
# The mesh axes that shard each factor, major first.
Placement = dict[Factor, Axes]
# Positions in the tuple (input, kernel, result).
_KERNEL = 1
_RESULT = 2


@dataclass(frozen=True)
class FactoredTensor:
    """One tensor of a convolution: the factors of each of its dimensions, major first, and their sizes."""

    dimensions: tuple[tuple[Factor, ...], ...]
    sizes: dict[Factor, int]

    @property
    def factors(self) -> list[Factor]:
        """All the tensor's factors, major first."""
        return [factor for factors in self.dimensions for factor in factors]

    def placement(self, dimensions: Sequence[Axes]) -> Placement:
        """Convert the mesh axes on each of the tensor's dimensions to the mesh axes on each of its factors."""
        placement: Placement = {}
        for factors, axes in zip(self.dimensions, dimensions, strict=True):
            parts = _split_mesh_axes(axes, *(self.sizes[factor] for factor in factors)) if len(factors) > 1 else (axes,)
            placement.update(zip(factors, parts, strict=True))
        return placement


def _split_mesh_axes(axes: Axes, groups: int, features: int) -> tuple[Axes, Axes]:
    """Divide the mesh axes of a (groups, features) dimension between its two factors.

    The groups take all the axes, unevenly if need be, unless several devices can split each group evenly. With 2 groups
    of 8 features on an axis of 8 devices, the groups get a sub-axis of size 2, and the features one of size 4.
    """
    shards = count_shards(axes)
    if shards > groups and shards % groups == 0 and features % (shards // groups) == 0:
        # The groups take whole axes, major first, until one axis has room for the rest of them. That axis is split.
        groups_left = groups
        for index, axis in enumerate(axes):
            if axis.size % groups_left == 0:
                major, minor = axis.split(groups_left)
                return (*axes[:index], major), tuple(part for part in (minor, *axes[index + 1 :]) if part.size > 1)
            if groups_left % axis.size:
                break  # Neither size divides the other, so the groups do not end on a sub-axis.
            groups_left //= axis.size
    return axes, ()


def factor_tensors(conv: Convolution, layout: Layout) -> tuple[FactoredTensor, FactoredTensor, FactoredTensor]:
    """Return the factors of the input, the kernel and the result."""
    groups: tuple[Factor, ...] = ("groups",) if conv.groups > 1 else ()
    spatial: list[tuple[Factor, ...]] = [(index,) for index in range(conv.rank)]

    def tensor(axes: Sequence[int], factors: list[tuple[Factor, ...]], lengths: Sequence[int]) -> FactoredTensor:
        # `factors[i]` are those of the dimension `axes[i]`, and `lengths` are the tensor's spatial sizes.
        sizes: dict[Factor, int] = {"batch": conv.batch, "groups": conv.groups}
        sizes |= {"inputs": conv.inputs, "outputs": conv.outputs}
        sizes.update(enumerate(lengths))
        return FactoredTensor(tuple(factors[axes.index(axis)] for axis in range(len(axes))), sizes)

    input_lengths = [window.size for window in conv.windows]
    kernel_lengths = [window.taps for window in conv.windows]
    result_lengths = [window.output for window in conv.windows]
    # The input has its groups either in its batch or in its features.
    on_batch, on_features = (groups, ()) if layout.batch_grouped else ((), groups)
    return (
        tensor(layout.input, [(*on_batch, "batch"), *spatial, (*on_features, "inputs")], input_lengths),
        tensor(layout.kernel, [*spatial, ("inputs",), (*groups, "outputs")], kernel_lengths),
        tensor(layout.result, [("batch",), *spatial, (*groups, "outputs")], result_lengths),
    )


def parallel_rule(op: ir.OpView) -> ir.Attribute | None:
    """Return a sharding rule that ties all three tensors together along each parallel dimension.

    Shardy's own rule leaves out the kernel there. Return None for any op that needs no such rule.
    """
    if not isinstance(op, stablehlo.ConvolutionOp) or why_untouchable(op):
        return None
    conv, layout = read_convolution(op)
    if not any(window.parallel() for window in conv.windows) or 0 in conv.input_shape + conv.kernel_shape:
        return None
    # The size of each of the rule's factors, by (name, is_separate). Its position in this dict is its index in the
    # rule. A shared factor takes its size from the last tensor that has it.
    sizes: dict[tuple[Factor, bool], int] = {}

    def factor_index(name: Factor, role: int, tensor: FactoredTensor) -> int:
        # Along an ordinary spatial dimension, the input shares a factor with the longer of the kernel and the result.
        # The shorter one gets a separate factor.
        is_separate = False
        if isinstance(name, int) and not (window := conv.windows[name]).parallel():
            is_separate = role == (_RESULT if window.taps > window.output else _KERNEL)
        sizes[name, is_separate] = tensor.sizes[name]
        return list(sizes).index((name, is_separate))

    def mapping(role: int, tensor: FactoredTensor) -> ir.Attribute:
        dimensions = []
        for names in tensor.dimensions:
            # Factors of size 1 are left out, unless the dimension has no others.
            kept = [name for name in names if tensor.sizes[name] > 1] or names
            dimensions.append(sdy.DimMappingAttr.get([factor_index(name, role, tensor) for name in kept]))
        return sdy.TensorMappingAttr.get(dimensions)

    *operands, result = (mapping(role, tensor) for role, tensor in enumerate(factor_tensors(conv, layout)))
    return sdy.OpShardingRuleAttr.get(list(sizes.values()), operands, [result])
