"""A first look, which spares most sharded programs the whole analysis."""

from __future__ import annotations

from jax.extend.mlir import ir

from hlopass.dialect_utils.ir.ops import has_static_shape, short_name
from hlopass.dialect_utils.sharding.module_shardings import ModuleShardings

_NAMES = "concatenate convolution dynamic_slice dynamic_update_slice gather pad reduce_window reverse scatter"
# A resize by weights is a product, but it also has an `iota`, and so has no need to name every product here.
SPATIAL = [*(f"stablehlo.{name}" for name in f"{_NAMES} select_and_scatter slice dot_general".split()), "chlo.scan"]


def may_reach(op: ir.OpView, shardings: ModuleShardings) -> bool:
    """Whether `op` may reach along a dimension that is sharded."""
    values = [*op.operands, *op.results]
    if not all(map(has_static_shape, values)):
        return False
    return any(not site.is_local for site in shardings.at_call_sites(op))
