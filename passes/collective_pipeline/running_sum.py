"""Recognising a collective that is one term of a running sum in the carry."""

from __future__ import annotations

import math
from collections.abc import Hashable
from dataclasses import dataclass, field

from jax.extend.mlir import ir

from hlopass.dialect_utils.ir.ops import match_reducer, short_name
from hlopass.dialect_utils.loops.loop import is_annotation
from hlopass.passes.collective_pipeline.draft import Draft, only_path
from hlopass.passes.collective_pipeline.formatting import CONSTRAINT, LAYOUT, constant_number, is_formatting
from hlopass.passes.collective_pipeline.job import Refusal
from hlopass.passes.collective_pipeline.sites import CommunicationSite

# The ops that add a term to a sum, each with the associative and commutative operation that it stands for.
OPERATIONS = {"add": "add", "subtract": "add", "maximum": "maximum", "minimum": "minimum", "and": "and", "or": "or"}


@dataclass
class Term:
    """`carry` is combined, by `operation`, with the site's result after the ops `after` and the `scalings`."""

    site: CommunicationSite
    carry: ir.Value
    operation: str
    path: list[ir.OpView]
    """From the site to the end of the trip."""
    scalings: list[tuple[str, float | None]] = field(default_factory=list)
    """Negations and constant factors. They stay in the loop, so that partial sums are as large as the true ones."""
    after: list[tuple[ir.OpView, int]] = field(default_factory=list)
    """Linear ops that follow the collective out of the loop, each with the position of the operand that it is."""

    def signature(self) -> Hashable:
        """Equal for terms that can share one partial sum."""
        steps: list[Hashable] = []
        for op, _ in self.after:
            if short_name(op) in ("multiply", "divide"):
                steps.append(op)
            elif not is_annotation(op):
                steps.append((short_name(op), op.results[0].type, *(op.attributes[name] for name in op.attributes)))
        return self.site.signature(), *steps


def read_term(loop: Draft, site: CommunicationSite, fast_math: bool) -> Term | None:
    """None if the site's result does not lead to a running sum at all."""
    path, end = only_path(loop, site.result)
    values = [site.result, *(op.results[0] for op in path)]
    joined = [
        (carry, OPERATIONS[short_name(op)])
        for value, op in zip(values, path, strict=False)
        if short_name(op) in OPERATIONS
        for operand in op.operands
        if operand != value
        for carry in _carries_behind(loop, operand)
    ]
    if joined and end is None:
        raise Refusal("the running sum that it is added to is read inside the loop")
    sums = [(carry, operation) for carry, operation in joined if carry == end]
    if not sums:
        return None
    term = Term(site, *sums[0], path)
    _check_carry(loop, term)
    _check_reduction(loop, term, fast_math)
    for value, op in zip(values, path, strict=False):
        _add_step(loop, term, op, list(op.operands).index(value), fast_math)
    return term


def _carries_behind(loop: Draft, value: ir.Value) -> list[ir.Value]:
    """The carries that `value` may be a running sum of, loosely: a near miss deserves its own remark."""
    found, pending, seen = [], [value], {value}
    while pending:
        value = pending.pop()
        if loop.is_invariant(value):
            continue
        if loop.is_carry(value):
            found.append(value)
        elif short_name(value.owner) in (*OPERATIONS, "convert", "multiply", CONSTRAINT):
            pending += [operand for operand in value.owner.operands if operand not in seen]
            seen.update(value.owner.operands)
    return found


def _check_carry(loop: Draft, term: Term) -> None:
    path, end = only_path(loop, term.carry)
    if end is None or end != term.carry or loop.is_tested(term.carry):
        raise Refusal("the running sum that it is added to is read inside the loop")
    for value, op in zip([term.carry, *(op.results[0] for op in path)], path, strict=False):
        name = short_name(op)
        adds = OPERATIONS.get(name) == term.operation and (name != "subtract" or op.operands[0] == value)
        if not (adds or is_annotation(op) or (name == "convert" and _keeps_precision(op, term.carry))):
            raise Refusal(f"the running sum passes through `{name}` in every trip")


def _check_reduction(loop: Draft, term: Term, fast_math: bool) -> None:
    site = term.site
    if site.is_reduction and site.reducer != f"stablehlo.{term.operation}":
        raise Refusal(f"it reduces by another operation than the `{term.operation}` that accumulates its results")
    if term.operation == "add":
        return
    if isinstance(site.element_type, ir.ComplexType):
        raise Refusal(f"the `{term.operation}` of complex numbers has no neutral element to start from")
    # Across devices a NaN may lose to a number, and on one device it wins: it would hide that device's other trips.
    if site.is_reduction and isinstance(site.element_type, ir.FloatType) and not fast_math:
        raise Refusal(f"a `{term.operation}` across devices may drop a NaN; fast_math=True allows the move")
    if short_name(site.op) == "collective_permute" and loop.trips is None:
        raise Refusal("a device that is sent nothing gets zeros, which would count even if the loop ran no trips")


def _add_step(loop: Draft, term: Term, op: ir.OpView, position: int, fast_math: bool) -> None:
    name, is_sum = short_name(op), term.operation == "add"
    if not is_formatting(op):
        raise Refusal(f"`{name}`, between it and the running sum, is not a linear op that can be moved")
    if OPERATIONS.get(name) == term.operation:
        if name == "subtract" and position == 1:
            term.scalings.append(("negate", None))
    elif name == "convert":
        if not _keeps_precision(op, term.carry):
            source, target = op.operands[0].type.element_type, op.results[0].type.element_type
            raise Refusal(f"converting each term from {source} to {target} is not the same as converting their sum")
    elif name in LAYOUT or (is_sum and _sums_or_pads_with_zero(loop, op, position)):
        term.after.append((op, position))
    elif is_sum and name == "negate":
        term.scalings.append(("negate", None))
    elif is_sum and (name == "multiply" or (name == "divide" and position == 0 and not _is_integer(op.results[0]))):
        _add_factor(loop, term, op, position, fast_math)
    else:
        raise Refusal(f"`{name}`, between it and the running sum, is not a linear op that can be moved")


def _add_factor(loop: Draft, term: Term, op: ir.OpView, position: int, fast_math: bool) -> None:
    factor = op.operands[1 - position]
    if not loop.is_invariant(factor):
        raise Refusal("its result is scaled by a factor that changes from trip to trip")
    number = None if _is_integer(factor) else constant_number(factor, loop)
    if number and math.isfinite(number):
        term.scalings.append((short_name(op), number))
    elif _is_integer(factor) or fast_math:
        # The factor may differ between the devices, so it has to wait for the collective.
        term.after.append((op, position))
    else:
        raise Refusal("its result is scaled by a factor that may be zero or not finite; fast_math=True allows the move")


def _sums_or_pads_with_zero(loop: Draft, op: ir.OpView, position: int) -> bool:
    name = short_name(op)
    fits = name == "pad" or (name == "reduce" and match_reducer(op) == "stablehlo.add")
    return fits and position == 0 and loop.is_invariant(op.operands[1]) and constant_number(op.operands[1], loop) == 0


def _keeps_precision(convert: ir.OpView, carry: ir.Value) -> bool:
    """Whether `convert` is exact, or rounds no more than adding to `carry` does anyway."""
    source, target, kept = (value.type.element_type for value in (convert.operands[0], convert.results[0], carry))
    if not all(isinstance(kind, ir.FloatType) for kind in (source, target, kept)):
        return bool(source == target)
    return any(target == kind or 32 <= target.width > kind.width for kind in (source, kept))


def _is_integer(value: ir.Value) -> bool:
    return isinstance(value.type.element_type, ir.IntegerType)
