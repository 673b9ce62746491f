"""Helpers for the tests of collective-pipeline: run the pass, read its remarks, and count what XLA has compiled."""

import re

import jax
import numpy as np
from jax.sharding import AxisType

import hlopass

PASS = "collective-pipeline"
COLLECTIVE = re.compile(r" (all-reduce|all-gather|reduce-scatter|all-to-all|collective-permute)\(")


def mesh(kind=AxisType.Auto):
    """Return a mesh of eight devices, with the axes `a=2` and `b=4`."""
    return jax.make_mesh((2, 4), ("a", "b"), (kind, kind))


def remarks(fn, *args, passes=PASS, **options):
    """Return the messages of the ops that were rewritten, and those of the ops that were left alone."""
    rows = hlopass.explain(fn, *args, passes=passes, **options).rows
    return [row.message for row in rows if row.rewritten], [row.message for row in rows if not row.rewritten]


def compiled(fn, *args, passes=PASS, **options):
    """Return the jitted `fn`, compiled for `args` with the given passes. A failing pass raises."""
    with hlopass.enable(passes=passes, strict=True, **options):
        return fn.lower(*args).compile()


def collectives(executable):
    """Return the names of an executable's collectives: those outside its entry computation, which here means in loops,
    and those in it.
    """
    inside, _, outside = executable.as_text().partition("\nENTRY")
    return COLLECTIVE.findall(inside), COLLECTIVE.findall(outside)


def assert_same(actual, expected):
    """Assert that two pytrees have exactly the same shapes, dtypes and values."""
    for got, wanted in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        np.testing.assert_array_equal(np.asarray(got), np.asarray(wanted), strict=True)


def assert_stable(fn, *args, changes, passes=PASS, **options):
    """Assert that a first run of the passes changes the module exactly if `changes` is true, and a second run never
    does.
    """
    stock = hlopass.optimize(fn.lower(*args).compiler_ir(), platform="cpu", passes="")
    once = hlopass.optimize(stock, platform="cpu", passes=passes, **options)
    assert (str(once) != str(stock)) == changes
    assert str(hlopass.optimize(once, platform="cpu", passes=passes, **options)) == str(once)
