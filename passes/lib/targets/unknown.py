"""The target for a platform of which hlopass knows nothing, such as that of a PJRT plugin."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from hlopass.dialect_utils.conv.convolution import Convolution
from hlopass.dialect_utils.ir.dtypes import DType
from hlopass.passes.lib.conv.forms.candidates import FormPrefix
from hlopass.passes.lib.conv.forms.form import Form
from hlopass.passes.lib.conv.problem.task import Task
from hlopass.passes.lib.conv.target import FormCost, Target
from hlopass.passes.lib.conv.weights import UnknownWorkError


@dataclass(frozen=True)
class UnknownPlatform(Target):
    """A target that keeps every convolution as it is, and says why in the remark."""

    def must_change(self, task: Task) -> bool:
        """Return False: the platform is assumed to run every op."""
        return False

    def why_never_rewritten(self, task: Task) -> str:
        """Return the reason, which is the same for every op."""
        return f"no gain has been measured on {self.platform}"

    def why_left_alone(self, task: Task) -> str:
        """Return the same reason as `why_never_rewritten`."""
        return self.why_never_rewritten(task)

    def is_slow_with_trivial_dimensions(self, conv: Convolution) -> bool:
        """Return False, since nothing is known."""
        return False

    def form_cost(self, task: Task, form: Form, with_memory: bool = True) -> FormCost:
        """Raise an error, since there is no cost model."""
        raise UnknownWorkError(self.why_never_rewritten(task))

    def stock_seconds(self, task: Task) -> float:
        """Raise an error, since there is no cost model."""
        raise UnknownWorkError(self.why_never_rewritten(task))

    def _forms(self, task: Task, prefix: FormPrefix) -> Iterator[Form]:
        """Offer no forms."""
        return iter(())

    def _library_has(self, dtype: DType) -> bool:
        """Return True: the platform is assumed to take every dtype."""
        return True
