"""What may run well on a TPU. None of it has been timed, so only tuning picks a form.

Its compiler takes any rank, dilation and stride, and is slow where features are too few to fill the matrix unit. It
turns a gather into a loop, so no form has one.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass

from hlopass.dialect_utils.conv.convolution import Convolution, Window
from hlopass.dialect_utils.ir.dtypes import DType
from hlopass.dialect_utils.tensor.sizes import round_up
from hlopass.passes.lib.conv.forms import candidates
from hlopass.passes.lib.conv.forms.candidates import Start
from hlopass.passes.lib.conv.forms.form import Form, Stage
from hlopass.passes.lib.conv.forms.lowerings.band import period
from hlopass.passes.lib.conv.forms.lowerings.products import WideConvolution
from hlopass.passes.lib.conv.forms.transforms.bands import Banded, CrossedBand, layer_window
from hlopass.passes.lib.conv.problem.task import Task
from hlopass.passes.lib.conv.problem.work import Conv
from hlopass.passes.lib.conv.target import Price, Target
from hlopass.passes.lib.targets.tpu import cost

# These only bound the search, and are not measured. A dimension of more outputs is banded only in tiles.
_LONGEST_WHOLE = 64
_TILES = 2, 4, 8, 16, 32, 64, 128


@dataclass(frozen=True)
class Tpu(Target):
    platform: str = "tpu"
    default_precision: str = "bfloat16"
    library_rank = math.inf
    needs_tuning = True
    most_timed = 4

    def why_kept(self, task: Task) -> str | None:
        if self._library_has(task.operand_type) and self._library_has(task.result_type):
            return None
        return f"{self.platform} has forms only for float32 and bfloat16"

    def why_left_alone(self, task: Task) -> str:
        return "no form within the memory limit would fill the matrix unit clearly better"

    def trusts(self, task: Task, form: Form) -> bool:
        return False

    def is_slow_with_trivial_dimensions(self, conv: Convolution) -> bool:
        return False

    def forms(self, task: Task, only_likely: bool = False) -> list[Form]:
        if only_likely or task.sharded or self.why_kept(task) or candidates.extracts_patches(task):
            return []
        most = self.stock_seconds(task) / self.least_gain
        forms = self._forms(task, Start.unreversed(task.problem))
        return [form for form in forms if self.price(task, form).seconds <= most]

    def fallbacks(self, task: Task) -> list[Form]:
        return [_ended(Start.unreversed(task.problem), task)]

    def price(self, task: Task, form: Form, with_memory: bool = True) -> Price:
        return Price(cost.seconds(form.stages(task), task, self.precision(task)))

    def stock_seconds(self, task: Task) -> float:
        return cost.seconds([Stage(1, [Conv((task.as_written or task.problem).conv)])], task, task.precision)

    def _forms(self, task: Task, start: Start) -> Iterator[Form]:
        """One form of each kind, since the price is too rough to choose between the kinds."""
        is_gradient = task.problem.is_kernel_gradient
        for merge in candidates.group_merges(start.problem.conv, [cost.LANES]):
            start = start.then(merge)
            yield _ended(start, task)
        conv = start.problem.conv
        if conv.groups > 1 or min(conv.batch if is_gradient else conv.inputs, conv.outputs) >= cost.LANES:
            return
        layer = enumerate(map(layer_window, conv.windows) if is_gradient else conv.windows)
        sliding = [(d, window) for d, window in layer if min(window.taps, window.output) > 1 and not window.parallel()]

        def banded(windows: list[tuple[int, Window]], tile: int) -> Form:
            kind = CrossedBand if is_gradient else Banded
            moves = (kind(d, min(round_up(tile, period(window)), window.output)) for d, window in reversed(windows))
            return _ended(functools.reduce(Start.then, moves, start), task)

        for count in range(1, min(len(sliding), 2) + 1):
            windows = sliding[-count:]
            longest = max(window.output for _, window in windows)
            tiled = [banded(windows, tile) for tile in _TILES if 2 * tile <= longest]
            whole = [banded(windows, longest)] if longest <= _LONGEST_WHOLE else []
            yield from dict.fromkeys(whole + sorted(tiled, key=lambda form: self.price(task, form).seconds)[:1])

    def _library_has(self, number: DType) -> bool:
        return number.name in ("f32", "bf16")

    def _multiplies_narrow(self, task: Task, form: Form) -> bool:
        return True


def _ended(start: Start, task: Task) -> Form:
    """In a convolution of the op's own rank, which has its groups where the op has them."""
    conv = start.problem.conv
    batch_grouped = conv.groups > 1 and task.problem.layout().batch_grouped
    return start.ending_in(WideConvolution("k" * conv.rank, (0,) * conv.rank, batch_grouped=batch_grouped))
