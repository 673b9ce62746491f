"""The default pipeline through each entry point, on convolutions that stock JAX runs slowly, wrongly or not at all.

The inputs are small integers, so every order of summation gives exactly the same values.
"""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import hlopass

RANDOM = np.random.default_rng(0)
X = RANDOM.integers(-2, 3, (2, 5, 6, 7, 8, 3)).astype(np.float32)
K = RANDOM.integers(-2, 3, (3, 3, 3, 3, 3, 4)).astype(np.float32)
MESH = Mesh(jax.devices(), ("d",))


def layer(x, k):
    """Apply a convolution with four spatial dimensions, which XLA:GPU cannot compile."""
    return jax.lax.conv_general_dilated(x, k, (1,) * 4, "SAME", dimension_numbers=("NWXYZC", "WXYZIO", "NWXYZC"))


def output_and_gradients(function, x, k):
    """Return a layer's output, its input gradient and its kernel gradient."""
    y, pullback = jax.vjp(function, x, k)
    return y, *pullback(jnp.sign(y))


step = jax.jit(functools.partial(output_and_gradients, layer))


def count_4d_convolutions(text):
    """Count the convolutions with four spatial dimensions in the text of a module."""
    return len(re.findall(r"stablehlo\.convolution.*dim_numbers = \[(?:\w, ){5}\w\]", text))


@pytest.mark.slow
def test_an_export_for_cpu_and_cuda_runs_without_hlopass(command, tmp_path):
    assert count_4d_convolutions(step.lower(X, K).as_text()) == 3
    with hlopass.enable(strict=True):
        exported = jax.export.export(step, platforms=["cpu", "cuda"])(X, K)
    assert count_4d_convolutions(exported.mlir_module()) == 0
    (tmp_path / "artifact").write_bytes(exported.serialize())
    np.savez(tmp_path / "arrays.npz", X, K, *step(X, K))
    script = """
import sys
sys.modules["hlopass"] = None
import jax, numpy as np
x, k, *expected = np.load("arrays.npz").values()
call = jax.jit(jax.export.deserialize(bytearray(open("artifact", "rb").read())).call)
for platform in ["cpu", "cuda"]:
    actual = call.trace(x, k).lower(lowering_platforms=(platform,)).compile()(x, k)
    print(*map(np.array_equal, actual, expected))
"""
    assert command("python", "-c", script) == (0, b"True True True\n" * 2, "")


def test_a_polymorphic_artifact_is_rewritten_once_its_shapes_are_known():
    spec = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, 5, 6, 7, 8, 3"), X.dtype)
    with hlopass.enable(strict=True):
        call = jax.jit(jax.export.export(jax.jit(layer), platforms=["cpu", "cuda"])(spec, K).call)
        lowered = call.trace(X, K).lower(lowering_platforms=("cuda",))
    assert count_4d_convolutions(call.lower(X, K).as_text()) > 0
    assert count_4d_convolutions(lowered.as_text()) == 0
    np.testing.assert_array_equal(lowered.compile()(X, K), layer(X, K))
    assert any(row.rewritten for row in hlopass.explain(call, X, K, platform="cuda").rows)


def test_explain_shows_a_layer_and_its_gradients_at_the_line_of_the_layer():
    rows = hlopass.explain(step, X, K, platform="cuda").rows
    assert [row.rewritten for row in rows] == [True] * 3
    assert {row.source.rpartition("/")[2] for row in rows} == {
        f"test_end_to_end.py:{layer.__code__.co_firstlineno + 2}"
    }


def test_explain_points_to_the_caller_of_a_library_layer():
    import flax.linen as nn

    def model(params, x):
        return nn.Conv(4, (3, 3, 3, 3), use_bias=False).apply(params, x)

    [row] = hlopass.explain(model, {"params": {"kernel": K}}, X, platform="cuda").rows
    assert row.source.endswith(f"test_end_to_end.py:{model.__code__.co_firstlineno + 1}")


@pytest.mark.parametrize("platform", ["cpu", "cuda"])
def test_leave_alone_holds_for_a_layer_and_its_gradients(platform):
    def marked(x, k):
        with hlopass.leave_alone():
            return layer(x, k)

    with hlopass.enable(strict=True):
        lowered = (
            jax.jit(output_and_gradients, static_argnums=0).trace(marked, X, K).lower(lowering_platforms=(platform,))
        )
    assert count_4d_convolutions(lowered.as_text()) == 3


@pytest.mark.slow
def test_check_agrees_on_a_training_step():
    comparison = hlopass.check(step, X, K)
    assert (comparison.ok, comparison.stock.error, comparison.rewritten.error) == (True, 0, 0)


@pytest.mark.slow
def test_check_survives_an_abort_of_the_partitioner():
    def grouped(x, k):
        return jax.lax.conv_general_dilated(x, k, (1,), "SAME", None, None, ("NWC", "WIO", "NWC"), 4)

    by_feature = NamedSharding(MESH, P(None, None, "d"))
    function = jax.jit(functools.partial(output_and_gradients, grouped), out_shardings=by_feature)
    x, k = (RANDOM.integers(-2, 3, shape).astype(np.float32) for shape in [(8, 10, 32), (3, 8, 32)])
    comparison = hlopass.check(function, *jax.device_put((x, k), by_feature))
    assert (comparison.ok, comparison.rewritten.error) == (True, 0)
    if comparison.stock.ok:
        pytest.skip("this XLA does not abort")
    assert comparison.stock.problem.startswith("XLA crashed (Aborted): Check failed")


def test_per_example_gradients_of_a_sharded_batch_are_right_where_stocks_are_wrong():
    def loss(kernel, x):
        y = jax.lax.conv_general_dilated(x[None], kernel, (1, 1), "SAME", None, None, ("NHWC", "HWIO", "NHWC"))
        return jnp.square(y).sum()

    kernel, x = (RANDOM.integers(-2, 3, shape).astype(np.float32) for shape in [(3, 3, 4, 6), (16, 8, 8, 4)])
    wanted = np.stack([jax.grad(loss)(kernel, example) for example in x])
    gradients = jax.jit(jax.vmap(jax.grad(loss), (None, 0)))
    arguments = jax.device_put((kernel, x), (NamedSharding(MESH, P()), NamedSharding(MESH, P("d"))))
    with hlopass.enable(strict=True):
        np.testing.assert_array_equal(gradients(*arguments), wanted)
    # The README names these versions.
    if (is_right := {"0.10.2": False, "0.12.1": False, "0.12.2": True}.get(jax.__version__)) is not None:
        assert np.array_equal(gradients(*arguments), wanted) == is_right
