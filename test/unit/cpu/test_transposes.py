"""The transpose kernel gives NumPy's values, and `transpose-generate-kernel` gives stock JAX's."""

import jax
import numpy as np
import pytest
from conv_checks import lower, whole_numbers
from guarded import GuardedRunner

from hlopass.passes.lib.cpu.kernels.transpose import MIN_AXIS, TransposeKernel, merge_axes
from hlopass.passes.lib.cpu.runtime.description import calls_of


@pytest.mark.parametrize("bits", [128, 256])
def test_drawn_transposes(bits):
    rng = np.random.default_rng(bits)
    tested = 0
    while tested < 8:
        x = rng.random(rng.choice([1, 2, 3, 9, 20, 71], rng.integers(2, 5)), np.float32)
        axes = rng.permutation(x.ndim).tolist()
        shape, permutation = merge_axes(x.shape, axes)
        if len(shape) > 1 and permutation[-1] != len(shape) - 1 and min(shape[-1], shape[permutation[-1]]) >= MIN_AXIS:
            found = GuardedRunner(TransposeKernel("f32", bits, shape, permutation))(x)
            np.testing.assert_array_equal(found, x.transpose(axes).ravel())
            tested += 1


@pytest.mark.usefixtures("every_rewrite_pays")
@pytest.mark.parametrize(("window", "dtype", "kernels"), [(3, "float32", 1), (3, "bfloat16", 0), (2, "float32", 0)])
def test_the_weights_of_a_step_in_oihw(window, dtype, kernels):
    """The weights come transposed, with 9 or 4 taps innermost. Only 9 fill a vector."""

    def layer(x, weights):
        numbers = "NHWC", "HWIO", "NHWC"
        return jax.lax.conv_general_dilated(x, weights.transpose(2, 3, 1, 0), (1, 1), "SAME", None, None, numbers)

    arguments = whole_numbers((2, 9, 8, 40), (48, 40, window, window), dtype=dtype)
    passes = 'conv-select-form{form="implicit GEMM"},transpose-generate-kernel'
    lowered = lower(layer, *arguments, kernels=True, passes=passes)
    np.testing.assert_array_equal(np.float32(lowered.compile()(*arguments)), np.float32(layer(*arguments)))
    assert len(calls_of(lowered.compiler_ir(), TransposeKernel)) == kernels
