"""What the tests of space-partition share."""

import jax
import numpy as np
from jax import P
from jax.sharding import Mesh, NamedSharding

import hlopass
from hlopass._check.hlo_stats import transfers_of
from hlopass._check.traffic import sum_transfers


def placed(x, *spec):
    return jax.device_put(x, NamedSharding(Mesh(np.reshape(jax.devices(), (4, 2)), ("x", "y")), P(*spec)))


def field(shape=(32, 16), spec=("x", "y"), dtype="float32", seed=0):
    """Of small whole numbers."""
    return placed(np.random.default_rng(seed).integers(-4, 5, shape).astype(dtype), *spec)


def lowered(fn, *args, passes="space-partition", results=None, donates=False, **options):
    """`results` are the `out_shardings`. With no passes, it is stock's program."""
    with hlopass.enable(passes=passes, strict=True, **options):
        return jax.jit(fn, out_shardings=results, donate_argnums=(0,) if donates else ()).lower(*args)


def compiled(fn, *args, **options):
    return lowered(fn, *args, **options).compile()


def has_region(fn, *args, **options):
    return "sdy.manual_computation" in lowered(fn, *args, **options).as_text()


def temporaries(executable):
    return executable.memory_analysis().temp_size_in_bytes


def traffic(executable):
    """The bytes that a device receives, and how many collectives of each kind bring them."""
    return sum_transfers(transfers_of(executable.runtime_executable()))


def assert_right(fn, *args, tolerance=0, **options):
    """Against the unsharded program. Returns the traffic."""
    executable = compiled(fn, *args, **options)
    results = executable(*args), jax.jit(fn)(*jax.device_get(args))
    for ours, whole in zip(*map(jax.tree.leaves, results), strict=True):
        assert (ours.shape, ours.dtype) == (whole.shape, whole.dtype)
        ours, whole = (np.asarray(x, complex) for x in (ours, whole))
        np.testing.assert_allclose(ours, whole, rtol=0, atol=tolerance and tolerance * np.abs(whole).max())
    return traffic(executable)


def reasons(fn, *args):
    return [row.message for row in hlopass.explain(fn, *args, passes="space-partition").rows if not row.rewritten]
