"""Families of forms that are worth pricing. Each target offers those that suit it, within its own limits."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from hlopass.dialect_utils.conv.convolution import Convolution, Window
from hlopass.passes.lib.conv.forms.form import Form
from hlopass.passes.lib.conv.forms.lowerings.band import period
from hlopass.passes.lib.conv.forms.lowerings.base import BaseLowering
from hlopass.passes.lib.conv.forms.lowerings.fourier import Fourier
from hlopass.passes.lib.conv.forms.lowerings.products import LibraryConvolution, MatrixProduct, Reduction
from hlopass.passes.lib.conv.forms.lowerings.shifts import Patches, ShiftedSum
from hlopass.passes.lib.conv.forms.tilings import phase_tile, tilings
from hlopass.passes.lib.conv.forms.transforms.base import Transform
from hlopass.passes.lib.conv.forms.transforms.chunks import Chunks
from hlopass.passes.lib.conv.forms.transforms.drop import Drop, trivial_dimensions
from hlopass.passes.lib.conv.forms.transforms.groups import BlockDiagonal, CrossGroups
from hlopass.passes.lib.conv.forms.transforms.phases import Phases
from hlopass.passes.lib.conv.forms.transforms.unreverse import Unreverse
from hlopass.passes.lib.conv.problem.task import Problem, Task
from hlopass.passes.lib.conv.problem.work import innermost

# Each term of an unrolled sum adds about 3 ms to the compile time, and a layer has two such sums.
_MOST_TERMS = 64
# With several features in or out, longer sums were often not vectorised, and took ten times as long.
_MOST_MIXED_TERMS = 36
# These only bound the search, and are not measured: each form that they admit is priced.
# The features in a 128-bit vector; the shortest row that may be worth copying, and one that always is.
_FEW_FEATURES, _SHORTEST_ROW, _LONG_ROW = 4, 3, 32


class Start(NamedTuple):
    """The first moves of some forms, and the problem that they leave."""

    moves: tuple[Transform, ...]
    problem: Problem

    @staticmethod
    def unreversed(problem: Problem) -> Start:
        start = Start((), problem)
        return start.then(Unreverse()) if any(window.reversed for window in problem.conv.windows) else start

    def then(self, move: Transform) -> Start:
        return Start((*self.moves, move), move.inner(self.problem))

    def ending_in(self, ending: BaseLowering, *moves: Transform) -> Form:
        return Form((*self.moves, *moves), ending)

    def without_trivial_dimensions(self, wanted: Callable[[Drop, Window], bool] = lambda drop, window: True) -> Start:
        start = self
        for drop in trivial_dimensions(self.problem):
            if wanted(drop, start.problem.conv.windows[drop.dimension]):
                start = start.then(drop)
        return start

    def for_taps_in(self) -> Start:
        """Taps in merges the dimensions with one tap or one output in a single copy, where each drop takes its own."""
        return self.without_trivial_dimensions(_is_beyond_taps_in)


def keeping_shards(start: Start, sharded: frozenset[str], in_library: bool) -> Form:
    """XLA partitions a convolution's own dimensions with halos, and a merged axis only along its outermost part."""
    rank = start.problem.conv.rank
    if not in_library:
        return start.ending_in(Reduction("i" * rank, (0,) * rank, "w"))
    cut = [d for d in range(rank) if {f"{letter}{d}" for letter in "iwo"} & sharded]
    kept = list(dict.fromkeys([*cut, *reversed(range(rank))]))[: min(max(len(cut), 2), 3)]
    letters = "".join("k" if d in kept else "i" for d in range(rank))
    return start.ending_in(LibraryConvolution(letters, (0,) * rank, "w"))


def extracts_patches(task: Task) -> bool:
    conv, picks = task.problem.conv, task.sparsity and task.sparsity.picks
    return bool(picks and 2 * len(picks) >= conv.inputs * math.prod(window.taps for window in conv.windows))


def for_constant_kernel(start: Start, task: Task) -> Iterator[Form]:
    sparsity = task.sparsity
    if sparsity and sparsity.picks:
        yield start.ending_in(Patches(sparsity.picks))
    if sparsity and sparsity.terms and ShiftedSum(terms=sparsity.terms).term_count(task.problem) <= _MOST_TERMS:
        for minor in _shift_minors(task.problem):
            yield start.ending_in(ShiftedSum(minor, sparsity.terms))


def matrix_products(start: Start, features: Sequence[int]) -> Iterator[Form]:
    for letters, tiles in tilings(start.problem, 0, features):
        for minor in _matrix_minors(start.problem, letters, tiles):
            for flipped in _kernel_flips(start.problem, minor, tiles):
                yield start.ending_in(MatrixProduct(letters, tiles, minor, flipped))


def elementwise(start: Start) -> Iterator[Form]:
    """For features that are too few for a matrix product."""
    problem, conv = start.problem, start.problem.conv
    if min(conv.inputs, conv.outputs) <= _FEW_FEATURES and not conv.is_kernel_gradient:
        for minor in _shift_minors(problem):
            shifted = ShiftedSum(minor)
            if shifted.term_count(problem) <= (_MOST_TERMS if conv.inputs == conv.outputs == 1 else _MOST_MIXED_TERMS):
                yield start.ending_in(shifted)
    if conv.is_kernel_gradient and conv.batch * conv.outputs <= _FEW_FEATURES:
        for minor in "gw" if conv.groups > 1 else "w":
            yield start.ending_in(Reduction("i" * conv.rank, (0,) * conv.rank, minor))


def library_ranks(problem: Problem, most: int) -> range:
    return range(max(1, min(problem.conv.rank - 1, 2)), min(problem.conv.rank, most) + 1)


def library_convolutions(start: Start, ranks: Iterable[int], features: Sequence[int]) -> Iterator[Form]:
    for rank in ranks:
        for tiling in tilings(start.problem, rank, features):
            yield start.ending_in(LibraryConvolution(*tiling))


def group_merges(conv: Convolution, features: Sequence[int]) -> list[Transform]:
    """The moves that bring a group as near as can be to each count of `features`."""
    narrowest = min(conv.batch if conv.is_kernel_gradient else conv.inputs, conv.outputs)
    counts = sorted({_largest_divisor(conv.groups, wanted // narrowest) for wanted in features} - {1})
    return [CrossGroups(count) if conv.is_kernel_gradient else BlockDiagonal(count) for count in counts]


def merged_groups(start: Start, ranks: Sequence[int], features: Sequence[int]) -> Iterator[Form]:
    conv = start.problem.conv
    rank, gradient, phased = conv.rank, conv.is_kernel_gradient, tuple(map(phase_tile, conv.windows))
    for merge in group_merges(conv, features):
        yield start.ending_in(MatrixProduct("i" * rank, phased, "n" if gradient else "c", gradient), merge)
        if rank in ranks:
            yield start.ending_in(LibraryConvolution("k" * rank, phased), merge)


def sums_over_taps(start: Start, ranks: Iterable[int]) -> Iterator[Form]:
    """A loop for each of the first dimensions, around a convolution over the others."""
    windows = start.problem.conv.windows
    for kept in ranks:
        summed = windows[: len(windows) - kept]
        if summed and not any(window.input_dilation > 1 for window in summed):
            loops = (Chunks(f"{'o' if w.taps > w.output else 'w'}{d}", 1) for d, w in enumerate(summed))
            letters = "i" * len(summed) + "k" * kept
            yield start.ending_in(LibraryConvolution(letters, tuple(map(phase_tile, windows))), *loops)


def dense_phases(start: Start, ranks: Sequence[int]) -> Iterator[Form]:
    windows = start.problem.conv.windows
    phases = [Phases(d) for d, window in enumerate(windows) if Phases.applies(window)]
    if phases and len(windows) in ranks:
        yield start.ending_in(LibraryConvolution("k" * len(windows), tuple(map(phase_tile, windows))), *phases)


def plain_convolution(start: Start, ranks: Sequence[int]) -> Iterator[Form]:
    if (rank := start.problem.conv.rank) in ranks:
        yield start.ending_in(LibraryConvolution("k" * rank, (0,) * rank))


def transforms(start: Start, task: Task) -> Iterator[Form]:
    if task.fast_math and 1 <= start.problem.conv.rank <= 3 and task.operand_type.kind != "integer":
        yield start.ending_in(Fourier())


def _is_beyond_taps_in(drop: Drop, window: Window) -> bool:
    """Whether taps in would multiply by padding or by holes that the drop leaves out."""
    return drop.into in "gf" or len(drop.indices) == 1 or len(drop.indices) < max(window.taps, window.output)


def _matrix_minors(problem: Problem, letters: str, tiles: tuple[int, ...]) -> str:
    """The input's innermost axis must be long, as it is copied a row at a time."""
    conv = problem.conv
    if not conv.rank:
        return "cn"
    last = conv.windows[-1]
    spatial = "w" if letters[-1] == "i" and (tiles[-1] > period(last) or last.taps > last.output) else "o"
    feature, count = ("n", conv.batch) if problem.conv.is_kernel_gradient else ("c", conv.inputs)
    channels_last = innermost(problem.sizes, problem.input_order) == feature
    return feature * (count >= _SHORTEST_ROW) + spatial * (count < _LONG_ROW or not channels_last)


def _kernel_flips(problem: Problem, minor: str, tiles: tuple[int, ...]) -> tuple[bool, ...]:
    """A kernel keeps its features innermost, unless they are few or it is the left operand, which must be flipped
    to take the fastest path. A kernel gradient's kernel is large, so there the flip may not pay."""
    features_last = innermost(problem.sizes, problem.kernel_order) == "f"
    if not features_last or (any(tiles) and problem.conv.outputs < _FEW_FEATURES):
        return (True,)
    if minor in "cw":
        return (False,)
    return (False, True) if problem.conv.is_kernel_gradient else (True,)


def _shift_minors(problem: Problem) -> str:
    return "co" if problem.conv.rank else "c"


def _largest_divisor(number: int, most: int) -> int:
    return max(divisor for divisor in range(1, max(most, 1) + 1) if number % divisor == 0)
