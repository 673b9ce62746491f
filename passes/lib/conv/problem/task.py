"""What the planner is asked, as values.

Axes have names, so that one rewrite serves every layout:

    input    n g c i0 i1 ...     n batch, g groups, c input features, f output features
    kernel   g c f w0 w1 ...     i input positions, w taps, o output positions
    result   n g f o0 o1 ...
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from hlopass.dialect_utils.conv.convolution import Convolution, Window
from hlopass.dialect_utils.conv.op import Layout
from hlopass.dialect_utils.ir.dtypes import F32, I32, DType
from hlopass.dialect_utils.tensor.named import NamedTensor
from hlopass.passes.lib.conv.problem.sparsity import Sparsity
from hlopass.passes.lib.manager.run import USUAL_RUNS

Order = tuple[str, ...]
# An op's `precision_config`: DEFAULT, HIGH or HIGHEST for each operand.
Precision = tuple[str, ...] | None
FULL_PRECISION = "HIGHEST", "HIGHEST"
AXIS_WORDS = {"n": "batch", "g": "groups", "c": "input features", "f": "output features", "o": "outputs", "w": "taps"}


@dataclass(frozen=True)
class Convolve:
    """Builds what is left of a convolution, from its input and kernel. The result has `sum_type`."""

    build: Callable[[NamedTensor, NamedTensor], NamedTensor]
    sum_type: DType

    def __call__(self, x: NamedTensor, kernel: NamedTensor) -> NamedTensor:
        return self.build(x, kernel)


@dataclass(frozen=True)
class Problem:
    """A convolution, with the axes of its three tensors as they lie in memory, outermost first."""

    conv: Convolution
    input_order: Order
    kernel_order: Order
    result_order: Order

    @staticmethod
    def of(conv: Convolution, layout: Layout) -> Problem:
        return Problem(conv, *(sum(axes, ()) for axes in op_axes(layout)))

    @cached_property
    def sizes(self) -> dict[str, int]:
        conv = self.conv
        sizes = {"n": conv.batch, "g": conv.groups, "c": conv.inputs, "f": conv.outputs}
        for d, window in enumerate(conv.windows):
            sizes[f"i{d}"], sizes[f"w{d}"], sizes[f"o{d}"] = window.size, window.taps, window.output
        return sizes

    @cached_property
    def strides(self) -> list[dict[str, int]]:
        """Of each tensor. An axis that it lacks has the stride 0."""
        inner = ({name: self.count(order[place + 1 :]) for place, name in enumerate(order)} for order in self.orders)
        return [dict.fromkeys(self.sizes, 0) | present for present in inner]

    @cached_property
    def is_kernel_gradient(self) -> bool:
        return self.conv.is_kernel_gradient

    def shape(self, order: Sequence[str]) -> dict[str, int]:
        return {name: self.sizes[name] for name in order}

    def count(self, order: Sequence[str]) -> int:
        return math.prod([self.sizes[name] for name in order])

    @property
    def orders(self) -> tuple[Order, Order, Order]:
        return self.input_order, self.kernel_order, self.result_order

    def changed(self, **fields: int) -> Problem:
        return Problem(replace(self.conv, **fields), *self.orders)  # type: ignore[arg-type]

    def resized(self, axis: str, size: int) -> Problem:
        return self.changed(**{{"n": "batch", "g": "groups", "c": "inputs", "f": "outputs"}[axis]: size})

    def with_window(self, dimension: int, window: Window) -> Problem:
        windows = tuple(window if d == dimension else old for d, old in enumerate(self.conv.windows))
        return Problem(replace(self.conv, windows=windows), *self.orders)

    def layout(self) -> Layout:
        """The layout of an op for this problem. In each order, `g` must stand just before the axis that it divides."""
        spatial = range(self.conv.rank)
        x, kernel, y = ([name for name in order if name != "g"] for order in self.orders)
        return Layout(
            tuple(map(x.index, ["n", *(f"i{d}" for d in spatial), "c"])),
            tuple(map(kernel.index, [*(f"w{d}" for d in spatial), "c", "f"])),
            tuple(map(y.index, ["n", *(f"o{d}" for d in spatial), "f"])),
            batch_grouped=self.input_order[self.input_order.index("g") + 1] == "n",
        )


def op_axes(layout: Layout) -> tuple[list[Order], ...]:
    """For the input, the kernel and the result of an op: the named axes that make up each of its dimensions."""
    spatial = range(len(layout.input) - 2)
    batch, features = (("g", "n"), ("c",)) if layout.batch_grouped else (("n",), ("g", "c"))
    roles: list[tuple[Sequence[int], list[Order]]] = [
        (layout.input, [batch, *((f"i{d}",) for d in spatial), features]),
        (layout.kernel, [*((f"w{d}",) for d in spatial), ("c",), ("g", "f")]),
        (layout.result, [("n",), *((f"o{d}",) for d in spatial), ("g", "f")]),
    ]
    return tuple([names for _, names in sorted(zip(axes, parts, strict=True))] for axes, parts in roles)


@dataclass(frozen=True)
class Task:
    """One op to plan. On one target, equal tasks get equal plans."""

    problem: Problem
    operand_type: DType = F32
    result_type: DType = F32
    memory_limit: int = 1 << 62
    fast_math: bool = False
    in_loop: bool = False
    as_written: Problem | None = None
    """The op alone, if the problem also takes in a pad before it or a slice after it."""
    sharded: frozenset[str] = frozenset()
    """The axes that XLA's partitioner will cut."""
    sparsity: Sparsity | None = None
    precision: Precision = None
    reversed_kernel: bool = False
    """Whether the platform's compiler sees that the kernel is reversed, and so takes the op for an input gradient."""
    fused: bool = False
    """Whether it gives its library the op together with a conversion of the result."""
    is_rectified: bool = False
    """Whether its input comes from a ReLU or from the gradient of one, and so is likely to have many zeros."""
    runs: int = USUAL_RUNS
    """How often the op is expected to run, the trips of its loops included."""

    @cached_property
    def sum_type(self) -> DType:
        """The type in which products are added up."""
        operand, result = self.operand_type, self.result_type
        if result.kind != "integer":
            return max((t for t in (result, operand, F32) if t.kind == result.kind), key=lambda t: t.bits)
        # Float32 holds every whole number up to 2**24, and its matrix products are the fastest.
        terms = self.problem.count(self.problem.kernel_order) // max(1, self.problem.count(("g", "f")))
        magnitude = 2 ** (operand.bits - (operand.bits > 1 and not operand.name.startswith("u")))
        if terms * magnitude**2 <= 2**24:
            return F32
        # Integers wrap, so the low bits of a wide sum are those of a narrow one.
        return result if result.bits >= 32 else I32
