"""The elements of a value that is known while compiling."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo
from numpy.typing import DTypeLike

from hlopass.dialect_utils.ir.call_graph import CallGraph
from hlopass.dialect_utils.ir.cursor import Cursor
from hlopass.dialect_utils.ir.ops import ancestors, has_static_shape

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

    def __init__(self, graph: CallGraph) -> None:
        self.graph = graph
        self._steps = 0

    def of(self, value: ir.Value | Cursor) -> np.ndarray | None:
        """The elements, or None. Floats that NumPy lacks come as float32."""
        self._steps = 0
        try:
            return self._evaluate(value if isinstance(value, Cursor) else Cursor(self.graph, value))
        except _Unknown:
            return None

    def uniform(self, value: ir.Value | Cursor) -> float | None:
        """The number that `value` is known to hold everywhere. Zeros of two signs are two numbers."""
        cursor = value if isinstance(value, Cursor) else Cursor(self.graph, value)
        while isinstance(cursor.op, stablehlo.BroadcastInDimOp):
            cursor = cursor.at(cursor.op.operand)
        elements = self.of(cursor)
        return elements.flat[0].item() if elements is not None and _are_same(elements, elements.flat[0]) else None

    def _evaluate(self, cursor: Cursor) -> np.ndarray:
        kind = cursor.value.type
        if not has_static_shape(cursor.value) or not 0 < math.prod(kind.shape) <= _MOST_ELEMENTS:
            raise _Unknown
        found = [self._result(origin) for origin in cursor.origins(loops=True)]
        if not found or not all(_are_same(found[0], other) for other in found[1:]):
            raise _Unknown
        return found[0]

    def _result(self, cursor: Cursor) -> np.ndarray:
        self._steps += 1
        if self._steps > _MOST_STEPS or cursor.op is None:
            raise _Unknown
        return _apply(cursor.op, lambda: [self._evaluate(operand) for operand in cursor.operands])


def _are_same(first: np.ndarray, second: np.ndarray) -> bool:
    return bool(((first == second) & (np.signbit(first) == np.signbit(second))).all())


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
    shape, element_type = op.results[0].type.shape, op.results[0].type.element_type
    match op.operation.name.removeprefix("stablehlo."):
        case "constant" if not isinstance(element_type, ir.ComplexType):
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
    if str(element_type) == "bf16":
        wide = _convert(x, ir.F32Type.get(element_type.context))
        if not (wide.view(np.uint32) & 0xFFFF).any():
            return wide
    if str(element_type) not in _DTYPES:
        raise _Unknown
    with np.errstate(all="ignore"):
        converted = x.astype(_DTYPES[str(element_type)])
    if not np.array_equal(converted, x):
        raise _Unknown
    return converted
