"""Build the call of a convolution's kernel of any kind, with the transposes that bring its tensors into its layouts.

The `inner` problem is the one that the generated kernel sees. It has layouts of its own, and perhaps merged dimensions.
A parameter called `kernel` is the convolution's second operand, except in `build_kernel_call`. `direct_lowering.py`
explains the names of the axes.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from jax.extend.mlir.dialects import stablehlo

from hlopass.dialect_utils.tensor.named import NamedTensor
from hlopass.dialect_utils.tensor.tensor import Tensor
from hlopass.passes.lib.conv.problem.task import Order, Problem
from hlopass.passes.lib.conv.problem.work import KernelWork, MemoryPass, Work, transpose_work
from hlopass.passes.lib.cpu.profitability import CALL_SECONDS
from hlopass.passes.lib.cpu.runtime.description import Kernel


def build_kernel_call(
    kernel: Kernel, problem: Problem, inner: Problem, operands: Sequence[NamedTensor | Tensor], parts: int
) -> NamedTensor:
    """Build the call of a kernel, with its operands transposed into the layouts that it expects.

    `inner` is `problem` as the kernel sees it, with other layouts and maybe merged dimensions. An operand that is a
    plain `Tensor` is passed as it is. A kernel that splits its sum into several `parts` returns them along a leading
    axis, and they are added here.
    """
    *operand_orders, result_order = (unmerge_order(order, problem) for order in inner.orders)
    tensors = [
        tensor.flatten(_op_dimensions(order)) if isinstance(tensor, NamedTensor) else tensor
        for tensor, order in zip(operands, operand_orders, strict=True)
    ]
    shape = [problem.count(axes) for axes in _op_dimensions(result_order)]
    result = kernel.call(tensors, [parts, *shape]).sum([0]) if parts > 1 else kernel.call(tensors, shape)
    return NamedTensor(result, problem.shape(result_order))


def call_work(problem: Problem, inner: Problem, seconds: float, compile_seconds: float, parts: int) -> list[Work]:
    """Return the work of what `build_kernel_call` builds: the transposes, the kernel, and the sum of its parts."""
    count = problem.count(problem.result_order)
    partial_elements = count * parts if parts > 1 else 0
    work = [*layout_work(problem, inner), KernelWork(CALL_SECONDS + seconds, compile_seconds, partial_elements)]
    if partial_elements:
        work.append(MemoryPass("copy", elements=partial_elements, row_length=count))
    return work


def layout_work(problem: Problem, inner: Problem) -> list[Work]:
    """Return the transposes that bring the operands into the layouts of `inner`, and its result back."""
    return [
        *transpose_work(problem.sizes, problem.input_order, inner.input_order),
        *transpose_work(problem.sizes, problem.kernel_order, inner.kernel_order),
        *transpose_work(problem.sizes, inner.result_order, problem.result_order),
    ]


def unmerge_order(order: Order, problem: Problem) -> Order:
    """Expand an order of the kernel's problem, whose last spatial dimensions are merged into one, to `problem`'s axes.

    If the two dimensions of a pointwise layer are merged, (n, i0, g, c) becomes (n, i0, i1, g, c).
    """
    # Three of a tensor's axes are not spatial. A spatial axis is named by its kind and its dimension, as in "i0".
    merged_rank = len(order) - 3
    last = merged_rank - 1
    unmerged: list[str] = []
    for name in order:
        kind, number = name[0], name[1:]
        if number == str(last):
            unmerged += [f"{kind}{dimension}" for dimension in range(last, problem.conv.rank)]
        else:
            unmerged.append(name)
    return tuple(unmerged)


def _op_dimensions(order: Order) -> list[Order]:
    """Group an order's axes as the dimensions of a `stablehlo.convolution`, in which `g` shares one with the next axis.

    (n, i0, g, c) gives [(n,), (i0,), (g, c)]. A tensor that needs no transpose is then not even reshaped.
    """
    place = order.index("g")
    before = [(name,) for name in order[:place]]
    after = [(name,) for name in order[place + 2 :]]
    return [*before, order[place : place + 2], *after]


def absorb_reverse(problem: Problem, inner: Problem, kernel: NamedTensor) -> tuple[Problem, NamedTensor]:
    """Skip a `reverse` of the convolution's kernel, such as an input gradient has, by reading the taps backwards.

    Return the new inner problem and kernel. They are unchanged if there is no such op, or if it reverses anything but
    the taps of unmerged dimensions.
    """
    flipped = reversed_taps(problem, kernel)
    unmerged = {f"w{d}" for d, window in enumerate(inner.conv.windows) if window == problem.conv.windows[d]}
    if not flipped or not flipped <= unmerged:
        return inner, kernel
    return with_reversed(inner, flipped), NamedTensor(Tensor(kernel.source.value.owner.operand), kernel.sizes)


def reversed_taps(problem: Problem, kernel: NamedTensor) -> set[str]:
    """Return the axes of more than one element that the kernel's defining op reverses. They need not all be taps.

    The set is empty if that op is no `reverse`. It is also empty if the op's dimensions are not those of
    `problem.kernel_order`, as after a reshape that is still pending, since they cannot then be matched with axes.
    """
    op = kernel.source.value.owner
    dimensions = _op_dimensions(problem.kernel_order)
    if not isinstance(op, stablehlo.ReverseOp) or tuple(kernel.sizes) != problem.kernel_order:
        return set()
    if list(map(problem.count, dimensions)) != list(kernel.source.shape):
        return set()
    return {name for axis in op.dimensions for name in dimensions[axis] if problem.sizes[name] > 1}


def with_reversed(problem: Problem, taps: set[str]) -> Problem:
    """Return a problem whose windows are reversed along just these tap axes."""
    windows = tuple(replace(window, reversed=f"w{d}" in taps) for d, window in enumerate(problem.conv.windows))
    return replace(problem, conv=replace(problem.conv, windows=windows))
