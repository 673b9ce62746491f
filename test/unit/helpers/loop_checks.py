"""What the tests of collective-pipeline share."""

import re

import jax
import numpy as np
from jax.sharding import AxisType

import hlopass

PASS = "collective-pipeline"
COLLECTIVE = re.compile(r" (all-reduce|all-gather|reduce-scatter|all-to-all|collective-permute)\(")


def mesh(kind=AxisType.Auto):
    return jax.make_mesh((2, 4), ("a", "b"), (kind, kind))


def remarks(fn, *args, passes=PASS, **options):
    """The messages of the rewrites, and those of the refusals."""
    rows = hlopass.explain(fn, *args, passes=passes, **options).rows
    return [row.message for row in rows if row.rewritten], [row.message for row in rows if not row.rewritten]


def compiled(fn, *args, passes=PASS, **options):
    with hlopass.enable(passes=passes, strict=True, **options):
        return fn.lower(*args).compile()


def collectives(executable):
    """Those in loops, and those outside."""
    inside, _, outside = executable.as_text().partition("\nENTRY")
    return COLLECTIVE.findall(inside), COLLECTIVE.findall(outside)


def assert_same(actual, expected):
    for got, wanted in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        np.testing.assert_array_equal(np.asarray(got), np.asarray(wanted), strict=True)


def assert_stable(fn, *args, changes, passes=PASS, **options):
    """The first run of the pass changes the module only if it says so, and a second run never does."""
    stock = hlopass.optimize(fn.lower(*args).compiler_ir(), platform="cpu", passes="")
    once = hlopass.optimize(stock, platform="cpu", passes=passes, **options)
    assert (str(once) != str(stock)) == changes
    assert str(hlopass.optimize(once, platform="cpu", passes=passes, **options)) == str(once)
