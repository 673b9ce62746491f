"""Finding, inspecting and replacing ops."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Iterable, Iterator

from jax.extend.mlir import ir

from hlopass._jax_private import rewrite

# `hlopass.leave_alone()` marks ops through JAX's XLA metadata, which lowers to this attribute.
FRONTEND_ATTRIBUTES = "mhlo.frontend_attributes"
LEAVE_ALONE = "hlopass_leave_alone"
# Names, without `stablehlo.`.
ELEMENTWISE = {
    *("abs", "add", "and", "atan2", "cbrt", "ceil", "clamp", "compare", "complex", "convert", "cosine", "divide"),
    *("exponential", "exponential_minus_one", "floor", "imag", "is_finite", "log", "log_plus_one", "logistic"),
    *("maximum", "minimum", "multiply", "negate", "not", "or", "power", "real", "reduce_precision", "remainder"),
    *("round_nearest_afz", "round_nearest_even", "rsqrt", "select", "shift_left", "shift_right_arithmetic"),
    *("shift_right_logical", "sign", "sine", "sqrt", "subtract", "tan", "tanh", "xor", "chlo.square"),
}


def find_ops(root: ir.Module | ir.OpView, *kinds: type[ir.OpView]) -> list[ir.OpView]:
    """The ops of the given classes in `root`, in program order, an op's regions before the op itself.

    The result is a list, so the caller may rewrite the ops while it goes through them.
    """
    return find_named(root, {kind.OPERATION_NAME for kind in kinds})


def find_named(root: ir.Module | ir.OpView, names: Collection[str]) -> list[ir.OpView]:
    """`find_ops`, by names such as `stablehlo.add`."""
    found = []

    def note(op: ir.OpView, rewriter: object) -> bool:
        found.append(op.operation.opview)
        return True  # The bindings' way to say "no match".

    # Unlike a walk, patterns that never match call into Python for no other op, and so take a thirtieth of the time.
    # A walk alone would add more than 5% to the lowering of a large module.
    patterns = rewrite.RewritePatternSet(root.context)
    for name in names:
        patterns.add(name, note)
    rewrite.walk_and_apply_patterns(root.operation, patterns.freeze())
    return found + [root.operation.opview] * (root.operation.name in names)


def ops_present(module: ir.Module, names: Collection[str]) -> set[str]:
    return {op.operation.name for op in find_named(module, names)}


def is_op(owner: ir.OpView | ir.Block, *kinds: type[ir.OpView]) -> bool:
    """`isinstance`, by the op's name. Some classes of jaxlib, such as `DotGeneralOp` in 0.12.2, only build ops."""
    return not isinstance(owner, ir.Block) and any(owner.operation.name == kind.OPERATION_NAME for kind in kinds)


def short_name(op: ir.OpView) -> str:
    return str(op.operation.name).removeprefix("stablehlo.")


def replace_op(op: ir.OpView, *values: ir.Value) -> None:
    """Erases `op` and hands its users one value for each of its results."""
    for result, value in zip(op.results, values, strict=True):
        result.replace_all_uses_with(value)
    op.erase()


def ancestors(op: ir.OpView) -> Iterator[ir.OpView]:
    """The ops that hold `op`, innermost first."""
    parent = op.operation.parent
    while parent is not None:
        yield parent.opview
        parent = parent.parent


def in_order(ops: Iterable[ir.OpView]) -> list[ir.OpView]:
    """Of ops in one block."""

    def compare(one: ir.OpView, other: ir.OpView) -> int:
        return -1 if one.operation.is_before_in_block(other.operation) else 1

    return sorted(ops, key=functools.cmp_to_key(compare))


def ops_between(
    result: ir.Value,
    operands: Collection[ir.Value],
    regions: Callable[[ir.OpView], Iterable[ir.Region]] = lambda op: op.regions,
) -> list[ir.OpView]:
    """The ops that compute `result` from `operands`, with those that the given `regions` of each return."""
    found: dict[ir.OpView, None] = {}
    pending = [result]
    while pending:
        value = pending.pop()
        if value not in operands and not isinstance(value.owner, ir.Block) and value.owner not in found:
            found[op := value.owner] = None
            pending += op.operands
            pending += (value for region in regions(op) for value in returned(region.blocks[0]))
    return list(found)


def flood(starts: Iterable[ir.Value], enter: Callable[[ir.OpView], Iterable[ir.Value]]) -> None:
    """Enters each op that makes or reads a value, once. `enter` gives the values from which to go on."""
    pending, seen = list(starts), set[ir.OpView]()
    while pending:
        value = pending.pop()
        for op in (value.owner, *(use.owner for use in value.uses)):
            if not isinstance(op, ir.Block) and op not in seen:
                seen.add(op)
                pending += enter(op)


def returned(block: ir.Block) -> list[ir.Value]:
    return list(block.operations[len(block.operations) - 1].operands)


def copy_frontend_attributes(op: ir.OpView, result: ir.Value, operands: Collection[ir.Value]) -> None:
    """Gives the user's XLA metadata on `op` to the ops that replace it, as JAX would have."""
    if FRONTEND_ATTRIBUTES in op.attributes:
        for new in ops_between(result, operands):
            new.attributes[FRONTEND_ATTRIBUTES] = op.attributes[FRONTEND_ATTRIBUTES]


def has_static_shape(value: ir.Value) -> bool:
    return isinstance(value.type, ir.RankedTensorType) and value.type.has_static_shape


def is_numeric(value: ir.Value) -> bool:
    """Whether it is a tensor of numbers, with a static shape."""
    numbers = ir.FloatType | ir.IntegerType | ir.ComplexType
    return has_static_shape(value) and isinstance(value.type.element_type, numbers)


def is_unused(op: ir.OpView) -> bool:
    return not any(True for result in op.results for _ in result.uses)


def only_user(value: ir.Value) -> ir.OpView | None:
    """The op that reads it, if it has just one use."""
    uses = list(value.uses)
    return uses[0].owner if len(uses) == 1 else None


def is_opted_out(op: ir.OpView) -> bool:
    """Whether `op` was traced inside `hlopass.leave_alone()`."""
    attributes = op.attributes
    return FRONTEND_ATTRIBUTES in attributes and LEAVE_ALONE in ir.DictAttr(attributes[FRONTEND_ATTRIBUTES])


def name_of(location: ir.Location) -> str:
    """The name that JAX gave an op, such as `jit(step)/transpose(jvp(Net))/Conv_0/conv_general_dilated`."""
    name = ""
    while location.typeid == ir.NameLoc.static_typeid and (not name or name.endswith(":")):
        name, location = ir.NameLoc(location).name_str, ir.NameLoc(location).child_loc
    return name


def is_plain(op: ir.OpView) -> bool:
    """Whether its shapes are static, and nothing would be lost with it: no sharding, and no wish to be left alone."""
    static = all(map(has_static_shape, (*list(op.operands)[:1], *op.results)))
    return static and not is_opted_out(op) and not any(name.endswith(".sharding") for name in op.attributes)


def reducer(op: ir.OpView, region: int = 0) -> str | None:
    """The name of the one op that the region of `op` applies to its two arguments, such as `stablehlo.add`."""
    block = op.regions[region].blocks[0]
    *ops, terminator = block.operations
    if len(ops) != 1 or len(block.arguments) != 2 or list(terminator.operands) != list(ops[0].results):
        return None
    return str(ops[0].operation.name) if set(ops[0].operands) == set(block.arguments) else None


def retype_reducer(op: ir.OpView, element_type: ir.Type) -> None:
    """Makes a region that `reducer` recognises work on `element_type`."""
    block = op.regions[0].blocks[0]
    for value in (*block.arguments, *block.operations[0].results):
        value.set_type(ir.RankedTensorType.get([], element_type))
