"""Checks the guards of `window-select-form`, with programs that it would get wrong if one of those were missing."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from conv_checks import lower, whole_numbers
from jax import lax
from near_misses import assert_values_kept

import hlopass

pytestmark = pytest.mark.usefixtures("every_rewrite_pays")
(X,) = whole_numbers((2, 12, 10, 8))
WINDOW = (1, 3, 3, 1)
STRIDES = (1, 2, 2, 1)
NO_PADDING = (0, 0, 0)


def pool(x, start=-np.inf, reducer=lax.max, padding="VALID", **dilations):
    """Pool 3 x 3 windows at a stride of 2, from the initial value `start`."""
    return lax.reduce_window(x, np.array(start, x.dtype), reducer, WINDOW, STRIDES, padding, **dilations)


def padded(x, value, widths=(1, 1, 0)):
    """Pad both spatial dimensions with `value`. `widths` is the low, the high and the interior padding."""
    return lax.pad(x, np.array(value, x.dtype), [NO_PADDING, widths, widths, NO_PADDING])


def gradient(x, padding="VALID"):
    """Return the gradient of max pooling `x`, for a fixed cotangent of small integers."""
    y, backwards = jax.vjp(lambda x: pool(x, padding=padding), x)
    return backwards(jnp.arange(y.size, dtype=y.dtype).reshape(y.shape) % 5)[0]


def opted_out(fn, x):
    """Trace `fn(x)` inside `hlopass.leave_alone()`."""
    with hlopass.leave_alone():
        return fn(x)


PROGRAMS = {
    "negatives padded with zeros": lambda x: pool(padded(x - 3, 0)),
    "a pad and a padding": lambda x: pool(padded(x, -np.inf), padding="SAME"),
    "a pad and holes": lambda x: pool(padded(x, -np.inf), base_dilation=STRIDES),
    "a pad of an empty tensor": lambda x: pool(padded(x[:, :0], 0, (2, 2, 0)), 0, lax.add),
    "a pad with another use": lambda x: (pool(y := padded(x, -np.inf)), y),
    "an initial value that is no identity": lambda x: pool(x - 3, 0),
    "two tensors": lambda x: lax.reduce_window(
        (x, -x), (0.0, 0.0), lambda a, b: (a[0] + b[0], a[1] + b[1]), WINDOW, STRIDES, "VALID"
    ),
    "a reducer that drops an argument": lambda x: pool(x, 0, lambda a, b: b + b),
    "booleans": lambda x: lax.reduce_window(x > 1, False, lax.bitwise_or, (1, 9, 9, 1), (1,) * 4, "SAME"),
    "complex numbers": lambda x: lax.reduce_window(x * 1j, 0j, lax.add, (1, 9, 9, 1), (1,) * 4, "SAME"),
    "an empty result": lambda x: pool(x[:, :2]),
    "a scalar": lambda x: lax.reduce_window(x[0, 0, 0, 0], 0.0, lax.add, (), (), ()),
    "a stride of many lanes": lambda x: lax.reduce_window(x.reshape(4, -1), 0.0, lax.add, (1, 3), (1, 7), "SAME"),
    "a maximum of ones": lambda x: x[:, :5, :4] * pool(jnp.ones_like(x)),
    "a sum of twos": lambda x: x[:, :5, :4] * pool(jnp.full_like(x, 2), 0, lax.add),
    "a gradient that is sliced by other widths": lambda x: gradient(padded(x, -np.inf))[:, 2:, :-2],
    "a gradient that is not sliced": lambda x: gradient(padded(x, -np.inf)),
    "a gradient with two uses": lambda x: (
        lax.slice(y := gradient(padded(x, -np.inf)), (0, 1, 1, 0), (2, 13, 11, 8)),
        y,
    ),
    "a gradient over holes": lambda x: lax.slice(gradient(padded(x, -np.inf, (0, 0, 1))), (0,) * 4, x.shape),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", PROGRAMS)
def test_a_near_miss_keeps_its_values(name):
    assert_values_kept(PROGRAMS[name], X)


@pytest.mark.parametrize(
    "edit",
    [
        lambda text: text.replace("stablehlo.add %arg", "stablehlo.maximum %arg"),
        lambda text: text.replace("GE, %arg1, %arg2", "GE, %arg2, %arg1"),
        lambda text: text.replace("compare GE", "compare GT"),
        lambda text: text.replace(", FLOAT", "").replace(
            " : (tensor<f32>, tensor<f32>) ->", ", TOTALORDER : (tensor<f32>, tensor<f32>) ->"
        ),
    ],
    ids=["scatters a maximum", "swapped", "keeps the last", "total order"],
)
def test_a_scatter_that_is_no_gradient_of_a_pool(edit):
    x = np.where(X == 2, np.nan, X).astype(np.float32)
    rewrites = assert_values_kept(gradient, x, edit=edit)
    assert not any("tap" in message for message in rewrites)


@pytest.mark.parametrize(
    "fn", [lambda x: opted_out(pool, x), lambda x: pool(opted_out(lambda x: padded(x, -np.inf), x))]
)
def test_an_opted_out_op_stays(fn):
    assert "hlopass_leave_alone" in lower(fn, X, kernels=True).as_text().partition("hlopass.kernel")[0]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float64"])
@pytest.mark.parametrize(("reducer", "start"), [(lax.max, -np.inf), (lax.min, np.inf)])
def test_extremes_order_the_two_zeros(reducer, start, dtype):
    def fn(x):
        running = lax.cummax if reducer is lax.max else lax.cummin
        return pool(x, start, reducer), running(x, 1), running(x, 3), running(x.reshape(4, -1), 1, reverse=True)

    rare = np.random.default_rng(0).random(X.shape) < 0.1
    with jax.enable_x64():
        assert len(assert_values_kept(fn, np.where(rare == (start < 0), 0.0, -0.0).astype(dtype), signs=True)) == 4


@pytest.mark.parametrize("window", [(1, 3, 3, 1), (1, 17, 17, 1)])
def test_bfloat16_in_kernels(window):
    def fn(x):
        y, backwards = jax.vjp(lambda x: lax.reduce_window(x, -np.inf, lax.max, window, STRIDES, "SAME"), x)
        return y, backwards(jnp.ones_like(y)), jnp.cumsum(jnp.sign(x), 2)

    # The last of 289 taps has an index that bfloat16 cannot hold.
    x = np.random.default_rng(0).permutation(2 * 24 * 22 * 11).reshape(2, 24, 22, 11) % 251
    x[:, -3:, -3:] = 256
    assert len(assert_values_kept(fn, x.astype(jnp.bfloat16))) == 3


@pytest.mark.parametrize(
    ("rows", "specs"),
    [(6, [jax.P("d")]), (8, [jax.P("d"), jax.P(None, None, None, "d")])],
    ids=["uneven", "called with two shardings"],
)
def test_a_pool_whose_shards_differ_is_left_to_xla(rows, specs):
    mesh = jax.sharding.Mesh(jax.devices()[:4], "d")
    shared = jax.jit(pool)

    def fn(x):
        return [shared(lax.with_sharding_constraint(x, jax.NamedSharding(mesh, spec))) for spec in specs]

    (x,) = whole_numbers((rows, 12, 10, 8))
    lowered = lower(fn, x, kernels=True)
    assert "hlopass.kernel" not in lowered.as_text()
    np.testing.assert_array_equal(lowered.compile()(x)[-1], pool(x))
