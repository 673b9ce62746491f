"""The shapes of a product form, and the data movement before and after its product.

Each spatial dimension gets one letter:

    k  keep      it stays a dimension of a convolution
    i  taps in   shifted copies of the input are stacked, so that the taps join the input features
    o  taps out  the taps join the output features, and the products are shifted and added

and may first be banded, which adds the axis `b0`, `b1` ... to the output features.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence

from hlopass.dialect_utils.tensor.named import NamedTensor
from hlopass.dialect_utils.tensor.unfold import UnfoldedAxis, Unfolding, unfold
from hlopass.passes.lib.conv.forms.lowerings.band import band
from hlopass.passes.lib.conv.problem.task import Order, Problem
from hlopass.passes.lib.conv.problem.work import Sweep, Work, innermost, rearrangement, run_length


def describe(letters: str, tiles: Sequence[int]) -> str:
    """In words, such as `taps in on 0+1, band of 16 on 1`. The numbers after `on` are spatial dimensions."""
    moves = {"taps in": [role == "i" for role in letters], "taps out": [role == "o" for role in letters]}
    moves[f"band of {'x'.join(str(tile) for tile in tiles if tile)}"] = [tile > 0 for tile in tiles]
    places = {move: "+".join(str(d) for d, is_used in enumerate(used) if is_used) for move, used in moves.items()}
    return ", ".join(f"{move} on {place}" for move, place in places.items() if place)


class Geometry:
    def __init__(self, problem: Problem, letters: str, tiles: Sequence[int]) -> None:
        self.problem = problem
        self.bands = {d: band(problem.conv.windows[d], tile) for d, tile in enumerate(tiles) if tile}
        self.windows = [self.bands[d].new if d in self.bands else w for d, w in enumerate(problem.conv.windows)]
        self.sizes = dict(problem.sizes)
        for d, b in self.bands.items():
            self.sizes[f"w{d}"], self.sizes[f"o{d}"], self.sizes[f"b{d}"] = b.new.taps, b.new.output, b.tile
        self.kept, self.ins, self.outs = ([d for d, role in enumerate(letters) if role == letter] for letter in "kio")
        # The axes that join the batch, the input features and the output features.
        self.rows = tuple(f"{'o' if role == 'i' else 'i'}{d}" for d, role in enumerate(letters) if role != "k")
        self.taps_in = tuple(f"w{d}" for d in self.ins)
        self.columns = (*(f"w{d}" for d in self.outs), *(f"b{d}" for d in self.bands))

    @property
    def adds_zeros(self) -> bool:
        return any(b.adds_zeros for b in self.bands.values())

    def count(self, order: Sequence[str]) -> int:
        return math.prod([self.sizes[name] for name in order])

    def shape(self, order: Sequence[str]) -> dict[str, int]:
        return {name: self.sizes[name] for name in order}

    def input(self, x: NamedTensor, order: Order) -> NamedTensor:
        return unfold(x, self._input_unfoldings(), order)

    def kernel(self, kernel: NamedTensor, order: Order) -> NamedTensor:
        return unfold(kernel, self._kernel_unfoldings(), order)

    def result(self, products: NamedTensor) -> NamedTensor:
        y = products
        for d in self.outs:
            y = self._fold(y, d)
        y = y.arrange(self._tiled_result_order())
        for d, b in self.bands.items():
            y = b.join(y, d)
        return y

    def _tiled_result_order(self) -> Order:
        order = self.problem.result_order
        return tuple(part for name in order for part in (name, f"b{name[1:]}") if part in self.sizes)

    def operand_work(self, input_order: Order, kernel_order: Order) -> list[Work]:
        problem = self.problem
        return [
            *self._unfold_work(problem.input_order, self._input_unfoldings(), input_order),
            *self._unfold_work(problem.kernel_order, self._kernel_unfoldings(), kernel_order),
        ]

    def result_work(self, order: Order) -> list[Work]:
        work: list[Work] = []
        for d in self.outs:
            # Slices of taps that lie innermost cannot be read a row at a time.
            run = 1 if innermost(self.sizes, order) == f"w{d}" else run_length(self.sizes, order)
            order = tuple(f"o{d}" if name == f"i{d}" else name for name in order if name != f"w{d}")
            elements, taps = self.count(order), self.sizes[f"w{d}"]
            work.append(Sweep("fold", elements * taps, run, elements * (1 + taps * (taps > 1)), taps))
        work += rearrangement(self.sizes, order, self._tiled_result_order())
        if any(b.tile * b.new.output != b.old.output for b in self.bands.values()):
            elements = self.count(order)
            work.append(Sweep("copy", elements, run_length(self.problem.sizes, self.problem.result_order), elements))
        return work

    def _input_unfoldings(self) -> list[Unfolding]:
        unfoldings = []
        for d in self.ins:
            w = self.windows[d]
            walks = (
                UnfoldedAxis(f"o{d}", self.sizes[f"o{d}"], w.stride),
                UnfoldedAxis(f"w{d}", w.taps, w.kernel_dilation),
            )
            unfoldings.append(Unfolding(f"i{d}", -w.low, *walks, w.input_dilation))
        return unfoldings

    def _kernel_unfoldings(self) -> list[Unfolding]:
        return [b.kernel_unfolding(d) for d, b in self.bands.items()]

    def _fold(self, products: NamedTensor, d: int) -> NamedTensor:
        window, positions, taps = self.windows[d], f"i{d}", f"w{d}"
        length, products = (window.output - 1) * window.stride + 1, products.reshaped()
        terms = (
            products.slice({taps: range(tap, tap + 1)})
            .view({positions: (tap * window.kernel_dilation - window.low, length, window.input_dilation)})
            .slice({positions: range(0, length, window.stride)})
            for tap in range(window.taps)
        )
        return functools.reduce(operator.add, terms).without(taps).rename({positions: f"o{d}"})

    def _unfold_work(self, before: Order, unfoldings: list[Unfolding], after: Order) -> list[Work]:
        old, sizes = self.problem.sizes, self.sizes
        source, padded, work = self.problem.count(before), dict(old), list[Work]()
        origin = {walk.name: u for u in unfoldings for walk in (u.first, u.second)}
        gathers = False
        for u in unfoldings:
            padded[u.axis] = u.length
            gathers = gathers or not u.as_reshape()
        if any(u.start != u.backwards or u.length != old[u.axis] or u.dilation > 1 for u in unfoldings):
            source = math.prod([padded[name] for name in before])
            holes = any(u.dilation > 1 for u in unfoldings)
            work.append(Sweep("dilate" if holes else "copy", source, run_length(padded, before), source))
        if not gathers:
            split = {u.axis: [walk.name for walk in u.as_reshape() or ()] for u in unfoldings}
            return work + rearrangement(sizes, [part for name in before for part in split.get(name, [name])], after)
        last, elements = innermost(sizes, after) or "", self.count(after)
        run, along_rows = sizes[last], last == innermost(old, before)
        if u_last := origin.get(last):
            walk = u_last.first if u_last.first.name == last else u_last.second
            run = run if walk.step > 0 else 1
            along_rows = u_last.axis == innermost(old, before) and abs(walk.step) == 1
        if not along_rows and run > 1:
            work.append(Sweep("transpose", source, run, source))
        return [*work, Sweep("gather", elements, run, elements)]
