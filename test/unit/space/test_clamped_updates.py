"""`update-clamp-starts`: an update lands where it does without shardings, wherever it starts."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from space_checks import compiled, field, lowered

pytestmark = pytest.mark.usefixtures("quick_compiles")


@pytest.mark.parametrize("seed", range(8))
def test_drawn_updates(seed):
    rng = np.random.default_rng(seed)
    spec = [("x",), ("x", "y"), (("x", "y"),), ("y", "x")][seed % 4]
    update_shape = [(1, 16), (1, 1), (2, 5), (1, 3)][rng.integers(4)]
    dtype = np.dtype(["int32", "uint32", "int8", "uint8"][rng.integers(4)])

    def fn(u, row, column):
        return lax.dynamic_update_slice(u, jnp.full(update_shape, 9.0), (row, column), allow_negative_indices=False)

    u, start = field(spec=spec, seed=seed), dtype.type(0)
    assert "stablehlo.clamp" in lowered(fn, u, start, start, passes="update-clamp-starts").as_text()
    executable = compiled(fn, u, start, start, passes="update-clamp-starts")
    for starts in [(32, 16), (100, 3), (-5, -1), *rng.integers(-8, 40, (12, 2))]:
        row, column = np.array(starts).astype(dtype)
        np.testing.assert_array_equal(executable(u, row, column), jax.jit(fn)(np.asarray(u), row, column))


@pytest.mark.parametrize("trips", [8, 12])
def test_a_loops_counter_is_clamped_only_if_it_passes_the_end(trips):
    def fn(u):
        return lax.fori_loop(
            0,
            trips,
            lambda i, u: lax.dynamic_update_slice(
                u, jnp.full((1, 16), 9.0 + i), (4 * i, 0), allow_negative_indices=False
            ),
            u,
        )

    u = field(spec=("x",))
    text = lowered(fn, u, passes="update-clamp-starts").as_text()
    # JAX 0.10 puts a loop's body in a function, where the counter is an argument like any other.
    assert ("stablehlo.clamp" in text) == (trips > 8 or "call @" in text)
    np.testing.assert_array_equal(compiled(fn, u, passes="default")(u), fn(np.asarray(u)))
