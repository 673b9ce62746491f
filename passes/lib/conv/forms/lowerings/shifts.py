"""Endings made of slices of the input."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from dataclasses import dataclass, field

import numpy as np
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from hlopass.dialect_utils.conv.convolution import Window
from hlopass.dialect_utils.ir.dtypes import index_type
from hlopass.dialect_utils.tensor.named import NamedTensor
from hlopass.dialect_utils.tensor.sizes import ceil_div
from hlopass.dialect_utils.tensor.tensor import Tensor
from hlopass.passes.lib.conv.forms.lowerings.band import period
from hlopass.passes.lib.conv.forms.lowerings.base import Arithmetic, BaseLowering
from hlopass.passes.lib.conv.forms.lowerings.geometry import Geometry
from hlopass.passes.lib.conv.problem.task import Order, Problem
from hlopass.passes.lib.conv.problem.work import Sweep, Work, innermost, rearrangement, run_length


@dataclass(frozen=True)
class ShiftedSum(BaseLowering):
    """One multiply-add of a shifted slice for each input feature and tap, which XLA fuses into one loop.

    Each phase of an input dilation has a sum of its own, over just the taps that meet an input there.
    With `minor` "o" the outputs are innermost; otherwise the result's own order is used. `terms` lists the
    (input feature, *taps) to keep, where a constant kernel is zero at the others.
    """

    minor: str = "c"
    terms: tuple[tuple[int, ...], ...] | None = field(default=None, repr=False)

    def __str__(self) -> str:
        which = " of the non-zero taps" if self.terms else ""
        return f"shifted multiply-adds{which}{', outputs innermost' * (self.minor == 'o')}"

    @property
    def needs_whole_kernel(self) -> bool:
        return bool(self.terms)

    def term_count(self, problem: Problem) -> int:
        """How many terms are written out, the sums of no taps included."""
        windows = problem.conv.windows
        terms = len(self.terms) if self.terms else problem.conv.inputs * math.prod(w.taps for w in windows)
        return max(terms, math.prod(map(period, windows)))

    def build(self, problem: Problem, x: NamedTensor, kernel: NamedTensor, arithmetic: Arithmetic) -> NamedTensor:
        windows, sizes = problem.conv.windows, self._sizes(problem)
        x_order, order, tiled_order = self._orders(problem)
        shape = {name: sizes[name] for name in order if name[0] != "b"}
        x = x.convert(arithmetic.sum_type.to_ir()).arrange(x_order)
        x = x.view({f"i{d}": (_first_input(w), sizes[f"i{d}"], 1) for d, w in enumerate(windows)})
        x = x.rename({f"i{d}": f"o{d}" for d in range(len(windows))}).reshaped()
        kernel = kernel.convert(x.element_type).arrange(self._kernel_order(problem)).reshaped()
        terms = self.terms or list(itertools.product(range(problem.conv.inputs), *(range(w.taps) for w in windows)))

        def product(term: tuple[int, ...], phases: tuple[int, ...]) -> NamedTensor | None:
            shifted, weight = {"c": range(term[0], term[0] + 1)}, {"c": range(term[0], term[0] + 1)}
            for d, (w, tap, phase) in enumerate(zip(windows, term[1:], phases, strict=True)):
                index, in_hole = divmod(phase * w.stride + tap * w.kernel_dilation - w.low, w.input_dilation)
                if in_hole:
                    return None
                start, step = index - _first_input(w), _step(w)
                shifted[f"o{d}"], weight[f"w{d}"] = (
                    range(start, start + shape[f"o{d}"] * step, step),
                    range(tap, tap + 1),
                )
            return x.slice(shifted).broadcast(shape) * kernel.slice(weight).broadcast(shape)

        def stacked(phases: tuple[int, ...]) -> NamedTensor:
            if (d := len(phases)) < len(windows):
                return NamedTensor.stack([stacked((*phases, phase)) for phase in range(sizes[f"b{d}"])], f"b{d}", order)
            products = [found for term in terms if (found := product(term, phases))]
            return functools.reduce(operator.add, products) if products else NamedTensor.zeros(shape, x.element_type)

        y = stacked(()).arrange(tiled_order)
        for d, window in enumerate(windows):
            y = y.merge((f"o{d}", f"b{d}"), f"o{d}").slice({f"o{d}": range(window.output)})
        return y

    def work(self, problem: Problem) -> list[Work]:
        windows, sizes = problem.conv.windows, self._sizes(problem)
        x_order, order, tiled_order = self._orders(problem)
        work = rearrangement(problem.sizes, problem.input_order, x_order)
        work += rearrangement(problem.sizes, problem.kernel_order, self._kernel_order(problem))
        if any(_first_input(w) or sizes[f"i{d}"] != w.size for d, w in enumerate(windows)):
            padded = math.prod(sizes[name] for name in x_order)
            work.append(Sweep("copy", padded, run_length(sizes, x_order), padded))
        last, terms = innermost(sizes, order) or "n", self.term_count(problem)
        elements, run = math.prod(sizes[name] for name in order), sizes[last]
        kind = "multiply" if last[0] != "o" else "strided" if _step(windows[int(last[1:])]) > 1 else "stencil"
        products = elements * terms // math.prod(window.input_dilation for window in windows)
        work += [Sweep(kind, products, run, terms=terms), Sweep("fill", elements, run, elements)]
        work += rearrangement(sizes, order, tiled_order)
        if any(window.output % period(window) for window in windows):
            work.append(Sweep("copy", elements, run_length(problem.sizes, problem.result_order), elements))
        return work

    def _sizes(self, problem: Problem) -> dict[str, int]:
        """With `b` for the phases, `o` for the outputs of one phase, and `i` for the padded input."""
        sizes = dict(problem.sizes)
        for d, w in enumerate(problem.conv.windows):
            sizes[f"b{d}"] = phases = period(w)
            sizes[f"o{d}"] = outputs = ceil_div(w.output, phases)
            last = ((outputs * phases - 1) * w.stride + w.span - 1 - w.low) // w.input_dilation
            sizes[f"i{d}"] = max(1, last - _first_input(w) + 1)
        return sizes

    def _orders(self, problem: Problem) -> tuple[Order, Order, Order]:
        """Of the input, of the sums, and of the result with its phases apart."""
        tiled = tuple(p for name in problem.result_order for p in ((name, f"b{name[1:]}") if name[0] == "o" else name))
        order = tuple(sorted(tiled, key=lambda name: "ngfbo".index(name[0]))) if self.minor == "o" else tiled
        return ("c", *(name.replace("o", "i") for name in order if name[0] in "ngo")), order, tiled

    def _kernel_order(self, problem: Problem) -> Order:
        return "c", *(f"w{d}" for d in range(problem.conv.rank)), "g", "f"


def _first_input(window: Window) -> int:
    return -(window.low // window.input_dilation)


def _step(window: Window) -> int:
    """How far apart the inputs of one phase's outputs are."""
    return period(window) * window.stride // window.input_dilation


@dataclass(frozen=True)
class Patches(BaseLowering):
    """A one-hot kernel multiplies nothing: output feature `f` is a copy of the term `picks[f]`."""

    picks: tuple[tuple[int, ...], ...] = field(repr=False)

    def __str__(self) -> str:
        return "slices of the input"

    @property
    def needs_whole_kernel(self) -> bool:
        return True

    def build(self, problem: Problem, x: NamedTensor, kernel: NamedTensor, arithmetic: Arithmetic) -> NamedTensor:
        geometry, terms, order = self._plan(problem)
        patches = geometry.input(x.convert(arithmetic.sum_type.to_ir()), order).merge(terms, "c").rename({"c": "f"})
        picks = self._flat_picks(geometry, terms)
        if picks == list(range(patches.size("f"))):
            return patches
        tensor, names = patches.physical(["f"])
        axis, table = names.index("f"), np.array(picks, f"int{index_type(*tensor.shape).width}")[:, None]
        picked = tensor.gather(
            Tensor(stablehlo.constant(ir.DenseElementsAttr.get(table))),
            indexed_axes=[axis],
            slice_sizes=[1 if name == "f" else patches.size(name) for name in names],
            slice_axes=[other for other in range(tensor.rank) if other != axis],
        )
        return NamedTensor(picked, {**patches.sizes, "f": len(picks)})

    def work(self, problem: Problem) -> list[Work]:
        geometry, terms, order = self._plan(problem)
        work = geometry.operand_work(order, problem.kernel_order)
        if self._flat_picks(geometry, terms) != list(range(geometry.count(terms))):
            elements = problem.count(problem.result_order)
            work.append(Sweep("gather", elements, run_length(problem.sizes, problem.result_order), elements))
        return work

    def _plan(self, problem: Problem) -> tuple[Geometry, Order, Order]:
        geometry = Geometry(problem, "i" * problem.conv.rank, [0] * problem.conv.rank)
        terms = ("c", *geometry.taps_in)
        return geometry, terms, tuple(p for name in problem.result_order for p in (terms if name == "f" else [name]))

    def _flat_picks(self, geometry: Geometry, terms: Order) -> list[int]:
        return np.ravel_multi_index(tuple(np.array(self.picks).T), [geometry.sizes[name] for name in terms]).tolist()
