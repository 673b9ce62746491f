"""Letting a generated kernel overwrite a dead operand, as XLA's own elementwise loops do.

`kernel-prepare-calls` calls this once all kernels exist. It sets `output_operand_aliases` on their custom calls.
Otherwise each kernel's result would need a buffer of its own, and a training step would take more memory than in stock
JAX.
"""

from __future__ import annotations

from collections.abc import Iterable

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from hlopass.passes.lib.cpu.runtime.description import Call, description_of, is_kernel

_ALIASES = "output_operand_aliases"


def reuse_operands(blocks: Iterable[ir.Block]) -> None:
    """Alias the results of the kernels in these blocks with operands that nothing reads afterwards.

    XLA may schedule ops in any order that their data dependences allow, and it copies an aliased operand if another op
    might read it later. An operand therefore counts as dead only if the kernel depends on all of its other users.
    """
    for block in blocks:
        # Each kernel has a bit position, in `kernel_bits`. The mask of a value has the bits of all kernels that it
        # depends on. A mask is as long as the network is deep, so it is dropped at the value's last use.
        masks: dict[ir.Value, int] = {}
        kernel_bits: dict[ir.OpView, int] = {}
        ops = [op.opview for op in block.operations]
        last_users = {operand: op for op in ops for operand in op.operands}
        found = []
        for op in ops:
            mask = 0
            for operand in set(op.operands):
                mask |= masks.pop(operand, 0) if last_users[operand] == op else masks.get(operand, 0)
            if is_kernel(op):
                kernel_bits[op] = len(kernel_bits)
                mask |= 1 << kernel_bits[op]
                if _ALIASES not in op.attributes:
                    found.append((op, _aliases(op, kernel_bits, mask)))
            masks.update(dict.fromkeys(op.results, mask))
        for op, aliases in found:
            if aliases:
                op.attributes[_ALIASES] = ir.ArrayAttr.get(aliases)


def _aliases(op: ir.OpView, kernel_bits: dict[ir.OpView, int], mask: int) -> list[ir.Attribute]:
    """Pair the results of one kernel with dead operands of the same type.

    `mask` has the bits of the kernel itself and of all kernels that it depends on.
    """

    def is_dead(value: ir.Value) -> bool:
        users = [use.owner for use in value.uses]
        # Only kernels may touch the value. Any other op might be fused into a later one, or be a view of its buffer.
        is_between_kernels = is_kernel(value.owner) and value.owner in kernel_bits and all(map(is_kernel, users))
        users_are_done = all(user in kernel_bits and mask & (1 << kernel_bits[user]) for user in users)
        is_passed_once = users.count(op) == 1
        return is_between_kernels and is_passed_once and users_are_done

    # These are indices. Each of the results may overwrite any one of the operands.
    operands, results = Call.read(description_of(op)).kernel.in_place
    dead = [index for index in operands if is_dead(op.operands[index])]
    aliases = []
    for result in results:
        operand = next((index for index in dead if op.operands[index].type == op.results[result].type), None)
        if operand is not None:
            dead.remove(operand)
            # XLA sees several results as a tuple, and a single one as it is.
            tuple_indices = [result] if len(op.results) > 1 else []
            aliases.append(stablehlo.OutputOperandAlias.get(tuple_indices, operand, []))
    return aliases
