"""Check the trip counts, induction variables, indices and invariants that `Loop` finds in what JAX's loops lower to."""

import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from hlopass.dialect_utils import Loop, find_ops


def analyse(fn, *args):
    """Return the `Loop` for the only loop of `fn`, and its module, which the caller must keep alive."""
    module = jax.jit(fn).lower(*args).compiler_ir()
    (op,) = find_ops(module, stablehlo.WhileOp)
    return Loop(op), module


@pytest.mark.parametrize("reverse", [False, True])
def test_scan(reverse):
    loop, _module = analyse(lambda xs: lax.scan(lambda c, x: (c * x, c), 1.0, xs, reverse=reverse), np.ones(7))
    (counter,) = loop.counters
    assert (counter.start, counter.step, loop.trips) == (0, 1, 7)
    (read,) = [op for op in loop.ops if "dynamic_index_in_dim" in str(getattr(op, "callee", ""))]
    stack, index = read.operands
    assert (loop.index(index).start, loop.index(index).step) == ((6, -1) if reverse else (0, 1))
    assert loop.index(index).bounds(range(loop.trips)) == (0, 6)
    assert loop.is_invariant(stack)
    assert not loop.is_invariant(index)
    assert not loop.is_invariant(read.result)


def test_a_bound_that_is_an_argument_gives_no_trip_count():
    loop, _module = analyse(lambda n: lax.fori_loop(2, n, lambda i, c: c * 2.0, 1.0), 5)
    assert [(counter.start, counter.step) for counter in loop.counters] == [(2, 1)]
    assert loop.trips is None


def test_a_huge_trip_count():
    loop, _module = analyse(lambda: lax.while_loop(lambda i: i < 2**31 - 1, lambda i: i + 1, 0))
    assert loop.trips == 2**31 - 1


@pytest.mark.parametrize("seed", range(40))
def test_trip_count_against_running_the_loop(seed):
    rng = random.Random(seed)
    dtype = rng.choice([np.int8, np.uint8])
    start, bound = (dtype(rng.randint(np.iinfo(dtype).min, np.iinfo(dtype).max)) for _ in range(2))
    step = rng.choice([1, 1, 3, 50])
    test, update = (rng.choice(names) for names in (["lt", "le", "gt", "ge", "ne"], ["add", "sub"]))
    loop, _module = analyse(
        lambda: lax.while_loop(
            lambda i: getattr(lax, test)(i, bound), lambda i: getattr(lax, update)(i, dtype(step)), start
        )
    )
    value, trips = int(start), 0
    while getattr(value, f"__{test}__")(int(bound)):
        value, trips = value + (step if update == "add" else -step), trips + 1
        if not np.iinfo(dtype).min <= value <= np.iinfo(dtype).max:
            trips = None
            break
    assert loop.trips == trips


@pytest.mark.parametrize(
    ("index", "is_affine"),
    [
        (lambda i: 3 * i - 7, True),
        (lambda i: 20 - i, True),
        (lambda i: jnp.where(i - 20 < 0, i + 80, i), True),
        (lambda i: (4 * i + 1) // 2, True),
        (lambda i: (i + 14) % 16, True),
        (lambda i: jnp.clip(i, 0, 9), True),
        (lambda i: (i * 10).astype(jnp.int8).astype(jnp.int32), True),
        (lambda i: i // 10, True),
        (lambda i: (i * 20).astype(jnp.int8).astype(jnp.int32), False),
        (lambda i: i * 2**28, False),
        (lambda i: i // 2, False),
        (lambda i: i % 4, False),
        (lambda i: i * i, False),
        (lambda i: jnp.minimum(i, 5), False),
        (lambda i: jnp.where(i == 4, 0, i), False),
        (lambda i: lax.clamp(4, i, 20), False),
        (lambda i: lax.clamp(0, i, 5), False),
        (lambda i: lax.div(0 * i + 40, i), False),
        (lambda i: lax.div(2 * i - 9, 2), False),
        (lambda i: lax.div(4 * i + 1, -2), False),
        (lambda i: (i - 5).astype(jnp.uint8).astype(jnp.int32), False),
        (lambda i: i & 6, False),
        (lambda i: i | 1, False),
        (lambda i: jnp.sign(i - 5), False),
        (lambda i: lax.select_n((i - 2).astype(bool), i, 2 * i), False),
    ],
)
def test_index_against_evaluating_it(index, is_affine):
    loop, _module = analyse(lambda: lax.while_loop(lambda c: c[0] < 10, lambda c: (c[0] + 1, index(c[0])), (2, 0)))
    found = loop.index(loop.following(loop.carries[-1]))
    assert (found is not None) == is_affine
    if is_affine:
        assert [found.at(trip) for trip in range(loop.trips)] == list(jax.jit(index)(np.arange(2, 10)))


@pytest.mark.skipif(not hasattr(stablehlo, "CollectiveReduceOp"), reason="this JAX has no collective_reduce")
def test_a_collective_reduce_of_an_invariant_is_not_invariant():
    loop, module = analyse(lambda x: lax.fori_loop(0, 3, lambda i, c: c + x, x), 1.0)
    invariant = next(value for value in loop.body.arguments if loop.is_invariant(value))
    with module.context, ir.Location.unknown(), ir.InsertionPoint(loop.terminator):
        reduced = ir.Operation.create("stablehlo.collective_reduce", [invariant.type], [invariant]).result
        negated = stablehlo.negate(invariant)
    assert Loop(loop.op).is_invariant(negated) and not Loop(loop.op).is_invariant(reduced)


@pytest.mark.parametrize(
    "advance", [lambda i: 2 * i + 1, lambda i: jnp.minimum(i, 3) + 2, lambda i: i.astype(jnp.int8).astype(int) + 1]
)
def test_a_carry_that_does_not_grow_by_a_constant_is_no_counter(advance):
    loop, _module = analyse(lambda: lax.while_loop(lambda i: i < 300, advance, 0))
    assert loop.counters == [] and loop.trips is None
