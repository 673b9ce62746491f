"""The transform that removes a *trivial* spatial dimension: one along which no window slides.

    one output   each tap meets one input          the pairs join the input features  (c)
    one tap      each output reads one input       the pairs join the batch           (n)
    one input    each output uses one tap          the pairs join the output features (f)
    parallel     output j is input j times tap j   the dimension joins the groups     (g)

A *pair* is the two indices that go together in a row of this table, such as a tap and the input that it meets. Pairs
that meet only padding or holes are left out. In dimension `d`, the axes `i<d>`, `w<d>` and `o<d>` are the inputs, the
taps and the outputs. `conv-remove-trivial-dims` applies this transform alone, and the planner starts most forms with
it.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

from hlopass.dialect_utils.conv.convolution import Window
from hlopass.dialect_utils.tensor.named import NamedTensor
from hlopass.passes.lib.conv.forms.transforms.base import Transform, copy_of
from hlopass.passes.lib.conv.problem.task import AXIS_WORDS, InnerConvolution, Order, Problem
from hlopass.passes.lib.conv.problem.work import Work, transpose_work


class _Pairing(NamedTuple):
    """How a trivial dimension is removed. These are the fields of `DropDimension`."""

    into: str
    indices: range
    partners: range


def _real_elements(count: int, step: int, offset: int, dilation: int, size: int) -> tuple[range, range]:
    """Return the `j < count` for which position `offset + j * step` holds a real element, and those elements.

    The axis has `size` elements, `dilation` positions apart. With 3 elements at the positions 0, 2 and 4, the positions
    -1, 0, ..., 4 give the `j` 1, 3 and 5, and the elements 0, 1 and 2.
    """
    period = dilation // math.gcd(step, dilation)
    # From `first` to `last` inclusive, the positions are within the axis, though some may be holes.
    first = max(0, -(offset // step))  # This is `-offset / step`, rounded up.
    last = min(count - 1, ((size - 1) * dilation - offset) // step)
    # The hits repeat with the period, so the first one gives them all.
    for start in range(first, min(first + period, last + 1)):
        element, in_hole = divmod(offset + start * step, dilation)
        if not in_hole:
            indices = range(start, last + 1, period)
            stride = period * step // dilation
            return indices, range(element, element + len(indices) * stride, stride)
    return range(0), range(0)


def _pairing(w: Window) -> _Pairing | None:
    """Return how the window's dimension can be removed, or None if it is not trivial."""
    if w.output == 1:
        taps, inputs = _real_elements(
            count=w.taps, step=w.kernel_dilation, offset=-w.low, dilation=w.input_dilation, size=w.size
        )
        return _Pairing("c", taps, inputs)
    if w.taps == 1:
        outputs, inputs = _real_elements(
            count=w.output, step=w.stride, offset=-w.low, dilation=w.input_dilation, size=w.size
        )
        return _Pairing("n", outputs, inputs)
    if w.size == 1:
        # Later outputs meet the one input with earlier taps, so the taps are counted from the end. Output 0 meets
        # it at position `low` of the dilated kernel, which is `span - 1 - low` from the end.
        outputs, taps = _real_elements(
            count=w.output, step=w.stride, offset=w.span - 1 - w.low, dilation=w.kernel_dilation, size=w.taps
        )
        return _Pairing("f", outputs, taps)
    if w.parallel():
        return _Pairing("g", range(w.size), range(w.size))
    return None


def is_all_zeros(problem: Problem) -> bool:
    """Return whether a tensor is empty, or a trivial dimension reads nothing but padding and holes."""
    pairings = map(_pairing, problem.conv.windows)
    return 0 in problem.sizes.values() or any(pairing and not pairing.indices for pairing in pairings)


def trivial_dimensions(problem: Problem) -> list[DropDimension]:
    """Return a drop for each trivial dimension. The last comes first, so that no drop renumbers a later one's."""
    pairings = list(enumerate(map(_pairing, problem.conv.windows)))
    return [DropDimension(d, *pairing) for d, pairing in reversed(pairings) if pairing]


@dataclass(frozen=True)
class DropDimension(Transform):
    """Removes a trivial spatial dimension, by merging it into another axis."""

    dimension: int
    into: str
    """The axis that the dimension joins: "c", "n", "f" or "g"."""
    indices: range
    """The outputs that read a real input. If `into` is "c", the taps that do."""
    partners: range
    """The input that each of those reads. If `into` is "f", the tap that each uses, counted from the end."""

    def __str__(self) -> str:
        outcome = "is dropped" if len(self.indices) == 1 else f"joins the {AXIS_WORDS[self.into]}"
        return f"dimension {self.dimension} {outcome}"

    def inner(self, problem: Problem) -> Problem:
        """Return the problem without the dimension, in which the axis `into` has grown."""
        d = self.dimension
        conv = problem.resized(self.into, problem.sizes[self.into] * len(self.indices)).conv
        conv = replace(conv, windows=conv.windows[:d] + conv.windows[d + 1 :])
        names = self._renumbering(problem)
        dropped = self._axes
        orders = (tuple(names.get(name, name) for name in order if name not in dropped) for order in problem.orders)
        return Problem(conv, *orders)

    def build(self, problem: Problem, x: NamedTensor, kernel: NamedTensor, convolve: InnerConvolution) -> NamedTensor:
        """Line up the operands' pairs, merge them into the axis `into`, and split them out of the result again."""
        window = problem.conv.windows[self.dimension]
        into = self.into
        inputs, taps, outputs = self._axes
        if into == "g":
            input_backwards, kernel_backwards = window.parallel() or (False, False)
        else:
            input_backwards = False
            # `partners` counts taps from the end, which undoes a reversal of the window.
            kernel_backwards = window.reversed != (into == "f")
        if input_backwards:
            x = x.reverse([inputs])
        if kernel_backwards:
            kernel = kernel.reverse([taps])
        if into in ("c", "n"):
            x = x.slice({inputs: self.partners})
        if into in ("c", "f"):
            kernel = kernel.slice({taps: self.indices if into == "c" else self.partners})

        names = self._renumbering(problem)
        x_parts, kernel_parts, result_parts = self._merged_axes(problem)
        x = x.merge(x_parts, into) if x_parts else x.without(inputs)
        kernel = kernel.merge(kernel_parts, into) if kernel_parts else kernel.without(taps)
        y = convolve(x.rename(names), kernel.rename(names)).rename({new: old for old, new in names.items()})
        if not result_parts:
            # The dimension joined "c" and was summed over. Its one output needs no axis.
            return y
        y = y.split(into, {name: problem.sizes[into] if name == into else len(self.indices) for name in result_parts})
        # The outputs that read only padding or holes become zeros: result `j` goes to output `indices[j]`.
        start, length, dilation = -self.indices[0], window.output, self.indices.step
        return y.view({outputs: (start, length, dilation)})

    def work(self, problem: Problem) -> list[Work]:
        """Return, for each tensor, a transpose if the merged axes are apart, or else perhaps a copy.

        A copy is counted for a tensor that is sliced or padded, and for the kernel of a reversed window.
        """
        window = problem.conv.windows[self.dimension]
        inner = self.inner(problem)
        _, taps, _ = self._axes
        work: list[Work] = []
        tensors = zip(self._axes, problem.orders, inner.orders, self._merged_axes(problem), strict=True)
        for name, order, inner_order, parts in tensors:
            if not parts:
                continue
            # The tensor's order once the dimension's axis has moved next to `into`.
            merged = [part for axis in order if axis != name for part in (parts if axis == self.into else [axis])]
            if transposes := transpose_work({**problem.sizes, name: len(self.indices)}, order, merged):
                work += transposes
            elif problem.sizes[name] != len(self.indices) or (window.reversed and name == taps):
                work.append(copy_of(inner, inner_order))
        return work

    @property
    def _axes(self) -> Order:
        """The dimension's axis in the input, in the kernel and in the result."""
        return f"i{self.dimension}", f"w{self.dimension}", f"o{self.dimension}"

    def _merged_axes(self, problem: Problem) -> list[Order]:
        """Return the two axes that merge in the input, in the kernel and in the result, the outer one first.

        All three must agree on which is outer, so they follow the tensor that is likely to cost most to transpose: the
        input, or the result if `into` is "f". Unless `into` is "g", one tensor lacks that axis. The dimension has size
        1 there, and its entry is empty.
        """
        inputs, _, outputs = self._axes
        axis, order = (outputs, problem.result_order) if self.into == "f" else (inputs, problem.input_order)
        is_outer = order.index(axis) < order.index(self.into)
        merged: list[Order] = []
        for axis, order in zip(self._axes, problem.orders, strict=True):
            pair = (axis, self.into) if is_outer else (self.into, axis)
            merged.append(pair if self.into in order else ())
        return merged

    def _renumbering(self, problem: Problem) -> dict[str, str]:
        """Return the new names of the later dimensions' axes, such as "i1" for "i2" when dimension 1 is dropped."""
        later = range(self.dimension + 1, problem.conv.rank)
        return {f"{kind}{d}": f"{kind}{d - 1}" for d in later for kind in "iwo"}
