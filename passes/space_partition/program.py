"""What the readers of one module's blocks share."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import func

from hlopass.dialect_utils.indexing.band import Bands
from hlopass.dialect_utils.indexing.bounds import Evaluator
from hlopass.dialect_utils.ir.call_graph import CallGraph
from hlopass.dialect_utils.ir.constants import Constants
from hlopass.dialect_utils.sharding.manual_region import Devices, Dimensions
from hlopass.dialect_utils.sharding.mesh import Mesh, MeshSharding
from hlopass.dialect_utils.sharding.module_shardings import ModuleShardings
from hlopass.dialect_utils.sharding.tiles import MAX_LISTED_DEVICES
from hlopass.passes.space_partition.rules.rule import NoRule


class Program:
    """No op may be erased while it is in use: a later one could take its address, and with that its sharding."""

    def __init__(
        self, module: ir.Module, shardings: ModuleShardings, spatial_axes: set[str], frees_lanes: bool
    ) -> None:
        self.spatial_axes, self.frees_lanes = spatial_axes, frees_lanes
        self.constants = Constants(CallGraph(module))
        self.evaluator, self.bands = Evaluator(self.constants), Bands(self.constants)
        self.unknown: set[ir.Value] = set()
        """The results that cannot enter a region."""
        self._module, self._shardings, self._mesh = module, shardings, Mesh()
        self._known: dict[ir.Value, MeshSharding | None] = {}
        self._scratch = ir.Module.create()

    @property
    def devices(self) -> Devices:
        """The mesh of the first value that was found to be cut."""
        return Devices.of(self._module, self._shardings, self._mesh, frozenset())

    def sharding(self, value: ir.Value) -> MeshSharding | None:
        if value not in self._known:
            self._known[value] = self._shardings.on_mesh(value)
        return self._known[value]

    def hint(self, value: ir.Value, is_needed: bool = True) -> Dimensions | None:
        """How XLA would cut it, if that is known. A cut that no region can make raises if `is_needed`."""
        if (sharding := self.sharding(value)) is None:
            return None
        axes, mesh = [axis for axes in sharding.dimensions for axis in axes], sharding.mesh
        if sharding.unreduced:
            raise NoRule("a value is unreduced")
        if axes and self._mesh == Mesh() and mesh.size <= MAX_LISTED_DEVICES:
            self._mesh = mesh
        if mesh in (Mesh(), self._mesh) and all(axis == mesh.axis(axis.name) for axis in axes):
            return sharding.dimensions
        if is_needed:
            raise NoRule("a value is on another mesh, or is cut by a part of a mesh axis")
        return None

    def new_block(self) -> ir.Block:
        """Outside the module, until it is moved."""
        holder = func.FuncOp("scratch", ([], []), ip=ir.InsertionPoint(self._scratch.body))
        return holder.body.blocks.append()

    @contextlib.contextmanager
    def scratch(self, op: ir.OpView) -> Iterator[list[ir.OpView]]:
        """For ops that stand in for `op` while it is read. The list holds them once the block ends."""
        made: list[ir.OpView] = []
        with ir.InsertionPoint(block := self.new_block()), op.location:
            yield made
        made += block.operations

    def close(self) -> None:
        for holder in reversed(list(self._scratch.body.operations)):
            holder.erase()
