"""The sharding rules and the range inference work without a mesh or a collective, as tiling on one device needs."""

import ast
from pathlib import Path

import jax
import numpy as np
import pytest
from jax import lax
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from hlopass.dialect_utils import find_ops, tiling
from hlopass.dialect_utils.indexing.axis_map import AxisMap
from hlopass.dialect_utils.ir.call_graph import CallGraph
from hlopass.dialect_utils.ir.constants import Constants
from hlopass.dialect_utils.sharding.mesh import Axis
from hlopass.dialect_utils.tensor.tensor import Tensor
from hlopass.dialect_utils.tiling.current_tile import CurrentTile
from hlopass.dialect_utils.tiling.ranges import DimSharding, IndexMap, RequiredRange, TileRange
from hlopass.passes.lib import sharding_rules
from hlopass.passes.lib.sharding_rules.inference import Demand, infer_factor_range, operand_ranges, result_tiles
from hlopass.passes.lib.sharding_rules.rule import DimAccess, Factor, ShardingRule, TileOp, parallel_factor

# Four tiles, counted by an axis that is in no mesh.
TILES = (Axis("tile", 1, 4),)
SHARDING = DimSharding(TILES, 8)


def demand(low, size):
    """Return the demand for tiles with a step of 8 of a vector of 32 elements."""
    return Demand((AxisMap.identity(32),), (RequiredRange.all_live(TileRange(TILES, 8, low, size), 32),))


def test_a_window_requires_a_halo_of_its_operand():
    factor = Factor(32, {0: DimAccess(0, IndexMap(1, -1, 1))}, DimAccess(0))
    rule = ShardingRule([], {0: factor})
    ranges = {0: infer_factor_range(factor, SHARDING, [demand(0, 8)], [[32]])}
    assert result_tiles(rule, ranges, [32]) == (TileRange(TILES, 8, 0, 8),)
    assert operand_ranges(rule, ranges, [[32]]) == [(RequiredRange(TileRange(TILES, 8, -1, 10), range(32)),)]


@pytest.mark.parametrize(("recomputes_halos", "low", "size"), [(False, 0, 8), (True, -1, 10)])
def test_a_producer_computes_the_halo_of_its_consumer_only_if_asked(recomputes_halos, low, size):
    factor = parallel_factor(32, {0: 0}, 0)
    found = infer_factor_range(factor, SHARDING, [demand(-1, 10)], [[32]], recomputes_halos=recomputes_halos)
    assert found.tiles == TileRange(TILES, 8, low, size)


class FixedTile(CurrentTile):
    """A tile whose index is a constant, as in an unrolled loop."""

    def __init__(self, index):
        self._index = index

    def index(self, axes):
        return Tensor.full((), self._index, ir.IntegerType.get_signless(32))


class NothingSharded:
    """The context of a rule in a program on one device."""

    def __init__(self, module):
        self.constants = Constants(CallGraph(module))

    def is_sharded(self, value, dim=None):
        return False

    def is_zero(self, value):
        return self.constants.uniform(value) == 0


def test_a_padded_convolution_is_built_tile_by_tile():
    def convolve(x, kernel):
        return lax.conv(x, kernel, (1,), "SAME")

    rng = np.random.default_rng(0)
    arguments = [rng.integers(-4, 5, shape).astype("f") for shape in ((1, 2, 32), (5, 2, 3))]
    lowered = jax.jit(convolve).lower(*arguments)
    module = lowered.compiler_ir()
    (op,) = find_ops(module, stablehlo.ConvolutionOp)
    with module.context, op.location, ir.InsertionPoint(op):
        rule = sharding_rules.rule_for(op, NothingSharded(module))
        tiles = SHARDING.tiles_covering(range(32))
        ranges = {0: RequiredRange.all_live(tiles, 32)}
        (*_, required), _ = operand_ranges(rule, ranges, [value.type.shape for value in rule.operands])
        shape = [each.size for each in result_tiles(rule, ranges, op.result.type.shape)]
        x, kernel = map(Tensor, rule.operands)
        parts = []
        for current in map(FixedTile, range(tiles.count)):
            part = current.extract(x, 2, required.tiles)
            part = current.mask(part, 2, required, Tensor.full((), 0, x.element_type))
            parts += rule.build(TileOp(op, [part, kernel], {0: tiles}, shape, current))
        op.result.replace_all_uses_with(Tensor.concatenate(parts, 2).value)
        op.erase()
    executable = lowered.compile()
    assert lowered.as_text().count("stablehlo.convolution") == 4
    np.testing.assert_array_equal(executable(*arguments), convolve(*arguments))


@pytest.mark.parametrize("package", [sharding_rules, tiling])
def test_the_library_imports_nothing_that_communicates(package):
    imported = {
        node.module
        for path in Path(package.__file__).parent.glob("*.py")
        for node in ast.walk(ast.parse(path.read_bytes()))
        if isinstance(node, ast.ImportFrom)
    }
    assert len(imported) > 5
    assert [name for name in imported if {"halo", "manual_region", "space_partition"} & set(name.split("."))] == []
