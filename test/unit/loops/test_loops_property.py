"""Check that random loops under `shard_map`, movable or not, give exactly the same results after collective-pipeline.

The numbers are small integers, so that every order of summation is exact. Initial values and invariants differ between
the devices, and every device's results are compared. Each drawn loop also knows how many collectives should move.
"""

import random
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P
from loop_checks import PASS, assert_same, assert_stable, compiled, mesh, remarks

pytestmark = pytest.mark.usefixtures("quick_compiles")

# The shape of every collective's operand on one device.
SHAPE = (8, 3, 16)
SIZES = {"a": 2, "b": 4, ("a", "b"): 8}
DEVICES = P(("a", "b"))
PIPELINING_ONLY = f"{PASS}{{hoist=false accumulate=false sink=false forward backward}}"
ALL_REWRITES = f"{PASS}{{forward backward}}"


@dataclass
class TripValues:
    """What one trip offers to the parts of a loop: its number, and three kinds of operand."""

    number: jax.Array
    varying: jax.Array
    """A value that depends on earlier trips."""
    sliced: jax.Array
    """A slice of an input, which is known a trip ahead."""
    fixed: jax.Array
    """An invariant."""


@dataclass
class LoopPart:
    """One collective and one carry. `step(trip, carry)` gives the next carry, and with `stacks` also a value to
    stack.
    """

    name: str
    shape: tuple
    step: object
    moves: bool
    """Whether the default rewrites should move the collective out of the loop."""
    stacks: bool = False


@dataclass
class DrawnLoop:
    """A random loop. `kind` says which of JAX's loops it uses, and "while" has an unknown trip count."""

    kind: str
    trips: int
    dtype: np.dtype
    rng: random.Random
    parts: list = field(default_factory=list)

    @property
    def is_counted(self):
        return self.kind != "while"

    def result_shape(self, function):
        local = jax.shard_map(function, mesh=mesh(), in_specs=P(), out_specs=P(), check_vma=False)
        return jax.eval_shape(local, jax.ShapeDtypeStruct(SHAPE, self.dtype)).shape


def draw_collective(rng):
    """Return one of the five collectives, over random axes and dimensions."""
    axes = rng.choice(list(SIZES))
    split, join = rng.choice([0, 2]), rng.randrange(3)
    tiled = rng.random() < 0.7
    pairs = [(i, (i + 1) % SIZES[axes]) for i in range(SIZES[axes] - rng.randrange(2))]
    return rng.choice(
        [
            lambda x: lax.psum(x, axes),
            lambda x: lax.all_gather(x, axes, axis=join, tiled=tiled),
            lambda x: lax.psum_scatter(x, axes, scatter_dimension=split, tiled=True),
            lambda x: lax.all_to_all(x, axes, split, join, tiled=True),
            lambda x: lax.ppermute(x, axes, pairs),
        ]
    )


def draw_formatting(rng, is_linear):
    """Return a function of a result and an invariant that applies up to three formatting ops, all linear if
    `is_linear`.
    """
    choices = [
        lambda y, _: y.T,
        lambda y, _: y.reshape(y.shape[-1], -1),
        lambda y, _: y[..., ::2],
        lambda y, _: jnp.flip(y, 0),
        lambda y, _: jnp.broadcast_to(y[:, None], (y.shape[0], 2, *y.shape[1:])),
        lambda y, _: lax.pad(y, np.zeros((), y.dtype), [(1, 0, 1)] + [(0, 2, 0)] * (y.ndim - 1)),
        lambda y, _: y[:2].sum(0, keepdims=True, dtype=y.dtype),
        lambda y, _: -y,
        lambda y, _: y * 2,
        lambda y, fixed: y - fixed,
        lambda y, fixed: fixed - y,
    ]
    if not is_linear:
        choices += [
            lambda y, fixed: y * fixed,
            lambda y, fixed: jnp.where(y > fixed, y, fixed),
            lambda y, fixed: lax.clamp(fixed, y, fixed + 3),
            lambda y, fixed: lax.pad(y, fixed, [(1, 1, 0)] * y.ndim),
            lambda y, _: jnp.concatenate([y, abs(y)], -1),
            lambda y, _: y.astype(jnp.int8).astype(y.dtype) if y.dtype.kind == "i" else y,
            lambda y, _: y.max(-1, keepdims=True),
        ]
    steps = rng.choices(choices, k=rng.randrange(4))

    def apply(y, fixed):
        for step in steps:
            y = step(y, fixed)
        return y

    return apply


def draw_part(loop):
    """Return a random use of a collective. Over half of the draws match a rewrite, and the others are near misses."""
    rng, trips = loop.rng, loop.trips
    name = rng.choice(
        [
            *["stacked", "written", "summed"] * 4,
            *("hoisted", "maximum", "decayed", "nonlinear", "weighted", "read_sum", "read_buffer", "overwritten"),
            *("too_long", "scatter_added", "conditional", "last", "sliced", "sliced"),
        ]
    )
    if name == "stacked" and not loop.kind.startswith("scan"):
        name = "written"
    collective = draw_collective(rng)
    if name == "maximum":
        axes = rng.choice(list(SIZES))
        moves = loop.dtype.kind != "f"
        return LoopPart(name, SHAPE, lambda trip, c: jnp.maximum(c, lax.pmax(trip.varying, axes)), moves)
    formatting = draw_formatting(rng, is_linear=name != "stacked" and name != "written")
    shape = loop.result_shape(lambda x: formatting(collective(x), x[0, 0, 0]))

    def value(trip, operand=None):
        return formatting(collective(trip.varying if operand is None else operand), trip.fixed[0, 0, 0])

    # Draw how a part that writes to a buffer does so.
    axis = rng.randrange(len(shape))
    backwards = rng.random() < 0.5
    how = rng.choice(["slice", "block", "set"])
    slots = max(trips, 1) + (name == "too_long")
    stack = (*shape[:axis], slots, *shape[axis:])
    if how == "block":
        stack = (*shape[:axis], slots * shape[axis], *shape[axis + 1 :])

    def write(buffer, number, update):
        index = trips - 1 - number if backwards else number
        if how == "set":
            return buffer.at[(*[slice(None)] * axis, index)].set(update)
        if how == "block":
            return lax.dynamic_update_slice_in_dim(buffer, update, index * shape[axis], axis)
        return lax.dynamic_update_index_in_dim(buffer, update, index, axis)

    subtracts = rng.random() < 0.3
    # For each kind of part: the shape of its carry, its step, and whether its collective should move.
    shape_step_moves = {
        "stacked": ((), lambda t, c: (c, value(t)), True),
        "written": (stack, lambda t, c: write(c, t.number, value(t)), loop.is_counted and loop.kind != "scan_unrolled"),
        "summed": (shape, lambda t, c: c - value(t) if subtracts else value(t) + c, True),
        "hoisted": (shape, lambda t, c: jnp.maximum(-c, value(t, t.fixed * 2)), True),
        "sliced": (shape, lambda t, c: jnp.maximum(-c, value(t, t.sliced)), False),
        "decayed": (shape, lambda t, c: value(t) - c, False),
        "nonlinear": (shape, lambda t, c: c + value(t) // 2, False),
        "weighted": (shape, lambda t, c: c + value(t) * t.varying[0, 0, 0], False),
        "read_sum": (shape, lambda t, c: c + value(t, t.varying + (c.ravel()[0] > 0)), False),
        "read_buffer": (stack, lambda t, c: write(c, t.number, value(t, t.varying + (c.ravel()[0] > 0))), False),
        "overwritten": (stack, lambda t, c: write(c, t.number // 2, value(t)), False),
        "too_long": (stack, lambda t, c: write(c, t.number, value(t)), False),
        "scatter_added": ((2, *shape), lambda t, c: c.at[t.number % 2].add(value(t)), False),
        "conditional": (shape, lambda t, c: lax.cond(t.number % 2 == 0, lambda: c + value(t), lambda: c), False),
        "last": (shape, lambda t, c: value(t), False),
    }
    return LoopPart(name, *shape_step_moves[name], stacks=name == "stacked")


def draw_loop(seed):
    """Return the loop for `seed`, with one to three parts."""
    rng = random.Random(seed)
    kind = rng.choice(["scan", "scan", "scan_reverse", "scan_unrolled", "fori", "while", "countdown"])
    trips = rng.choice([4, 6] if kind == "scan_unrolled" else [0, 1, 3] if kind == "while" else [2, 3, 5])
    loop = DrawnLoop(
        kind, trips, np.dtype(rng.choice(["float32", "float32", "float16", "int32", "int8", "uint8"])), rng
    )
    loop.parts = [draw_part(loop) for _ in range(rng.randint(1, 3))]
    return loop


def run_loop(loop, xs, fixed, count, carries):
    """Trace the loop on one device. Return its final state and carries, and what it has stacked."""

    def step(number, state, carries):
        sliced = xs[number]
        state = jnp.where(state > 0, sliced, state + 1)
        trip = TripValues(number, state, sliced, fixed)
        results = [part.step(trip, carry) for part, carry in zip(loop.parts, carries, strict=True)]
        carries = [r[0] if part.stacks else r for part, r in zip(loop.parts, results, strict=True)]
        return (state, carries), [r[1] for part, r in zip(loop.parts, results, strict=True) if part.stacks]

    start = (fixed, carries)
    if loop.kind == "fori":
        return lax.fori_loop(3, 3 + loop.trips, lambda i, c: step(i - 3, *c)[0], start), []
    if loop.kind == "while":
        return lax.fori_loop(0, count, lambda i, c: step(i, *c)[0], start), []
    if loop.kind == "countdown":

        def count_down(c):
            return c[0] - 2, step(loop.trips - c[0] // 2, *c[1])[0]

        return lax.while_loop(lambda c: c[0] != 0, count_down, (2 * loop.trips, start))[1], []

    def scanned(c, _):
        carry, stacked = step(c[0], *c[1])
        return (c[0] + 1, carry), stacked

    reverse, unroll = loop.kind == "scan_reverse", 1 + (loop.kind == "scan_unrolled")
    (_, carry), stacked = lax.scan(scanned, (0, start), length=loop.trips, reverse=reverse, unroll=unroll)
    return carry, stacked


def build_program(loop, is_nested):
    """Return the jitted program and its arguments. With `is_nested`, the loop is inside a `scan` of two trips."""

    def local(xs, fixed, count):
        xs, fixed = xs[0], fixed[0]
        carries = [jnp.full(part.shape, fixed[1, 1, 1]) for part in loop.parts]
        if is_nested:

            def outer(carries, x):
                (_, carries), stacked = run_loop(loop, jnp.minimum(xs, x), fixed, count, carries)
                return carries, stacked

            results = lax.scan(outer, carries, xs[:2])
        else:
            results = run_loop(loop, xs, fixed, count, carries)
        return jax.tree.map(lambda result: result[None], results)

    rng = np.random.default_rng(loop.rng.randrange(1 << 30))
    # 8-bit integers get numbers that make their sums wrap round.
    high = 100 if loop.dtype.itemsize == 1 else 2
    xs, fixed = (rng.integers(-1, high, (8, *shape)).astype(loop.dtype) for shape in ((7, *SHAPE), SHAPE))
    specs = {"in_specs": (DEVICES, DEVICES, P()), "out_specs": DEVICES}
    return jax.jit(jax.shard_map(local, mesh=mesh(), check_vma=False, **specs)), (xs, fixed, np.int32(loop.trips))


def check_loop(seed):
    """Check the remarks and the values of one loop, with the default rewrites and then with pipelining."""
    loop = draw_loop(seed)
    is_nested = seed % 5 == 4
    fn, args = build_program(loop, is_nested)
    expected = fn(*args)
    moved, stayed = remarks(fn, *args)
    if not is_nested and loop.kind != "scan_unrolled":
        legal = sum(part.moves for part in loop.parts)
        assert (sum("combined" not in m for m in moved), len(stayed)) == (legal, len(loop.parts) - legal), loop
    assert moved or stayed
    assert_stable(fn, *args, changes=bool(moved))
    if moved:
        assert_same(compiled(fn, *args)(*args), expected)

    passes = PIPELINING_ONLY if seed % 2 else ALL_REWRITES
    shifted = [message for message in remarks(fn, *args, passes=passes)[0] if "overlap" in message]
    names = {part.name for part in loop.parts}
    if loop.is_counted and loop.kind != "scan_unrolled" and names & {"decayed", "nonlinear", "too_long", "last"}:
        assert any("delayed" in message for message in shifted), loop
    if loop.is_counted and loop.trips > 2 and "sliced" in names:
        assert any("early" in message for message in shifted), loop
    if shifted:
        assert_stable(fn, *args, changes=True, passes=passes)
        assert_same(compiled(fn, *args, passes=passes)(*args), expected)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(20))
def test_random_loop(seed):
    check_loop(seed)
