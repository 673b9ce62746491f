"""Find, inspect and replace ops. Nearly every pass uses these helpers. None of them follows a call (see `calls.py`).

In MLIR's bindings, the `owner` of a value is the op that defines it, or an `ir.Block` if the value is a block argument.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator

from jax.extend.mlir import ir

from hlopass._jax_private import rewrite

# JAX lowers the user's XLA metadata (`set_xla_metadata`) to a dictionary in this attribute.
FRONTEND_ATTRIBUTES = "mhlo.frontend_attributes"
# `hlopass.leave_alone()` marks ops with this key in that dictionary.
LEAVE_ALONE = "hlopass_leave_alone"
# The ops that passes treat as elementwise, named as `short_name` names them. A few, such as `popcnt`, are not listed.
ELEMENTWISE = {
    *("abs", "add", "and", "atan2", "cbrt", "ceil", "clamp", "compare", "complex", "convert", "cosine", "divide"),
    *("exponential", "exponential_minus_one", "floor", "imag", "is_finite", "log", "log_plus_one", "logistic"),
    *("maximum", "minimum", "multiply", "negate", "not", "or", "power", "real", "reduce_precision", "remainder"),
    *("round_nearest_afz", "round_nearest_even", "rsqrt", "select", "shift_left", "shift_right_arithmetic"),
    *("shift_right_logical", "sign", "sine", "sqrt", "subtract", "tan", "tanh", "xor", "chlo.square"),
}

# An op of any other dialect is assumed to have side effects.
_KNOWN_DIALECTS = {"stablehlo", "chlo", "mhlo", "sdy", "func"}
# The ops of the known dialects that always have side effects, named without their dialect.
_EFFECTFUL_OPS = {
    "after_all",
    "create_token",
    "infeed",
    "outfeed",
    "recv",
    "send",
    "rng",
    "xla.rng_get_and_update_state",
}


# Finding ops.


def find_ops(root: ir.Module | ir.OpView, *kinds: type[ir.OpView]) -> list[ir.OpView]:
    """Return the ops of the given classes in `root`, at any depth, as in `find_ops(module, stablehlo.AddOp)`.

    They come in program order, with the ops in an op's regions before the op itself. The result is a list, so the
    caller may rewrite the ops while it goes through them.
    """
    return find_ops_by_name(root, {kind.OPERATION_NAME for kind in kinds})


def find_ops_by_name(root: ir.Module | ir.OpView, names: Collection[str]) -> list[ir.OpView]:
    """Return the ops in `root` that have one of the full `names`, such as `stablehlo.add`, in `find_ops`' order."""
    found = []

    def collect(op: ir.OpView, rewriter: object) -> bool:
        found.append(op.operation.opview)
        return True  # This is the bindings' way to say "no match".

    # A walk calls into Python for every op, which alone would add more than 5% to the lowering of a large module.
    # Rewrite patterns that never match call into Python only for the named ops, and take a thirtieth of the time.
    patterns = rewrite.RewritePatternSet(root.context)
    for name in names:
        patterns.add(name, collect)
    rewrite.walk_and_apply_patterns(root.operation, patterns.freeze())
    # The driver does not visit the root itself.
    if root.operation.name in names:
        found.append(root.operation.opview)
    return found


def ops_present(module: ir.Module, names: Collection[str]) -> set[str]:
    """Return those of the op `names` that occur in the module."""
    return {op.operation.name for op in find_ops_by_name(module, names)}


def nested_ops(root: ir.OpView) -> list[ir.OpView]:
    """Return `root` and all the ops inside it, in post-order: an op follows those in its regions, so `root` is last."""
    found = []

    def visit(op: ir.Operation) -> ir.WalkResult:
        found.append(op.opview)
        return ir.WalkResult.ADVANCE

    root.operation.walk(visit)
    return found


def ancestors(op: ir.OpView) -> Iterator[ir.OpView]:
    """Yield the ops that enclose `op`, from its parent outwards to the module."""
    parent = op.operation.parent
    while parent is not None:
        yield parent.opview
        parent = parent.parent


def ops_between(
    result: ir.Value,
    operands: Collection[ir.Value],
    regions: Callable[[ir.OpView], Iterable[ir.Region]] = lambda op: op.regions,
) -> list[ir.OpView]:
    """Return the ops that compute `result` from `operands`: its backward slice, which also stops at block arguments.

    `regions(op)` says which regions of an op to enter, and by default all are entered. The slice goes on from the
    values that such a region returns. The op that defines `result` comes first, and the rest are in no useful order.
    """
    found: dict[ir.OpView, None] = {}
    pending = [result]
    while pending:
        value = pending.pop()
        op = value.owner
        if value in operands or isinstance(op, ir.Block) or op in found:
            continue
        found[op] = None
        pending += op.operands
        for region in regions(op):
            pending += terminator_operands(region.blocks[0])
    return list(found)


def flood_fill(starts: Iterable[ir.Value], enter: Callable[[ir.OpView], Iterable[ir.Value]]) -> None:
    """Explore the dataflow graph from the values `starts`, towards both producers and users.

    `enter` is called once for each op that defines or uses a value that was found. It returns the values from which
    the search goes on, so it returns none for an op at the border of the subgraph that the caller is collecting.
    """
    pending = list(starts)
    seen: set[ir.OpView] = set()
    while pending:
        value = pending.pop()
        for op in (value.owner, *(use.owner for use in value.uses)):
            if not isinstance(op, ir.Block) and op not in seen:
                seen.add(op)
                pending += enter(op)


# Inspecting ops and values.


def is_op(owner: ir.OpView | ir.Block, *kinds: type[ir.OpView]) -> bool:
    """Return whether `owner` is an op of one of the classes. A block is none.

    This compares names, because `isinstance` is not reliable: some classes of jaxlib, such as `DotGeneralOp` in 0.12.2,
    only build ops, and the ops that are found in a module are not instances of them.
    """
    return not isinstance(owner, ir.Block) and any(owner.operation.name == kind.OPERATION_NAME for kind in kinds)


def short_name(op: ir.OpView) -> str:
    """Return the op's name without `stablehlo.`, such as `add`. Other dialects keep their prefix: `chlo.square`."""
    return str(op.operation.name).removeprefix("stablehlo.")


def jax_op_name(location: ir.Location) -> str:
    """Return the name that JAX put in an op's location, or "" if there is none.

    An example is `jit(step)/transpose(jvp(Net))/Conv_0/conv_general_dilated`. JAX may wrap that in another name that
    gives only the primitive and ends in a colon, which is skipped.
    """
    name = ""
    while location.typeid == ir.NameLoc.static_typeid and (not name or name.endswith(":")):
        named = ir.NameLoc(location)
        name = named.name_str
        location = named.child_loc
    return name


def terminator_operands(block: ir.Block) -> list[ir.Value]:
    """Return the values that a block returns."""
    return list(block.operations[len(block.operations) - 1].operands)


def operands_and_captures(op: ir.OpView) -> list[ir.Value]:
    """Return all the values that `op` depends on: its operands, and those from outside it that its regions use."""
    if not len(op.regions):
        return list(op.operands)
    inside = nested_ops(op)
    defined = {result for inner in inside for result in inner.results}
    defined.update(arg for inner in inside for region in inner.regions for block in region for arg in block.arguments)
    return list(dict.fromkeys(value for inner in inside for value in inner.operands if value not in defined))


def has_static_shape(value: ir.Value) -> bool:
    """Return whether `value` is a tensor all of whose dimensions are known."""
    return isinstance(value.type, ir.RankedTensorType) and value.type.has_static_shape


def is_numeric(value: ir.Value) -> bool:
    """Return whether `value` is a statically shaped tensor of floats, complex numbers, integers or booleans."""
    numeric_types = ir.FloatType | ir.IntegerType | ir.ComplexType
    return has_static_shape(value) and isinstance(value.type.element_type, numeric_types)


def is_unused(op: ir.OpView) -> bool:
    """Return whether no result of `op` has a use. That is also true of an op with no results."""
    return not any(True for result in op.results for _ in result.uses)


def only_user(value: ir.Value) -> ir.OpView | None:
    """Return the op that uses `value` if there is exactly one use, or else None. In `x + x`, `x` has two uses."""
    uses = list(value.uses)
    return uses[0].owner if len(uses) == 1 else None


def has_effect(op: ir.OpView) -> bool:
    """Return whether `op` itself may have a side effect.

    The ops in its regions and in its callee are not looked at. To include them, ask about each of `walk_with_callees`.
    """
    dialect, _, name = op.operation.name.partition(".")
    if name == "custom_call":
        return "has_side_effect" in op.attributes and bool(ir.BoolAttr(op.attributes["has_side_effect"]))
    if name == "func":
        # A function that is only declared may do anything.
        return not len(op.regions[0].blocks)
    return dialect not in _KNOWN_DIALECTS or name in _EFFECTFUL_OPS


def is_opted_out(op: ir.OpView) -> bool:
    """Return whether `op` was traced inside `hlopass.leave_alone()`. A pass must not rewrite such an op."""
    attributes = op.attributes
    return FRONTEND_ATTRIBUTES in attributes and LEAVE_ALONE in ir.DictAttr(attributes[FRONTEND_ATTRIBUTES])


def is_safe_to_replace(op: ir.OpView) -> bool:
    """Return whether a rewrite may replace `op`, or merge it into another op, without losing anything.

    The op must have no sharding attribute and must not be opted out. Its first operand and its results must have
    static shapes.
    """
    is_static = all(map(has_static_shape, (*list(op.operands)[:1], *op.results)))
    return is_static and not is_opted_out(op) and not any(name.endswith(".sharding") for name in op.attributes)


def match_reducer(op: ir.OpView, region: int = 0) -> str | None:
    """Return the name of the binary op with which a reduction, a scatter or the like combines two elements.

    For a sum that is `stablehlo.add`. Return None unless the region of index `region` applies a single op to its two
    arguments, in either order, and returns the result.
    """
    block = op.regions[region].blocks[0]
    *ops, terminator = block.operations
    if len(ops) != 1 or len(block.arguments) != 2 or list(terminator.operands) != list(ops[0].results):
        return None
    return str(ops[0].operation.name) if set(ops[0].operands) == set(block.arguments) else None


# Changing ops.


def replace_op(op: ir.OpView, *values: ir.Value) -> None:
    """Make the users of `op` use `values` instead, one value for each of its results, and erase `op`."""
    for result, value in zip(op.results, values, strict=True):
        result.replace_all_uses_with(value)
    op.erase()


def retype_reducer(op: ir.OpView, element_type: ir.Type) -> None:
    """Make the first region of `op`, which `match_reducer` must recognise, work on scalars of `element_type`."""
    block = op.regions[0].blocks[0]
    for value in (*block.arguments, *block.operations[0].results):
        value.set_type(ir.RankedTensorType.get([], element_type))


def copy_frontend_attributes(op: ir.OpView, result: ir.Value, operands: Collection[ir.Value]) -> None:
    """Copy the user's XLA metadata from `op` to the ops that replace it, which compute `result` from `operands`.

    JAX would have put the metadata on each of these ops, had the user written them.
    """
    if FRONTEND_ATTRIBUTES in op.attributes:
        for new_op in ops_between(result, operands):
            new_op.attributes[FRONTEND_ATTRIBUTES] = op.attributes[FRONTEND_ATTRIBUTES]
