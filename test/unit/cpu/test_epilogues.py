"""Checks which ops `conv-fuse-elementwise` fuses, and that the values equal those of the same module without it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from conv_checks import lower, whole_numbers

import hlopass
from benchmarks.programs.layer import Layer
from hlopass.passes.cpu_passes import conv_fuse_elementwise
from hlopass.passes.lib.cpu.elementwise import Opcode
from hlopass.passes.lib.cpu.kernels.depthwise.kernel import DepthwiseKernel
from hlopass.passes.lib.cpu.kernels.direct.kernel import DirectConvKernel
from hlopass.passes.lib.cpu.kernels.gemm.layer import GemmConvKernel
from hlopass.passes.lib.cpu.runtime.description import calls_of

LAYER = Layer(2, (18, 20), (3, 3), (16, 32))
# Each takes the convolution `y`, a bias `b` for each feature, a full-size residual `r`, and a scalar `s`.
EPILOGUES = [
    lambda y, b, r, s: jax.nn.relu(y + b),
    lambda y, b, r, s: jax.nn.relu6((y - b) * b + r),
    lambda y, b, r, s: jax.nn.leaky_relu(y, 0.25),
    lambda y, b, r, s: jnp.clip(-y, -3, s) / 4,
    lambda y, b, r, s: jax.lax.clamp(-s, b - y, s * s),
    lambda y, b, r, s: jnp.where((r >= 1) | (r != y), s, y * y),
    lambda y, b, r, s: jnp.minimum(r, y)[None] * r[:, :1, :1].max(-1, keepdims=True).max(2, keepdims=True),
    # With a transcendental function, a direct convolution applies its epilogue in a loop.
    lambda y, b, r, s: y * jnp.exp(y - y) + r * b,
]


@pytest.fixture(autouse=True)
def every_kernel_may_gain(monkeypatch, every_rewrite_pays):
    """Let even a kernel with long sums take an epilogue."""
    monkeypatch.setattr(conv_fuse_elementwise, "_MAX_SUM_TERMS", 10**6)


def checked_epilogues(fn, *args, form="generated"):
    """Assert that the pass changes no value of `fn`, and return the graph of each kernel's epilogue."""
    first = f'conv-select-form{{form="{form}"}}'
    before, lowered = (
        lower(fn, *args, kernels=True, passes=pipeline) for pipeline in (first, f"{first},conv-fuse-elementwise")
    )
    jax.tree.map(np.testing.assert_array_equal, lowered.compile()(*args), before.compile()(*args))
    calls = calls_of(lowered.compiler_ir(), DirectConvKernel, GemmConvKernel, DepthwiseKernel)
    return [kernel.epilogue.graph for _, kernel in calls if not kernel.epilogue.is_empty]


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.usefixtures("quick_compiles")
def test_epilogues_on_drawn_layers(dtype):
    rng = np.random.default_rng(len(dtype) + (dtype == "float64"))
    fused = 0
    for seed, epilogue in enumerate(EPILOGUES * 2):
        groups, features = [(1, (24, 40)), (1, (300, 16)), (21, (21, 21)), (10, (40, 40)), (1, (3, 7))][rng.integers(5)]
        stride = int(rng.integers(1, 3))
        size = tuple(rng.integers(17, 40, 2).tolist())
        is_transposed, is_first = (rng.random(2) < 0.35).tolist()
        layer = Layer(2, size, (3, 3), features, stride, groups, 1, is_transposed, dtype, is_first)
        with jax.enable_x64():
            shapes = [like.shape for like in layer.shapes()]
            bias_shape = (features[1], 1, 1) if is_first else (features[1],)
            x, kernel, r, b = whole_numbers(*shapes, bias_shape, dtype=dtype, seed=seed)
            x.flat[rng.integers(x.size)] = np.nan
            r.flat[rng.integers(r.size)] = np.nan

            def fn(x, kernel, *others, epilogue=epilogue, layer=layer):
                return epilogue(layer.forward(x, kernel), *others)

            channels_last_form = "along the groups" if groups > 1 else "along the output features"
            form = "along the outputs" if is_first else channels_last_form
            fused += len(checked_epilogues(fn, x, kernel, b, r, np.array(2, dtype), form=form))
    assert fused >= 8


@pytest.mark.parametrize(
    ("form", "layer"),
    [
        ("along the output features", Layer(1, (7, 13), (3, 3), (160, 21))),
        ("along the output features", Layer(2, (5, 7), (3, 3), (8, 12), stride=2, transposed=True)),
        ("along the groups", Layer(2, (9, 11), (3, 3), (21, 21), groups=21)),
    ],
)
def test_a_long_epilogue_meets_ragged_tiles_and_sums_in_several_blocks(form, layer):
    def fn(x, kernel, r, b):
        return EPILOGUES[-1](layer.forward(x, kernel), b, r, None)

    assert checked_epilogues(
        fn, *whole_numbers(*(like.shape for like in layer.shapes()), layer.features[1:]), form=form
    )


def test_a_bias_that_vmap_broadcasts_in_two_steps():
    def fn(x, kernel, b):
        y = LAYER.forward(x, kernel)
        return jax.nn.relu(y + jnp.broadcast_to(jnp.broadcast_to(b, (2, 1, 1, 32)), y.shape))

    assert checked_epilogues(fn, *whole_numbers(*(like.shape for like in LAYER.shapes()[:2]), (32,)))


@pytest.mark.parametrize("activation", [jax.nn.relu, jax.nn.relu6])
def test_a_training_step_stores_only_the_activations(activation):
    def loss(kernels, biases, x):
        for kernel, bias in zip(kernels, biases, strict=True):
            x = activation(Layer(2, (18, 20), (3, 3), (16, 16)).forward(x, kernel) + bias)
        return x.sum()

    kernels, biases, x = whole_numbers((3, 3, 3, 16, 16), (3, 16), (2, 18, 20, 16))
    kernels *= np.random.default_rng(0).random(kernels.shape) < 0.05
    found = checked_epilogues(jax.grad(loss, (0, 1)), list(kernels), list(biases), x, form="along the output features")
    # The first two layers apply their activations, and three kernels of the gradient apply their masks.
    clips_and_masks = [(Opcode.MAXIMUM in graph.opcodes, Opcode.SELECT in graph.opcodes) for graph in found]
    assert clips_and_masks == [(True, False)] * 2 + [(False, True)] * 3


@pytest.mark.slow
@pytest.mark.parametrize("bound", [-1, 0, 3, 6, 7])
@pytest.mark.parametrize("compare", [jnp.greater, jnp.less, jnp.greater_equal])
def test_only_a_comparison_that_clipping_preserves_uses_the_activation(compare, bound):
    def fn(x, kernel):
        return jax.nn.relu6(z := LAYER.forward(x, kernel) + 1), compare(z, bound)

    is_kept = {jnp.greater: 0 <= bound < 6, jnp.less: 0 < bound <= 6}.get(compare, False)
    assert len(checked_epilogues(fn, *whole_numbers(*(like.shape for like in LAYER.shapes()[:2])))) == is_kept


def exempt(y):
    """Apply an op that the user has asked to be left alone."""
    with hlopass.leave_alone():
        return y + 1


@jax.jit
def noisy(y):
    """Apply an op in a call that has a side effect."""
    jax.debug.callback(lambda: None)
    return y + 1


@pytest.mark.parametrize(
    "epilogue",
    [
        lambda y: (y, y + 1),
        lambda y: y - y.max((0, 1, 2)),
        lambda y: jnp.sign(y + 1),
        lambda y: y + jnp.arange(y.size, dtype="f").reshape(y.shape),
        lambda y: y + jnp.arange(64, dtype="f").reshape(2, 1, 1, 32),
        lambda y: (y + 1).astype(int),
        lambda y: y > 0,
        exempt,
        noisy,
    ],
)
def test_ops_that_cannot_be_an_epilogue_are_left_alone(epilogue):
    arguments = whole_numbers(*(like.shape for like in LAYER.shapes()[:2]))
    assert not checked_epilogues(lambda x, kernel: epilogue(LAYER.forward(x, kernel)), *arguments)
