"""Which passes a pipeline's text stands for."""

from __future__ import annotations

import functools
import re
from dataclasses import dataclass, replace
from typing import Any

from jax.extend.mlir import ir, passmanager
from jax.extend.mlir.dialects import stablehlo

from hlopass.passes.lib.manager.options import Options
from hlopass.passes.lib.manager.registry import DEFAULT, PASSES, Pass, load_installed_plugins
from hlopass.passes.lib.manager.syntax import Entry, parse_options, split_pipeline, suggestion

DEFAULT_PIPELINE = (
    "sharding-verify",
    "sharding-resolve-groups",
    "space-partition",
    "collective-pipeline",
    "update-clamp-starts",
    "conv-partition-parallel-dims",
    "conv-remove-trivial-dims",
    "conv-select-form",
    "conv-reduce-rank",
    "conv-legalize-types",
    "conv-crop-input",
    "resize-select-form",
    "dot-generate-kernel",
    "window-select-form",
    "reduce-widen-sums",
    "conv-fuse-padding",
    "conv-sink-transposes",
    "conv-fuse-elementwise",
    "norm-generate-kernel",
    "reduce-fuse-sums",
    "kernel-prepare-calls",
)
_DEFAULT_OPTIONS = dict.fromkeys(("space-partition", "conv-remove-trivial-dims", "conv-crop-input"), "only-gains=true")

# The default pipeline leaves these out when JAX lowers for one device.
MULTI_DEVICE_PASSES = frozenset(DEFAULT_PIPELINE[: DEFAULT_PIPELINE.index("conv-remove-trivial-dims")])

# These rewrite ops that are sharded, so propagation may then find other shardings. The rest touch only local ops.
RESHARDING_PASSES = {"space-partition", "collective-pipeline", "conv-partition-parallel-dims", "conv-reduce-rank"}
RESHARDING_PASSES |= {"conv-legalize-types", "conv-crop-input", "resize-select-form", "window-select-form"}

# jaxlib cannot list its passes. Any of them may be named; these are the ones offered for a misspelt name.
COMMON_NATIVE_PASSES = (
    "canonicalize",
    "chlo-legalize-to-stablehlo",
    "cse",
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


@dataclass(frozen=True)
class Step:
    """A pass with its options. `registered` is None for a native pass, one that is built into jaxlib.

    Hashable, and different once a pass is registered anew, because JAX keys its caches by it.
    """

    entry: Entry
    registered: Pass | None = None
    arguments: tuple[tuple[str, Any], ...] = ()
    needs: frozenset[str] = frozenset()
    """A module that holds none of these ops skips the pass. If there are none, it always runs."""
    needs_many_devices: bool = False

    @property
    def name(self) -> str:
        return self.entry.name

    def has_work(self, present: set[str]) -> bool:
        return not self.needs or not self.needs.isdisjoint(present)

    def for_jax(self) -> Step:
        """A pass states its `needs` for JAX's modules. A file may hold more, such as a sharding on any op."""
        return replace(self, needs=self.registered.needs) if self.registered else self


def resolve_pipeline(options: Options) -> tuple[Step, ...]:
    """The steps that the options ask for. Raises `ValueError` for a name or an option that does not exist."""
    steps: list[Step] = []
    for entry in split_pipeline(DEFAULT if options.passes is None else options.passes):
        if entry.name != DEFAULT:
            steps.append(_resolve(entry))
        else:
            by_pass = _options_by_pass(entry.options)
            steps += [
                replace(
                    _step(Entry(name, by_pass[name].strip()), PASSES[name]),
                    needs_many_devices=name in MULTI_DEVICE_PASSES,
                )
                for name in DEFAULT_PIPELINE
            ]
    for name in options.skip:
        if name not in DEFAULT_PIPELINE:
            _resolve(Entry(name))
    return tuple(step for step in steps if step.name not in options.skip)


def _options_by_pass(text: str) -> dict[str, str]:
    """The options of each default pass, given those of `default`, which are written `pass.option=value`."""
    found = {name: _DEFAULT_OPTIONS.get(name, "") for name in DEFAULT_PIPELINE}
    for word in re.findall(r"""(?:[^\s"'{]|"[^"]*"|'[^']*'|\{[^}]*\})+""", text):
        name, _, option = word.partition(".")
        if name not in found or not option:
            hint = suggestion(name, DEFAULT_PIPELINE)
            raise ValueError(
                f"an option of '{DEFAULT}' starts with one of its passes and a dot, and '{word}' does not{hint}"
            )
        found[name] += f" {option}"
    return found


def _step(entry: Entry, registered: Pass) -> Step:
    arguments = parse_options(entry.options, registered.option_types, f"the pass '{entry.name}'")
    return Step(Entry(entry.name, entry.options), registered, tuple(arguments.items()))


def _resolve(entry: Entry) -> Step:
    if entry.name not in PASSES:
        load_installed_plugins()
    if registered := PASSES.get(entry.name):
        return _step(entry, registered)
    # Like mlir-opt, nest a pass that works on functions without being asked to.
    with ir.Context():
        try:
            native_manager(entry)
        except ValueError as error:
            if "does not refer to a registered pass" in str(error):
                raise UnknownPassError(entry.name) from None
            if "restricted to 'func.func'" in str(error) and not entry.anchors:
                return _resolve(Entry(entry.name, entry.options, ("func.func",)))
            cause = str(error).strip().partition("\n")[0].removeprefix("<Pass-Options-Parser>: ")
            raise ValueError(f"cannot use the pass '{entry}': {cause}") from None
    return Step(entry)


def native_manager(entry: Entry) -> passmanager.PassManager:
    _register_stablehlo_passes()
    return passmanager.PassManager.parse(f"builtin.module({entry})")


@functools.cache
def _register_stablehlo_passes() -> None:
    stablehlo.register_stablehlo_passes()
