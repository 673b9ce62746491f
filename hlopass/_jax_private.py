"""Every use of a private name of JAX or jaxlib."""

from __future__ import annotations

from typing import Any

from jax._src.core import trace_state_clean
from jax._src.interpreters import mlir as lowering
from jaxlib.mlir._mlir_libs._mlir import rewrite
from jaxlib.xla_client import HloSharding

__all__ = ["HloSharding", "lowering", "rewrite", "to_hlo_sharding", "trace_state_clean"]


def to_hlo_sharding(sharding: Any, rank: int) -> Any:
    return sharding._to_xla_hlo_sharding(rank)
