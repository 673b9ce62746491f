"""Run a pipeline of passes on a module.

This is the only runner: the JAX hook, `explain`, `check`, `optimize` and `hlopass-opt` all come through
`Pipeline.run`. It skips the passes that have no work, verifies the module after each change, and keeps the shardings of
the program's arguments and results as they were. `pipeline.py` has already turned the options into a list of steps.
"""

from __future__ import annotations

import contextlib
import inspect
import traceback
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import NamedTuple

from jax.extend.mlir import ir

from hlopass.dialect_utils.ir.dead_code import erase_dead_ops
from hlopass.dialect_utils.ir.ops import ops_present
from hlopass.dialect_utils.sharding.entry import restore_entry_shardings
from hlopass.dialect_utils.sharding.mesh import MeshSharding
from hlopass.dialect_utils.sharding.propagation import EntryPosition
from hlopass.passes.lib.manager.options import Options
from hlopass.passes.lib.manager.pipeline import RESHARDING_PASSES, PipelineStep, native_pass_manager, resolve_pipeline
from hlopass.passes.lib.manager.run import PassError, Run, shared_shardings

# An observer returns a context that is entered before a pass and left after it, to print, dump or time the pass.
Observer = Callable[[PipelineStep, ir.Module], AbstractContextManager[None]]


class PassSourceLine(NamedTuple):
    """A line in the Python file of a user's pass."""

    file: str
    line: int


class PassFailure(Exception):
    """A pass raised an exception, which is the `__cause__` of this one, or left the module invalid.

    `description` says what happened. For a user's pass, `source_line` says where, and the message ends with it.
    """

    def __init__(self, pass_name: str, what: str, source_line: PassSourceLine | None = None) -> None:
        self.pass_name = pass_name
        self.description = f"the pass '{pass_name}' {what}"
        self.source_line = source_line
        where = f" (at {source_line.file}:{source_line.line})" if source_line else ""
        super().__init__(self.description + where)

    def __reduce__(self) -> tuple[object, ...]:
        # A pool of processes pickles a worker's exception. By default, it would call `__init__` with the message.
        return type(self).__new__, (type(self), *self.args), vars(self)


@dataclass(frozen=True)
class Pipeline:
    """The passes to run and their options. This decides how a module is rewritten, so JAX keys its caches by it."""

    options: Options
    steps: tuple[PipelineStep, ...]

    @classmethod
    def from_options(cls, options: Options) -> Pipeline:
        """Build the pipeline that the options ask for. Raise `ValueError` if a pass or a pass option is unknown."""
        return cls(options, resolve_pipeline(options))

    @property
    def needs(self) -> frozenset[str]:
        """The names of the ops whose presence gives some pass work. Only a pipeline from `for_jax` has any."""
        return frozenset(name for step in self.steps for name in step.needs)

    def for_jax(self, device_count: int) -> Pipeline:
        """Return the pipeline for a module that JAX has lowered for `device_count` devices.

        Each pass is then skipped unless the module has an op that it needs, and on one device the default passes on
        shardings and collectives are left out.
        """
        steps = (step.for_jax() for step in self.steps if device_count > 1 or not step.needs_many_devices)
        return Pipeline(self.options, tuple(steps))

    def has_work(self, module: ir.Module) -> bool:
        """Return whether any pass would run on the module."""
        present = ops_present(module, self.needs)
        return any(step.has_work(present) for step in self.steps)

    def run(self, module: ir.Module, run: Run, observers: Sequence[Observer] = ()) -> None:
        """Run the passes on the module in place, each inside the contexts of the observers.

        Raises `PassError` if the module is at fault, and `PassFailure` if a pass is. The module may then be half
        rewritten, and must not be used.
        """
        present = ops_present(module, self.needs)
        entry_shardings = _EntryShardings(module, run)
        for position, step in enumerate(self.steps):
            with module.context, ir.Location.unknown(), contextlib.ExitStack() as stack:
                for observer in observers:
                    stack.enter_context(observer(step, module))
                may_reshard = step.name in RESHARDING_PASSES
                # The `Run` calls this hook before the pass edits the module.
                run._before_rewrite = entry_shardings.record if may_reshard else None
                if self.options.peak_memory is not None:
                    run._run_later_passes = Pipeline(self.options, self.steps[position + 1 :]).run
                if step.has_work(present) and _run_step(step, module, run):
                    # The module has changed, so what is known about it is stale.
                    run._shardings.clear()
                    entry_shardings.restore()
                    present = ops_present(module, self.needs)


class _EntryShardings:
    """Keeps a pass from changing how the program's arguments and results are sharded.

    Where the entry point states no sharding, XLA finds one by propagation. A rewrite can change what propagation
    finds, and the caller would then get its arrays laid out differently.
    """

    def __init__(self, module: ir.Module, run: Run) -> None:
        self._module = module
        self._run = run
        # The shardings before the current pass, or None if it has rewritten nothing yet.
        self._original: dict[EntryPosition, MeshSharding] | None = None

    def record(self) -> None:
        """Remember the shardings. This runs just before a pass's first edit, so an idle pass propagates nothing."""
        if self._original is None:
            self._original = shared_shardings(self._module, self._run).entry_shardings()

    def restore(self) -> None:
        """State the recorded sharding on each argument and result for which propagation now finds another."""
        original = self._original or {}
        self._original = None
        # Propagation cannot change what is stated, and it takes long on a module that a pass has partitioned.
        if all(shared_shardings(self._module, self._run).states_entry_sharding(*entry) for entry in original.items()):
            return
        # A sharding that is stated propagates too, and may change another one. Each round states at least one.
        for _ in range(len(original)):
            if not restore_entry_shardings(self._module, original, shared_shardings(self._module, self._run)):
                break
            self._run._shardings.clear()


def _run_step(step: PipelineStep, module: ir.Module, run: Run) -> bool:
    """Run one pass, verify its result, and return whether it may have changed the module."""
    earlier_remarks = len(run.remarks)
    run._pass_name = step.name
    try:
        if step.registered is None:
            # This is one of MLIR's own passes, and not a Python function. It does not say whether it changed anything.
            native_pass_manager(step.entry).run(module.operation)
            return True
        step.registered.function(module, run, **dict(step.arguments))
    except PassError:
        raise
    except Exception as error:
        what = f"failed: {type(error).__name__}: {error}"
        raise PassFailure(step.name, what, _line_at_fault(step, error)) from error
    # A built-in pass leaves a remark for every rewrite. A user's pass need not.
    changed = step.registered.is_plugin or any(remark.rewritten for remark in run.remarks[earlier_remarks:])
    if changed:
        try:
            module.operation.verify()
        except ir.MLIRError as error:
            raise PassFailure(step.name, f"left the module invalid: {error}", _line_at_fault(step, error)) from error
    # The built-in passes erase what they replace, and a user's pass may leave that to the runner.
    if step.registered.is_plugin:
        erase_dead_ops(module)
    return changed


def _line_at_fault(step: PipelineStep, error: Exception) -> PassSourceLine | None:
    """Return the line of a user's pass to blame for an error, or None if the pass is not a user's.

    That is the innermost line of the traceback in the pass's own file, even if a library raised the error further in.
    If the traceback has none, as when the verifier raised it, it is the line that defines the pass.
    """
    if step.registered is None or not step.registered.is_plugin:
        return None
    code = getattr(inspect.unwrap(step.registered.function), "__code__", None)
    if code is None:
        return None
    frames = traceback.walk_tb(error.__traceback__)
    lines = [line for frame, line in frames if frame.f_code.co_filename == code.co_filename]
    return PassSourceLine(code.co_filename, lines[-1] if lines else code.co_firstlineno)
