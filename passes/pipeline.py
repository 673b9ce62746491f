"""Running passes in order."""

from __future__ import annotations

from jax.extend.mlir import ir

from hlopass.passes.registry import PASSES
from hlopass.passes.run import Run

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


def run_pipeline(module: ir.Module, run: Run) -> None:
    """Runs the passes that the options name, in place."""
    names = DEFAULT_PIPELINE if run.options.passes is None else run.options.passes.split(",")
    with module.context:
        for name in names:
            if name in PASSES and name not in run.options.skip:
                run._pass_name = name
                PASSES[name].function(module, run)
        module.operation.verify()
