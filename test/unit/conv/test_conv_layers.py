"""Checks `conv-select-form` against stock JAX on the kinds of layer that it is for, at sizes where it acts."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from conv_checks import convolutions, highest_rank, lower, rewrites, rewritten, whole_numbers
from jax import lax
from jax.experimental.xla_metadata import set_xla_metadata
from jax.extend.mlir.dialects import stablehlo
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import hlopass
from benchmarks.programs.layer import GPU_LAYERS_4D, Layer
from hlopass.dialect_utils import find_ops

LAYERS = {
    "depthwise": Layer(2, (20, 18), (5, 5), (32, 32), groups=32),
    "strided depthwise": Layer(2, (24, 22), (3, 3), (32, 32), stride=2, groups=32),
    "depthwise 1-D": Layer(2, (200,), (17,), (32, 32), groups=32),
    "grouped": Layer(2, (14, 12), (3, 3), (32, 64), groups=8),
    "transposed": Layer(2, (12, 10), (4, 4), (16, 8), stride=2, transposed=True),
    "audio decoder": Layer(2, (100,), (16,), (16, 8), stride=8, transposed=True, channels_first=True),
    "3-D": Layer(1, (12, 10, 14), (3, 3, 3), (8, 16)),
    "3-D stem": Layer(1, (20, 18, 16), (3, 3, 3), (1, 8), channels_first=True),
    "3-D transposed": Layer(1, (6, 5, 7), (2, 2, 2), (16, 8), stride=2, transposed=True),
    "one-channel filter": Layer(1, (90, 100), (9, 9), (1, 1)),
    "long filter": Layer(1, (5000,), (301,), (1, 1), padded=False),
    "4-D": Layer(2, (5, 6, 7, 8), (3, 3, 3, 3), (4, 6)),
}


def assert_same(fn, *args, **options):
    """Assert that the passes change `fn`, and that its results equal stock JAX's exactly."""
    jax.tree.map(np.testing.assert_array_equal, rewritten(fn, *args, **options), jax.jit(fn)(*args))


def arguments(layer):
    """Return an input, a kernel and a cotangent for the layer's step."""
    return whole_numbers(*(like.shape for like in layer.shapes()))


with_and_without_kernels = pytest.mark.parametrize("kernels", [False, True], ids=["portable", "native"])


@pytest.mark.slow
@with_and_without_kernels
@pytest.mark.parametrize("name", LAYERS)
def test_a_step_equals_stock(name, kernels):
    assert_same(LAYERS[name].step, *arguments(LAYERS[name]), kernels=kernels)


@pytest.mark.slow
@pytest.mark.parametrize(
    "axes", [(0, 0, 0), (None, 0, 0), (0, None, 0)], ids=["own kernels", "ensemble", "per example"]
)
@with_and_without_kernels
def test_what_vmap_makes(axes, kernels):
    layer = Layer(2, (20, 18), (3, 3), (3, 2))
    shapes = [(6,) * (axis is not None) + like.shape for axis, like in zip(axes, layer.shapes(), strict=True)]
    assert_same(jax.vmap(layer.step, axes), *whole_numbers(*shapes), kernels=kernels)


@pytest.mark.parametrize("loop", ["scan", "while"])
@with_and_without_kernels
def test_a_channels_first_layer_in_a_loop(loop, kernels):
    layer = Layer(2, (16, 14), (3, 3), (16, 16), channels_first=True)
    x, kernel, _ = arguments(layer)

    def advance(h):
        return jnp.sign(jax.jit(layer.forward)(h, kernel))

    def fn(x):
        if loop == "scan":
            return lax.scan(lambda h, _: (advance(h), None), x, length=3)[0]
        return lax.while_loop(lambda state: state[0] < 3, lambda state: (state[0] + 1, advance(state[1])), (0, x))

    assert not rewrites(layer.forward, x, kernel)
    assert_same(fn, x, kernels=kernels)


@pytest.mark.parametrize("dtype", ["float32", "float64", "complex64", "bfloat16", "int8"])
def test_a_dense_2d_layer_is_left_alone(dtype):
    layer = Layer(8, (28, 28), (3, 3), (64, 64), dtype=dtype)
    with jax.enable_x64():
        fn, shapes = (layer.forward, layer.shapes()[:2]) if dtype == "int8" else (layer.step, layer.shapes())
        assert lower(fn, *shapes).as_text() == jax.jit(fn).lower(*shapes).as_text()


@pytest.mark.slow
@pytest.mark.parametrize("mapped", [False, True])
@with_and_without_kernels
def test_an_interior_pad_and_its_gradient_are_planned_with_the_convolution(mapped, kernels):
    def upsample(x, kernel):
        x = lax.pad(x, 0.0, [(0, 0, 0), (2, 1, 2), (1, 2, 3)])
        return lax.conv(x[None], kernel, (1, 1), "SAME")[0]

    def step(x, kernel):
        fn = jax.vmap(upsample, (0, None)) if mapped else lambda x, kernel: upsample(x[0], kernel)
        y, gradients = jax.vjp(fn, x, kernel)
        return y, *gradients(jnp.sign(y))

    x, kernel = whole_numbers((2, 24, 12, 10), (16, 24, 4, 5))
    assert len(rewrites(step, x, kernel)) == 3
    assert_same(step, x, kernel, kernels=kernels)


def test_a_pad_of_another_value_is_not_taken_for_holes():
    def fn(x, kernel):
        return lax.conv(lax.pad(x, 1.0, [(0, 0, 0)] * 2 + [(1, 1, 1)] * 3), kernel, (1, 1, 1), "VALID")

    assert_same(fn, *whole_numbers((1, 8, 6, 7, 8), (8, 8, 3, 3, 3)))


@pytest.mark.parametrize("where", ["closed over", "through a call", "in a loop"])
def test_the_zeros_of_a_constant_kernel_are_skipped(where):
    stencil = np.array([[0, 1, 0], [2, -4, 3], [0, 5, 0]], np.float32)

    def apply(x):
        if where == "closed over":
            return lax.conv(x[None, None], stencil[None, None], (1, 1), "SAME")[0, 0]
        return jax.scipy.signal.convolve2d(x, stencil, "same")

    fn = apply if where != "in a loop" else lambda x: lax.scan(lambda h, _: (apply(h), None), x, length=2)[0]
    (x,) = whole_numbers((120, 130))
    assert lower(fn, x).as_text().count("stablehlo.multiply") == 5
    assert_same(fn, x)


def test_a_kernel_that_differs_between_calls_is_not_constant():
    convolve = jax.jit(lambda x, kernel: lax.conv(x, kernel, (1, 1), "SAME"))
    kernels = np.eye(9, dtype=np.float32)[[0, 5]].reshape(2, 1, 1, 3, 3)
    assert_same(lambda x: convolve(x, kernels[0]) + 2 * convolve(x, kernels[1]), *whole_numbers((1, 1, 120, 130)))


@pytest.mark.parametrize("numbers", [None, ("NHWC", "HWIO", "NHWC")])
def test_patch_extraction_is_only_slices(numbers):
    def patches(x):
        return lax.conv_general_dilated_patches(x, (3, 2), (2, 1), "SAME", dimension_numbers=numbers)

    (x,) = whole_numbers((4, 20, 22, 24))
    text = lower(patches, x).as_text()
    assert not any(op in text for op in ("convolution", "dot_general")) and "slices" in rewrites(patches, x)[0]
    assert_same(lambda x: jax.vjp(patches, x)[1](patches(x)), x)


def test_a_one_hot_kernel_in_any_order_is_only_slices():
    def fn(x):
        kernel = jnp.concatenate([jnp.flip(jnp.eye(18), 0), jnp.eye(1, 18, 7)])
        return lax.conv(x, kernel.reshape(19, 2, 3, 3), (1, 1), "SAME")

    (x,) = whole_numbers((4, 2, 60, 50))
    assert "slices" in rewrites(fn, x)[0]
    assert_same(fn, x)


def test_an_fft_needs_fast_math_and_explain_points_to_it():
    x, kernel = whole_numbers((20_000,), (8000,))
    assert "stablehlo.fft" not in lower(jnp.convolve, x, kernel).as_text()
    assert "fast_math=True" in str(hlopass.explain(jnp.convolve, x, kernel, kernels=False))
    assert "stablehlo.fft" in lower(jnp.convolve, x, kernel, fast_math=True).as_text()
    np.testing.assert_allclose(rewritten(jnp.convolve, x, kernel, fast_math=True), np.convolve(x, kernel), atol=1e-2)


@pytest.mark.parametrize("name", GPU_LAYERS_4D)
def test_full_size_4d_layers_are_lowered_for_cudnn(name):
    layer = GPU_LAYERS_4D[name]
    module = lower(layer.step, *layer.shapes(), platform="cuda").compiler_ir()
    assert convolutions(module) and highest_rank(module) <= 3
    assert not any("memory limit" in message for message in rewrites(layer.step, *layer.shapes(), platform="cuda"))


@pytest.mark.parametrize("name", ["depthwise", "4-D"])
def test_nothing_is_rewritten_for_tpu(name):
    assert not rewrites(LAYERS[name].step, *LAYERS[name].shapes(), platform="tpu")


def test_the_result_of_one_rewritten_op_is_the_kernel_of_the_next():
    layer = LAYERS["3-D stem"]
    assert_same(lambda x, kernel, _: layer.step(x, kernel, layer.forward(x, jnp.flip(kernel))), *arguments(layer))


def test_the_users_xla_metadata_is_kept():
    def fn(x, kernel):
        with set_xla_metadata(tag="mine"):
            return LAYERS["3-D"].forward(x, kernel)

    args = arguments(LAYERS["3-D"])[:2]
    products = find_ops(lower(fn, *args).compiler_ir(), stablehlo.ConvolutionOp, stablehlo.DotGeneralOp)
    assert products and all("mine" in str(op.attributes["mhlo.frontend_attributes"]) for op in products)
    assert_same(fn, *args)


@pytest.mark.slow
@pytest.mark.parametrize("spec", [P("n", "s"), P(None, None, "s", None, "n")], ids=["batch and space", "space"])
def test_a_4d_layer_that_stays_sharded_is_not_gathered(spec):
    layer, mesh = Layer(2, (8, 8, 4, 6), (3,) * 4, (3, 5)), Mesh(np.reshape(jax.devices(), (2, 4)), ("n", "s"))
    whole = arguments(layer)
    shardings = tuple(NamedSharding(mesh, each) for each in (spec, P(), spec))
    with hlopass.enable(strict=True, skip=["conv-partition-parallel-dims"]):
        step = jax.jit(layer.step, in_shardings=shardings, out_shardings=(shardings[0], *shardings[:2]))
        lowered = step.trace(*whole).lower(lowering_platforms=("cuda",))
    compiled = lowered.compile()
    assert highest_rank(lowered.compiler_ir()) <= 3
    assert "collective-permute" in compiled.as_text() and "all-gather" not in compiled.as_text()
    jax.tree.map(np.testing.assert_array_equal, compiled(*whole), layer.step(*whole))


def test_the_kernel_gradient_of_a_large_dense_layer_is_rewritten():
    layer = Layer(64, (28, 28), (3, 3), (64, 64))
    (message,) = rewrites(layer.step, *layer.shapes())
    assert "matmul" in message
