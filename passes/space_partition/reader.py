"""Reading a block of ops as a graph."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from hlopass.dialect_utils.ir.calls import has_effect, inputs, nested_ops
from hlopass.dialect_utils.ir.ops import FRONTEND_ATTRIBUTES, is_numeric, is_op, is_opted_out, reducer, short_name
from hlopass.dialect_utils.loops.collective import COLLECTIVES
from hlopass.dialect_utils.sharding.manual_region import BORDER
from hlopass.dialect_utils.tiling.ranges import DimSharding
from hlopass.passes.lib.sharding_rules import layout, rule_for, updates
from hlopass.passes.lib.sharding_rules.rule import NO_RULE, NoRuleError
from hlopass.passes.space_partition import control_flow, propagation
from hlopass.passes.space_partition.aliases import Aliases
from hlopass.passes.space_partition.compute_nodes import compute
from hlopass.passes.space_partition.context import ModuleContext
from hlopass.passes.space_partition.decompose import Speller
from hlopass.passes.space_partition.graph import BlockOp, Cuts, Graph, Node, ShardedValue, View
from hlopass.passes.space_partition.survey import far_axes
from hlopass.passes.space_partition.views import as_edge, as_view

_COMPLEX_ZERO = "dense<(0.000000e+00,0.000000e+00)>"
_OPAQUE = {"custom_call", "composite", "func.call", "partition_id", "replica_id"}


class GraphReader:
    """With an `outer` reader, the block is the body of a loop or a branch that is to run inside a region.

    With `expects_crops`, a tensor that is padded widely is not sharded anew, as a later crop may make that needless.
    """

    def __init__(self, program: ModuleContext, outer: GraphReader | None = None, *, expects_crops: bool) -> None:
        self.expects_crops = expects_crops
        self.program, self.constants, self.graph, self._outer = program, program.constants, Graph(), outer
        self._speller = Speller(self, program.evaluator, program.bands)
        self._invariants: Mapping[ir.Value, ir.Value] = {}
        self._aliases = Aliases(self)
        # The values that are cut otherwise than XLA would cut them. Its choice for what follows them means little.
        self._astray: set[ir.Value] = set()

    def read(self, ops: Iterable[ir.OpView]) -> None:
        for op in ops:
            self.graph.steps.append(step := BlockOp(op))
            try:
                self._visit(op)
                self._check_far(op)
                self._compare_with_xla(step)
            except NoRuleError as error:
                self._leave(step, str(error))

    def body(self, block: ir.Block, given: Mapping[int, Cuts], invariants: Mapping[int, ir.Value]) -> GraphReader:
        """Each argument has its cuts, or is always some value of this block."""
        inner, arguments = GraphReader(self.program, self, expects_crops=self.expects_crops), list(block.arguments)
        inner._invariants = {arguments[number]: value for number, value in invariants.items()}
        inner.graph.arguments = [ShardedValue(arguments[number], found) for number, found in given.items()]
        inner.graph.views = {held.value: held.view for held in inner.graph.arguments}
        inner.read(list(block.operations)[:-1])
        return inner

    @property
    def is_body(self) -> bool:
        return self._outer is not None

    def view(self, value: ir.Value) -> View:
        if value not in self.graph.views:
            if self._outer is None:
                held, source = self._given(value), None
            else:
                source = self._outer.view(outer := self._invariants.get(value, value))
                held = ShardedValue(value, propagation.entering(source.cuts, source.shape, self.program.hint(outer)))
            self.graph.captures[held], self.graph.views[value] = source, held.view
        return self.graph.views[value]

    def is_cut(self, value: ir.Value, axis: int | None = None) -> bool:
        found = self.view(value).held.cuts
        return any(found) if axis is None else found[axis] is not None

    def is_zero(self, value: ir.Value) -> bool:
        while not isinstance(op := value.owner, ir.Block):
            if (name := short_name(op)) == "reduce" and 0 in op.operands[0].type.shape and reducer(op):
                value = op.operands[1]
            elif name in ("broadcast_in_dim", "reshape", "convert") or (
                name == "pad" and self.is_zero(op.padding_value)
            ):
                value = op.operands[0]
            elif name != "constant":
                return False
            elif isinstance(value.type.element_type, ir.ComplexType):
                # The bindings cannot read its attribute.
                return _COMPLEX_ZERO in op.get_asm(large_elements_limit=1, use_local_scope=True)
            else:
                break
        return self.constants.uniform(value) == 0

    def add(self, node: Node, results: Iterable[tuple[ir.Value, Cuts]], partial: frozenset[int] = frozenset()) -> None:
        node.results = [ShardedValue(value, found, node, partial) for value, found in results]
        self.graph.steps[-1].nodes.append(node)

    def name(self, node: Node) -> None:
        self.graph.views |= {held.value: held.view for held in node.results}

    def _given(self, value: ir.Value) -> ShardedValue:
        if not is_numeric(value) or (hint := self.program.hint(value)) is None:
            raise NoRuleError("an operand's shape or sharding is not known")
        shape = value.type.shape
        return ShardedValue(
            value, tuple(DimSharding.even(axes * all(shape), size) for axes, size in zip(hint, shape, strict=True))
        )

    def _leave(self, step: BlockOp, reason: str) -> None:
        step.reason, step.nodes = reason, []
        for value in inputs(step.op):
            try:
                step.read.append(self.view(value))
            except NoRuleError:
                continue
        for result in step.op.results:
            self.graph.views.pop(result, None)
            try:
                held = self._given(result)
            except NoRuleError:
                self.program.unknown.add(result)
                continue
            step.given.append(held)
            self.graph.views[result] = held.view

    def _check_far(self, op: ir.OpView) -> None:
        for axis in far_axes(op):
            cut = self.view(op.result).held.cuts[axis]
            is_thin = min(value.type.shape[axis] for value in (op.operands[0], op.result)) == 1
            # Where XLA has lost the axis it would not deal the shards out, but gather them.
            stock = self.program.stock_dimensions(op.operands[0])
            is_lost = stock is not None and not stock[axis]
            if (
                cut
                and not is_thin
                and not is_lost
                and self.program.spatial_axes.isdisjoint(part.name for part in cut.axes)
            ):
                raise NoRuleError("it moves whole shards, along a mesh axis that no halo crosses")

    def _compare_with_xla(self, step: BlockOp) -> None:
        """A convolution keeps its grid sharded, where XLA may give way to sharded weights."""
        for result in filter(self.is_cut, step.op.results):
            if (hint := self.program.sharding(result)) and not propagation.agrees(self.view(result), hint.dimensions):
                is_layer = is_op(step.op, stablehlo.ConvolutionOp) and any(node.is_spatial for node in step.nodes)
                if not is_layer and self._astray.isdisjoint(step.op.operands):
                    raise NoRuleError(propagation.DISAGREE)
                self._astray.add(result)

    def _visit(self, op: ir.OpView) -> None:
        self._check(op)
        if self._as_edge(op) or self._by_alias(op):
            return
        if not self.program.unknown.isdisjoint(op.operands):
            raise NoRuleError("an operand's shape or sharding is not known")
        if is_op(op, *control_flow.OPS):
            control_flow.read(op, self)
        elif short_name(op) == "sdy.sharding_constraint":
            self._constrain(op)
        elif not self._move(op) and not self._spell(op):
            self.name(compute(self, op, rule_for(op, self), list(op.results)))

    def _check(self, op: ir.OpView) -> None:
        if BORDER in op.attributes:
            raise NoRuleError("")
        if is_opted_out(op):
            raise NoRuleError("it was traced inside hlopass.leave_alone()")
        if FRONTEND_ATTRIBUTES in op.attributes:
            raise NoRuleError("it has XLA metadata")
        if not self.program.on_host.isdisjoint((*op.operands, *op.results)):
            raise NoRuleError("a value lies in the host's memory")
        if not len(op.results) or not all(map(is_numeric, (*op.operands, *op.results))):
            raise NoRuleError("it has no result, or a value that is no tensor of numbers with a static shape")
        is_plain = len(op.regions) and not is_op(op, *control_flow.OPS)
        for inner in nested_ops(op) if is_plain else [op]:
            name = inner.operation.name
            is_annotation = name.startswith("sdy.") and not (inner == op and name == "sdy.sharding_constraint")
            if has_effect(inner) or is_annotation or name in COLLECTIVES or short_name(inner) in _OPAQUE:
                raise NoRuleError(NO_RULE)
        if is_plain and set(inputs(op)) - set(op.operands):
            raise NoRuleError(NO_RULE)

    def _constrain(self, op: ir.OpView) -> None:
        view, hint = self.view(op.operands[0]), self.program.hint(op.result)
        pairs = list(zip(view.cuts, hint, strict=True)) if hint is not None else None
        if pairs is None or any(cut and cut.axes != axes for cut, axes in pairs):
            raise NoRuleError("it asks for another sharding")
        if all(cut or not axes for cut, axes in pairs) and any(view.cuts):
            self.graph.views[op.result] = view
        else:
            self.name(compute(self, op, layout.identity_rule(op.operands[0]), [op.result]))

    def _as_edge(self, op: ir.OpView) -> bool:
        """The copies of an edge are made from a value that is cut, through some that need not be."""
        if view := as_edge(op.results[0], self, self.view):
            self.graph.views[op.results[0]] = view
        return view is not None

    def _move(self, op: ir.OpView) -> bool:
        """Whether it is read as a view."""
        if len(op.results) == 1 and any(map(self.is_cut, op.operands)) and (view := as_view(op, self, self.view)):
            self.graph.views[op.results[0]] = view
            pairs = zip(view.cuts, view.shape, strict=True)
            is_outgrown = not self.expects_crops and any(
                cut and propagation.is_outgrown(cut, size) for cut, size in pairs
            )
            if is_outgrown and len({use.owner for use in op.results[0].uses}) > 1:
                # It is sharded anew just once, where each reader would otherwise put a copy together.
                self.name(compute(self, op, layout.identity_rule(op.results[0]), [op.results[0]]))
            return True
        return False

    def _by_alias(self, op: ir.OpView) -> bool:
        """Whether it is computed from aliases. If not, its result may get one."""
        if not self._aliases.has_work(op):
            return False
        try:
            with self.program.scratch(op) as made:
                spelt = self._aliases.spell(op)
            if spelt is None:
                return False
            self._visit_all(made, spelt.value, op.results[0])
        except NoRuleError:
            return False
        if spelt.value.type == op.results[0].type and spelt.value in self.graph.views:
            self.graph.views[op.results[0]] = self.view(spelt.value)
            return True
        return False

    def _visit_all(self, made: list[ir.OpView], spelt: ir.Value, result: ir.Value) -> None:
        """`spelt` has the elements of `result`. It may end with no view, but only an alias."""
        sources = self._aliases.sources
        for op in made:
            try:
                self._visit(op)
            except NoRuleError:
                if op.results[0] != spelt or spelt not in sources:
                    raise
        if spelt in sources or spelt.type != result.type:
            sources[result] = sources.get(spelt, spelt)

    def _spell(self, op: ir.OpView) -> bool:
        def wanted(axis: int) -> bool:
            sharding = self.program.sharding(op.results[0])
            return bool(sharding and sharding.dimensions[axis])

        if short_name(op) not in Speller.OPS or not all(op.results[0].type.shape):
            return False
        with self.program.scratch(op) as made:
            spelt = self._speller.spell(op, wanted)
        if spelt is None:
            return False
        self._visit_all(made, spelt.value, op.results[0])
        if not self.is_cut(spelt.value) and any(map(wanted, range(spelt.rank))):
            self.name(compute(self, op, layout.identity_rule(spelt.value), [op.results[0]]))
        else:
            self.graph.views[op.results[0]] = self.view(spelt.value)
            self._update_in_place(op, spelt.value)
        is_thin = op.results[0] in self._aliases.sources
        for node in self.graph.steps[-1].nodes:
            node.is_spatial |= not is_thin and any(any(held.cuts) for held in node.results)
        return True

    def _update_in_place(self, op: ir.OpView, updated: ir.Value) -> None:
        """Has a small update write just its own cells of `updated`, which is then computed for no others."""
        old, result = op.operands[0], op.results[0]
        if op not in self._speller.boxes or not self.is_cut(old):
            return
        for box in updates.small_boxes(self._speller.boxes[op], old.type.shape, self.view(old).cuts):
            self.view(old).held.is_updated_in_place = True
            self.name(compute(self, op, updates.in_place(old, updated, box), [result]))
            old = result
