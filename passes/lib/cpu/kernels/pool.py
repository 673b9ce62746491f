"""Kernels that visit a window for each output, with vectors along the last dimension."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple

from hlopass.dialect_utils.conv.convolution import Window, Windows, is_trivial
from hlopass.dialect_utils.tensor.sizes import ceil_div
from hlopass.passes.lib.cpu.codegen.code import Code, Index, Value, Values, digits, least, most
from hlopass.passes.lib.cpu.codegen.expression import combine
from hlopass.passes.lib.cpu.codegen.reach import Reach, Taps
from hlopass.passes.lib.cpu.codegen.vectors import Vectors
from hlopass.passes.lib.cpu.kernels import lanes
from hlopass.passes.lib.cpu.runtime.description import Kernel

# The lanes of a vector lie at most this far apart.
MOST_STRIDE = 4
_VECTORS = 4
# The last two dimensions are walked in stretches of this many steps.
_STRETCH = 64


def collapsed(windows: Windows, may_flatten: bool) -> Windows:
    """With neighbours that have no window as one dimension, and one at least before the last."""
    found = [Window(1, 1)]
    for window in windows:
        if is_trivial(window) and is_trivial(found[-1]):
            found[-1] = Window(found[-1].size * window.size, 1)
        elif not is_trivial(window) or window.size > 1:
            found.append(window)
    *outer, w, last = [Window(1, 1), *found]
    if may_flatten and is_trivial(last) and last.size < 16 and w.stride == w.input_dilation == 1 and outer:
        # A few features fill no vector, but their positions do.
        n = last.size
        return *outer, Window(w.size * n, w.taps, 1, w.low * n, w.high * n, 1, w.kernel_dilation * n)
    return (
        (*outer, w, last)
        if last.stride <= MOST_STRIDE and last.input_dilation == 1
        else (*outer, w, last, Window(1, 1))
    )


class _Block(NamedTuple):
    """Some vectors of one output position."""

    vectors: Vectors
    place: Sequence[Index]
    """The index of its first output along each dimension."""
    taps: Sequence[Taps]
    """For each dimension but the last."""
    counts: Sequence[int]
    """The lanes of each vector that are outputs."""


class _Walk:
    """The loops over the outputs of `walked`, and over a window."""

    dtype: str
    bits: int
    accepts_16_bit: ClassVar[bool] = True

    @property
    @abstractmethod
    def walked(self) -> Windows: ...

    @abstractmethod
    def _compute(self, block: _Block, buffers: Sequence[Value]) -> Values: ...

    @property
    def flops(self) -> int:
        return math.prod(w.output * ceil_div(w.taps, w.input_dilation) for w in self.walked)

    @property
    def tasks(self) -> int:
        return lanes.task_count(self.flops, math.prod(self._grid().values()))

    def _lanes(self) -> int:
        return lanes.lanes_of(self.dtype, self.bits, self.walked[-1].output)

    def _grid(self) -> dict[str, int]:
        *outer, rows, last = (window.output for window in self.walked)
        sizes = *outer, ceil_div(rows, _STRETCH), ceil_div(last, _STRETCH * _VECTORS * self._lanes())
        return {str(axis): size for axis, size in enumerate(sizes)}

    def _taps(self, axis: int, output: Index) -> Taps:
        return Reach(self.walked[axis]).taps(output, 1, 0, self.walked[axis].taps)

    def _walk(self, code: Code, operands: int) -> None:
        vectors, windows, grid = Vectors(code, self.dtype, self._lanes()), self.walked, self._grid()
        *buffers, y = map(code.buffer, range(operands + 1))
        width, length = _VECTORS * vectors.lanes, windows[-1].output

        def stretch(number: Index) -> None:
            *outer, rows, columns = digits(number, grid).values()
            outer_taps = [self._taps(axis, output) for axis, output in enumerate(outer)]

            def row(output: Index) -> None:
                taps = [*outer_taps, self._taps(len(outer), output)]

                def block(first: Index, count: int) -> None:
                    counts = [min(vectors.lanes, count - offset) for offset in range(0, count, vectors.lanes)]
                    place = (*outer, output, first)
                    start = vectors.at(y, _offset(place, [window.output for window in windows]))
                    for index, value in enumerate(self._compute(_Block(vectors, place, taps, counts), buffers)):
                        vectors.store(value, vectors.at(start, index * vectors.lanes), vectors.mask(0, counts[index]))

                start, whole = columns * _STRETCH * width, length - length % width
                code.each(start, least(start + _STRETCH * width, whole), lambda first: block(first, width), width)
                if length % width:
                    code.when(start + _STRETCH * width > whole, lambda: block(whole, length % width))

            code.each(rows * _STRETCH, least((rows + 1) * _STRETCH, windows[-2].output), row)

        total = math.prod(grid.values())
        code.each(code.task * total // self.tasks, (code.task + 1) * total // self.tasks, stretch)

    def _over_taps(
        self, block: _Block, body: Callable[[list[Index], list[Index], Values], Values], values: Values
    ) -> Values:
        """Calls `body` with the input and the tap of each dimension but the last, in the order of the taps."""

        def loop(inputs: list[Index], taps: list[Index], values: Values) -> Values:
            if (axis := len(inputs)) == len(block.taps):
                return body(inputs, taps, values)
            met, reach = block.taps[axis], Reach(self.walked[axis])

            def step(j: Index, values: Values) -> Values:
                return loop([*inputs, met.input + j * reach.input_step], [*taps, met.tap + j * reach.tap_step], values)

            return block.vectors.code.loop(met.start, met.stop, step, values)

        return loop([], [], values)

    def _load(self, block: _Block, pointer: Value) -> Values:
        vectors = block.vectors
        starts = (vectors.at(pointer, index * vectors.lanes) for index in range(len(block.counts)))
        return [vectors.load(start, vectors.mask(0, count)) for start, count in zip(starts, block.counts, strict=True)]

    def _at(self, block: _Block, buffer: Value, inputs: Sequence[Index]) -> Value:
        return block.vectors.at(buffer, _offset(inputs, [window.size for window in self.walked]))


def _offset(indices: Sequence[Index], sizes: Sequence[int]) -> Index:
    return sum(index * math.prod(sizes[axis + 1 :]) for axis, index in enumerate(indices))


def _elements(windows: Windows) -> tuple[int, int]:
    return math.prod(w.size for w in windows), math.prod(w.output for w in windows)


class _Pool(_Walk):
    """From one input, a value for each of `windows`."""

    windows: tuple[Window, ...]

    @property
    def walked(self) -> Windows:
        return self.windows

    @property
    def elements(self) -> list[int]:
        return list(_elements(self.windows))

    def generate(self, code: Code) -> None:
        self._walk(code, 1)


@dataclass(frozen=True)
class ReduceWindowKernel(_Pool, Kernel):
    """A `reduce_window`."""

    reducer: str
    windows: tuple[Window, ...]

    def _compute(self, block: _Block, buffers: Sequence[Value]) -> Values:
        vectors, code, w = block.vectors, block.vectors.code, self.windows[-1]
        # A minimum takes half the instructions of a maximum, so that is the minimum of the negatives.
        is_negated = self.reducer == "maximum"
        reducer = "minimum" if is_negated else self.reducer
        start, first = lanes.identity(vectors, reducer), block.place[-1] * w.stride - w.low

        def signed(value: Value) -> Value:
            return code.emit(vectors.type, f"fneg {value}") if is_negated else value

        def reduce(is_inside: bool) -> Values:
            def row(inputs: list[Index], _: list[Index], values: Values) -> Values:
                def tap(index: Index, values: Values) -> Values:
                    at = first + index * w.kernel_dilation
                    loaded = (
                        load([*inputs, at + vector * vectors.lanes * w.stride], vector) for vector in range(len(values))
                    )
                    return [combine(vectors, reducer, *pair) for pair in zip(values, loaded, strict=True)]

                return code.loop(0, w.taps, tap, values)

            def load(inputs: list[Index], index: int) -> Value:
                count = block.counts[index]
                read = (0, count) if is_inside else Reach(w).rows(inputs[-1], count)
                masks = vectors.strided_masks(w.stride, count, *read)
                value = signed(vectors.strided(self._at(block, buffers[0], inputs), w.stride, count, masks))
                mask = None if is_inside or self.reducer == "add" else vectors.mask(*read)
                return vectors.select(mask, value, start) if mask else value

            return list(map(signed, self._over_taps(block, row, [start] * len(block.counts))))

        if not Reach(w).is_padded:
            return reduce(True)
        beyond = most(-first, first + (sum(block.counts) - 1) * w.stride + w.span - w.size)
        return code.branch(beyond > 0, lambda: reduce(False), lambda: reduce(True))


@dataclass(frozen=True)
class WindowSelectKernel(_Pool, Kernel):
    """The number of the tap that each window of a `select_and_scatter` chooses. No window runs along the lanes."""

    reducer: str
    windows: tuple[Window, ...]
    reads_padding: bool

    def _taps(self, axis: int, output: Index) -> Taps:
        taps = super()._taps(axis, output)
        return taps._replace(start=0, stop=self.windows[axis].taps) if self.reads_padding else taps

    def _compute(self, block: _Block, buffers: Sequence[Value]) -> Values:
        vectors, count = block.vectors, len(block.counts)

        def tap(inputs: list[Index], taps: list[Index], values: Values) -> Values:
            beyond: Index = 0
            for at, w in zip(inputs, self.windows, strict=False):
                if self.reads_padding and Reach(w).is_padded:
                    beyond = most(beyond, most(-at, at + 1 - w.size))
            others = vectors.code.branch(
                beyond > 0,
                lambda: [lanes.identity(vectors, self.reducer)] * count,
                lambda: self._load(block, self._at(block, buffers[0], [*inputs, block.place[-1]])),
            )
            number = vectors.from_index(_offset(taps, [w.taps for w in self.windows[:-1]]))
            how = "oge" if self.reducer == "maximum" else "ole"
            keeps = [vectors.compare(how, best, other) for best, other in zip(values, others, strict=False)]
            return [
                vectors.select(*choice) for choice in zip(keeps * 2, values, [*others, *[number] * count], strict=True)
            ]

        # Nothing compares with a NaN, so the first tap is taken.
        nothing = vectors.splat(Value(vectors.scalar, "0x7FF8000000000000"))
        return self._over_taps(block, tap, [nothing] * 2 * count)[count:]


@dataclass(frozen=True)
class WindowScatterKernel(_Walk, Kernel):
    """From the chosen taps and the gradient of a pool's output, that of its input."""

    reducer: str
    windows: tuple[Window, ...]

    @property
    def walked(self) -> Windows:
        """Each input's window on the outputs that read it, whose taps run backwards."""
        turned = (
            replace(Window(w.output, w.taps), low=w.taps - 1 - w.low, input_dilation=w.stride) for w in self.windows
        )
        return tuple(window.with_output(w.size) for window, w in zip(turned, self.windows, strict=True))

    @property
    def elements(self) -> list[int]:
        inputs, outputs = _elements(self.windows)
        return [outputs, outputs, inputs]

    def generate(self, code: Code) -> None:
        self._walk(code, 2)

    def _compute(self, block: _Block, buffers: Sequence[Value]) -> Values:
        vectors, sizes = block.vectors, [w.taps for w in self.windows[:-1]]

        def tap(inputs: list[Index], taps: list[Index], values: Values) -> Values:
            number = vectors.from_index(math.prod(sizes) - 1 - _offset(taps, sizes))
            chosen, gradients = (
                self._load(block, self._at(block, buffer, [*inputs, block.place[-1]])) for buffer in buffers
            )
            masks = (vectors.compare("oeq", picks, number) for picks in chosen)
            sent = (
                vectors.select(mask, gradient, vectors.zero) for mask, gradient in zip(masks, gradients, strict=True)
            )
            return [vectors.apply("fadd", *pair) for pair in zip(values, sent, strict=True)]

        return self._over_taps(block, tap, [vectors.zero] * len(block.counts))
