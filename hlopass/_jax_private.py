"""Every use of a private name of JAX or jaxlib."""

from __future__ import annotations

from jax._src.core import trace_state_clean
from jax._src.interpreters import mlir as lowering
from jaxlib.mlir._mlir_libs._mlir import rewrite

__all__ = ["lowering", "rewrite", "trace_state_clean"]
