"""Letting a kernel write over an operand that is dead, as XLA's own elementwise loops do."""

from __future__ import annotations

from collections.abc import Iterable

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from hlopass.passes.lib.cpu.runtime.description import Call, description_of, is_kernel

_ALIASES = "output_operand_aliases"


def reuse_operands(blocks: Iterable[ir.Block]) -> None:
    """XLA would copy an operand that may still be read, so all its other readers must come before in every schedule."""
    for block in blocks:
        # For each value, a bit for each kernel that it follows from. A mask is as long as the network is deep, so
        # only the values that are still to be read keep theirs.
        sources: dict[ir.Value, int] = {}
        bits: dict[ir.OpView, int] = {}
        ops = [op.opview for op in block.operations]
        last_readers = {operand: op for op in ops for operand in op.operands}
        found = []
        for op in ops:
            before = 0
            for operand in set(op.operands):
                before |= sources.pop(operand, 0) if last_readers[operand] == op else sources.get(operand, 0)
            if is_kernel(op):
                bits[op] = len(bits)
                before |= 1 << bits[op]
                if _ALIASES not in op.attributes:
                    found.append((op, _aliases(op, bits, before)))
            sources.update(dict.fromkeys(op.results, before))
        for op, aliases in found:
            if aliases:
                op.attributes[_ALIASES] = ir.ArrayAttr.get(aliases)


def _aliases(op: ir.OpView, bits: dict[ir.OpView, int], before: int) -> list[ir.Attribute]:
    def is_dead(value: ir.Value) -> bool:
        readers = [use.owner for use in value.uses]
        # Any other op might be fused into a later one, or be a view of the same buffer.
        is_stored = is_kernel(value.owner) and value.owner in bits and all(map(is_kernel, readers))
        are_before = all(reader in bits and before >> bits[reader] & 1 for reader in readers)
        return is_stored and readers.count(op) == 1 and are_before

    operands, results = Call.read(description_of(op)).kernel.in_place
    dead, aliases = [number for number in operands if is_dead(op.operands[number])], []
    for result in results:
        if (number := next((n for n in dead if op.operands[n].type == op.results[result].type), None)) is not None:
            dead.remove(number)
            aliases.append(stablehlo.OutputOperandAlias.get([result] * (len(op.results) > 1), number, []))
    return aliases
