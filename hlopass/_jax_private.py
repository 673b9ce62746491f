"""Every use of a private name of JAX or jaxlib."""

from __future__ import annotations

from jax._src.interpreters import mlir as lowering

__all__ = ["lowering"]
