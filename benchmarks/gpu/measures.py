"""What a job of the accelerator benchmark does in its worker process: compile, check the values, and time."""

from __future__ import annotations

import contextlib
import functools
import os
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

import hlopass
from benchmarks.gpu import reference
from benchmarks.harness.timing import shortest_times
from benchmarks.programs.draws import tasks_of
from benchmarks.programs.layer import Layer
from hlopass.passes.lib.conv.forms.form import Form
from hlopass.passes.lib.conv.problem.task import FULL_PRECISION, Task
from hlopass.passes.lib.conv.search.choice import choose_by_model
from hlopass.passes.lib.conv.search.tuning import timed
from hlopass.passes.lib.conv.search.tuning.module import Executable, module_text, operand_shapes
from hlopass.passes.lib.conv.target import Target

_STEP_SECONDS = 0.3
_OP_SECONDS = 0.05


class Accuracy(NamedTuple):
    """How far a result is from its reference."""

    error: float | None
    """The relative error, or None if there was nothing to compare with."""
    is_wrong: bool = False


class JobResult(NamedTuple):
    """What a job sends back. PyTorch has no time to compile."""

    seconds: float
    compile_seconds: float | None
    verdict: Accuracy


class Workload(Protocol):
    """A training step that can be run in JAX and in PyTorch, and whose results can be checked."""

    @property
    def rank(self) -> int:
        """The number of spatial dimensions."""

    def program(self) -> tuple[Callable[..., Any], Sequence[Any]]:
        """Return the step and the shapes of its arguments."""

    def arguments(self) -> Sequence[Any]:
        """Return the arguments, which are the same in every process."""

    def judge(self, arguments: Sequence[Any], results: Any, default_for: Target | None = None) -> Accuracy:
        """Check a step's results. `default_for` is the target if they come from hlopass with its default options."""

    def in_pytorch(self, device: str, channels_last: bool) -> tuple[Callable[[], Any], Accuracy]:
        """Return the step in PyTorch, and the accuracy of its results."""


@dataclass(frozen=True)
class LayerWork:
    """One layer as a `Workload`. Its results are checked by sampling."""

    layer: Layer

    @property
    def rank(self) -> int:
        return self.layer.rank

    def program(self) -> tuple[Callable[..., Any], Sequence[Any]]:
        return self.layer.step, self.layer.shapes()

    def arguments(self) -> Sequence[Any]:
        return reference.operands([like.shape for like in self.layer.shapes()], self.layer.dtype)

    def judge(self, arguments: Sequence[Any], results: Any, default_for: Target | None = None) -> Accuracy:
        """Check a step's results, to full float32 precision if hlopass promises that for all three ops."""
        error = reference.step_error(tasks_of(self.layer)[0].problem, arguments, results)
        # An op that stays with XLA has XLA's precision.
        is_full = default_for is not None and all(
            _is_full_precision(task, default_for, choose_by_model(task, default_for).form)
            for task in tasks_of(self.layer, default_for.platform)
        )
        return Accuracy(error, reference.is_wrong(error, jnp.finfo(self.layer.dtype).bits, is_full))

    def in_pytorch(self, device: str, channels_last: bool) -> tuple[Callable[[], Any], Accuracy]:
        from benchmarks.programs.torch_layer import TorchLayer

        twin = TorchLayer(self.layer, arguments := self.arguments(), device, channels_last)
        return twin.step, self.judge(arguments, twin.results())


def _is_full_precision(task: Task, target: Target, form: Form | None) -> bool:
    """Tell whether an op gets a form that must multiply in full float32."""
    return form is not None and target.precision(task) == FULL_PRECISION


@dataclass(frozen=True)
class JaxStep:
    """The measurement of a workload's step in JAX, with hlopass or without. Calling it measures."""

    work: Any
    target: Target
    is_enabled: bool = False
    is_reference: bool = False
    """Whether the other systems are judged by its results."""
    fast_math: bool = False

    def lowered(self) -> jax.stages.Lowered:
        """Lower the step for the target's platform."""
        step, shapes = self.work.program()
        with _enabled(self.target, self.fast_math) if self.is_enabled else hlopass.disable():
            return jax.jit(step).trace(*shapes).lower(lowering_platforms=(self.target.platform,))

    def __call__(self) -> JobResult:
        start = time.perf_counter()
        step = self.lowered().compile()
        compile_seconds = time.perf_counter() - start
        arguments = self.work.arguments()
        run = functools.partial(step, *jax.device_put(arguments))
        if self.is_reference:
            self.work.keep_reference(step, arguments, self.target.default_precision)
        verdict = self.work.judge(arguments, run(), self.target if self.is_enabled and not self.fast_math else None)
        return JobResult(shortest_times({"step": run}, _STEP_SECONDS)["step"], compile_seconds, verdict)


@contextlib.contextmanager
def _enabled(target: Target, fast_math: bool) -> Iterator[None]:
    """Enable hlopass. For a target that needs tuning, tune afresh on this machine's device, whatever its platform."""
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.dict(os.environ, HLOPASS_TUNING_FILE=os.path.join(folder, "tuning.json")),
        mock.patch.object(timed, "device_of", lambda platform: jax.local_devices()[0]),
        hlopass.enable(strict=True, tune=target.needs_tuning, fast_math=fast_math),
    ):
        yield


@dataclass(frozen=True)
class TorchStep:
    """The measurement of a workload's step in PyTorch, in the better of two memory layouts. Calling it measures.

    JAX stays on CPU in its process, since PyTorch brings its own cuDNN.
    """

    work: Workload
    device: str

    def __call__(self) -> JobResult:
        jax.config.update("jax_platforms", "cpu")
        import torch

        found = [self._in_layout(channels_last) for channels_last in (False, True)]
        torch.cuda.empty_cache()
        return min(found, key=lambda measured: (measured.verdict.is_wrong, measured.seconds))

    def _in_layout(self, channels_last: bool) -> JobResult:
        """Check and time the step in one memory layout."""
        step, verdict = self.work.in_pytorch(self.device, channels_last)
        return JobResult(shortest_times({"step": step}, _STEP_SECONDS)["step"], None, verdict)


@dataclass(frozen=True)
class SingleOp:
    """The measurement of one convolution, in a form or, if that is None, as it is. Calling it measures."""

    task: Task
    target: Target
    form: Form | None
    dtype: str

    def text(self) -> str:
        """Return the module that computes the op."""
        return module_text(self.task, self.target, self.form)

    def __call__(self) -> JobResult:
        task = self.task
        device = jax.local_devices()[0]
        start = time.perf_counter()
        executable = Executable(self.text(), device)
        compile_seconds = time.perf_counter() - start
        x, kernel = reference.operands(operand_shapes(task), self.dtype)
        operands = jax.device_put((x, kernel), device)
        if task.reversed_kernel:
            kernel = np.flip(kernel, task.problem.layout().kernel[:-2])
        error = reference.sampled_error(task.problem, reference.RESULT, [x, kernel, np.asarray(executable(*operands))])
        is_full = _is_full_precision(task, self.target, self.form)
        verdict = Accuracy(error, reference.is_wrong(error, task.result_type.bits, is_full))
        return JobResult(executable.seconds(*operands, _OP_SECONDS), compile_seconds, verdict)
