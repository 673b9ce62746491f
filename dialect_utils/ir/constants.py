"""The elements of a value that is known while compiling."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import func, stablehlo
from numpy.typing import DTypeLike

from hlopass.dialect_utils.ir.call_graph import CallGraph, Calls
from hlopass.dialect_utils.ir.ops import ancestors

_MOST_ELEMENTS = 1 << 20
_MOST_STEPS = 64
_DTYPES: dict[str, DTypeLike] = {
    "f16": np.float16,
    "f32": np.float32,
    "f64": np.float64,
    "i1": np.bool_,
    **{f"i{bits}": np.dtype(f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"ui{bits}": np.dtype(f"uint{bits}") for bits in (8, 16, 32, 64)},
}


class _Unknown(Exception):
    pass


class Constants:
    """Follows constants through calls, loop invariants and the ops that JAX lays a kernel out with."""

    def __init__(self, calls: CallGraph) -> None:
        self._graph = calls
        self._steps = 0

    def of(self, value: ir.Value, calls: Calls = ()) -> np.ndarray | None:
        """The elements, or None. Floats that NumPy lacks come as float32."""
        self._steps = 0
        try:
            return self._evaluate(value, calls)
        except _Unknown:
            return None

    def uniform(self, value: ir.Value) -> float | None:
        """The number that `value` is known to hold everywhere."""
        while isinstance(value.owner, stablehlo.BroadcastInDimOp):
            value = value.owner.operand
        elements = self.of(value)
        return None if elements is None or (elements != elements.flat[0]).any() else elements.flat[0].item()

    def _evaluate(self, value: ir.Value, calls: Calls) -> np.ndarray:
        self._steps += 1
        kind = value.type
        if self._steps > _MOST_STEPS or not isinstance(kind, ir.RankedTensorType) or not kind.has_static_shape:
            raise _Unknown
        if not 0 < math.prod(kind.shape) <= _MOST_ELEMENTS:
            raise _Unknown
        if isinstance(value.owner, ir.Block):
            return self._argument(value, calls)
        op = value.owner
        callee = self._graph.functions.get(op.callee.value) if isinstance(op, func.CallOp) else None
        if callee is not None and not callee.is_external:
            returned = callee.entry_block.operations[len(callee.entry_block.operations) - 1]
            return self._evaluate(returned.operands[ir.OpResult(value).result_number], (*calls, op))
        return _apply(op, lambda: [self._evaluate(operand, calls) for operand in op.operands])

    def _argument(self, value: ir.Value, calls: Calls) -> np.ndarray:
        owner, number = value.owner.owner, ir.BlockArgument(value).arg_number
        if isinstance(owner, stablehlo.WhileOp):
            body = owner.body.blocks[0]
            if body.operations[len(body.operations) - 1].operands[number] == body.arguments[number]:
                return self._evaluate(owner.operands[number], calls)
        elif isinstance(owner, func.FuncOp):
            if calls:
                return self._evaluate(calls[-1].operands[number], calls[:-1])
            if owner.sym_visibility is not None and owner.sym_visibility.value == "private":
                passed = [self._evaluate(call.operands[number], ()) for call in self._graph.callers(owner)]
                if passed and all(np.array_equal(passed[0], other) for other in passed[1:]):
                    return passed[0]
        raise _Unknown


def constant_of(value: ir.Value) -> np.ndarray | None:
    """The elements of `value` if they are known while compiling, also through broadcasts, calls and loops. Or None."""
    if isinstance(op := value.owner, stablehlo.BroadcastInDimOp) and value.type.has_static_shape:
        # A broadcast of any size takes no memory.
        sources = [source] if (source := constant_of(op.operand)) is not None else []
        return _apply(op, lambda: sources) if sources else None
    holder = op.owner if isinstance(op, ir.Block) else op
    *_, module = ancestors(holder)
    return Constants(CallGraph(module)).of(value)


def _apply(op: ir.OpView, operands: Callable[[], list[np.ndarray]]) -> np.ndarray:
    if len(op.results) != 1:
        raise _Unknown
    shape, element_type = op.result.type.shape, op.result.type.element_type
    match op.operation.name.removeprefix("stablehlo."):
        case "constant":
            return _elements(op.value, shape, element_type)
        case "iota":
            return _convert(np.indices(shape)[op.iota_dimension.value], element_type)
        case "convert":
            return _convert(operands()[0], element_type)
        case "reshape" | "sdy.sharding_constraint":
            return operands()[0].reshape(shape)
        case "transpose":
            return operands()[0].transpose(list(op.permutation))
        case "reverse":
            return np.flip(operands()[0], tuple(op.dimensions))
        case "concatenate":
            return np.concatenate(operands(), op.dimension.value)
        case "broadcast_in_dim":
            axes = list(op.broadcast_dimensions)
            x = operands()[0].transpose(np.argsort(axes))
            return np.broadcast_to(np.expand_dims(x, tuple(a for a in range(len(shape)) if a not in axes)), shape)
        case "add" if isinstance(element_type, ir.IntegerType):
            return np.add(*operands())
        case "compare" if stablehlo.ComparisonDirectionAttr(op.comparison_direction).value == "EQ":
            if isinstance(op.lhs.type.element_type, ir.IntegerType):
                return np.equal(*operands())
    raise _Unknown


def _elements(attribute: ir.Attribute, shape: list[int], element_type: ir.Type) -> np.ndarray:
    if not isinstance(attribute, ir.DenseElementsAttr):
        raise _Unknown
    if attribute.is_splat and isinstance(element_type, ir.FloatType):
        return np.full(shape, attribute.get_splat_value().value, _DTYPES.get(str(element_type), np.float32))
    if str(element_type) not in _DTYPES or str(element_type) == "i1":
        raise _Unknown
    return np.array(attribute)


def _convert(x: np.ndarray, element_type: ir.Type) -> np.ndarray:
    """Only a conversion that changes no element is followed, so that no rule of rounding has to be copied."""
    if str(element_type) == "bf16" and np.isin(x, (0, 1)).all():
        return x.astype(np.float32)
    if str(element_type) not in _DTYPES:
        raise _Unknown
    with np.errstate(all="ignore"):
        converted = x.astype(_DTYPES[str(element_type)])
    if not np.array_equal(converted, x):
        raise _Unknown
    return converted
