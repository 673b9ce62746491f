"""Running a pipeline. The hook, `explain`, `check`, `optimize` and `hlopass-opt` all come through here."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass

from jax.extend.mlir import ir

from hlopass.dialect_utils.ir.calls import erase_dead
from hlopass.dialect_utils.ir.ops import ops_present
from hlopass.dialect_utils.sharding.entry import restore_entry_shardings
from hlopass.dialect_utils.sharding.mesh import MeshSharding
from hlopass.dialect_utils.sharding.propagation import EntryPlace
from hlopass.passes.lib.manager.options import Options
from hlopass.passes.lib.manager.pipeline import RESHARDING_PASSES, Step, native_manager, resolve_pipeline
from hlopass.passes.lib.manager.run import PassError, Run, shared_shardings

Observer = Callable[[Step, ir.Module], AbstractContextManager[None]]


class PassFailure(Exception):
    """A pass raised `__cause__`, or left the module invalid."""

    def __init__(self, pass_name: str, what: str) -> None:
        super().__init__(f"the pass '{pass_name}' {what}")
        self.pass_name = pass_name


@dataclass(frozen=True)
class Pipeline:
    """All that decides how a module is rewritten, and so a part of the key of JAX's caches."""

    options: Options
    steps: tuple[Step, ...]

    @classmethod
    def from_options(cls, options: Options) -> Pipeline:
        return cls(options, resolve_pipeline(options))

    @property
    def needs(self) -> frozenset[str]:
        """The ops that give some pass work."""
        return frozenset(name for step in self.steps for name in step.needs)

    def for_jax(self, device_count: int) -> Pipeline:
        """Without the work that a module of JAX's, for so many devices, cannot need."""
        steps = (step.for_jax() for step in self.steps if device_count > 1 or not step.needs_many_devices)
        return Pipeline(self.options, tuple(steps))

    def has_work(self, module: ir.Module) -> bool:
        present = ops_present(module, self.needs)
        return any(step.has_work(present) for step in self.steps)

    def run(self, module: ir.Module, run: Run, observers: Sequence[Observer] = ()) -> None:
        """Runs the passes in place, each inside the observers.

        Raises `PassError` if the module is at fault and `PassFailure` if a pass is. The module is then of no use.
        """
        present, entry = ops_present(module, self.needs), _EntryShardings(module, run)
        for step in self.steps:
            with module.context, ir.Location.unknown(), contextlib.ExitStack() as stack:
                for observer in observers:
                    stack.enter_context(observer(step, module))
                keeps_entry = step.name in RESHARDING_PASSES
                run._before_rewrite = entry.record if keeps_entry else lambda: None
                if step.has_work(present) and _run_step(step, module, run):
                    run._shardings.clear()
                    entry.restore()
                    present = ops_present(module, self.needs)


class _EntryShardings:
    """Keeps a pass from changing how the program's arguments and results are sharded."""

    def __init__(self, module: ir.Module, run: Run) -> None:
        self._module, self._run = module, run
        self._original: dict[EntryPlace, MeshSharding] | None = None

    def record(self) -> None:
        """It is called as late as may be, just before the first edit, so a pass with no work propagates nothing."""
        if self._original is None:
            self._original = shared_shardings(self._module, self._run).entry_shardings()

    def restore(self) -> None:
        original, self._original = self._original, None
        # A sharding that is stated propagates too, and so may change another.
        for _ in range(len(original or ())):
            if not restore_entry_shardings(self._module, original or {}, shared_shardings(self._module, self._run)):
                break
            self._run._shardings.clear()


def _run_step(step: Step, module: ir.Module, run: Run) -> bool:
    """Whether the pass may have changed the module."""
    earlier_remarks = len(run.remarks)
    run._pass_name = step.name
    try:
        if step.registered is None:
            native_manager(step.entry).run(module.operation)
            return True
        step.registered.function(module, run, **dict(step.arguments))
    except PassError:
        raise
    except Exception as error:
        raise PassFailure(step.name, f"failed: {type(error).__name__}: {error}") from error
    changed = step.registered.is_plugin or any(remark.rewritten for remark in run.remarks[earlier_remarks:])
    if changed:
        try:
            module.operation.verify()
        except ir.MLIRError as error:
            raise PassFailure(step.name, f"left the module invalid: {error}") from error
    # The built-in passes erase what they replace.
    if step.registered.is_plugin:
        erase_dead(module)
    return changed
