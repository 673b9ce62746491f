"""The dimensions of a convolution's three tensors, named by what they do."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import sdy, stablehlo

from hlopass.dialect_utils.conv.convolution import Convolution
from hlopass.dialect_utils.conv.op import Layout, read_convolution, why_untouchable
from hlopass.dialect_utils.sharding.mesh import Axes, count_shards

# "batch", "groups", "inputs", "outputs", or the number of a spatial dimension.
Factor = str | int
# The mesh axes on each factor, major first.
Placement = dict[Factor, Axes]


@dataclass(frozen=True)
class Factored:
    """One tensor: the factors of each of its dimensions, major first, and their sizes."""

    dimensions: tuple[tuple[Factor, ...], ...]
    sizes: dict[Factor, int]

    @property
    def factors(self) -> list[Factor]:
        return [factor for factors in self.dimensions for factor in factors]

    def placement(self, dimensions: Sequence[Axes]) -> Placement:
        placement: Placement = {}
        for factors, axes in zip(self.dimensions, dimensions, strict=True):
            parts = _share(axes, *(self.sizes[factor] for factor in factors)) if len(factors) > 1 else (axes,)
            placement.update(zip(factors, parts, strict=True))
        return placement


def _share(axes: Axes, groups: int, features: int) -> tuple[Axes, Axes]:
    """Groups take a dimension's axes, unevenly if need be, except that several devices may split one group evenly."""
    shards = count_shards(axes)
    if shards > groups and shards % groups == 0 and features % (shards // groups) == 0:
        left = groups
        for index, axis in enumerate(axes):
            if axis.size % left == 0:
                major, minor = axis.split(left)
                return (*axes[:index], major), tuple(part for part in (minor, *axes[index + 1 :]) if part.size > 1)
            if left % axis.size:
                break
            left //= axis.size
    return axes, ()


def factor(conv: Convolution, layout: Layout) -> tuple[Factored, Factored, Factored]:
    """The input, the kernel and the result."""
    groups: tuple[Factor, ...] = ("groups",) if conv.groups > 1 else ()
    spatial: list[tuple[Factor, ...]] = [(index,) for index in range(conv.rank)]

    def tensor(axes: Sequence[int], factors: list[tuple[Factor, ...]], lengths: Sequence[int]) -> Factored:
        sizes: dict[Factor, int] = {"batch": conv.batch, "groups": conv.groups}
        sizes |= {"inputs": conv.inputs, "outputs": conv.outputs}
        sizes.update(enumerate(lengths))
        return Factored(tuple(factors[axes.index(axis)] for axis in range(len(axes))), sizes)

    on_batch, on_features = (groups, ()) if layout.batch_grouped else ((), groups)
    return (
        tensor(layout.input, [(*on_batch, "batch"), *spatial, (*on_features, "inputs")], conv.input_shape[1:-2]),
        tensor(layout.kernel, [*spatial, ("inputs",), (*groups, "outputs")], conv.kernel_shape[:-3]),
        tensor(layout.result, [("batch",), *spatial, (*groups, "outputs")], conv.result_shape[1:-2]),
    )


def parallel_rule(op: ir.OpView) -> ir.Attribute | None:
    """A propagation rule that ties all three tensors along a parallel dimension. Shardy's own leaves out the kernel."""
    if not isinstance(op, stablehlo.ConvolutionOp) or why_untouchable(op):
        return None
    conv, layout = read_convolution(op)
    if not any(window.parallel() for window in conv.windows) or 0 in conv.input_shape + conv.kernel_shape:
        return None
    sizes: dict[tuple[Factor, bool], int] = {}

    def mapping(role: int, tensor: Factored) -> ir.Attribute:
        def number(name: Factor) -> int:
            # Along an ordinary dimension the input goes with the longer of the kernel and the result.
            window = conv.windows[name] if isinstance(name, int) else None
            apart = window is not None and not window.parallel() and role == (2 if window.taps > window.output else 1)
            sizes[name, apart] = tensor.sizes[name]
            return list(sizes).index((name, apart))

        kept = ([name for name in names if tensor.sizes[name] > 1] or names for names in tensor.dimensions)
        return sdy.TensorMappingAttr.get([sdy.DimMappingAttr.get(list(map(number, names))) for names in kept])

    *operands, result = (mapping(role, tensor) for role, tensor in enumerate(factor(conv, layout)))
    return sdy.OpShardingRuleAttr.get(list(sizes.values()), operands, [result])
