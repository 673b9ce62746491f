"""Families of forms that are worth costing.

Each function here yields the forms of one family that suit a problem. A target's `_forms` picks the families that its
platform runs well, and passes its own limits: `ranks` are the ranks of convolution that its library may be given, and
`features` are the feature counts that Toeplitz blocks and merged groups should aim at.

`strategies` has a letter for each spatial dimension: "k" keeps it in a convolution, "i" is im2col and "o" is col2im.
`block_sizes` says, for each, how many neighbouring outputs a *Toeplitz block* computes at once as extra features, and 0
means no blocks. `lowerings/geometry.py` explains both.

`minor` is the kind of axis that is innermost in a lowering's input: "n" batch, "g" groups, "c" input features, "w" taps
or "o" output positions (`problem/task.py`). A *term* is one pair of an input feature and a tap.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from hlopass.dialect_utils.conv.convolution import Convolution, Window
from hlopass.passes.lib.conv.forms.form import Form
from hlopass.passes.lib.conv.forms.lowerings.base import BaseLowering
from hlopass.passes.lib.conv.forms.lowerings.fourier import Fourier
from hlopass.passes.lib.conv.forms.lowerings.products import LibraryConvolution, Matmul, MultiplyReduce
from hlopass.passes.lib.conv.forms.lowerings.shifts import Patches, ShiftedSum
from hlopass.passes.lib.conv.forms.lowerings.toeplitz import phase_count
from hlopass.passes.lib.conv.forms.strategies import phase_block_size, strategy_choices
from hlopass.passes.lib.conv.forms.transforms.base import Transform
from hlopass.passes.lib.conv.forms.transforms.drop import DropDimension, trivial_dimensions
from hlopass.passes.lib.conv.forms.transforms.groups import BlockDiagonal, BlockDiagonalGradient
from hlopass.passes.lib.conv.forms.transforms.phases import SplitPhases
from hlopass.passes.lib.conv.forms.transforms.reverse_kernel import ReverseKernel
from hlopass.passes.lib.conv.forms.transforms.tile_loop import TileLoop
from hlopass.passes.lib.conv.problem.task import Problem, Task, layer_features
from hlopass.passes.lib.conv.problem.work import innermost

# Each term of an unrolled sum adds about 3 ms to the compile time, and a layer has two such sums.
_MAX_TERMS = 64
# With several input or output features, longer sums were often not vectorised, and took ten times as long.
_MAX_MULTI_FEATURE_TERMS = 36
# The next three only bound the search, and are not measured: each form that they admit is costed.
# The features in a 128-bit vector.
_FEW_FEATURES = 4
# The shortest row that may be worth copying.
_MIN_ROW = 3
# A row this long is always worth copying.
_LONG_ROW = 32


class FormPrefix(NamedTuple):
    """The first transforms of some forms, and the problem that those transforms leave."""

    transforms: tuple[Transform, ...]
    problem: Problem

    @staticmethod
    def unreversed(problem: Problem) -> FormPrefix:
        """Return the prefix that every candidate starts from. It is empty, unless a window is reversed."""
        prefix = FormPrefix((), problem)
        return prefix.then(ReverseKernel()) if any(window.reversed for window in problem.conv.windows) else prefix

    def then(self, transform: Transform) -> FormPrefix:
        """Return the prefix with one more transform."""
        return FormPrefix((*self.transforms, transform), transform.inner(self.problem))

    def with_lowering(self, lowering: BaseLowering, *transforms: Transform) -> Form:
        """Return the form made of this prefix, then `transforms`, and then the base lowering."""
        return Form((*self.transforms, *transforms), lowering)

    def without_trivial_dimensions(
        self, wanted: Callable[[DropDimension, Window], bool] = lambda drop, window: True
    ) -> FormPrefix:
        """Return the prefix extended to drop the dimensions that do no work, or those that `wanted` accepts."""
        prefix = self
        for drop in trivial_dimensions(self.problem):
            if wanted(drop, prefix.problem.conv.windows[drop.dimension]):
                prefix = prefix.then(drop)
        return prefix

    def for_im2col(self) -> FormPrefix:
        """Return the prefix extended to drop only the trivial dimensions that im2col would not handle as well.

        Im2col merges all dimensions with one tap or one output in a single copy, where each drop takes its own copy.
        """
        return self.without_trivial_dimensions(_is_better_dropped)


def keeping_shards(prefix: FormPrefix, sharded: frozenset[str], *, in_library: bool) -> Form:
    """Return the one form for an op that XLA has yet to partition along the axes `sharded`.

    XLA partitions a convolution's own dimensions with halos, but a merged axis only along its outermost part. So the
    sharded dimensions stay dimensions of a convolution, up to three of them. If they are fewer than two, the last
    unsharded dimensions stay too, to make two. Im2col takes all the others.

    If the library does not take the op's dtype (`in_library`), the form multiplies and reduces instead.
    """
    rank = prefix.problem.conv.rank
    if not in_library:
        return prefix.with_lowering(MultiplyReduce("i" * rank, block_sizes=(0,) * rank, minor="w"))
    sharded_dims = [d for d in range(rank) if {f"i{d}", f"w{d}", f"o{d}"} & sharded]
    by_preference = list(dict.fromkeys([*sharded_dims, *reversed(range(rank))]))
    kept_count = min(max(len(sharded_dims), 2), 3)
    kept = by_preference[:kept_count]
    strategies = "".join("k" if d in kept else "i" for d in range(rank))
    return prefix.with_lowering(LibraryConvolution(strategies, block_sizes=(0,) * rank, minor="w"))


def extracts_patches(task: Task) -> bool:
    """Return whether the kernel is one-hot, with an output feature for at least half of the window's terms.

    Each output feature then copies one term, which is its *pick*. So the op is an im2col, and needs no arithmetic.
    """
    if not task.sparsity or not task.sparsity.picks:
        return False
    conv = task.problem.conv
    return 2 * len(task.sparsity.picks) >= conv.inputs * math.prod(window.taps for window in conv.windows)


def for_constant_kernel(prefix: FormPrefix, task: Task) -> Iterator[Form]:
    """Yield the forms that skip the zeros of a constant kernel. If it is one-hot, the first form only copies."""
    sparsity = task.sparsity
    if sparsity and sparsity.picks:
        yield prefix.with_lowering(Patches(sparsity.picks))
    if sparsity and sparsity.terms and ShiftedSum(terms=sparsity.terms).term_count(task.problem) <= _MAX_TERMS:
        for minor in _shifted_sum_minors(task.problem):
            yield prefix.with_lowering(ShiftedSum(minor, sparsity.terms))


def matrix_products(prefix: FormPrefix, features: Sequence[int]) -> Iterator[Form]:
    """Yield the forms that lower every spatial dimension and end in one matmul, in each likely operand layout."""
    for strategies, block_sizes in strategy_choices(prefix.problem, kept=0, features=features):
        for minor in _matmul_minors(prefix.problem, strategies, block_sizes):
            for transposes_kernel in _kernel_transposes(prefix.problem, minor, block_sizes):
                yield prefix.with_lowering(Matmul(strategies, block_sizes, minor, transposes_kernel))


def elementwise(prefix: FormPrefix) -> Iterator[Form]:
    """Yield the forms made of elementwise products, for an op with too few features for a matmul."""
    problem = prefix.problem
    conv = problem.conv
    if min(conv.inputs, conv.outputs) <= _FEW_FEATURES and not conv.is_kernel_gradient:
        max_terms = _MAX_TERMS if conv.inputs == conv.outputs == 1 else _MAX_MULTI_FEATURE_TERMS
        for minor in _shifted_sum_minors(problem):
            shifted = ShiftedSum(minor)
            if shifted.term_count(problem) <= max_terms:
                yield prefix.with_lowering(shifted)
    # In a kernel gradient, the op's batch is the layer's input features.
    if conv.is_kernel_gradient and conv.batch * conv.outputs <= _FEW_FEATURES:
        for minor in ("g", "w") if conv.groups > 1 else ("w",):
            yield prefix.with_lowering(MultiplyReduce("i" * conv.rank, (0,) * conv.rank, minor))


def library_ranks(problem: Problem, max_rank: int) -> range:
    """Return the ranks of library convolution to try: 1 and 2 for a 2-D op, and from 2 up for a higher one."""
    rank = problem.conv.rank
    return range(max(1, min(rank - 1, 2)), min(rank, max_rank) + 1)


def library_convolutions(prefix: FormPrefix, ranks: Iterable[int], features: Sequence[int]) -> Iterator[Form]:
    """Yield the forms that end in a convolution of each rank, with im2col or col2im on the other dimensions."""
    for rank in ranks:
        for strategies, block_sizes in strategy_choices(prefix.problem, rank, features):
            yield prefix.with_lowering(LibraryConvolution(strategies, block_sizes))


def group_merges(conv: Convolution, features: Sequence[int]) -> list[Transform]:
    """Return the transforms that merge groups, to come as near as possible to each count of `features`.

    With 48 groups of 4 features, a count of 32 gives a merge of every 8 groups.
    """
    fewest = min(layer_features(conv))
    counts = sorted({_largest_divisor(conv.groups, wanted // fewest) for wanted in features} - {1})
    return [BlockDiagonalGradient(count) if conv.is_kernel_gradient else BlockDiagonal(count) for count in counts]


def merged_groups(prefix: FormPrefix, ranks: Sequence[int], features: Sequence[int]) -> Iterator[Form]:
    """Yield the forms that merge small groups, and then end in a matmul or a library convolution."""
    conv = prefix.problem.conv
    # Blocks serve only to skip the holes of a dilated input here.
    block_sizes = tuple(map(phase_block_size, conv.windows))
    # The layer's input features go innermost. In a kernel gradient they are the op's batch.
    minor = "n" if conv.is_kernel_gradient else "c"
    matmul = Matmul("i" * conv.rank, block_sizes, minor, transposes_kernel=conv.is_kernel_gradient)
    for merge in group_merges(conv, features):
        yield prefix.with_lowering(matmul, merge)
        if conv.rank in ranks:
            yield prefix.with_lowering(LibraryConvolution("k" * conv.rank, block_sizes), merge)


def sums_over_taps(prefix: FormPrefix, ranks: Iterable[int]) -> Iterator[Form]:
    """Yield the forms with a loop for each of the first dimensions, around a convolution over the others.

    A loop takes one tap in each trip, or one output if the outputs are fewer. These forms need the least memory.
    """
    windows = prefix.problem.conv.windows
    for kept in ranks:
        looped = windows[: len(windows) - kept]
        if looped and not any(window.input_dilation > 1 for window in looped):
            loops = (TileLoop(f"o{d}" if w.taps > w.output else f"w{d}", size=1) for d, w in enumerate(looped))
            strategies = "i" * len(looped) + "k" * kept
            yield prefix.with_lowering(LibraryConvolution(strategies, tuple(map(phase_block_size, windows))), *loops)


def polyphase(prefix: FormPrefix, ranks: Sequence[int]) -> Iterator[Form]:
    """Yield the form that removes strides and kernel dilations by splitting them into phases, if the op has any."""
    windows = prefix.problem.conv.windows
    splits = [SplitPhases(d) for d, window in enumerate(windows) if SplitPhases.applies(window)]
    if splits and len(windows) in ranks:
        lowering = LibraryConvolution("k" * len(windows), tuple(map(phase_block_size, windows)))
        yield prefix.with_lowering(lowering, *splits)


def plain_convolution(prefix: FormPrefix, ranks: Sequence[int]) -> Iterator[Form]:
    """Yield the form that hands what the prefix leaves to the library as it is, if the library takes its rank."""
    rank = prefix.problem.conv.rank
    if rank in ranks:
        yield prefix.with_lowering(LibraryConvolution("k" * rank, (0,) * rank))


def fft_forms(prefix: FormPrefix, task: Task) -> Iterator[Form]:
    """Yield the FFT form, if `fast_math` allows it. `stablehlo.fft` takes one to three dimensions."""
    if task.fast_math and 1 <= prefix.problem.conv.rank <= 3 and task.operand_type.kind != "integer":
        yield prefix.with_lowering(Fourier())


def _is_better_dropped(drop: DropDimension, window: Window) -> bool:
    """Return whether the drop is a mere slice, or im2col would multiply by padding or holes that the drop skips."""
    # A dimension that joins the groups is parallel, and one that joins the output features has a single input. Either
    # way, each output meets a real input with at most one of its taps.
    if drop.into in ("g", "f"):
        return True
    # The dimension has one tap or one output. `drop.indices` are the outputs or the taps that read a real input.
    is_slice = len(drop.indices) == 1
    skips_zeros = len(drop.indices) < max(window.taps, window.output)
    return is_slice or skips_zeros


def _matmul_minors(problem: Problem, strategies: str, block_sizes: tuple[int, ...]) -> list[str]:
    """Return the kinds of axis to try innermost in a matmul's input. It is copied by rows, so that axis must be long.

    The choices are the layer's features, and the last spatial dimension: along its taps if they are many, or else
    along its outputs.
    """
    conv = problem.conv
    if not conv.rank:
        return ["c", "n"]
    feature_axis = "n" if conv.is_kernel_gradient else "c"
    features = problem.sizes[feature_axis]
    is_channels_last = innermost(problem.sizes, problem.input_order) == feature_axis
    minors = [feature_axis] if features >= _MIN_ROW else []
    if features < _LONG_ROW or not is_channels_last:
        last = conv.windows[-1]
        # A block of more outputs than the dilation has phases widens the window, which gives it more taps.
        has_many_taps = block_sizes[-1] > phase_count(last) or last.taps > last.output
        minors.append("w" if strategies[-1] == "i" and has_many_taps else "o")
    return minors


def _kernel_transposes(problem: Problem, minor: str, block_sizes: tuple[int, ...]) -> tuple[bool, ...]:
    """Return the values of `Matmul.transposes_kernel` to try."""
    features_last = innermost(problem.sizes, problem.kernel_order) == "f"
    if not features_last or (any(block_sizes) and problem.conv.outputs < _FEW_FEATURES):
        # The output features are not innermost now, or they are too few to make a row.
        return (True,)
    if minor in ("c", "w"):
        # An input with a contracted axis innermost is the left operand. The kernel, on the right, stays as it is.
        return (False,)
    # The kernel is the left operand, which must be transposed to take the fastest path. In a kernel gradient the op's
    # kernel is as large as the layer's output, so that may not pay.
    return (False, True) if problem.conv.is_kernel_gradient else (True,)


def _shifted_sum_minors(problem: Problem) -> tuple[str, ...]:
    """Return the values of `ShiftedSum.minor` to try."""
    return ("c", "o") if problem.conv.rank else ("c",)


def _largest_divisor(total: int, limit: int) -> int:
    """Return the largest divisor of `total` that is at most `limit`, or else 1."""
    return max(divisor for divisor in range(1, max(limit, 1) + 1) if total % divisor == 0)
