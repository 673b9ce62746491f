"""Every use of a private name of JAX or jaxlib."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any

from jax._src import distributed, xla_bridge
from jax._src.core import trace_state_clean
from jax._src.interpreters import mlir as lowering
from jax._src.sharding_impls import GSPMDSharding
from jax.experimental import serialize_executable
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
    "is_eager",
    "lowering",
    "on_loading_executable",
    "rewrite",
    "to_hlo_sharding",
    "trace_state_clean",
]

_JAX = os.path.dirname(xla_bridge.__file__)


def canonical_platform(name: str) -> str:
    """JAX lowers for `gpu` as for the kind of GPU that is present."""
    return xla_bridge.canonicalize_platform(name)


def deferred_lowerings(result: Any) -> list[Any]:
    """The module contexts in which JAX will lower the bodies of a lowered module's `custom_partitioning` calls."""
    return [kept.module_context for kept in result.keepalive or () if hasattr(kept, "module_context")]


def distributed_client() -> Any:
    """The key-value store that the hosts of a job share, or None outside `jax.distributed`."""
    return distributed.global_state.client


def is_eager(jaxpr: Any) -> bool:
    """Whether it is a function of JAX's own that was called outside `jit`, which JAX compiles for each new shape."""
    jaxpr = getattr(jaxpr, "jaxpr", jaxpr)
    file = jaxpr.debug_info.func_filename or ""
    # The functions of `jax.numpy` have a `jit` of their own. Under the user's, that is all that is left of them.
    is_wrapped = [eqn.params.get("name") for eqn in jaxpr.eqns] == [jaxpr.debug_info.func_name]
    is_numpy = file.startswith(os.path.join(_JAX, "numpy")) and not is_wrapped
    return is_numpy or file == os.path.join(_JAX, "dispatch.py")


def on_loading_executable(action: Callable[[bytes], object]) -> None:
    """Calls `action` with the bytes of each executable that `deserialize_and_load` is about to load."""
    unpickler = serialize_executable._JaxPjrtUnpickler
    load = unpickler.persistent_load

    def act_and_load(self: Any, item: Any) -> Any:
        if item[0] == "exec":
            action(item[1])
        return load(self, item)

    unpickler.persistent_load = act_and_load  # type: ignore[method-assign,assignment]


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
