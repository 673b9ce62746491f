"""Checks the loops that `norm-generate-kernel` puts inside convolution kernels, as prologues and epilogues.

Programs on small integers must give exactly the values that they give without the pass.
"""

import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from conv_checks import lower, whole_numbers

from benchmarks.programs.layer import Layer
from hlopass.passes.lib.cpu.kernels.convolutions import RowKernel, conv_kernel_calls
from hlopass.passes.lib.cpu.kernels.direct.kernel import DirectConvKernel
from hlopass.passes.lib.cpu.kernels.loop_fusion import LoopFusionKernel
from hlopass.passes.lib.cpu.runtime.description import calls_of

pytestmark = pytest.mark.usefixtures("every_rewrite_pays", "quick_compiles")
DRAWS = int(os.environ.get("HLOPASS_DRAWS", 6))
FUSE = "conv-fuse-elementwise,norm-generate-kernel,kernel-prepare-calls"
# XLA may otherwise skip a rounding to bfloat16.
AS_WRITTEN = {"xla_allow_excess_precision": False}
POINTWISE = Layer(2, (12, 14), (1, 1), (48, 48))
DEPTHWISE = Layer(2, (12, 14), (3, 3), (48, 48), groups=48)


def checked_module(fn, *args, form="generated", later=FUSE):
    """Assert that the `later` passes change no value of `fn`, and return the module that they make."""
    first = f'conv-select-form{{form="{form}"}}'
    before, lowered = (lower(fn, *args, kernels=True, passes=passes) for passes in (first, f"{first},{later}"))
    results, expected = (jax.tree.leaves(each.compile(AS_WRITTEN)(*args)) for each in (lowered, before))
    for ours, stock in zip(results, expected, strict=True):
        assert ours.dtype == stock.dtype
        np.testing.assert_array_equal(np.float64(ours), np.float64(stock))
    return lowered.compiler_ir()


def count_hosted(module):
    """Return how many kernels have a prologue, and how many sums all epilogues have."""
    kernels = [kernel for _, kernel in conv_kernel_calls(module) if not isinstance(kernel, DirectConvKernel)]
    prologues = sum(not kernel.prologue.is_empty for kernel in kernels)
    return prologues, sum(kernel.epilogue.sums for kernel in kernels if isinstance(kernel, RowKernel))


def operands_of(layer, seed=0):
    """Return small integers for a layer's input and weights."""
    return whole_numbers(*(like.shape for like in layer.shapes()[:2]), dtype=layer.dtype, seed=seed)


def small(value):
    """Map integers to between -2 and 2, with no gradient, so that later sums stay exact."""
    return jax.lax.stop_gradient(value % 5 - 2)


def drawn_network(rng, x, weights, dtype):
    """Apply layers with stand-ins for norms, gates and residuals between them. Return the output and all the sums."""
    sums = []

    def statistic(value, axes):
        groups = value.astype("f").reshape(*value.shape[:-1], 4, -1)
        sums.append(groups.sum(axes, keepdims=True))
        return jnp.broadcast_to(small(sums[-1]), groups.shape).reshape(value.shape).astype(dtype)

    # These are the axes of a batch norm, of a squeeze, of a group norm and of a layer norm.
    all_axes = [(0, 1, 2), (0, 1, 2), (1, 2), (1, 2, 4), (3, 4)]
    values = [x]
    for _ in range(3):
        index = rng.integers(2)
        z = (POINTWISE, DEPTHWISE)[index].forward(values[-1], weights[index])
        if rng.random() < 0.3:
            z = z + values[rng.integers(len(values))]
        if rng.random() < 0.3:
            z = jnp.clip(z, -9, 9)
        axes = all_axes[rng.integers(len(all_axes))]
        values.append(jnp.clip((z - statistic(z, axes)) * statistic(jnp.abs(z), axes), -2, 2))
    return values[-1], sums


@pytest.mark.parametrize("dtype", ["float32", pytest.param("bfloat16", marks=pytest.mark.slow)])
def test_drawn_networks_and_their_gradients_keep_their_values(dtype):
    prologues = sums = 0
    for seed in range(DRAWS // (1 if dtype == "float32" else 3)):
        x, *weights = whole_numbers(
            *(like.shape for like in (*POINTWISE.shapes()[:2], DEPTHWISE.shapes()[1])), seed=seed
        )
        weights[0] *= np.random.default_rng(seed).random(weights[0].shape) < 0.1

        def step(x, weights, seed=seed):
            rng = np.random.default_rng(seed)
            y, back, sums = jax.vjp(lambda *args: drawn_network(rng, *args, dtype), x, weights, has_aux=True)
            return y, sums, back(y) if seed % 2 == 0 else None

        found = count_hosted(checked_module(step, *jax.tree.map(lambda array: array.astype(dtype), (x, weights))))
        prologues += found[0]
        sums += found[1]
    assert sums and bool(prologues) == (dtype == "float32")


def normalised(z):
    """Apply a stand-in for a batch norm and a ReLU."""
    return jax.nn.relu(z - small(z.sum((0, 1, 2))))


@pytest.mark.parametrize("layer", [POINTWISE, DEPTHWISE])
@pytest.mark.parametrize("form", ["generated", "vectors along"])
def test_a_norm_between_two_layers_needs_no_pass_of_its_own(layer, form):
    module = checked_module(
        lambda x, k: layer.forward(normalised(layer.forward(x, k)), k), *operands_of(layer), form=form
    )
    assert count_hosted(module) == (1, 1) and not calls_of(module, LoopFusionKernel)


def test_a_result_that_is_only_added_up_is_not_stored():
    module = checked_module(lambda x, k: jnp.abs(POINTWISE.forward(x, k)).sum((1, 2)), *operands_of(POINTWISE))
    ((call, _),) = conv_kernel_calls(module)
    assert [result.type.rank for result in call.results] == [3]


def test_sums_of_a_result_in_bfloat16_are_of_the_rounded_values():
    layer = Layer(2, (12, 14), (1, 1), (48, 48), dtype="bfloat16")
    x, k = operands_of(layer)
    module = checked_module(lambda x, k: ((y := layer.forward(x, k)), y.astype("f").sum((0, 1, 2))), abs(x) * 7, abs(k))
    assert count_hosted(module) == (0, 1)


def test_running_the_passes_twice_changes_nothing_more():
    def fn(x, k):
        return jnp.abs(POINTWISE.forward(normalised(POINTWISE.forward(x, k)), k)).sum((0, 1, 2))

    later = f"{FUSE},conv-fuse-padding,{FUSE}"
    assert count_hosted(checked_module(fn, *operands_of(POINTWISE), later=later)) == (1, 2)


def crossed(x, k):
    """Two loops each load the results of both layers, and no one loop can have all their sums."""
    y, z = (POINTWISE.forward(jnp.flip(x, axis), k) for axis in (1, 2))
    return [jnp.clip(y * z, -bound, bound).sum((0, 1, 2)) for bound in range(1, 10)]


def waits_for_a_stored_node(x, k):
    """The last sums load the layer's result, and a node that another loop computes from it."""
    y = POINTWISE.forward(x, k)
    stored = jnp.clip(y, -2, 2)
    return jnp.flip(stored), stored.sum(3), [(stored * jnp.clip(y, -bound, bound)).sum((0, 1, 2)) for bound in range(9)]


def padded(x, k):
    """The padding is zeros of the activation, and not the activation of zeros."""
    return jax.lax.conv_general_dilated(
        normalised(x), k, (1, 1), [(1, 0), (0, 2)], None, None, ("NHWC", "HWIO", "NHWC")
    )


def as_weights(x, k):
    """The activation is the second operand of the gradient of a layer's weights."""
    return jax.vjp(lambda k: POINTWISE.forward(x, k), k)[1](normalised(POINTWISE.forward(x, k)))


def also_returned(x, k):
    """The activation has another user than the layer."""
    return POINTWISE.forward(activation := normalised(POINTWISE.forward(x, k)), k), activation


@pytest.mark.parametrize("fn", [crossed, waits_for_a_stored_node, padded, as_weights, also_returned])
def test_near_misses_get_no_prologue_and_make_no_cycle(fn):
    prologues, _ = count_hosted(checked_module(fn, *operands_of(POINTWISE)))
    assert not prologues


def test_a_costly_activation_is_stored_once_and_its_gate_is_applied_by_the_next_layer():
    def fn(x, k):
        h = jax.nn.silu(normalised(DEPTHWISE.forward(x, k[:3, :3].reshape(3, 3, 1, -1)[..., :48])))
        return POINTWISE.forward(h * jnp.sign(h.sum((1, 2), keepdims=True)), k[:1, :1].reshape(1, 1, 48, 48))

    x, k = whole_numbers(POINTWISE.shapes()[0].shape, (3, 3, 48, 48))
    lowered = lower(fn, x, k, kernels=True, passes=f'conv-select-form{{form="generated"}},{FUSE}')
    np.testing.assert_allclose(lowered.compile()(x, k), fn(x, k), atol=1e-3)
    ((_, loop),) = calls_of(lowered.compiler_ir(), LoopFusionKernel)
    _, last = conv_kernel_calls(lowered.compiler_ir())[-1]
    assert loop.graph.has_transcendentals and len(last.prologue.graph.opcodes) == 1


def test_a_dense_block_stores_no_activation_and_does_not_repeat_its_gradients_chain():
    def loss(kernels, x):
        for kernel in kernels:
            layer = Layer(2, (12, 14), (1, 1), kernel.shape[2:])
            x = jnp.concatenate([x, jnp.clip(layer.forward(normalised(x), kernel), -1.5, 1.5)], -1)
        return jnp.abs(x).sum()

    x, *kernels = whole_numbers((2, 12, 14, 128), *((1, 1, 128 + 32 * index, 32) for index in range(4)))
    kernels = [kernel * (np.random.default_rng(0).random(kernel.shape) < 0.03) for kernel in kernels]
    module = checked_module(jax.value_and_grad(loss), kernels, x)
    prologues, _ = count_hosted(module)
    assert prologues == 8
