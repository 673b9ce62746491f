"""Find the line of the user's source that a remark should name.

JAX lowers its own jitted functions, such as `jnp.roll` and `jnp.linalg.norm`, to private functions whose ops have a
name but no source line. Only the call has one. A remark on such an op therefore takes the line of the call.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import func, stablehlo

from hlopass.dialect_utils.ir.call_graph import CallGraph
from hlopass.dialect_utils.ir.inlining import inline_calls_in_block
from hlopass.dialect_utils.ir.ops import ancestors
from hlopass.passes.collective_pipeline.survey import LoopSurvey


class SourceLocator:
    """Gives an op that has no source line the line of the nearest op or call around it.

    The calls are read at once, since rewriting a loop erases the calls in it. If a function is called from several
    places, one call stands for all: the first that is in a loop, or else the very first.
    """

    def __init__(self, graph: CallGraph, survey: LoopSurvey) -> None:
        def is_in_loop(call: ir.OpView) -> bool:
            return any(isinstance(op, stablehlo.WhileOp) for op in survey.enclosing_ops(call))

        self._call_locations: dict[ir.OpView, ir.Location] = {}
        # Callers go first, because `locate` completes a call's location from the entry of the function that holds it.
        for function in graph.callers_first:
            if calls := graph.callers(function):
                self._call_locations[function] = self.locate(next(filter(is_in_loop, calls), calls[0]))

    def locate(self, op: ir.OpView) -> ir.Location:
        """Return the location of `op`, completed with a source line if it has none and one can be found."""
        location = op.location
        for parent in ancestors(op):
            if isinstance(parent, func.FuncOp):
                return _with_source(location, self._call_locations.get(parent, location))
            location = _with_source(location, parent.location)
        return location

    @contextmanager
    def showing_source(self, op: ir.OpView) -> Iterator[None]:
        """Give `op` its completed location for the duration of the block, in which a remark can be left."""
        original = op.location
        op.operation.location = self.locate(op)
        try:
            yield
        finally:
            op.operation.location = original


def inline_with_sources(block: ir.Block, fallback: ir.Location) -> None:
    """Inline the calls in `block`, and give each of its ops that has no source line the line of its call.

    `fallback` serves for an op that has no call with a source line around it.
    """
    *ops, _terminator = block.operations
    for op in ops:
        op.operation.location = _with_source(op.location, fallback)
    inline_calls_in_block(block, relocate=_with_source)


def _with_source(location: ir.Location, source: ir.Location) -> ir.Location:
    """Return `location` if it has a source line, and otherwise its names around the source line of `source`."""
    if _without_names(location) != ir.Location.unknown():
        return location
    if location.typeid == ir.NameLoc.static_typeid:
        named = ir.NameLoc(location)
        return ir.Location.name(named.name_str, _with_source(named.child_loc, source))
    return _without_names(source)


def _without_names(location: ir.Location) -> ir.Location:
    """Return what is inside the names that JAX wraps around a location: a traceback, or the unknown location."""
    while location.typeid == ir.NameLoc.static_typeid:
        location = ir.NameLoc(location).child_loc
    return location
