"""Define the default pipeline, and resolve the text of any pipeline into the steps that `runner.py` runs.

A name in a pipeline may be `default`, a pass that is registered in Python, or a *native* pass, which is one of the C++
passes built into jaxlib, such as `cse`. All names and options are checked here, so a typo is reported before anything
is lowered.
"""

from __future__ import annotations

import functools
import re
from dataclasses import dataclass, replace
from typing import Any

from jax.extend.mlir import ir, passmanager
from jax.extend.mlir.dialects import stablehlo

from hlopass.passes.lib.manager.options import Options
from hlopass.passes.lib.manager.registry import DEFAULT_PIPELINE_NAME, PASSES, RegisteredPass, load_installed_plugins
from hlopass.passes.lib.manager.syntax import PipelineEntry, did_you_mean, parse_options, split_pipeline

# The passes that `default` stands for, in order. `docs/architecture.md` gives the reasons for that order.
DEFAULT_PIPELINE = (
    "sharding-verify",
    "sharding-resolve-groups",
    "space-partition",
    "collective-pipeline",
    "update-clamp-starts",
    "space-tile",
    "conv-partition-parallel-dims",
    "conv-remove-trivial-dims",
    "conv-sink-transposes",
    "conv-select-form",
    "conv-reduce-rank",
    "conv-legalize-types",
    "conv-crop-input",
    "resize-select-form",
    "dot-generate-kernel",
    "window-select-form",
    "reduce-widen-sums",
    "conv-fuse-padding",
    "conv-fuse-elementwise",
    "norm-generate-kernel",
    "reduce-fuse-sums",
    "transpose-generate-kernel",
    "kernel-prepare-calls",
)
# Named on their own, these passes rewrite all that they can. In the default pipeline they rewrite only what gains.
_DEFAULT_PIPELINE_OPTIONS = {
    "space-partition": "only-gains=true",
    "conv-remove-trivial-dims": "only-gains=true",
    "conv-crop-input": "only-gains=true",
}

# The first passes, but for `space-tile`, act only on shardings and collectives. The default pipeline leaves them out
# when JAX lowers for one device.
MULTI_DEVICE_PASSES = frozenset(DEFAULT_PIPELINE[: DEFAULT_PIPELINE.index("conv-remove-trivial-dims")]) - {"space-tile"}

# These passes rewrite sharded ops, after which propagation may find other shardings for the program's arguments and
# results, so the runner restores those. The other passes touch only ops that each device runs locally.
RESHARDING_PASSES = {
    "space-partition",
    "collective-pipeline",
    "conv-partition-parallel-dims",
    "space-tile",
    "conv-reduce-rank",
    "conv-legalize-types",
    "conv-crop-input",
    "resize-select-form",
    "window-select-form",
}

# One option in the text of several. White space ends it, except inside quotes or braces.
_OPTION_WORD = re.compile(r"""(?:[^\s"'{]|"[^"]*"|'[^']*'|\{[^}]*\})+""")

# Any native pass may be named, but jaxlib cannot list them. These are the ones that are suggested for a mistyped name.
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
    """A pipeline names a pass that neither hlopass, a plugin nor jaxlib has."""

    def __init__(self, name: str) -> None:
        super().__init__(
            f"unknown pass '{name}'{did_you_mean(name, [*PASSES, DEFAULT_PIPELINE_NAME, *COMMON_NATIVE_PASSES])}"
        )
        self.name = name

    def __reduce__(self) -> tuple[object, ...]:
        # A pool of processes pickles a worker's exception. By default, it would call `__init__` with the message.
        return type(self).__new__, (type(self), *self.args), vars(self)


@dataclass(frozen=True)
class PipelineStep:
    """One pass of a pipeline, with its options parsed, ready to run.

    Steps are part of the key of JAX's caches. So a step is hashable, and differs once its pass has been registered
    again.
    """

    entry: PipelineEntry
    """The pass as it was written. A native pass is run from this text."""
    registered: RegisteredPass | None = None
    """The Python pass, or None for a native pass."""
    arguments: tuple[tuple[str, Any], ...] = ()
    """The options of a Python pass, as (keyword, value) pairs."""
    needs: frozenset[str] = frozenset()
    """The ops that give the pass work, once `for_jax` has set them. While this is empty, the pass always runs."""
    needs_many_devices: bool = False
    """Whether to leave the step out when JAX lowers for one device. That holds only for steps that come from
    `default`.
    """

    @property
    def name(self) -> str:
        """The name of the pass."""
        return self.entry.name

    def has_work(self, present: set[str]) -> bool:
        """Return whether the pass must run on a module in which the ops named in `present` occur."""
        return not self.needs or not self.needs.isdisjoint(present)

    def for_jax(self) -> PipelineStep:
        """Return this step with its pass's `needs` in force.

        A pass states its `needs` for the modules that JAX emits. A file may give it work in other ways, such as a
        sharding on any op, so for a file the pass always runs.
        """
        return replace(self, needs=self.registered.needs) if self.registered else self


def resolve_pipeline(options: Options) -> tuple[PipelineStep, ...]:
    """Return the steps that `options.passes` and `options.skip` ask for. Raise `ValueError` for an unknown name or
    option.
    """
    steps: list[PipelineStep] = []
    for entry in split_pipeline(DEFAULT_PIPELINE_NAME if options.passes is None else options.passes):
        if entry.name == DEFAULT_PIPELINE_NAME:
            # `space-tile` looks at every module, so without its option it is left out and costs nothing.
            has_limit = options.peak_memory is not None
            steps += [step for step in _default_steps(entry.options) if has_limit or step.name != "space-tile"]
        else:
            steps.append(_resolve_entry(entry))
    # Resolving the skipped names only checks them, so that a typo does not silently skip nothing.
    for name in options.skip:
        if name not in DEFAULT_PIPELINE:
            _resolve_entry(PipelineEntry(name))
    return _with_layouts_before_forms([step for step in steps if step.name not in options.skip])


def _with_layouts_before_forms(steps: list[PipelineStep]) -> tuple[PipelineStep, ...]:
    """Move `conv-sink-transposes` up to `conv-select-form` if it is listed later, where it would find nothing to do."""
    names = [step.name for step in steps]
    if {"conv-select-form", "conv-sink-transposes"} <= set(names):
        place = names.index("conv-sink-transposes")
        steps.insert(min(place, names.index("conv-select-form")), steps.pop(place))
    return tuple(steps)


def _default_steps(options_text: str) -> list[PipelineStep]:
    """Return the steps that `default{options_text}` stands for."""
    options_by_pass = _options_by_pass(options_text)
    steps = []
    for name in DEFAULT_PIPELINE:
        step = _registered_step(PipelineEntry(name, options_by_pass[name].strip()), PASSES[name])
        steps.append(replace(step, needs_many_devices=name in MULTI_DEVICE_PASSES))
    return steps


def _options_by_pass(text: str) -> dict[str, str]:
    """Return the text of each default pass's options, given those of `default`, which are written `pass.option=value`.

    The user's options come after the pipeline's own, and so override them.
    """
    found = {name: _DEFAULT_PIPELINE_OPTIONS.get(name, "") for name in DEFAULT_PIPELINE}
    for word in _OPTION_WORD.findall(text):
        name, _, option = word.partition(".")
        if name not in found or not option:
            hint = did_you_mean(name, DEFAULT_PIPELINE)
            rule = f"an option of '{DEFAULT_PIPELINE_NAME}' starts with one of its passes and a dot"
            raise ValueError(f"{rule}, and '{word}' does not{hint}")
        found[name] += f" {option}"
    return found


def _registered_step(entry: PipelineEntry, registered: RegisteredPass) -> PipelineStep:
    """Return the step for a Python pass, with the entry's options parsed.

    A Python pass always runs on the whole module, so the entry's anchors are dropped. Those are the ops that it was
    nested under, such as `func.func` in `func.func(cse)`.
    """
    arguments = parse_options(entry.options, registered.option_types, f"the pass '{entry.name}'")
    return PipelineStep(PipelineEntry(entry.name, entry.options), registered, tuple(arguments.items()))


def _resolve_entry(entry: PipelineEntry) -> PipelineStep:
    """Return the step for one named pass. A Python pass takes precedence over a native pass of the same name."""
    if entry.name not in PASSES:
        load_installed_plugins()
    if registered := PASSES.get(entry.name):
        return _registered_step(entry, registered)
    # jaxlib cannot be asked whether it has a pass, so try to parse the entry, and read the error.
    with ir.Context():
        try:
            native_pass_manager(entry)
        except ValueError as error:
            if "does not refer to a registered pass" in str(error):
                raise UnknownPassError(entry.name) from None
            # As mlir-opt does, nest a function pass under `func.func` even if the user did not.
            if "restricted to 'func.func'" in str(error) and not entry.anchors:
                return _resolve_entry(PipelineEntry(entry.name, entry.options, ("func.func",)))
            cause = str(error).strip().partition("\n")[0].removeprefix("<Pass-Options-Parser>: ")
            raise ValueError(f"cannot use the pass '{entry}': {cause}") from None
    return PipelineStep(entry)


def native_pass_manager(entry: PipelineEntry) -> passmanager.PassManager:
    """Return an MLIR pass manager, in the current context, that runs the one native pass of `entry`."""
    _register_stablehlo_passes()
    return passmanager.PassManager.parse(f"builtin.module({entry})")


@functools.cache
def _register_stablehlo_passes() -> None:
    """Make StableHLO's native passes known to MLIR's parser. The cache makes this happen only once."""
    stablehlo.register_stablehlo_passes()
