"""What each platform's convolution library can run."""

from __future__ import annotations

from hlopass.dialect_utils._numbers import NumberType
from hlopass.passes.forms.problem import Task

LIBRARY_RANK = 3
_CUDNN_TYPES = ("f16", "bf16", "f32", "f64")
CUDNN_ELEMENTS = 2**31


def is_gpu(platform: str) -> bool:
    return platform in ("cuda", "rocm")


def is_measured(platform: str) -> bool:
    """Whether there is a cost model for the platform."""
    return platform == "cpu" or is_gpu(platform)


def library_has_type(platform: str, number: NumberType) -> bool:
    # XLA splits a complex convolution into real ones.
    return number.kind == "complex" or number.name in (_CUDNN_TYPES if is_gpu(platform) else ("f32", "f64"))


def why_refused(task: Task) -> str | None:
    """Why a GPU's library has no algorithm for the op, whatever its rank."""
    if not is_gpu(task.platform):
        return None
    problem = task.problem
    for number in (task.operand_type, task.result_type):
        if not library_has_type(task.platform, number):
            return f"the GPU's library has no {number.name} convolution"
    if len({window.reversed for window in problem.conv.windows}) > 1:
        return "the GPU's library cannot reverse only some dimensions of a window"
    if max(map(problem.count, problem.orders)) >= CUDNN_ELEMENTS:
        return "the GPU's library cannot index 2**31 elements"
    return None
