"""Letting a kernel write over an operand that is dead, as XLA's own elementwise loops do."""

from __future__ import annotations

from collections.abc import Iterable

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from hlopass.passes.cpu.runtime.description import Call, description_of, is_kernel

_ALIASES = "output_operand_aliases"


def reuse_operands(blocks: Iterable[ir.Block]) -> None:
    """XLA would copy an operand that may still be read, so all its other readers must come before in every schedule."""
    for block in blocks:
        # For each value, a bit for each op that it follows from.
        sources: dict[ir.Value, int] = {}
        bits: dict[ir.OpView, int] = {}
        found = []
        for number, op in enumerate(op.opview for op in block.operations):
            before, bits[op] = 0, 1 << number
            for operand in op.operands:
                before |= sources.get(operand, 0)
            sources.update(dict.fromkeys(op.results, before | bits[op]))
            if is_kernel(op) and _ALIASES not in op.attributes:
                found.append((op, _aliases(op, bits, before | bits[op])))
        for op, aliases in found:
            if aliases:
                op.attributes[_ALIASES] = ir.ArrayAttr.get(aliases)


def _aliases(op: ir.OpView, bits: dict[ir.OpView, int], before: int) -> list[ir.Attribute]:
    def is_dead(value: ir.Value) -> bool:
        readers = [use.owner for use in value.uses]
        # Any other op might be fused into a later one, or be a view of the same buffer.
        is_stored = is_kernel(value.owner) and value.owner in bits and all(map(is_kernel, readers))
        return is_stored and readers.count(op) == 1 and all(bits.get(reader, 0) & before for reader in readers)

    operands, results = Call.read(description_of(op)).kernel.in_place
    dead, aliases = [number for number in operands if is_dead(op.operands[number])], []
    for result in results:
        if (number := next((n for n in dead if op.operands[n].type == op.results[result].type), None)) is not None:
            dead.remove(number)
            aliases.append(stablehlo.OutputOperandAlias.get([result] * (len(op.results) > 1), number, []))
    return aliases
