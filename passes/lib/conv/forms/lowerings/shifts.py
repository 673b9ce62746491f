"""The base lowerings that are made of slices of the input, with no matmul.

They suit depthwise layers, stencils and constant kernels. A *term* is one input feature and one tap, `(c, w0, w1,
...)`. A *phase* is a set of outputs that meet the holes of a dilated input in the same way: see `phase_count`.

An axis's name is a letter, and for a spatial axis also the number of its dimension. `n` is the batch, `g` the groups,
and `c` and `f` the input and output features. `i0`, `w0`, `o0` and `b0` are the inputs, taps, outputs and phases of
dimension 0. So `name[0]` is the kind of an axis, and `name[1:]` its dimension.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from hlopass.dialect_utils.conv.convolution import Window
from hlopass.dialect_utils.ir.dtypes import index_type
from hlopass.dialect_utils.tensor.named import NamedTensor
from hlopass.dialect_utils.tensor.sizes import ceil_div
from hlopass.dialect_utils.tensor.tensor import Tensor
from hlopass.passes.lib.conv.forms.lowerings.base import Arithmetic, BaseLowering
from hlopass.passes.lib.conv.forms.lowerings.geometry import ProductGeometry
from hlopass.passes.lib.conv.forms.lowerings.toeplitz import phase_count
from hlopass.passes.lib.conv.problem.task import Order, Problem
from hlopass.passes.lib.conv.problem.work import MemoryPass, Work, innermost, run_length, transpose_work


@dataclass(frozen=True)
class ShiftedSum(BaseLowering):
    """One multiply-add of a shifted slice for each term, all of which XLA fuses into one loop.

    With three taps, `y = x[0:n] * k[0] + x[1:n+1] * k[1] + x[2:n+2] * k[2]`. On a dilated input, each phase has a sum
    of its own, over just the taps that meet a real element there.
    """

    minor: str = "c"
    """With "o" the sums have the outputs innermost. With "c" they have the result's own order of axes."""
    terms: tuple[tuple[int, ...], ...] | None = field(default=None, repr=False)
    """The terms to keep, where a constant kernel is zero at the others. None keeps them all."""

    def __str__(self) -> str:
        which = " of the non-zero taps" if self.terms else ""
        layout = ", outputs innermost" if self.minor == "o" else ""
        return f"shifted multiply-adds{which}{layout}"

    @property
    def needs_whole_kernel(self) -> bool:
        """Whether `terms` refers to the kernel by index."""
        return bool(self.terms)

    def term_count(self, problem: Problem) -> int:
        """Return how many terms are unrolled in the IR. It is at least the number of phases, as an empty sum counts
        too.
        """
        windows = problem.conv.windows
        terms = len(self.terms) if self.terms else problem.conv.inputs * math.prod(w.taps for w in windows)
        return max(terms, math.prod(map(phase_count, windows)))

    def build(self, problem: Problem, x: NamedTensor, kernel: NamedTensor, arithmetic: Arithmetic) -> NamedTensor:
        """Build the sum of each phase, and interleave the phases."""
        windows = problem.conv.windows
        sizes = self._sizes(problem)
        x_order, order, phased_order = self._orders(problem)
        # This is the shape of the sum of one phase.
        shape = {name: sizes[name] for name in order if name[0] != "b"}
        # Pad the input once, so that every term is a slice of it.
        x = x.convert(arithmetic.sum_type.to_ir()).arrange(x_order)
        x = x.view({f"i{d}": (_first_input(w), sizes[f"i{d}"], 1) for d, w in enumerate(windows)})
        # A slice of the inputs has one element for each output, so those axes take the outputs' names.
        x = x.rename({f"i{d}": f"o{d}" for d in range(len(windows))}).reshaped()
        kernel = kernel.convert(x.element_type).arrange(self._kernel_order(problem)).reshaped()
        terms = self.terms or list(itertools.product(range(problem.conv.inputs), *(range(w.taps) for w in windows)))

        def product(term: tuple[int, ...], phases: tuple[int, ...]) -> NamedTensor | None:
            """Build one term's product for the outputs of these phases, or return None if it would read a hole."""
            feature, *taps = term
            x_ranges = {"c": range(feature, feature + 1)}
            kernel_ranges = dict(x_ranges)
            for d, (w, tap, phase) in enumerate(zip(windows, taps, phases, strict=True)):
                # This is where the phase's first output reads the dilated input with this tap.
                position = phase * w.stride + tap * w.kernel_dilation - w.low
                index, in_hole = divmod(position, w.input_dilation)
                if in_hole:
                    return None
                start = index - _first_input(w)
                step = _input_step(w)
                x_ranges[f"o{d}"] = range(start, start + shape[f"o{d}"] * step, step)
                kernel_ranges[f"w{d}"] = range(tap, tap + 1)
            return x.slice(x_ranges).broadcast(shape) * kernel.slice(kernel_ranges).broadcast(shape)

        def stacked(phases: tuple[int, ...]) -> NamedTensor:
            """Build the sums for these phases of the first dimensions, stacked over all phases of the others."""
            d = len(phases)
            if d < len(windows):
                return NamedTensor.stack([stacked((*phases, phase)) for phase in range(sizes[f"b{d}"])], f"b{d}", order)
            products = [found for term in terms if (found := product(term, phases))]
            return functools.reduce(operator.add, products) if products else NamedTensor.zeros(shape, x.element_type)

        # Interleave the phases, and drop the spare outputs that made all phases equally long.
        y = stacked(()).arrange(phased_order)
        for d, window in enumerate(windows):
            y = y.merge((f"o{d}", f"b{d}"), f"o{d}").slice({f"o{d}": range(window.output)})
        return y

    def work(self, problem: Problem) -> list[Work]:
        """Return the work of arranging and padding the operands, of the sums, and of interleaving the phases."""
        windows = problem.conv.windows
        sizes = self._sizes(problem)
        x_order, order, phased_order = self._orders(problem)
        work = transpose_work(problem.sizes, problem.input_order, x_order)
        work += transpose_work(problem.sizes, problem.kernel_order, self._kernel_order(problem))
        if any(_first_input(w) or sizes[f"i{d}"] != w.size for d, w in enumerate(windows)):
            padded = math.prod(sizes[name] for name in x_order)
            work.append(MemoryPass("copy", padded, run_length(sizes, x_order), temporary_elements=padded))
        # The cost of the sums depends on their innermost axis. If all axes have size 1, the batch stands in for it.
        inner_axis = innermost(sizes, order) or "n"
        if inner_axis[0] != "o":
            kind = "multiply"
        elif _input_step(windows[int(inner_axis[1:])]) > 1:
            kind = "strided"
        else:
            kind = "stencil"
        terms = self.term_count(problem)
        elements = math.prod(sizes[name] for name in order)
        # Each output skips the terms that fall into holes.
        products = elements * terms // math.prod(window.input_dilation for window in windows)
        work.append(MemoryPass(kind, products, sizes[inner_axis], terms=terms))
        work.append(MemoryPass("fill", elements, sizes[inner_axis], temporary_elements=elements))
        work += transpose_work(sizes, order, phased_order)
        if any(window.output % phase_count(window) for window in windows):
            # A slice drops the spare outputs.
            row_length = run_length(problem.sizes, problem.result_order)
            work.append(MemoryPass("copy", elements, row_length, temporary_elements=elements))
        return work

    def _sizes(self, problem: Problem) -> dict[str, int]:
        """Return the axes' sizes, with `b` for the phases, `o` for the outputs of one phase, and `i` for the padded
        input.
        """
        sizes = dict(problem.sizes)
        for d, w in enumerate(problem.conv.windows):
            sizes[f"b{d}"] = phases = phase_count(w)
            sizes[f"o{d}"] = outputs = ceil_div(w.output, phases)
            # The padded input ends where the last window does, counting the spare outputs that even out the phases.
            last_output = outputs * phases - 1
            last_input = (last_output * w.stride + w.span - 1 - w.low) // w.input_dilation
            sizes[f"i{d}"] = max(1, last_input - _first_input(w) + 1)
        return sizes

    def _orders(self, problem: Problem) -> tuple[Order, Order, Order]:
        """Return the axis orders of the input, of the sums, and of the result with each phase axis inside its
        outputs.

        For a result in the order `n o0 g f`, the last is `n o0 b0 g f`. With `minor="o"`, the sums then have the order
        `n g f b0 o0`, and the input has `c n g i0`.
        """
        phased: Order = ()
        for name in problem.result_order:
            phased += (name, f"b{name[1:]}") if name[0] == "o" else (name,)
        order = tuple(sorted(phased, key=lambda name: "ngfbo".index(name[0]))) if self.minor == "o" else phased
        x_order = ("c", *(name.replace("o", "i") for name in order if name[0] in "ngo"))
        return x_order, order, phased

    def _kernel_order(self, problem: Problem) -> Order:
        """Return the kernel's order, in which the weights of one term are contiguous."""
        return "c", *(f"w{d}" for d in range(problem.conv.rank)), "g", "f"


def _first_input(window: Window) -> int:
    """Return the index of the first input that the window covers. With a low padding of 2 and no dilation, it is -2."""
    return -(window.low // window.input_dilation)


def _input_step(window: Window) -> int:
    """Return how many inputs apart the neighbouring outputs of one phase read. With no dilation, it is the stride."""
    return phase_count(window) * window.stride // window.input_dilation


class _PatchLayout(NamedTuple):
    """The im2col that `Patches` builds."""

    geometry: ProductGeometry
    terms: Order
    """The axes that index a term: the input features and the taps."""
    order: Order
    """The result's order, with `terms` in the place of the output features."""


@dataclass(frozen=True)
class Patches(BaseLowering):
    """Copies of the input, for a constant one-hot kernel, as in `lax.conv_general_dilated_patches`.

    Nothing is multiplied: output feature `f` is a copy of the term `picks[f]`.
    """

    picks: tuple[tuple[int, ...], ...] = field(repr=False)

    def __str__(self) -> str:
        return "slices of the input"

    @property
    def needs_whole_kernel(self) -> bool:
        """True, because `picks` refers to the kernel by index."""
        return True

    def build(self, problem: Problem, x: NamedTensor, kernel: NamedTensor, arithmetic: Arithmetic) -> NamedTensor:
        """Build im2col on all dimensions, and gather the picked terms from it. The kernel is not read."""
        geometry, terms, order = self._im2col(problem)
        patches = (
            geometry.build_input(x.convert(arithmetic.sum_type.to_ir()), order).merge(terms, "c").rename({"c": "f"})
        )
        picks = self._flat_picks(geometry, terms)
        if picks == list(range(patches.size("f"))):
            return patches
        # The kernel picks only some terms, or picks them in another order.
        tensor, names = patches.physical(["f"])
        axis = names.index("f")
        table = np.array(picks, f"int{index_type(*tensor.shape).width}")[:, None]
        picked = tensor.gather(
            Tensor(stablehlo.constant(ir.DenseElementsAttr.get(table))),
            indexed_axes=[axis],
            slice_sizes=[1 if name == "f" else patches.size(name) for name in names],
            slice_axes=[other for other in range(tensor.rank) if other != axis],
        )
        return NamedTensor(picked, {**patches.sizes, "f": len(picks)})

    def work(self, problem: Problem) -> list[Work]:
        """Return the work of im2col, and of the gather if one is needed."""
        geometry, terms, order = self._im2col(problem)
        work = geometry.operand_work(order, problem.kernel_order)
        if self._flat_picks(geometry, terms) != list(range(geometry.count(terms))):
            elements = problem.count(problem.result_order)
            row_length = run_length(problem.sizes, problem.result_order)
            work.append(MemoryPass("gather", elements, row_length, temporary_elements=elements))
        return work

    def _im2col(self, problem: Problem) -> _PatchLayout:
        """Return the im2col whose terms take the place of the result's features."""
        # Every dimension gets the strategy "i", which is im2col, and no Toeplitz blocks.
        geometry = ProductGeometry(problem, strategies="i" * problem.conv.rank, block_sizes=[0] * problem.conv.rank)
        terms = ("c", *geometry.im2col_taps)
        order = tuple(part for name in problem.result_order for part in (terms if name == "f" else [name]))
        return _PatchLayout(geometry, terms, order)

    def _flat_picks(self, geometry: ProductGeometry, terms: Order) -> list[int]:
        """Return each pick as an index into the merged axes `terms`. With 3 taps, the term (1, 2) is index 5."""
        shape = [geometry.sizes[name] for name in terms]
        return [int(np.ravel_multi_index(pick, shape)) for pick in self.picks]
