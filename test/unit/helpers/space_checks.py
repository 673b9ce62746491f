"""Helpers for the tests of space-partition: sharded inputs on a 4 x 2 mesh, and checks of values and traffic."""

import jax
import numpy as np
from jax import P
from jax.sharding import Mesh, NamedSharding

import hlopass
from hlopass._check.hlo_stats import transfers_of
from hlopass._check.traffic import sum_transfers


def placed(x, *spec):
    """Return `x` sharded by `P(*spec)` on a mesh with the axes "x" (4 devices) and "y" (2 devices)."""
    return jax.device_put(x, NamedSharding(Mesh(np.reshape(jax.devices(), (4, 2)), ("x", "y")), P(*spec)))


def field(shape=(32, 16), spec=("x", "y"), dtype="float32", seed=0):
    """Return a sharded array of small random integers, whose sums are exact in any order."""
    return placed(np.random.default_rng(seed).integers(-4, 5, shape).astype(dtype), *spec)


def lowered(fn, *args, passes="space-partition", results=None, donates=False, **options):
    """Lower `fn(*args)` with `passes`. `results` are the `out_shardings`. With `passes=""`, it is stock's program."""
    with hlopass.enable(passes=passes, strict=True, **options):
        return jax.jit(fn, out_shardings=results, donate_argnums=(0,) if donates else ()).lower(*args)


def compiled(fn, *args, **options):
    """Compile `fn(*args)`, with the options of `lowered`."""
    return lowered(fn, *args, **options).compile()


def has_region(fn, *args, **options):
    """Return whether the passes give `fn(*args)` a manual region."""
    return "sdy.manual_computation" in lowered(fn, *args, **options).as_text()


def temporaries(executable):
    """Return the bytes of temporary memory that one device needs."""
    return executable.memory_analysis().temp_size_in_bytes


def traffic(executable):
    """Return the bytes that a device receives, and how many collectives of each kind bring them."""
    return sum_transfers(transfers_of(executable.runtime_executable()))


def assert_right(fn, *args, tolerance=0, **options):
    """Assert that the partitioned `fn(*args)` equals the unsharded program, and return its `traffic`.

    `tolerance` is relative to the largest element of each result.
    """
    executable = compiled(fn, *args, **options)
    results = executable(*args), jax.jit(fn)(*jax.device_get(args))
    for ours, unsharded in zip(*map(jax.tree.leaves, results), strict=True):
        assert (ours.shape, ours.dtype) == (unsharded.shape, unsharded.dtype)
        expected = np.asarray(unsharded, complex)
        atol = tolerance * np.abs(expected).max() if tolerance else 0
        np.testing.assert_allclose(np.asarray(ours, complex), expected, rtol=0, atol=atol)
    return traffic(executable)


def reasons(fn, *args):
    """Return the remarks of space-partition on the ops of `fn(*args)` that it leaves alone."""
    return [row.message for row in hlopass.explain(fn, *args, passes="space-partition").rows if not row.rewritten]
