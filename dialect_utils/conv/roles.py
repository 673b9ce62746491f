"""Describe a convolution op in terms of the layer that it comes from.

A layer that is trained lowers to three convolutions, whose *roles* are its output, its input gradient and its kernel
gradient. StableHLO does not record the role, so it is guessed. Only remarks and reports depend on the guess.
"""

from __future__ import annotations

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from hlopass.dialect_utils.ir.ops import jax_op_name

# `keep_role` stores the role in this attribute where it can no longer be told from the op.
_ROLE_ATTRIBUTE = "hlopass.role"


def role_of(op: stablehlo.ConvolutionOp) -> str:
    """Guess whether `op` computes its layer's "output", "input gradient" or "kernel gradient".

    For an input gradient, JAX reverses the kernel and swaps its input and output features. For a kernel gradient, it
    swaps the batch and the features.
    """
    if _ROLE_ATTRIBUTE in op.attributes:
        return op.attributes[_ROLE_ATTRIBUTE].value
    numbers = stablehlo.ConvDimensionNumbers(op.dimension_numbers)
    has_reversed_kernel = isinstance(op.rhs.owner, stablehlo.ReverseOp)
    # JAX names the ops of a backward pass after the transformation. The ops of a called function lack that name, so
    # the layout is a second clue.
    is_in_backward_pass = "transpose(" in jax_op_name(op.location)
    # A layer usually has its batch first. Its kernel gradient sums over that axis, and so calls it the input features.
    has_swapped_batch = numbers.input_feature_dimension == 0 and numbers.output_batch_dimension != 0
    if has_swapped_batch or (is_in_backward_pass and not has_reversed_kernel):
        return "kernel gradient"
    # These are the (input, output) feature axes of the usual kernel layouts, HWIO and OIHW.
    usual_feature_axes = {(op.rhs.type.rank - 2, op.rhs.type.rank - 1), (1, 0)}
    swapped_axes = (numbers.kernel_output_feature_dimension, numbers.kernel_input_feature_dimension)
    has_swapped_features = swapped_axes in usual_feature_axes
    return "input gradient" if has_reversed_kernel and (is_in_backward_pass or has_swapped_features) else "output"


def keep_role(op: stablehlo.ConvolutionOp, successor: stablehlo.ConvolutionOp) -> None:
    """Make `successor`, which replaces `op`, report the same role.

    It may have another layout or no longer follow a reverse, in which case the role is stored on it.
    """
    role = role_of(op)
    if role_of(successor) != role:
        successor.attributes[_ROLE_ATTRIBUTE] = ir.StringAttr.get(role)


def describe_convolution(op: stablehlo.ConvolutionOp) -> str:
    """Describe `op` in the terms of the layer that the user wrote, such as `input gradient, stride 2, 8 groups`."""
    role = role_of(op)
    # Each gradient swaps the layer's stride with one of its two dilations, so swap them back.
    stride = op.window_strides
    upsampling = op.lhs_dilation
    dilation = op.rhs_dilation
    if role == "input gradient":
        stride, upsampling = upsampling, stride
    elif role == "kernel gradient":
        stride, dilation = dilation, stride

    phrases = [role]
    for name, attribute in (("stride", stride), ("upsampling", upsampling), ("dilation", dilation)):
        factors = list(attribute or ())
        if max(factors, default=1) > 1:
            # Equal factors are shown once: "stride 2", but "stride 2x1".
            shown = factors if len(set(factors)) > 1 else factors[:1]
            phrases.append(f"{name} {'x'.join(map(str, shown))}")
    groups = op.feature_group_count.value * op.batch_group_count.value
    if groups > 1:
        phrases.append(f"{groups} groups")
    return ", ".join(phrases)
