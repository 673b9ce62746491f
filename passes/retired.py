"""Passes that have been taken out. Their names are still accepted."""

from __future__ import annotations

from jax.extend.mlir import ir

from hlopass.passes.manager.registry import register_pass
from hlopass.passes.manager.run import Run


@register_pass("conv-move-features")
def move_features(module: ir.Module, run: Run) -> None:
    """Do nothing. Generated kernels read channels-first tensors as they are."""
