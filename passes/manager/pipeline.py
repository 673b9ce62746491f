"""Choosing passes and running them in order."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Any

from jax.extend.mlir import ir, passmanager
from jax.extend.mlir.dialects import stablehlo

from hlopass.passes.manager.options import Options
from hlopass.passes.manager.registry import DEFAULT, PASSES, Pass, load_installed_plugins
from hlopass.passes.manager.run import PassError, Run
from hlopass.passes.manager.syntax import Entry, parse_options, split_pipeline, suggestion

DEFAULT_PIPELINE = (
    "sharding-verify",
    "sharding-resolve-groups",
    "collective-pipeline",
    "conv-partition-parallel-dims",
    "conv-remove-trivial-dims",
    "conv-select-form",
    "conv-reduce-rank",
    "conv-legalize-types",
)
_DEFAULT_OPTIONS = {"conv-remove-trivial-dims": "only-gains=true"}

# The default pipeline leaves these out when JAX lowers for one device.
MULTI_DEVICE_PASSES = frozenset(DEFAULT_PIPELINE[:4])

# jaxlib cannot list its passes. Any of them may be named; these are the ones offered for a misspelt name.
COMMON_NATIVE_PASSES = (
    "canonicalize",
    "chlo-legalize-to-stablehlo",
    "cse",
    "inline",
    "remove-dead-values",
    "sccp",
    "sdy-propagation-pipeline",
    "stablehlo-canonicalize-dynamism",
    "stablehlo-legalize-composite-to-call",
    "stablehlo-refine-shapes",
    "strip-debuginfo",
    "symbol-dce",
)


class UnknownPassError(ValueError):
    def __init__(self, name: str) -> None:
        super().__init__(f"unknown pass '{name}'{suggestion(name, [*PASSES, DEFAULT, *COMMON_NATIVE_PASSES])}")
        self.name = name


class PassFailure(Exception):
    """A pass raised `__cause__`, or left the module invalid."""

    def __init__(self, pass_name: str, what: str) -> None:
        super().__init__(f"the pass '{pass_name}' {what}")
        self.pass_name = pass_name


@dataclass(frozen=True)
class Step:
    """A pass with its options. `registered` is None for a native pass, one that is built into jaxlib.

    Hashable, and different once a pass is registered anew, because JAX keys its caches by it.
    """

    entry: Entry
    registered: Pass | None = None
    arguments: tuple[tuple[str, Any], ...] = ()
    needs_many_devices: bool = False

    @property
    def name(self) -> str:
        return self.entry.name


Observer = Callable[[Step, ir.Module], AbstractContextManager[None]]


def resolve_pipeline(options: Options) -> tuple[Step, ...]:
    """The steps that the options ask for. Raises `ValueError` for a name or an option that does not exist."""
    steps: list[Step] = []
    for entry in split_pipeline(DEFAULT if options.passes is None else options.passes):
        if entry.name != DEFAULT:
            steps.append(_resolve(entry))
        elif entry.options:
            raise ValueError(f"'{DEFAULT}' takes no options: name the passes one by one to give them some")
        else:
            steps += [
                replace(
                    _resolve(Entry(name, _DEFAULT_OPTIONS.get(name, ""))),
                    needs_many_devices=name in MULTI_DEVICE_PASSES,
                )
                for name in DEFAULT_PIPELINE
            ]
    for name in options.skip:
        if name not in DEFAULT_PIPELINE:
            _resolve(Entry(name))
    return tuple(step for step in steps if step.name not in options.skip)


def run_pipeline(module: ir.Module, run: Run, observers: Sequence[Observer] = ()) -> None:
    """Runs the passes that the options name, in place."""
    for step in resolve_pipeline(run.options):
        run_step(step, module, run, observers)


def run_step(step: Step, module: ir.Module, run: Run, observers: Sequence[Observer] = ()) -> bool:
    """Runs one pass in place, inside the observers, and says whether it may have changed the module.

    Raises `PassError` if the module is at fault and `PassFailure` if the pass is. The module is then of no use.
    """
    with module.context, ir.Location.unknown(), contextlib.ExitStack() as stack:
        for observer in observers:
            stack.enter_context(observer(step, module))
        earlier_remarks = len(run.remarks)
        run._pass_name = step.name
        try:
            if step.registered is None:
                _native_manager(step.entry).run(module.operation)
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
        return changed


def _resolve(entry: Entry) -> Step:
    if entry.name not in PASSES:
        load_installed_plugins()
    if registered := PASSES.get(entry.name):
        arguments = parse_options(entry.options, registered.option_types, f"the pass '{entry.name}'")
        return Step(Entry(entry.name, entry.options), registered, tuple(arguments.items()))
    # Like mlir-opt, nest a pass that works on functions without being asked to.
    with ir.Context():
        try:
            _native_manager(entry)
        except ValueError as error:
            if "does not refer to a registered pass" in str(error):
                raise UnknownPassError(entry.name) from None
            if "restricted to 'func.func'" in str(error) and not entry.anchors:
                return _resolve(Entry(entry.name, entry.options, ("func.func",)))
            cause = str(error).strip().partition("\n")[0].removeprefix("<Pass-Options-Parser>: ")
            raise ValueError(f"cannot use the pass '{entry}': {cause}") from None
    return Step(entry)


def _native_manager(entry: Entry) -> passmanager.PassManager:
    _register_stablehlo_passes()
    return passmanager.PassManager.parse(f"builtin.module({entry})")


@functools.cache
def _register_stablehlo_passes() -> None:
    stablehlo.register_stablehlo_passes()
