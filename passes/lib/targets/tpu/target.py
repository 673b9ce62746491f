"""The TPU target. None of its forms has been timed on a TPU, so only tuning picks one.

The TPU's compiler takes any rank, dilation and stride, and is slow where the features are too few to fill the matrix
unit. The forms therefore only add features: by merging groups, or by Toeplitz blocks. The compiler turns a gather into
a loop, so no form has one.

*Toeplitz blocks* move a block of neighbouring outputs into the output features, and a block of inputs into the input
features (`toeplitz_blocks.py`). A *prefix* is the first transforms of a form, with the problem that they leave.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

from hlopass.dialect_utils.conv.convolution import Convolution, Window
from hlopass.dialect_utils.ir.dtypes import DType
from hlopass.dialect_utils.tensor.sizes import round_up
from hlopass.passes.lib.conv.forms import candidates
from hlopass.passes.lib.conv.forms.candidates import FormPrefix
from hlopass.passes.lib.conv.forms.form import Form, Stage
from hlopass.passes.lib.conv.forms.lowerings.products import WideConvolution
from hlopass.passes.lib.conv.forms.lowerings.toeplitz import phase_count
from hlopass.passes.lib.conv.forms.transforms.toeplitz_blocks import ToeplitzBlocks, ToeplitzGradient, layer_window
from hlopass.passes.lib.conv.problem.task import Task, layer_features
from hlopass.passes.lib.conv.problem.work import ConvWork
from hlopass.passes.lib.conv.target import FormCost, Target
from hlopass.passes.lib.targets.tpu import cost

# These two only bound the search, and are not measured.
# A dimension of up to this many outputs is also tried as one single Toeplitz block.
_MAX_SINGLE_BLOCK = 64
# The sizes of Toeplitz block to try.
_BLOCK_SIZES = 2, 4, 8, 16, 32, 64, 128


@dataclass(frozen=True)
class Tpu(Target):
    """A TPU. Without `tune=True` it keeps every op, and a remark names the form that tuning would try."""

    platform: str = "tpu"
    default_precision: str = "bfloat16"
    library_rank = math.inf
    needs_tuning = True
    max_timed_forms = 4

    def why_never_rewritten(self, task: Task) -> str | None:
        """Return a reason unless the op is in float32 or bfloat16."""
        if self._library_has(task.operand_type) and self._library_has(task.result_type):
            return None
        return f"{self.platform} has forms only for float32 and bfloat16"

    def why_left_alone(self, task: Task) -> str:
        """Return the remark for an op that has no form worth timing. The cost model alone never rewrites an op."""
        return "no form within the memory limit would fill the matrix unit clearly better"

    def trusts(self, task: Task, form: Form) -> bool:
        """Return False, since no form has been measured."""
        return False

    def is_slow_with_trivial_dimensions(self, conv: Convolution) -> bool:
        """Return False, since the compiler takes any rank."""
        return False

    def forms(self, task: Task, only_likely: bool = False) -> list[Form]:
        """Return the forms that are worth timing: those whose rough cost is clearly below the op's.

        `only_likely` asks for the forms that the cost model might choose by itself, and here there are none.
        """
        if only_likely or task.sharded or self.why_never_rewritten(task) or candidates.extracts_patches(task):
            return []
        max_seconds = self.stock_seconds(task) / self.min_gain
        forms = self._forms(task, FormPrefix.unreversed(task.problem))
        return [form for form in forms if self.form_cost(task, form).seconds <= max_seconds]

    def fallbacks(self, task: Task) -> list[Form]:
        """Return the op itself as a form."""
        return [_same_rank_convolution(FormPrefix.unreversed(task.problem), task)]

    def form_cost(self, task: Task, form: Form, with_memory: bool = True) -> FormCost:
        """Return the rough time of a form. Compile time and caches are not modelled."""
        return FormCost(cost.seconds(form.stages(task), task, self.precision(task)))

    def stock_seconds(self, task: Task) -> float:
        """Return the rough time of the op as it is written."""
        conv = (task.as_written or task.problem).conv
        return cost.seconds([Stage(times=1, work=[ConvWork(conv)])], task, task.precision)

    def _forms(self, task: Task, prefix: FormPrefix) -> Iterator[Form]:
        """Yield one form of each kind, since the cost model is too rough to choose between the kinds."""
        # One count of features gives at most one merge. The Toeplitz forms then start from the merged groups.
        for merge in candidates.group_merges(prefix.problem.conv, [cost.MATRIX_UNIT_SIZE]):
            prefix = prefix.then(merge)
            yield _same_rank_convolution(prefix, task)
        conv = prefix.problem.conv
        if conv.groups == 1 and min(layer_features(conv)) < cost.MATRIX_UNIT_SIZE:
            yield from self._toeplitz_forms(task, prefix)

    def _toeplitz_forms(self, task: Task, prefix: FormPrefix) -> Iterator[Form]:
        """Yield forms with Toeplitz blocks on the last sliding dimension, and on the last two.

        A dimension *slides* if it has several taps and several outputs, and is not parallel. Each form comes as one
        single block if the dimensions are short, and with the block size that is expected to be best.
        """
        is_gradient = task.problem.is_kernel_gradient
        windows = prefix.problem.conv.windows
        layer_windows = map(layer_window, windows) if is_gradient else windows
        sliding = [(d, w) for d, w in enumerate(layer_windows) if min(w.taps, w.output) > 1 and not w.parallel()]

        def in_blocks(dimensions: list[tuple[int, Window]], block_size: int) -> Form:
            kind = ToeplitzGradient if is_gradient else ToeplitzBlocks
            blocked = prefix
            for d, window in reversed(dimensions):
                # The taps meet the holes of a dilated input in a cycle of `phase_count` outputs. A block has whole
                # cycles, or else all the outputs.
                outputs_per_block = min(round_up(block_size, phase_count(window)), window.output)
                blocked = blocked.then(kind(d, outputs_per_block))
            return _same_rank_convolution(blocked, task)

        for count in range(1, min(len(sliding), 2) + 1):
            dimensions = sliding[-count:]
            longest = max(window.output for _, window in dimensions)
            single = [in_blocks(dimensions, longest)] if longest <= _MAX_SINGLE_BLOCK else []
            several = [in_blocks(dimensions, size) for size in _BLOCK_SIZES if 2 * size <= longest]
            several.sort(key=lambda form: self.form_cost(task, form).seconds)
            # The best of `several` may equal the single block after rounding, and is then yielded only once.
            yield from dict.fromkeys(single + several[:1])

    def _library_has(self, dtype: DType) -> bool:
        """Return whether the dtype is one that the matrix unit multiplies."""
        return dtype.name in ("f32", "bf16")

    def _keeps_operand_type(self, task: Task, form: Form) -> bool:
        """Return True, since the matrix unit takes bfloat16 and returns float32 sums."""
        return True


def _same_rank_convolution(prefix: FormPrefix, task: Task) -> Form:
    """Complete a prefix with a convolution of the op's own rank, which has its groups where the op has them."""
    conv = prefix.problem.conv
    batch_grouped = conv.groups > 1 and task.problem.layout().batch_grouped
    # The strategy "k" keeps a spatial dimension, and a block size of 0 adds no Toeplitz blocks.
    lowering = WideConvolution(strategies="k" * conv.rank, block_sizes=(0,) * conv.rank, batch_grouped=batch_grouped)
    return prefix.with_lowering(lowering)
