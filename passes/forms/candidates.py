"""Listing the forms that are worth pricing. Choosing among them is the planner's job."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator

from hlopass.dialect_utils._convolution import Window
from hlopass.passes.forms.band import period
from hlopass.passes.forms.chunks import Chunks
from hlopass.passes.forms.cutting import indexable
from hlopass.passes.forms.drop import Drop, trivial_dimensions
from hlopass.passes.forms.ending import Ending
from hlopass.passes.forms.form import Form
from hlopass.passes.forms.fourier import Fourier
from hlopass.passes.forms.moves import BlockDiagonal, CrossGroups, Move, Phases, Unreverse
from hlopass.passes.forms.patterns import feature_counts, patterns, phase_tile
from hlopass.passes.forms.platforms import is_gpu, library_has_type
from hlopass.passes.forms.problem import Problem, Task
from hlopass.passes.forms.products import LibraryConvolution, MatrixProduct, Reduction
from hlopass.passes.forms.shifts import Patches, ShiftedSum
from hlopass.passes.forms.work import innermost

# Each term of an unrolled sum adds about 3 ms to the compile time, and a layer has two such sums.
_MOST_TERMS = 64
# With several features in or out, longer sums were often not vectorised, and took ten times as long.
_MOST_MIXED_TERMS = 36


def candidates(task: Task) -> list[Form]:
    """Forms for a task that reads some input, not yet cut into chunks. One at least adds no zeros."""
    problem = task.problem
    moves: tuple[Move, ...] = (Unreverse(),) if any(window.reversed for window in problem.conv.windows) else ()
    if task.sharded:
        return [Form(moves, _keeping_shards(task))]
    conv, picks = problem.conv, task.sparsity and task.sparsity.picks
    if picks and 2 * len(picks) >= conv.inputs * math.prod(window.taps for window in conv.windows):
        # Patch extraction is a copy, which any product would round at a GPU's default precision.
        return [Form(moves, Patches(picks))]
    forms = [Form(moves, ending) for ending in _for_constant_kernel(task)]
    for move in moves:
        problem = move.inner(problem)
    # Taps in merges all the dimensions with one tap or one output in a single copy, where each drop takes its own.
    kept_moves, kept = _dropping(problem, moves, _is_beyond_taps_in)
    forms += [Form(kept_moves, ending) for ending in _without_library(task, kept)]
    moves, problem = _dropping(problem, moves, lambda drop, window: True)
    # cuDNN was measured on groups of 32 features only.
    for rank in () if is_gpu(task.platform) and problem.conv.groups > 1 else _library_ranks(task, problem):
        forms += [Form(moves, LibraryConvolution(*pattern)) for pattern in patterns(task, problem, rank)]
    forms += [Form((*moves, *form.moves), form.ending) for form in _after_more_moves(task, problem)]
    if is_gpu(task.platform):
        forms = [indexable(form, task) for form in forms]
    if task.fast_math and 1 <= problem.conv.rank <= 3 and task.operand_type.kind != "integer":
        forms.append(Form(moves, Fourier()))
    return forms


def _dropping(
    problem: Problem, moves: tuple[Move, ...], wanted: Callable[[Drop, Window], bool]
) -> tuple[tuple[Move, ...], Problem]:
    for drop in trivial_dimensions(problem):
        if wanted(drop, problem.conv.windows[drop.dimension]):
            moves, problem = (*moves, drop), drop.inner(problem)
    return moves, problem


def _is_beyond_taps_in(drop: Drop, window: Window) -> bool:
    """Whether taps in would multiply by padding or by holes that the drop leaves out."""
    return drop.into in "gf" or len(drop.indices) == 1 or len(drop.indices) < max(window.taps, window.output)


def _keeping_shards(task: Task) -> Ending:
    """XLA partitions a convolution's own dimensions with halos, and a merged axis only along its outermost part."""
    rank = task.problem.conv.rank
    if not library_has_type(task.platform, task.sum_type) or task.operand_type.kind == "integer":
        return Reduction("i" * rank, (0,) * rank, "w")
    sharded = [d for d in range(rank) if {f"{letter}{d}" for letter in "iwo"} & task.sharded]
    kept = list(dict.fromkeys([*sharded, *reversed(range(rank))]))[: min(max(len(sharded), 2), 3)]
    return LibraryConvolution("".join("k" if d in kept else "i" for d in range(rank)), (0,) * rank, "w")


def _for_constant_kernel(task: Task) -> Iterator[Ending]:
    sparsity = task.sparsity
    if sparsity and sparsity.picks:
        yield Patches(sparsity.picks)
    if sparsity and sparsity.terms and ShiftedSum(terms=sparsity.terms).term_count(task.problem) <= _MOST_TERMS:
        for minor in _shift_minors(task.problem):
            yield ShiftedSum(minor, sparsity.terms)


def _without_library(task: Task, problem: Problem) -> Iterator[Ending]:
    conv = problem.conv
    # On GPU, a depthwise kernel gradient was measured only as a reduction and with its groups merged.
    is_unmeasured = is_gpu(task.platform) and conv.is_kernel_gradient and conv.batch == conv.outputs == 1 < conv.groups
    for letters, tiles in () if is_unmeasured else patterns(task, problem, kept=0):
        for minor in _matrix_minors(problem, letters, tiles):
            for flipped in _kernel_flips(problem, minor, tiles):
                yield MatrixProduct(letters, tiles, minor, flipped)
    if min(conv.inputs, conv.outputs) <= 4 and not conv.is_kernel_gradient:
        for minor in _shift_minors(problem):
            shifted = ShiftedSum(minor)
            if shifted.term_count(problem) <= (_MOST_TERMS if conv.inputs == conv.outputs == 1 else _MOST_MIXED_TERMS):
                yield shifted
    if conv.is_kernel_gradient and conv.batch * conv.outputs <= 4:
        for minor in "gw" if conv.groups > 1 else "w":
            yield Reduction("i" * conv.rank, (0,) * conv.rank, minor)


def _after_more_moves(task: Task, problem: Problem) -> Iterator[Form]:
    conv, rank, ranks = problem.conv, problem.conv.rank, _library_ranks(task, problem)
    phased = tuple(map(phase_tile, conv.windows))
    gradient = conv.is_kernel_gradient
    narrowest = min(conv.batch if gradient else conv.inputs, conv.outputs)
    for count in sorted(
        {_largest_divisor(conv.groups, features // narrowest) for features in feature_counts(task)} - {1}
    ):
        merge = CrossGroups(count) if gradient else BlockDiagonal(count)
        yield Form((merge,), MatrixProduct("i" * rank, phased, "n" if gradient else "c", gradient))
        if rank in ranks:
            yield Form((merge,), LibraryConvolution("k" * rank, phased))
    for kept in ranks:
        if kept < rank and not any(window.input_dilation > 1 for window in conv.windows[: rank - kept]):
            summed = [(d, conv.windows[d]) for d in range(rank - kept)]
            loops = tuple(Chunks(f"{'o' if w.taps > w.output else 'w'}{d}", 1) for d, w in summed)
            yield Form(loops, LibraryConvolution("i" * (rank - kept) + "k" * kept, phased))
    phases = tuple(Phases(d) for d, window in enumerate(conv.windows) if Phases.applies(window))
    if phases and rank in ranks and is_gpu(task.platform):
        yield Form(phases, LibraryConvolution("k" * rank, phased))


def _library_ranks(task: Task, problem: Problem) -> range:
    if problem.conv.is_kernel_gradient and not is_gpu(task.platform):
        return range(0)  # It took twice as long as a matrix product.
    # A library may choose Winograd's method or an FFT, which round even whole numbers.
    exact = task.operand_type.kind != "integer" or not is_gpu(task.platform)
    if not exact or not library_has_type(task.platform, task.sum_type):
        return range(0)
    return range(max(1, min(problem.conv.rank - 1, 2)), min(problem.conv.rank, 3 if is_gpu(task.platform) else 2) + 1)


def _matrix_minors(problem: Problem, letters: str, tiles: tuple[int, ...]) -> str:
    """The input's innermost axis must be long, as it is copied a row at a time."""
    conv = problem.conv
    if not conv.rank:
        return "cn"
    last = conv.windows[-1]
    spatial = "w" if letters[-1] == "i" and (tiles[-1] > period(last) or last.taps > last.output) else "o"
    feature, count = ("n", conv.batch) if problem.conv.is_kernel_gradient else ("c", conv.inputs)
    channels_last = innermost(problem.sizes, problem.input_order) == feature
    return feature * (count >= 3) + spatial * (count < 32 or not channels_last)


def _kernel_flips(problem: Problem, minor: str, tiles: tuple[int, ...]) -> tuple[bool, ...]:
    """A kernel keeps its features innermost, unless they are few or it is the left operand, which must be flipped
    to take the fastest path. A kernel gradient's kernel is large, so there the flip may not pay."""
    features_last = innermost(problem.sizes, problem.kernel_order) == "f"
    if not features_last or (any(tiles) and problem.conv.outputs < 4):
        return (True,)
    if minor in "cw":
        return (False,)
    return (False, True) if problem.conv.is_kernel_gradient else (True,)


def _shift_minors(problem: Problem) -> str:
    return "co" if problem.conv.rank else "c"


def _largest_divisor(number: int, most: int) -> int:
    return max(divisor for divisor in range(1, max(most, 1) + 1) if number % divisor == 0)
