"""The planner's question: a convolution's shapes and layouts (`Problem`), with its dtypes and options (`Task`).

`rewrite/read.py` makes a task for each op, and all of the planner works on it. Axes have names, so that one rewrite
serves every layout:

    input    n g c i0 i1 ...     n batch, g groups, c input features, f output features
    kernel   g c f w0 w1 ...     i input positions, w taps (positions of the window), o output positions
    result   n g f o0 o1 ...

The digit is the spatial dimension, and `c` and `f` count the features of one group. An NHWC input so has the order
`("n", "i0", "i1", "g", "c")`. These names are stored in tuning files and in kernel descriptions, and must not change.

A *kernel gradient* is an op whose window is larger than its output, as in the gradient of a layer's weights. Its
"kernel" is the layer's cotangent, which is large, and its result is small.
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

# The names of a tensor's axes in memory order, outermost first.
Order = tuple[str, ...]
# An op's `precision_config`: DEFAULT, HIGH or HIGHEST for each operand.
Precision = tuple[str, ...] | None
FULL_PRECISION = "HIGHEST", "HIGHEST"
# What remarks call each kind of axis.
AXIS_WORDS = {"n": "batch", "g": "groups", "c": "input features", "f": "output features", "o": "outputs", "w": "taps"}


@dataclass(frozen=True)
class InnerConvolution:
    """A callable that builds, from an input and a kernel, the simpler convolution that a transform leaves.

    Its result has the dtype `sum_type`.
    """

    build: Callable[[NamedTensor, NamedTensor], NamedTensor]
    sum_type: DType

    def __call__(self, x: NamedTensor, kernel: NamedTensor) -> NamedTensor:
        return self.build(x, kernel)


@dataclass(frozen=True)
class Problem:
    """A convolution, with the memory order of the axes of its input, its kernel and its result."""

    conv: Convolution
    input_order: Order
    kernel_order: Order
    result_order: Order

    @staticmethod
    def from_layout(conv: Convolution, layout: Layout) -> Problem:
        """Return the problem of an op, from the convolution and the layout that `read_convolution` gives."""
        # Adding up a tensor's tuples of names joins them into its order.
        return Problem(conv, *(sum(axes, ()) for axes in op_axes(layout)))

    @cached_property
    def sizes(self) -> dict[str, int]:
        """The size of each named axis."""
        conv = self.conv
        sizes = {"n": conv.batch, "g": conv.groups, "c": conv.inputs, "f": conv.outputs}
        for d, window in enumerate(conv.windows):
            sizes |= {f"i{d}": window.size, f"w{d}": window.taps, f"o{d}": window.output}
        return sizes

    @cached_property
    def strides(self) -> list[dict[str, int]]:
        """For the input, the kernel and the result, the stride of each axis in elements. An axis that a tensor lacks
        has the stride 0.
        """
        strides = []
        for order in self.orders:
            present = {name: self.count(order[place + 1 :]) for place, name in enumerate(order)}
            strides.append(dict.fromkeys(self.sizes, 0) | present)
        return strides

    @cached_property
    def is_kernel_gradient(self) -> bool:
        """Whether the window is larger than the output. This caches the convolution's property of that name."""
        return self.conv.is_kernel_gradient

    def shape(self, order: Sequence[str]) -> dict[str, int]:
        """Return the size of each of these axes, in their order."""
        return {name: self.sizes[name] for name in order}

    def count(self, order: Sequence[str]) -> int:
        """Return the number of elements of a tensor with these axes."""
        return math.prod([self.sizes[name] for name in order])

    @property
    def orders(self) -> tuple[Order, Order, Order]:
        """The axis orders of the input, the kernel and the result."""
        return self.input_order, self.kernel_order, self.result_order

    def changed(self, **fields: int) -> Problem:
        """Return the problem with these fields of its convolution replaced, such as `batch=4`."""
        return Problem(replace(self.conv, **fields), *self.orders)  # type: ignore[arg-type]

    def resized(self, axis: str, size: int) -> Problem:
        """Return the problem with a new size for one of the axes `n`, `g`, `c` and `f`."""
        field = {"n": "batch", "g": "groups", "c": "inputs", "f": "outputs"}[axis]
        return self.changed(**{field: size})

    def with_window(self, dimension: int, window: Window) -> Problem:
        """Return the problem with a new window on one spatial dimension."""
        windows = tuple(window if d == dimension else old for d, old in enumerate(self.conv.windows))
        return Problem(replace(self.conv, windows=windows), *self.orders)

    def layout(self) -> Layout:
        """Return the layout of an op that computes this problem.

        An op has no dimension for its groups, so in each order `g` must stand just before the axis that it divides.
        """
        spatial = range(self.conv.rank)
        x, kernel, y = ([name for name in order if name != "g"] for order in self.orders)
        return Layout(
            tuple(map(x.index, ["n", *(f"i{d}" for d in spatial), "c"])),
            tuple(map(kernel.index, [*(f"w{d}" for d in spatial), "c", "f"])),
            tuple(map(y.index, ["n", *(f"o{d}" for d in spatial), "f"])),
            batch_grouped=self.input_order[self.input_order.index("g") + 1] == "n",
        )


def layer_features(conv: Convolution) -> tuple[int, int]:
    """Return the input and output features, per group, of the layer that the op belongs to.

    In a kernel gradient the layer's input features are the op's batch, and the layer's batch is its input features.
    """
    return conv.batch if conv.is_kernel_gradient else conv.inputs, conv.outputs


def op_axes(layout: Layout) -> tuple[list[Order], ...]:
    """Return, for an op's input, kernel and result, the named axes that make up each of its dimensions.

    For an NHWC input with feature groups, the first list is `[("n",), ("i0",), ("i1",), ("g", "c")]`.
    """
    spatial = range(len(layout.input) - 2)
    batch, features = (("g", "n"), ("c",)) if layout.batch_grouped else (("n",), ("g", "c"))
    roles: list[tuple[Sequence[int], list[Order]]] = [
        (layout.input, [batch, *((f"i{d}",) for d in spatial), features]),
        (layout.kernel, [*((f"w{d}",) for d in spatial), ("c",), ("g", "f")]),
        (layout.result, [("n",), *((f"o{d}",) for d in spatial), ("g", "f")]),
    ]
    # Each entry pairs the op's dimension numbers with their names. Sorting by number puts the names in memory order.
    return tuple([names for _, names in sorted(zip(axes, parts, strict=True))] for axes, parts in roles)


@dataclass(frozen=True)
class Task:
    """All that the planner knows of one op. On one target, equal tasks get equal plans, so tasks are cache keys."""

    problem: Problem
    operand_type: DType = F32
    result_type: DType = F32
    memory_limit: int = 1 << 62
    """The most bytes that a form's temporaries may take."""
    fast_math: bool = False
    """Whether a form may round differently, as an FFT does, and may spread NaNs."""
    in_loop: bool = False
    """Whether the op is in a loop or a branch, where XLA:CPU does not convert it to its library's layout."""
    as_written: Problem | None = None
    """The op alone, if `problem` has absorbed a pad before it or a slice after it. Otherwise None."""
    sharded: frozenset[str] = frozenset()
    """The axes that XLA's partitioner will shard. It is empty for an op that is local to a device."""
    sparsity: Sparsity | None = None
    """Where the kernel is zero, if it is a constant with zeros that are worth skipping."""
    precision: Precision = None
    reversed_kernel: bool = False
    """Whether the platform's compiler sees that the kernel is reversed, and so takes the op for an input gradient."""
    fused: bool = False
    """Whether the platform's compiler hands the op to its library together with a conversion of the result."""
    is_rectified: bool = False
    """Whether the input comes from a ReLU or from the gradient of one, and so is likely to have many zeros."""
    runs: int = USUAL_RUNS
    """How often the op is expected to run, the trips of its loops included."""

    @cached_property
    def sum_type(self) -> DType:
        """The dtype in which products are accumulated: at least float32 for floats, and an exact one for integers."""
        operand = self.operand_type
        result = self.result_type
        if result.kind != "integer":
            return max((t for t in (result, operand, F32) if t.kind == result.kind), key=lambda t: t.bits)
        # Float32 holds every whole number up to 2**24, and its matrix products are the fastest. One result is the sum
        # of `terms` products, one for each tap and input feature, and no factor exceeds `magnitude`.
        terms = self.problem.count(self.problem.kernel_order) // max(1, self.problem.count(("g", "f")))
        is_signed = operand.bits > 1 and not operand.name.startswith("u")
        magnitude = 2 ** (operand.bits - 1 if is_signed else operand.bits)
        if terms * magnitude**2 <= 2**24:
            return F32
        # Integers wrap, so the low bits of a wide sum are those of a sum in fewer bits.
        return result if result.bits >= 32 else I32
