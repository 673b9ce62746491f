"""Checks `conv-fuse-padding` against stock XLA, and its kernel against NumPy.

In a module's text, that kernel appears under its stored name, "Repad".
"""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from conv_checks import lower, whole_numbers
from guarded import GuardedRunner

from benchmarks.programs.layer import Layer
from hlopass.dialect_utils.indexing.axis_map import AffinePiece, AxisMap
from hlopass.passes.lib.cpu.kernels.pad import PadKernel
from hlopass.passes.lib.cpu.machine import host

pytestmark = pytest.mark.usefixtures("every_rewrite_pays", "quick_compiles")
FORCED = "conv-select-form{form=generated},conv-fuse-padding"


def count_checked_pad_kernels(fn, *args):
    """Assert that `fn` gives stock's values with the pass, and return how many pad kernels it calls."""
    lowered = lower(fn, *args, kernels=True, passes=FORCED)
    jax.tree.map(np.testing.assert_array_equal, lowered.compile()(*args), jax.jit(fn)(*args))
    return lowered.as_text().count("Repad")


def step_of(pad, x, channels_first=False):
    """Return a function that computes a layer after `pad` and its gradients, followed by arguments for it."""
    shape = jax.eval_shape(pad, x).shape
    batch, *size, features = (shape[0], *shape[2:], shape[1]) if channels_first else shape
    layer = Layer(batch, tuple(size), (2,) * len(size), (features, 3), channels_first=channels_first, padded=False)

    def step(x, kernel, dy):
        y, gradients = jax.vjp(lambda x, kernel: layer.forward(pad(x), kernel), x, kernel)
        return y, *gradients(dy)

    return step, x, *whole_numbers(*(like.shape for like in layer.shapes()[1:]), seed=1)


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["wrap", "reflect", "symmetric", "edge"])
def test_pads_and_their_gradients(mode):
    rng = np.random.default_rng(list(mode.encode()))
    fused = 0
    for rank, is_first in [(2, False), (2, True), (3, False), (3, True), (1, False)]:
        size = rng.integers(*{1: (4100, 5000), 2: (65, 80), 3: (17, 20)}[rank], rank).tolist()
        widths = rng.integers(1, 4, (rank, 2)).tolist()
        batch, features = rng.choice([1, 2, 5], 2).tolist()
        shape = [batch, features, *size] if is_first else [batch, *size, features]
        widths = [[0, 0], [0, 0], *widths] if is_first else [[0, 0], *widths, [0, 0]]
        (x,) = whole_numbers(shape)
        x.flat[0] = np.nan
        count = count_checked_pad_kernels(
            *step_of(lambda x, widths=widths: jnp.pad(jax.nn.relu(x), widths, mode), x, is_first)
        )
        assert count == 2 or rank == 1 or features == 1 or is_first
        fused += count
    assert fused >= 6


def test_padding_by_hand_under_vmap():
    def pad(x):
        x = jnp.concatenate([x[-2:], x, x[:1]])
        return jnp.concatenate([x[:, 1::-1], x, x[:, -1:]], 1)

    assert count_checked_pad_kernels(*step_of(jax.vmap(pad), *whole_numbers((3, 30, 28, 16)))) == 2


@pytest.mark.slow
@pytest.mark.parametrize(
    "pad",
    [
        lambda x: jnp.pad(x, [(0, 0), (1, 1), (1, 1), (0, 0)], constant_values=1),
        lambda x: jnp.pad(x, [(0, 0), (1, 1), (1, 1), (0, 0)], "reflect", reflect_type="odd"),
        lambda x: jnp.concatenate([jnp.concatenate([x, x[:, :1]], 1), jnp.concatenate([x[:, :1], x], 1)], 2),
        lambda x: jnp.concatenate([jnp.concatenate([x, 2 * x[:, :1]], 1)] * 2, 2),
        lambda x: jnp.pad(x, [(0, 0), (1, 1), (0, 0), (0, 0)], "wrap"),
    ],
)
def test_what_is_not_one_copy_along_several_axes_is_left_alone(pad):
    step, *arguments = step_of(pad, *whole_numbers((3, 30, 28, 16)))
    count_checked_pad_kernels(step, *arguments)
    assert count_checked_pad_kernels(lambda *args: step(*args)[0], *arguments) == 0


def draw_axis(rng, source_size):
    """Draw a map from an axis of `source_size` elements. Its pieces cover the result, and some may overlap."""
    size = int(rng.integers(1, 2 * source_size + 1))
    pieces = []
    covered = 0
    while covered < size or rng.random() < 0.4:
        start = covered if covered < size else int(rng.integers(size))
        length = int(rng.integers(1, source_size + 1))
        step = int(rng.choice([1, 1, -1]))
        lowest_source = int(rng.integers(source_size - length + 1))
        first_source = lowest_source if step > 0 else lowest_source + length - 1
        pieces.append(AffinePiece(start, start + length, first_source, step))
        covered += length
    return AxisMap.from_pieces(size, pieces)


@pytest.mark.parametrize("dtype", ["f32", "f64"])
def test_the_kernel_equals_numpy_and_stays_in_its_buffers(dtype):
    rng = np.random.default_rng(int(dtype[1:]))
    for index in range(24):
        shape = tuple(rng.choice([1, 2, 5, 19, 40], rng.integers(1, 5)).tolist())
        axes = tuple(draw_axis(rng, size) for size in shape[: rng.integers(1, min(len(shape), 3) + 1)])
        x = expected = whole_numbers(shape, dtype=f"float{dtype[1:]}")[0]
        for dimension, axis in enumerate(axes):
            matrix = np.zeros((axis.size, shape[dimension]))
            for piece in axis.pieces:
                for at in range(piece.start, piece.stop):
                    matrix[at, piece.source_of(at)] += 1
            expected = np.moveaxis(np.tensordot(matrix, expected, (1, dimension)), 0, dimension)
        kernel = PadKernel(dtype, min(host().bits, [128, 256, 512][index % 3]), shape, axes)
        np.testing.assert_array_equal(GuardedRunner(kernel)(x), expected.ravel())


def test_a_bfloat16_pad_gets_a_kernel_and_its_gradient_is_left_to_xla():
    layer = Layer(2, (18, 22), (3, 3), (32, 32), dtype="bfloat16", padded=False)
    arguments = whole_numbers((2, 16, 20, 32), *(like.shape for like in layer.shapes()[1:]), dtype="bfloat16")

    def step(x, kernel, dy):
        y, back = jax.vjp(lambda x: layer.forward(jnp.pad(x, [(0, 0), (1, 1), (1, 1), (0, 0)], "wrap"), kernel), x)
        return y, *back(dy)

    lowered = lower(step, *arguments, kernels=True, passes='conv-select-form{form="panels"},conv-fuse-padding')
    for ours, stock in zip(lowered.compile()(*arguments), jax.jit(step)(*arguments), strict=True):
        np.testing.assert_array_equal(np.float32(ours), np.float32(stock))
    assert lowered.as_text().count("Repad") == 1


def test_a_bfloat16_sum_before_a_layer_is_rounded_as_written():
    layer = Layer(2, (16, 20), (1, 1), (32, 32), dtype="bfloat16")
    x, kernel = whole_numbers((2, 18, 22, 32), layer.shapes()[1].shape, dtype="bfloat16")

    def fn(x, kernel):
        def pad(x):
            return jnp.pad(x, [(0, 0), (1, 1), (1, 1), (0, 0)], "wrap")

        return layer.forward(*jax.linear_transpose(pad, layer.shapes()[0])(x), kernel)

    assert "Repad" not in lower(fn, x, kernel, kernels=True, passes=FORCED.replace("generated", "panels")).as_text()
