"""A convolution op in the words of the layer that it belongs to."""

from __future__ import annotations

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from hlopass.dialect_utils.ir.ops import name_of

_ROLE = "hlopass.role"


def role_of(op: stablehlo.ConvolutionOp) -> str:
    """JAX reverses the kernel for an input gradient, and exchanges batch and features for a kernel gradient."""
    if _ROLE in op.attributes:
        return op.attributes[_ROLE].value
    numbers, is_reversed = (
        stablehlo.ConvDimensionNumbers(op.dimension_numbers),
        isinstance(op.rhs.owner, stablehlo.ReverseOp),
    )
    is_backwards = "transpose(" in name_of(op.location)
    # A called function's ops do not have the transformation in their names.
    if numbers.input_feature_dimension == 0 != numbers.output_batch_dimension or (is_backwards and not is_reversed):
        return "kernel gradient"
    usual = {(op.rhs.type.rank - 2, op.rhs.type.rank - 1), (1, 0)}
    is_turned = (numbers.kernel_output_feature_dimension, numbers.kernel_input_feature_dimension) in usual
    return "input gradient" if is_reversed and (is_backwards or is_turned) else "output"


def keep_role(op: stablehlo.ConvolutionOp, successor: stablehlo.ConvolutionOp) -> None:
    """For an op that does the work of `op`, but may have another layout, or not see the reverse before it."""
    if role_of(successor) != (role := role_of(op)):
        successor.attributes[_ROLE] = ir.StringAttr.get(role)


def describe(op: stablehlo.ConvolutionOp) -> str:
    """Such as `input gradient, stride 2, 8 groups`."""
    role = role_of(op)
    order = {"output": (0, 1, 2), "input gradient": (1, 0, 2), "kernel gradient": (2, 1, 0)}[role]
    steps = op.window_strides, op.lhs_dilation, op.rhs_dilation
    words = [role]
    for name, index in zip(("stride", "upsampling", "dilation"), order, strict=True):
        if (values := list(steps[index] or ())) and max(values) > 1:
            words.append(f"{name} {'x'.join(map(str, values if len(set(values)) > 1 else values[:1]))}")
    groups = op.feature_group_count.value * op.batch_group_count.value
    return ", ".join(words + [f"{groups} groups"] * (groups > 1))
