"""Every use of a private name of JAX or jaxlib."""

from __future__ import annotations

from typing import Any

from jax._src import distributed, xla_bridge
from jax._src.core import trace_state_clean
from jax._src.interpreters import mlir as lowering
from jax._src.sharding_impls import GSPMDSharding
from jaxlib._jax import DeviceList
from jaxlib.mlir._mlir_libs._mlir import rewrite
from jaxlib.xla_client import HloSharding

__all__ = [
    "DeviceList",
    "GSPMDSharding",
    "HloSharding",
    "LoweredParts",
    "canonical_platform",
    "deferred_lowerings",
    "distributed_client",
    "lowering",
    "rewrite",
    "to_hlo_sharding",
    "trace_state_clean",
]


def canonical_platform(name: str) -> str:
    """JAX lowers for `gpu` as for the kind of GPU that is present."""
    return xla_bridge.canonicalize_platform(name)


def deferred_lowerings(result: Any) -> list[Any]:
    """The module contexts in which JAX will lower the bodies of a lowered module's `custom_partitioning` calls."""
    return [kept.module_context for kept in result.keepalive or () if hasattr(kept, "module_context")]


def distributed_client() -> Any:
    """The key-value store that the hosts of a job share, or None outside `jax.distributed`."""
    return distributed.global_state.client


def to_hlo_sharding(sharding: Any, rank: int) -> Any:
    return sharding._to_xla_hlo_sharding(rank)


class LoweredParts:
    """What a `jax.stages.Lowered` knows beside its module."""

    def __init__(self, lowered: Any) -> None:
        computation = lowered._lowering
        self.platforms: tuple[str, ...] = tuple(computation._platforms)
        self.device_count: int = computation.compile_args["num_devices"]
        self.host_callbacks: list[Any] = computation.compile_args["host_callbacks"]
        self.needs_shape_refinement: bool = computation.compile_args["shape_poly_state"].uses_dim_vars
        # The entry point takes a token for each ordered effect, then the constants, then the function's arguments.
        self.token_count = len(computation.compile_args["ordered_effects"])
        self.constants: list[Any] = computation.const_args
