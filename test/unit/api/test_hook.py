"""`enable`, `disable` and `leave_alone`: every way of lowering sees the passes, in any thread, cache and export.

The passes of `sine_passes` change the value of a sine, so a result shows whether they ran.
"""

import concurrent.futures
import os
import pickle
import subprocess
import sys
import threading
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import sine_passes
from jax.experimental.custom_partitioning import custom_partitioning
from jax.extend.mlir.dialects import stablehlo
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import hlopass
from hlopass.dialect_utils import find_ops
from hlopass.dialect_utils.ir.ops import ops_present

X = np.arange(1, 9, dtype=np.float32)
NEGATE = {"passes": "sine-to-negate", "strict": True}
MESH = Mesh(jax.devices()[:4], ("d",))
sine = jax.jit(lambda x: jnp.sin(x))


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=1e-5)


def without_jit(x):
    with jax.disable_jit():
        return sine(x)


# Each of these computes a sine, and reaches JAX's lowering in another way.
WAYS_TO_CALL = {
    "jit": sine,
    "eager jnp": jnp.sin,
    "eager lax": jax.lax.sin,
    "disable_jit": without_jit,
    "grad": jax.grad(lambda x: -jnp.cos(x).sum()),
    "vmap": jax.vmap(sine),
    "scan": lambda x: jax.lax.scan(lambda carry, item: (carry, jnp.sin(item)), 0, x)[1],
    "remat": jax.jit(jax.grad(jax.checkpoint(lambda x: -jnp.cos(x).sum()))),
    "shard_map": jax.jit(jax.shard_map(jnp.sin, mesh=MESH, in_specs=P("d"), out_specs=P("d"))),
    "eager shard_map": jax.shard_map(jnp.sin, mesh=MESH, in_specs=P("d"), out_specs=P("d")),
    "pmap": jax.pmap(jnp.sin),
    "ahead of time": lambda x: sine.lower(x).compile()(x),
}


@pytest.mark.parametrize("way", WAYS_TO_CALL)
def test_each_way_of_calling_follows_the_switch(way):
    assert_close(WAYS_TO_CALL[way](X), np.sin(X))
    with hlopass.enable(**NEGATE):
        assert_close(WAYS_TO_CALL[way](X), -X)
    assert_close(WAYS_TO_CALL[way](X), np.sin(X))


def test_enable_lasts_until_disable():
    with hlopass.disable():
        hlopass.enable(**NEGATE)
        assert_close(sine(X), -X)
        hlopass.disable()
        assert_close(sine(X), np.sin(X))
        hlopass.enable(**NEGATE)
    assert_close(sine(X), np.sin(X))


def test_blocks_nest_and_end_on_an_exception():
    with hlopass.enable(**NEGATE):
        with pytest.raises(ZeroDivisionError), hlopass.enable(passes="sine-to-multiple{times-over=3}"):
            assert_close(sine(X), 3 * X)
            raise ZeroDivisionError
        with hlopass.disable():
            assert_close(sine(X), np.sin(X))
        assert_close(sine(X), -X)


def test_blocks_of_one_thread_may_overlap():
    first = hlopass.enable(passes="sine-to-multiple")
    first.__enter__()
    second = hlopass.enable(passes="sine-to-negate")
    second.__enter__()
    first.__exit__(None, None, None)
    assert_close(jax.jit(jnp.sin)(X), -X)
    second.__exit__(None, None, None)
    assert_close(jax.jit(jnp.sin)(X), np.sin(X))


def test_a_new_thread_follows_the_process():
    with hlopass.enable(**NEGATE), concurrent.futures.ThreadPoolExecutor(1) as pool:
        assert_close(pool.submit(sine, X).result(), -X)


def test_threads_keep_their_own_options_and_leave_none_behind():
    barrier = threading.Barrier(4, timeout=60)

    def work(times):
        with hlopass.enable(passes=f"sine-to-multiple{{times-over={times}}}", strict=True):
            barrier.wait()
            result = sine(X)
            barrier.wait()
        return result

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        for times, result in enumerate(pool.map(work, range(1, 5)), start=1):
            assert_close(result, times * X)
    assert_close(sine(X), np.sin(X))


def test_registering_a_pass_again_serves_no_stale_executable():
    for body, expected in [(sine_passes.sine_to_negate, -X), (sine_passes.sine_to_multiple, 2 * X)]:
        hlopass.register_pass("edited")(body)
        with hlopass.enable(passes="edited", strict=True):
            assert_close(sine(X), expected)


def test_the_persistent_cache_tells_on_from_off(tmp_path):
    script = f"""
import os, sine_passes, hlopass, jax

jax.config.update("jax_compilation_cache_dir", {str(tmp_path)!r})
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
for on in (False, True, False, True):
    jax.clear_caches()
    hlopass.enable(passes="sine-to-negate") if on else hlopass.disable()
    print(round(float(jax.lax.sin(1.0)), 2))
    print(sum("sin" in name and "cache" in name for name in os.listdir({str(tmp_path)!r})))
"""
    output = subprocess.check_output(
        [sys.executable, "-c", script], text=True, cwd=os.path.dirname(sine_passes.__file__)
    )
    assert output.split() == ["0.84", "1", "-1.0", "2", "0.84", "2", "-1.0", "2"]


@pytest.mark.parametrize("switch", [hlopass.enable, hlopass.disable])
def test_switching_under_a_trace_raises(switch):
    with pytest.raises(RuntimeError, match="while JAX traces"):
        jax.jit(lambda x: (switch(), x)[1])(X)


@pytest.mark.parametrize(("platform", "expected"), [("cpu", -X), ("cuda", X * X), ("tpu", X * X)])
def test_lowering_for_another_platform(platform, expected):
    with hlopass.enable(passes="sine-by-platform", strict=True):
        lowered = sine.trace(X).lower(lowering_platforms=(platform,))
    assert_close(lowered.compile()(X), expected)


def test_locations_hold_no_frame_of_the_hook():
    exported = jax.export.export(sine)(X)
    with hlopass.enable(**NEGATE):
        assert "/_hook.py" not in jax.jit(exported.call).lower(X).as_text(debug_info=True)


def call_on(platform, exported, *args):
    """Run on CPU what an exported artifact holds for `platform`."""
    restored = jax.export.deserialize(exported.serialize())
    return jax.jit(restored.call).trace(*args).lower(lowering_platforms=(platform,)).compile()(*args)


def nested_sine(x):
    """Compute a sine in a called function, so that the module has more than `main`."""
    return jnp.where(x > 0, sine(x), 0)


@pytest.mark.parametrize("form", ["static", "polymorphic", "sharded", "donated"])
def test_an_export_holds_the_rewrite_of_each_platform(form):
    x = jax.device_put(X, NamedSharding(MESH, P("d"))) if form == "sharded" else X
    spec = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n"), X.dtype) if form == "polymorphic" else x
    function = jax.jit(nested_sine, donate_argnums=(0,) if form == "donated" else ())
    with hlopass.enable(passes="sine-by-platform", strict=True):
        exported = jax.export.export(function, platforms=["cuda", "cpu", "rocm"])(spec)
    assert "stablehlo.sine" not in exported.mlir_module()
    assert_close(call_on("cpu", exported, x), -X)
    assert_close(call_on("cuda", exported, x), X * X)
    assert_close(call_on("rocm", exported, x), X * X)


def test_an_export_that_is_alike_on_all_platforms_has_no_dispatch():
    with hlopass.enable(**NEGATE):
        exported = jax.export.export(sine, platforms=["cpu", "cuda"])(X)
    assert "stablehlo.case" not in exported.mlir_module()
    assert_close(exported.call(X), -X)


@pytest.mark.parametrize("shape", ["8", "n"])
def test_a_stock_artifact_is_rewritten_when_it_is_called(shape):
    exported = jax.export.export(sine)(jax.ShapeDtypeStruct(jax.export.symbolic_shape(shape), X.dtype))
    with hlopass.enable(**NEGATE):
        assert_close(exported.call(X), -X)
    assert_close(exported.call(X), np.sin(X))


@pytest.mark.parametrize(
    ("passes", "cause"),
    [
        ("fail-half-way", "half-way' failed: KeyError"),
        ("break-types", "invalid"),
        ("refuse-sines", "not welcome"),
    ],
)
def test_a_failing_pass_warns_once_or_raises(passes, cause):
    with hlopass.enable(passes=passes), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            assert_close(jax.jit(lambda x: jax.lax.sin(x))(X), np.sin(X))
    assert [cause in str(warning.message) for warning in caught] == [True]
    with hlopass.enable(passes=passes, strict=True), pytest.raises(Exception, match=cause) as raised:
        sine(X)
    assert_survives_pickling(raised.value)


def assert_survives_pickling(error):
    """A pool of processes pickles its workers' exceptions, and hangs or breaks if one cannot be rebuilt."""
    copy = pickle.loads(pickle.dumps(error))
    assert (type(copy), str(copy)) == (type(error), str(error))


def test_the_error_for_an_unknown_pass_can_be_pickled():
    with pytest.raises(ValueError, match="unknown pass") as raised:
        hlopass.enable(passes="sine-to-negat")
    assert_survives_pickling(raised.value)


def test_the_warning_and_the_error_name_the_line_of_a_failing_pass():
    @hlopass.register_pass("slip")
    def slip(module, run):
        np.reshape(X, 3)  # NumPy raises, and this line is to blame.

    place = rf"test_hook\.py:{slip.__code__.co_firstlineno + 2}\b"
    with hlopass.enable(passes="slip"), pytest.warns(UserWarning, match=place):
        sine(X)
    with hlopass.enable(passes="slip", strict=True), pytest.raises(Exception, match=place):
        sine(X)


def test_a_pass_runs_only_where_an_op_that_it_needs_is_or_appears():
    seen = []
    hlopass.register_pass("count-negates", needs="stablehlo.negate")(
        lambda module, run: seen.append(len(find_ops(module, stablehlo.NegOp)))
    )
    with hlopass.enable(passes="sine-to-negate,count-negates", strict=True):
        jax.jit(lambda x: x + 1).lower(X)
        sine.lower(X)
    assert seen == [1]


def test_looking_for_ops_sees_into_regions_and_changes_nothing():
    module = jax.jit(WAYS_TO_CALL["scan"]).lower(X).compiler_ir()
    before = str(module)
    assert ops_present(module, ["stablehlo.sine", "stablehlo.tan", "no.such"]) == {"stablehlo.sine"}
    assert str(module) == before


def test_one_device_pays_for_no_pass_on_shardings_or_collectives(tmp_path):
    with hlopass.enable(strict=True, dump_to=tmp_path):
        jax.jit(WAYS_TO_CALL["scan"]).lower(X)
    assert not list(tmp_path.iterdir())


def marked(function):
    """Wrap a function so that its ops are traced under `leave_alone`."""

    def call(x):
        with hlopass.leave_alone():
            return function(x)

    return call


@pytest.mark.parametrize("outer", [lambda f: f, jax.jit], ids=["eager", "jit"])
@pytest.mark.parametrize("way", ["jit", "eager jnp", "eager lax", "scan", "vmap", "shard_map"])
def test_leave_alone(way, outer):
    with hlopass.enable(**NEGATE):
        assert_close(outer(lambda x: marked(WAYS_TO_CALL[way])(x) + WAYS_TO_CALL[way](x))(X), np.sin(X) - X)


@pytest.mark.parametrize("outer", [lambda f: f, jax.jit], ids=["eager", "jit"])
@pytest.mark.parametrize("inner", [lambda f: f, jax.jit, jax.checkpoint], ids=["unwrapped", "jit", "remat"])
def test_gradients_keep_leave_alone(inner, outer):
    with hlopass.enable(**NEGATE):
        gradient = outer(jax.grad(lambda x: -(inner(marked(jnp.cos))(x) + jnp.cos(x)).sum()))
        assert_close(gradient(X), np.sin(X) - X)


def test_an_old_jax_is_refused(monkeypatch):
    monkeypatch.setattr(jax, "__version__", "0.9.14")
    with pytest.raises(RuntimeError, match=r"needs JAX 0\.10\.2 or later, and found 0\.9\.14"):
        hlopass.enable()


def test_a_jax_that_lowers_another_way_is_refused(monkeypatch):
    monkeypatch.setattr(hlopass._jax_private.lowering, "lower_jaxpr_to_module", lambda name, jaxpr: None)
    with pytest.raises(RuntimeError, match="does not support JAX"):
        hlopass.enable()


@pytest.mark.parametrize("is_on_when_lowered", [False, True])
def test_a_custom_partitioning_body_follows_the_switch_of_its_lowering(is_on_when_lowered):
    mesh = jax.sharding.Mesh(jax.devices()[:2], "d")
    rows = jax.NamedSharding(mesh, jax.P("d"))
    sine = custom_partitioning(lambda x: jnp.sin(x))
    sine.def_partition(lambda mesh, args, result: (mesh, jnp.sin, rows, (rows,)), sharding_rule="i -> i")
    x = jax.device_put(np.arange(4, dtype=np.float32), rows)

    def switch(*, on):
        return hlopass.enable(passes="sine-to-negate") if on else hlopass.disable()

    with switch(on=True), switch(on=is_on_when_lowered):
        lowered = jax.jit(lambda x: sine(x)).lower(x)
    with switch(on=not is_on_when_lowered):
        y = lowered.compile()(x)
    np.testing.assert_allclose(y, -np.arange(4) if is_on_when_lowered else np.sin(np.arange(4)), rtol=1e-6)
