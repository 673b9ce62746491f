"""Reading a block of ops as a graph."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

import numpy as np
from jax.extend.mlir import ir

from hlopass.dialect_utils.halo.ranges import Cut
from hlopass.dialect_utils.ir.calls import has_effect, inputs, nested_ops
from hlopass.dialect_utils.ir.ops import FRONTEND_ATTRIBUTES, is_op, is_opted_out, reducer, short_name
from hlopass.dialect_utils.ir.reshapes import keeps_elements
from hlopass.dialect_utils.loops.collective import COLLECTIVES
from hlopass.dialect_utils.sharding.manual_region import BORDER
from hlopass.dialect_utils.tensor.tensor import Tensor
from hlopass.passes.space_partition import control, cuts
from hlopass.passes.space_partition.computing import compute
from hlopass.passes.space_partition.graph import Cuts, Graph, Held, Node, Step, View
from hlopass.passes.space_partition.program import Program, is_numeric
from hlopass.passes.space_partition.rules import layout, rule_for
from hlopass.passes.space_partition.rules.rule import NO_RULE, NoRule
from hlopass.passes.space_partition.spelling import Speller
from hlopass.passes.space_partition.views import as_view

_OPAQUE = {"custom_call", "composite", "func.call", "partition_id", "replica_id"}


class Reader:
    """With an `outer` reader, the block is the body of a loop or a branch that is to run inside a region."""

    def __init__(self, program: Program, outer: Reader | None = None) -> None:
        self.program, self.constants, self.graph, self._outer = program, program.constants, Graph(), outer
        self._speller = Speller(self, program.evaluator, program.bands)
        self._invariants: Mapping[ir.Value, ir.Value] = {}
        # For a value that has lost an axis of one cell that is cut, one that still has it, and so stays on its shard.
        self._thin: dict[ir.Value, ir.Value] = {}

    def read(self, ops: Iterable[ir.OpView]) -> None:
        for op in ops:
            self.graph.steps.append(step := Step(op))
            try:
                self._visit(op)
                for result in op.results:
                    if self.is_cut(result) and (hint := self.program.sharding(result)):
                        cuts.check_hint(self.view(result), hint.dimensions)
            except NoRule as error:
                self._leave(step, str(error))

    def body(self, block: ir.Block, given: Mapping[int, Cuts], invariants: Mapping[int, ir.Value]) -> Reader:
        """Each argument has its cuts, or is always some value of this block."""
        inner, arguments = Reader(self.program, self), list(block.arguments)
        inner._invariants = {arguments[number]: value for number, value in invariants.items()}
        inner.graph.arguments = [Held(arguments[number], found) for number, found in given.items()]
        inner.graph.views = {held.value: held.view for held in inner.graph.arguments}
        inner.read(list(block.operations)[:-1])
        return inner

    def view(self, value: ir.Value) -> View:
        if value not in self.graph.views:
            if self._outer is None:
                held, source = self._given(value), None
            else:
                source = self._outer.view(outer := self._invariants.get(value, value))
                held = Held(value, cuts.entering(source.cuts, source.shape, self.program.hint(outer)))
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
                return not np.array(op.value).any()
            else:
                break
        return self.constants.uniform(value) == 0

    def add(self, node: Node, results: Iterable[tuple[ir.Value, Cuts]], partial: frozenset[int] = frozenset()) -> None:
        node.results = [Held(value, found, node, partial) for value, found in results]
        self.graph.steps[-1].nodes.append(node)

    def name(self, node: Node) -> None:
        self.graph.views |= {held.value: held.view for held in node.results}

    def _given(self, value: ir.Value) -> Held:
        if not is_numeric(value) or (hint := self.program.hint(value)) is None:
            raise NoRule("an operand's shape or sharding is not known")
        shape = value.type.shape
        return Held(value, tuple(Cut.even(axes * all(shape), size) for axes, size in zip(hint, shape, strict=True)))

    def _leave(self, step: Step, reason: str) -> None:
        step.reason, step.nodes = reason, []
        for value in inputs(step.op):
            try:
                step.read.append(self.view(value))
            except NoRule:
                continue
        for result in step.op.results:
            self.graph.views.pop(result, None)
            self._thin.pop(result, None)
            try:
                held = self._given(result)
            except NoRule:
                self.program.unknown.add(result)
                continue
            step.given.append(held)
            self.graph.views[result] = held.view

    def _visit(self, op: ir.OpView) -> None:
        self._check(op)
        if is_op(op, *control.OPS):
            control.read(op, self)
        elif short_name(op) == "sdy.sharding_constraint":
            self._constrain(op)
        elif not self._move(op) and not self._spell(op):
            self.name(compute(self, op, rule_for(op, self), list(op.results)))
            self._keep_thin(op)

    def _check(self, op: ir.OpView) -> None:
        if BORDER in op.attributes:
            raise NoRule("")
        if is_opted_out(op):
            raise NoRule("it was traced inside hlopass.leave_alone()")
        if FRONTEND_ATTRIBUTES in op.attributes:
            raise NoRule("it has XLA metadata")
        if not len(op.results) or not all(map(is_numeric, (*op.operands, *op.results))):
            raise NoRule("it has no result, or a value that is no tensor of numbers with a static shape")
        if not self.program.unknown.isdisjoint(op.operands):
            raise NoRule("an operand's shape or sharding is not known")
        is_plain = len(op.regions) and not is_op(op, *control.OPS)
        for inner in nested_ops(op) if is_plain else [op]:
            name = inner.operation.name
            is_annotation = name.startswith("sdy.") and not (inner == op and name == "sdy.sharding_constraint")
            if has_effect(inner) or is_annotation or name in COLLECTIVES or short_name(inner) in _OPAQUE:
                raise NoRule(NO_RULE)
        if is_plain and set(inputs(op)) - set(op.operands):
            raise NoRule(NO_RULE)

    def _constrain(self, op: ir.OpView) -> None:
        view, hint = self.view(op.operands[0]), self.program.hint(op.result)
        pairs = list(zip(view.cuts, hint, strict=True)) if hint is not None else None
        if pairs is None or any(cut and cut.axes != axes for cut, axes in pairs):
            raise NoRule("it asks for another sharding")
        if all(cut or not axes for cut, axes in pairs) and any(view.cuts):
            self.graph.views[op.result] = view
        else:
            self.name(compute(self, op, layout.identity(op.operands[0]), [op.result]))

    def _move(self, op: ir.OpView) -> bool:
        """Whether it is read as a view."""
        if len(op.results) != 1 or not len(op.operands):
            return False
        result, first = op.results[0], op.operands[0]
        if (first in self._thin or self._is_thin(first)) and keeps_elements(op, self.constants):
            if (source := self._thin.get(first, first)).type == result.type:
                self.graph.views[result] = self.view(source)
                return True
            self._thin[result] = source
        # The copies of an edge are made from a value that is cut, through some that need not be.
        is_copy = short_name(op) in ("reshape", "broadcast_in_dim", "reduce")
        if (is_copy or any(map(self.is_cut, op.operands))) and (view := as_view(op, self, self.view)):
            self.graph.views[result] = view
            return True
        return False

    def _is_thin(self, value: ir.Value) -> bool:
        view = self.view(value)
        return any(cut and axis.size == 1 for cut, axis in zip(view.held.cuts, view.indices, strict=True))

    def _keep_thin(self, op: ir.OpView) -> None:
        """A boundary condition computes a row from rows, and writes it back. None of them need leave its shard."""
        shapes = [self._thin[operand].type.shape for operand in op.operands if operand in self._thin]
        if not shapes or not layout.is_pointwise(op) or any(shape != shapes[0] for shape in shapes):
            return
        with self.program.scratch(op) as made:
            copy = op.operation.clone().opview
            copy.results[0].set_type(ir.RankedTensorType.get(shapes[0], op.results[0].type.element_type))
            with ir.InsertionPoint(copy):
                for number, operand in enumerate(op.operands):
                    if operand.type.rank or not op.results[0].type.rank:
                        copy.operands[number] = Tensor(self._thin.get(operand, operand)).reshape(shapes[0]).value
        try:
            for each in made:
                self._visit(each)
        except NoRule:
            return
        self._thin[op.results[0]] = copy.results[0]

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
        for each in made:
            self._visit(each)
        if not self.is_cut(spelt.value) and any(map(wanted, range(spelt.rank))):
            self.name(compute(self, op, layout.identity(spelt.value), [op.results[0]]))
        else:
            self.graph.views[op.results[0]] = self.view(spelt.value)
        if spelt.value in self._thin:
            self._thin[op.results[0]] = self._thin[spelt.value]
        for node in self.graph.steps[-1].nodes:
            node.is_spatial |= any(any(held.cuts) for held in node.results) and op.results[0] not in self._thin
        return True
