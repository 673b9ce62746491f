"""Where to gather a tensor that a region has sharded, and that stock JAX has whole.

Propagation loses a sharding at some ops, such as a resize, and stock JAX computes all that follows on every device. A
region keeps the shards, and has to gather them for whatever reads its results. After a layer that widens the tensor,
that moves more than stock does. So the gathers go where they move the fewest bytes, and the ops after them stay with
XLA. That is a minimum cut of this network:

    source --(what XLA moves for the op)--> op --(what it takes to gather it)--> value --> each op that reads it

The sink stands for the ops that stay with XLA in any case. An op on its side of the cut stays too.
"""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from hlopass.dialect_utils.ir.calls import inputs
from hlopass.dialect_utils.ir.ops import is_op
from hlopass.passes.space_partition.communication_cost import exit_bytes, gathered_bytes, may_abort, stock_traffic
from hlopass.passes.space_partition.context import ModuleContext
from hlopass.passes.space_partition.graph import BlockOp, Graph

_SOURCE, _SINK = 0, 1
# SciPy takes capacities of 32 bits. Bytes are scaled so that all of them together stay under this.
_UNLIMITED = 1 << 29
# These only break near ties in bytes. A gather costs this share more, as it often needs a copy in another layout. An op
# with much arithmetic, which after a gather every device would do in full, costs that share of its tensors more.
_GATHER_SHARE, _HEAVY_SHARE = 16, 8
_HEAVY = stablehlo.ConvolutionOp, stablehlo.DotGeneralOp, stablehlo.ReduceWindowOp, stablehlo.WhileOp


@dataclass(frozen=True)
class Gathers:
    staying: set[BlockOp] = field(default_factory=set)
    """The steps that come after a gather."""
    before: list[BlockOp] = field(default_factory=list)
    """Those of them whose first operand is to be gathered, where XLA would sum their larger result."""


def place_gathers(graph: Graph, program: ModuleContext) -> Gathers:
    # Only what XLA has sharded less than the region has a price, and so a choice.
    prices: dict[ir.Value, int] = {}
    for step in graph.steps:
        for value in step.op.results if step.reason is None else ():
            if (view := graph.views.get(value)) and (price := exit_bytes(value, view, program)):
                prices[value] = price
    steps = [step for step in graph.steps if not prices.keys().isdisjoint(step.op.results)]
    # `jnp.pad` leaves dead ops behind that have no rule. They need nothing gathered.
    fixed = {value for item in graph.live([]) if isinstance(item, BlockOp) for value in inputs(item.op)}
    if fixed.isdisjoint(prices):
        return Gathers()

    numbers = {item: number for number, item in enumerate([*steps, *prices], _SINK + 1)}
    edges: list[tuple[int, int, int | None]] = [(numbers[value], _SINK, None) for value in prices if value in fixed]
    before = set()
    for step in steps:
        price = stock_traffic([step.op], program).bytes
        if is_op(step.op, stablehlo.GatherOp) and 0 < (early := gathered_bytes(step.op, program)[0]) < price:
            price = early
            before.add(step)
        results = [value for value in step.op.results if value in prices]
        if is_op(step.op, *_HEAVY):
            price += sum(prices.get(value, 0) for value in (*step.op.operands, *results)) // _HEAVY_SHARE
        edges.append((_SOURCE, numbers[step], None if may_abort(step.op, program) else price))
        edges += [(numbers[step], numbers[value], prices[value] + prices[value] // _GATHER_SHARE) for value in results]
        edges += [(numbers[value], numbers[step], None) for value in set(inputs(step.op)) if value in prices]
    side = _sink_side(edges, len(numbers) + _SINK + 1)
    staying, whole = set[BlockOp](), set[ir.Value]()
    for step in steps:
        # An op that reads only what is whole already must not be computed on shards and gathered a second time.
        sources = [value for value in inputs(step.op) if value in prices]
        if numbers[step] in side or (sources and whole.issuperset(sources)):
            staying.add(step)
            whole.update(step.op.results)
    return Gathers(staying, [step for step in steps if step in before and numbers[step] in side])


def _sink_side(edges: list[tuple[int, int, int | None]], count: int) -> set[int]:
    """Returns the fewest nodes that a minimum cut leaves with the sink. An edge with no capacity cannot be cut."""
    # Importing SciPy takes a tenth of a second, which few programs need to pay.
    from scipy.sparse import csgraph, csr_array

    tails, heads, sizes = zip(*edges, strict=True)
    unit = sum(filter(None, sizes)) // (_UNLIMITED // 2) + 1
    capacities = np.array([_UNLIMITED if size is None else -(-size // unit) for size in sizes], np.int32)
    network = csr_array((capacities, np.array([tails, heads], np.int32)), shape=(count, count))
    unused = (network - csgraph.maximum_flow(network, _SOURCE, _SINK).flow) > 0
    return set(csgraph.breadth_first_order(unused.T, _SINK, return_predecessors=False).tolist())
