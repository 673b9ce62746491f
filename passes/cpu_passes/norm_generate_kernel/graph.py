"""The elementwise ops and the sums around a block's convolutions, as a graph in which equal values are one node."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field

from jax.extend.mlir import ir

from hlopass.dialect_utils.ir.constants import Constants
from hlopass.dialect_utils.ir.dtypes import HALF_FLOATS
from hlopass.dialect_utils.ir.ops import flood_fill, is_safe_to_replace, operands_and_captures
from hlopass.passes.lib.cpu.codegen.expression import OPERANDS
from hlopass.passes.lib.cpu.fusion.broadcasts import Pattern, Small, is_reshape, source_of, total_of
from hlopass.passes.lib.cpu.fusion.spelling import BITS, number_of, spelling

# A broadcast that repeats its operand fewer times is read as a whole tensor.
_LEAST_REPEATS = 4


@dataclass(eq=False)
class FusionNode:
    """An op on whole tensors, a constant, or a leaf, which has no word."""

    word: str
    operands: tuple[FusionNode, ...]
    level: int
    """How many other ops, at most, lie on a path to it. So a sweep may compute any nodes of one level."""
    value: ir.Value | None = None
    """The first float that it stands for. An op of several words has one only for its last."""
    pattern: Pattern | None = None
    """Of a leaf that is broadcast."""

    @property
    def is_constant(self) -> bool:
        return bool(self.word) and not self.operands

    @property
    def is_whole_leaf(self) -> bool:
        return not self.word and self.pattern is None


@dataclass(eq=False)
class Result:
    """What a sweep has to give: a node's elements, or with a `pattern` their sums."""

    node: FusionNode
    count: int
    """Of the node's elements."""
    dtype: str
    pattern: Pattern | None = None
    values: list[ir.Value] = field(default_factory=list)
    """Those that it replaces."""


class FusionGraph:
    """`nodes` and `results` are in the order of the program."""

    def __init__(
        self,
        block: ir.Block,
        seeds: Iterable[ir.Value],
        number: str,
        words: Collection[str],
        constants: Constants,
        is_local: Callable[[ir.OpView], bool],
    ) -> None:
        self._block, self._number, self._words = block, number, words
        self._constants, self._is_local = constants, is_local
        self._steps: dict[ir.OpView, list[int | str]] = {}
        self._sums: dict[ir.OpView, Small] = {}
        flood_fill(seeds, self._enter)
        self._drop_masks()
        self._levels: dict[ir.Value, int] = {}
        self._known: dict[object, FusionNode] = {}
        self._of: dict[ir.Value, FusionNode] = {}
        self._results: dict[object, Result] = {}
        for op in block.operations if self._steps else ():
            self._read(op.opview)
        self.ops = list(self._steps)
        self.nodes, self.results = list(self._known.values()), list(self._results.values())

    def _enter(self, op: ir.OpView) -> list[ir.Value]:
        if op.operation.block != self._block or len(op.results) != 1 or not len(op.operands):
            return []
        if steps := self._spelling(op):
            self._steps[op] = steps
            wholes = (operand for operand in op.operands if _count(operand) == _count(op.results[0]))
            return [*op.results, *(operand for operand in wholes if not self._source(operand))]
        if (total := total_of(op, self._constants)) and number_of(total.value) == self._number and self._is_local(op):
            self._sums[op] = total
        return []

    def _spelling(self, op: ir.OpView) -> list[int | str] | None:
        steps = list[int | str]([0]) if is_reshape(op, self._constants) else spelling(op, self._number, self._words)
        return steps if steps and is_safe_to_replace(op) and self._is_local(op) else None

    def _source(self, value: ir.Value, may_pass: Callable[[ir.Value], bool] = lambda _: True) -> Small | None:
        """Of a broadcast that repeats it often enough."""
        small = source_of(value, self._constants, may_pass)
        return small if small and _count(small.value) * _LEAST_REPEATS <= _count(value) else None

    def _drop_masks(self) -> None:
        """A kernel reads and writes only floats. So any other value that XLA makes or reads is XLA's, with its uses."""
        pending = list(self._steps)
        while pending:
            if (op := pending.pop()) not in self._steps:
                continue
            masks = [value for value in (*op.operands, *op.results) if not self._is_float(value)]
            masks = [mask for mask in masks if number_of(mask) != BITS or self._uniform(mask) is None]
            others = [other for mask in masks for other in (mask.owner, *(use.owner for use in mask.uses))]
            if not all(other in self._steps for other in others):
                del self._steps[op]
                pending += others

    def _read(self, op: ir.OpView) -> None:
        if op in self._steps:
            operands, stack = list(op.operands), list[FusionNode]()
            for step in self._steps[op]:
                if isinstance(step, int):
                    stack.append(self._operand(operands[step]))
                else:
                    stack.append(self._node(step, tuple([stack.pop() for _ in range(OPERANDS.get(step, 0))][::-1])))
            self._of[value := op.results[0]] = node = stack.pop()
            self._levels[value] = max(node.level, *map(self._level, operands))
            node.value = node.value or (value if self._is_float(value) else None)
            return
        read = operands_and_captures(op)
        if op in self._sums:
            self._result(self._operand(read[0]), read[0], self._sums[op].pattern, self._sums[op].value)
        else:
            for value in read:
                if value in self._of and self._of[value].operands:
                    self._result(self._of[value], value, None, value)
        self._levels.update(dict.fromkeys(op.results, 1 + max(map(self._level, read), default=0)))

    def _is_float(self, value: ir.Value) -> bool:
        return number_of(value) == self._number or (number_of(value) in HALF_FLOATS and number_of(value) in self._words)

    def _uniform(self, value: ir.Value) -> float | None:
        return self._constants.uniform(value) if self._source(value) else None

    def _level(self, value: ir.Value) -> int:
        return self._levels.get(value, 0)

    def _result(self, node: FusionNode, whole: ir.Value, pattern: Pattern | None, value: ir.Value) -> None:
        key = node, _count(whole), number_of(value), pattern
        values = self._results.setdefault(key, Result(*key)).values
        values += [value] * (value not in values)

    def _node(self, word: str, operands: tuple[FusionNode, ...]) -> FusionNode:
        level = max((operand.level for operand in operands), default=0)
        return self._known.setdefault((word, operands), FusionNode(word, operands, level))

    def _operand(self, value: ir.Value) -> FusionNode:
        if value not in self._of:
            self._of[value] = self._leaf(value)
        return self._of[value]

    def _leaf(self, value: ir.Value) -> FusionNode:
        if (number := self._uniform(value)) is not None:
            word = f"{'#' if number_of(value) == BITS else '='}{number!r}"
            return self._known.setdefault((word, _count(value)), FusionNode(word, (), 0))
        # A value that a sweep computes is stored only where another op reads it.
        small = self._source(value, lambda source: source not in self._of or not self._of[source].operands)
        source, pattern = small or (value, None if value.type.rank else ())
        return self._known.setdefault(
            (source, pattern, _count(value)), FusionNode("", (), self._level(source), source, pattern)
        )


def _count(value: ir.Value) -> int:
    return math.prod(value.type.shape)
