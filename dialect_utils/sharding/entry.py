"""The shardings of a program's arguments and results, which its caller sees and a rewrite must not change.

Where the entry point states none, XLA takes what propagation finds. A rewrite changes what propagation finds: a manual
region may carry a sharding past an op at which stock JAX loses it.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from jax.extend.mlir import ir

from hlopass.dialect_utils.sharding.annotations import AttributeSite
from hlopass.dialect_utils.sharding.mesh import SDY_SHARDING, Mesh, MeshSharding
from hlopass.dialect_utils.sharding.module_shardings import ModuleShardings
from hlopass.dialect_utils.sharding.propagation import EntryPosition


def restore_entry_shardings(
    module: ir.Module, original: Mapping[EntryPosition, MeshSharding], shardings: ModuleShardings
) -> bool:
    """States the `original` sharding of each argument and result that would now get another one.

    `shardings` is the analysis of the module as it is now. Returns whether anything was stated.
    """
    found = shardings.entry_shardings(with_doubtful=True)
    changed = {place: sharding for place, sharding in original.items() if found.get(place, sharding) != sharding}
    # A replicated value names no mesh, so it gets the one on which it would now be sharded.
    main = ir.SymbolTable(module.operation)["main"] if changed else None
    for place, sharding in changed.items():
        mesh = found[place].mesh if sharding.mesh == Mesh() else sharding.mesh
        AttributeSite(main, *place).set(SDY_SHARDING, replace(sharding, mesh=mesh).attribute(shardings.meshes))
    return bool(changed)
