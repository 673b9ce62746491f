"""A platform for which no time is known."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from hlopass.dialect_utils.conv.convolution import Convolution
from hlopass.dialect_utils.ir.dtypes import DType
from hlopass.passes.lib.conv.forms.candidates import Start
from hlopass.passes.lib.conv.forms.form import Form
from hlopass.passes.lib.conv.problem.task import Task
from hlopass.passes.lib.conv.target import Price, Target
from hlopass.passes.lib.conv.weights import UnpricedWorkError


@dataclass(frozen=True)
class Unpriced(Target):
    """It keeps every op, and says so."""

    def must_change(self, task: Task) -> bool:
        return False

    def why_kept(self, task: Task) -> str:
        return f"no gain has been measured on {self.platform}"

    why_left_alone = why_kept

    def is_slow_with_trivial_dimensions(self, conv: Convolution) -> bool:
        return False

    def price(self, task: Task, form: Form, with_memory: bool = True) -> Price:
        raise UnpricedWorkError(self.why_kept(task))

    def stock_seconds(self, task: Task) -> float:
        raise UnpricedWorkError(self.why_kept(task))

    def _forms(self, task: Task, start: Start) -> Iterator[Form]:
        return iter(())

    def _library_has(self, number: DType) -> bool:
        return True
