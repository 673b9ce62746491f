"""What the readers of one module's blocks share."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import func

from hlopass.dialect_utils.indexing.band import Bands
from hlopass.dialect_utils.indexing.bounds import Evaluator
from hlopass.dialect_utils.ir.call_graph import CallGraph
from hlopass.dialect_utils.ir.constants import Constants
from hlopass.dialect_utils.sharding.annotations import Place
from hlopass.dialect_utils.sharding.manual_region import Devices, Dimensions
from hlopass.dialect_utils.sharding.memory_kinds import host_values
from hlopass.dialect_utils.sharding.mesh import SDY_SHARDING, Mesh, MeshSharding
from hlopass.dialect_utils.sharding.module_shardings import ModuleShardings
from hlopass.dialect_utils.sharding.tiles import MAX_LISTED_DEVICES
from hlopass.passes.lib.conv.target import Fence
from hlopass.passes.lib.sharding_rules.rule import NoRuleError


class ModuleContext:
    """No op may be erased while it is in use: a later one could take its address, and with that its sharding."""

    def __init__(
        self, module: ir.Module, shardings: ModuleShardings, spatial_axes: set[str], fence: Fence, *, frees_lanes: bool
    ) -> None:
        self.spatial_axes, self.fence, self.frees_lanes = spatial_axes, fence, frees_lanes
        self.constants = Constants(CallGraph(module))
        self.evaluator, self.bands = Evaluator(self.constants), Bands(self.constants)
        self.unknown: set[ir.Value] = set()
        """The results that cannot enter a region."""
        self.on_host = host_values(module)
        self._module, self._shardings, self._mesh = module, shardings, Mesh()
        self._known: dict[ir.Value, MeshSharding | None] = {}
        self._scratch = ir.Module.create()

    @property
    def devices(self) -> Devices:
        """The mesh of the first value that was found to be cut."""
        return Devices.of(self._module, self._shardings, self._mesh, frozenset())

    @functools.cached_property
    def unstated_results(self) -> dict[int, MeshSharding]:
        """By number, the sharding that stock JAX gives each result of `main` that has no `out_shardings`."""
        main = ir.SymbolTable(self._module.operation)["main"]
        found = self._shardings.entry_shardings().items()
        results = {number: sharding for (part, number), sharding in found if part == "result"}
        return {n: sharding for n, sharding in results.items() if Place(main, "result", n).get(SDY_SHARDING) is None}

    def sharding(self, value: ir.Value) -> MeshSharding | None:
        if value not in self._known:
            self._known[value] = self._shardings.on_mesh(value)
        return self._known[value]

    def stock_dimensions(self, value: ir.Value) -> Dimensions | None:
        """The mesh axes on each dimension in stock JAX, if they are known and lie on the regions' mesh."""
        sharding = self.sharding(value)
        is_usable = sharding is not None and sharding.mesh in (Mesh(), self._mesh) and not sharding.unreduced
        return sharding.dimensions if sharding and is_usable else None

    def exit_dimensions(self, value: ir.Value) -> Dimensions | None:
        """How a value must be sharded when it leaves a region: as in stock JAX, if that is beyond doubt."""
        return None if self._shardings.is_in_doubt(value) else self.stock_dimensions(value)

    def hint(self, value: ir.Value, is_needed: bool = True) -> Dimensions | None:
        """How XLA would cut it, if that is known. A cut that no region can make raises if `is_needed`."""
        if (sharding := self.sharding(value)) is None:
            return None
        axes, mesh = [axis for axes in sharding.dimensions for axis in axes], sharding.mesh
        if sharding.unreduced:
            raise NoRuleError("a value is unreduced")
        if axes and self._mesh == Mesh() and mesh.size <= MAX_LISTED_DEVICES:
            self._mesh = mesh
        if mesh in (Mesh(), self._mesh) and all(axis == mesh.axis(axis.name) for axis in axes):
            return sharding.dimensions
        if is_needed:
            raise NoRuleError("a value is on another mesh, or is cut by a part of a mesh axis")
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
