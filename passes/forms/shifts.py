"""Endings made of slices of the input."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from hlopass.dialect_utils._named import Named
from hlopass.dialect_utils._tensor import Tensor
from hlopass.passes.forms.ending import Arithmetic, Ending
from hlopass.passes.forms.geometry import Geometry
from hlopass.passes.forms.problem import Order, Problem
from hlopass.passes.forms.products import Product
from hlopass.passes.forms.work import Sweep, Work, innermost, run_length


@dataclass(frozen=True)
class ShiftedSum(Product):
    """One multiply-add of a shifted slice for each input feature and tap, which XLA fuses into one loop.

    With `minor` "o" the outputs are innermost; otherwise the result's own order is used. `terms` lists the
    (input feature, *taps) to keep, where a constant kernel is zero at the others.
    """

    terms: tuple[tuple[int, ...], ...] | None = field(default=None, repr=False)

    def __str__(self) -> str:
        return self._describe("shifted multiply-adds" + (" of the non-zero taps" if self.terms else ""))

    def adds_zeros(self, problem: Problem) -> bool:
        return False  # It masks those of its bands.

    def term_count(self, problem: Problem) -> int:
        if self.terms:
            return len(self.terms)
        return problem.conv.inputs * math.prod(window.taps for window in self.geometry(problem).windows)

    def build(self, problem: Problem, x: Named, kernel: Named, arithmetic: Arithmetic) -> Named:
        geometry = self.geometry(problem)
        x_order, kernel_order, order = self._orders(geometry)
        windows, shape = geometry.windows, geometry.shape(order)
        x = x.convert(arithmetic.sum_type.to_ir()).arrange(x_order)
        x = x.view({f"i{d}": (-w.low, w.with_output(w.output).padded, w.input_dilation) for d, w in enumerate(windows)})
        x = x.rename({f"i{d}": f"o{d}" for d in geometry.kept})
        kernel = geometry.kernel(kernel.convert(x.element_type), kernel_order)
        # One reshape serves every slice.
        x, kernel = (Named(operand.physical()[0], operand.sizes) for operand in (x, kernel))

        def product(term: tuple[int, ...]) -> Named:
            shifted, weight = {"c": range(term[0], term[0] + 1)}, {"c": range(term[0], term[0] + 1)}
            for d, (window, tap) in enumerate(zip(windows, term[1:], strict=True)):
                start = tap * window.kernel_dilation
                shifted[f"o{d}"] = range(start, start + window.output * window.stride, window.stride)
                weight[f"w{d}"] = range(tap, tap + 1)
            products = x.slice(shifted).broadcast(shape) * kernel.slice(weight).broadcast(shape)
            return _masked(products, {f"b{d}": band.reads(term[d + 1]) for d, band in geometry.bands.items()})

        terms = self.terms or itertools.product(range(problem.conv.inputs), *(range(w.taps) for w in windows))
        return geometry.result(functools.reduce(operator.add, map(product, terms)))

    def work(self, problem: Problem) -> list[Work]:
        geometry = self.geometry(problem)
        x_order, kernel_order, order = self._orders(geometry)
        work = geometry.operand_work(x_order, kernel_order)
        padded = {**problem.sizes, **{f"i{d}": w.with_output(w.output).padded for d, w in enumerate(geometry.windows)}}
        if padded != problem.sizes or any(window.low for window in geometry.windows):
            elements = math.prod(padded[name] for name in x_order)
            holes = any(window.input_dilation > 1 for window in geometry.windows)
            work.append(Sweep("dilate" if holes else "copy", elements, run_length(padded, x_order), elements))
        last = innermost(geometry.sizes, order) or "n"
        strided = last[0] == "o" and geometry.windows[int(last[1:])].stride > 1
        elements, run = geometry.count(order), geometry.sizes[last]
        terms = self.term_count(problem)
        kind = "strided" if strided else "stencil" if last[0] == "o" else "multiply"
        return [
            *work,
            Sweep(kind, elements * terms, run, terms=terms),
            Sweep("fill", elements, run, elements),
            *geometry.result_work(order),
        ]

    def _orders(self, geometry: Geometry) -> tuple[Order, Order, Order]:
        order = geometry.tiled_result_order()
        if self.minor == "o":
            order = ("n", "g", "f", *geometry.columns, *(f"o{d}" for d in geometry.kept))
        x_order = ("c", *(name.replace("o", "i") for name in order if name[0] in "ngo"))
        return x_order, ("c", *(f"w{d}" for d in geometry.kept), *(n for n in order if n[0] in "gfb")), order


def _masked(x: Named, keep: Mapping[str, list[bool]]) -> Named:
    """`x`, with zeros at the indices of each axis that are not kept."""
    for name, flags in keep.items():
        if not all(flags):
            numbers = Tensor(stablehlo.constant(ir.DenseElementsAttr.get(np.array(flags, np.int32))))
            mask = Named(numbers.convert(ir.IntegerType.get_signless(1)), {name: len(flags)}).broadcast(x.sizes)
            choices = (mask, x, Named.zeros(x.sizes, x.element_type))
            x = Named(Tensor(stablehlo.select(*(choice.physical()[0].value for choice in choices))), x.sizes)
    return x


@dataclass(frozen=True)
class Patches(Ending):
    """A one-hot kernel multiplies nothing: output feature `f` is a copy of the term `picks[f]`."""

    picks: tuple[tuple[int, ...], ...] = field(repr=False)

    def __str__(self) -> str:
        return "slices of the input"

    def build(self, problem: Problem, x: Named, kernel: Named, arithmetic: Arithmetic) -> Named:
        geometry, terms, order = self._plan(problem)
        patches = geometry.input(x.convert(arithmetic.sum_type.to_ir()), order).merge(terms, "c").rename({"c": "f"})
        picks = self._flat_picks(geometry, terms)
        if picks == list(range(patches.size("f"))):
            return patches
        tensor, names = patches.physical(["f"])
        axis, table = names.index("f"), np.array(picks, np.int32)[:, None]
        picked = tensor.gather(
            Tensor(stablehlo.constant(ir.DenseElementsAttr.get(table))),
            indexed_axes=[axis],
            slice_sizes=[1 if name == "f" else patches.size(name) for name in names],
            slice_axes=[other for other in range(tensor.rank) if other != axis],
        )
        return Named(picked, {**patches.sizes, "f": len(picks)})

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
