"""Chains of ops on a sharded grid, drawn at random. All their values are whole numbers, or quarters of them."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import P, lax
from jax.sharding import Mesh, NamedSharding

MESHES = [(4, 2), (2, 4), (2, 2), (8, 1), (3, 2), (2, 3), (5, 1)]
# A tensor is (batch, height, width, features).
SPECS = [(None, "a", "b"), (None, "b", "a"), ("b", "a"), (None, ("a", "b")), (None, None, ("b", "a")), ("a", None, "b")]
SPECS += [(None, "a"), (None, "a", "b"), (None, "a", "b")]


class Draw:
    """Each method gives a function of a tensor of this shape."""

    def __init__(self, rng, shape):
        self.rng, self.shape = rng, shape
        self.axis = self.pick(1, 2)
        self.size = shape[self.axis]

    def pick(self, *values):
        return values[self.rng.integers(len(values))]

    def between(self, low, high):
        return int(self.rng.integers(low, max(low, high) + 1))

    def on_axis(self, value, other):
        return tuple(value if axis == self.axis else other for axis in range(4))

    def at(self, index):
        return self.on_axis(index, slice(None))

    def numbers(self, *shape):
        return self.rng.integers(-1, 2, shape).astype("f")

    def some(self, size):
        start = self.between(0, min(3, size - 1))
        return slice(start, self.between(max(start + 1, size - 3), size), self.pick(1, 1, 1, 2, 3))

    def padding(self):
        widths = [(0, 0), *[(self.between(0, 3), self.between(0, 3)) for _ in "hw"], (0, 0)]
        mode = self.pick("constant", "edge", "wrap", "wrap", "reflect", "symmetric")
        options = {"constant_values": self.pick(0, 2)} if mode == "constant" else {}
        return lambda x: jnp.pad(x, widths, mode, **options)

    def holes(self):
        widths, value = (
            self.on_axis((self.between(-1, 2), self.between(0, 2), self.between(0, 2)), (0, 0, 0)),
            self.pick(0, 1),
        )
        return lambda x: lax.pad(x, np.float32(value), widths)

    def roll(self):
        by, axes = self.pick(1, -1, 2, -3, self.size // 2, self.size - 1), self.pick(self.axis, (1, 2))
        return lambda x: jnp.roll(x, by, axes) - x

    def stencil(self):
        shifts = [(self.between(-2, 2), self.between(-1, 1)) for _ in range(3)]
        return lambda x: sum(jnp.roll(x, by, (1, 2)) for by in shifts)

    def difference(self):
        return lambda x: jnp.diff(x, axis=self.axis)

    def slices(self):
        index = slice(None), self.some(self.shape[1]), self.some(self.shape[2])
        return lambda x: x[index]

    def flip(self):
        step = self.pick(-1, -1, -2)
        return lambda x: x[self.at(slice(None, None, step))]

    def concatenation(self):
        first, second = self.at(self.some(self.size)), self.at(slice(self.between(1, 2)))
        return self.pick(
            lambda x: jnp.concatenate([x[second] * 2, x, jnp.ones_like(x[second])], self.axis),
            lambda x: jnp.concatenate([x, -x[first]], self.axis),
            lambda x: jnp.concatenate([x[first], x], self.axis),
            lambda x: jnp.concatenate([x, abs(x)], 3)[..., 1:-1],
        )

    def repeat(self):
        count = self.between(2, 3)
        return lambda x: x.repeat(count, self.axis)

    def shuffle(self):
        n, h, w, c = self.shape
        if c % 2 == 0:
            return lambda x: x.reshape(n, h, w, 2, c // 2).transpose(0, 1, 3, 2, 4).reshape(n, 2 * h, w, c // 2)
        return lambda x: x

    def update(self):
        index, kind = (slice(None), self.some(self.shape[1]), self.some(self.shape[2])), self.pick("set", "add", "set")
        row, other = (self.at(self.pick(0, 1 % self.size, -1, self.size // 2)) for _ in range(2))
        start = self.on_axis(self.between(0, 1), 0)
        return self.pick(
            lambda x: getattr(x.at[index], kind)(-x[index]),
            lambda x: getattr(x.at[index], kind)(1.0),
            lambda x: getattr(x.at[row], kind)(2 * x[other] - x[row]),
            lambda x: lax.dynamic_update_slice(x, -x[self.at(slice(1, None))], start),
        )

    def taken(self):
        size = self.size
        indices = self.pick(lambda: (jnp.arange(size) + 1) % size, lambda: jnp.arange(-2, size + 1).clip(0, size - 1))
        return lambda x: x[self.at(indices())]

    def resize(self):
        method, factor = self.pick(
            ("nearest", 2), ("nearest", 3), ("linear", 2), ("nearest", 1 / 2), ("nearest", 1 / 3)
        )
        size = self.size * factor
        shape = [round(size) if axis == self.axis and size % 1 == 0 else n for axis, n in enumerate(self.shape)]
        return lambda x: jax.image.resize(x, shape, method) * 4

    def convolution(self):
        features, taps = self.shape[3], [self.between(1, 4) for _ in "hw"]
        groups = self.pick(1, 1, features)
        kernel = self.numbers(*taps, features // groups, groups * self.between(1, 2))
        strides, spread, dilation = ([self.pick(1, 1, 1, 2, self.pick(1, 3)) for _ in "hw"] for _ in range(3))
        spread = self.pick([1, 1], [1, 1], spread)
        padding = self.pick([(0, 0)] * 2, [(self.between(0, 3), self.between(0, 3)) for _ in "hw"])
        order = self.pick((0, 1, 2, 3), (0, 1, 2, 3), (0, 3, 1, 2), (2, 0, 3, 1))
        layout = "".join("NHWC"[axis] for axis in order)

        def convolve(x, weight):
            arguments = strides, padding, spread, dilation, (layout, "HWIO", layout), groups
            return lax.conv_general_dilated(x.transpose(order), kernel * weight, *arguments).transpose(
                np.argsort(order)
            )

        return Weighted(convolve)

    def pool(self):
        window, strides = ((1, self.between(1, most), self.between(1, most), 1) for most in (3, 2))
        start, reducer = self.pick((0.0, lax.add), (-np.inf, lax.max), (np.inf, lax.min))
        padding = self.pick("SAME", "VALID")
        return lambda x: lax.reduce_window(x, start, reducer, window, strides, padding)

    def running(self):
        backwards = self.pick(False, True)
        return lambda x: lax.cumsum(x, self.axis, backwards)

    def statistic(self):
        axes = self.pick((1, 2), self.axis, (0, 1, 2))
        reduce = self.pick(jnp.sum, lambda x, *a, **k: lax.stop_gradient(jnp.max(x, *a, **k)))
        return lambda x: x - reduce(x, axes, keepdims=True)

    def dense(self):
        matrix = self.numbers(self.shape[3], self.between(1, 4))
        return Weighted(lambda x, weight: x @ (matrix * weight))

    def position(self):
        return lambda x: jnp.where(lax.broadcasted_iota(np.int32, x.shape, self.axis) % 3 == 1, x, -x)

    def control(self):
        """Its body is cut or padded to its input's shape."""
        body = chain(self.rng, self.shape, self.between(1, 2), [name for name in OPS if name != "control"])
        trips = self.between(1, 3)

        def step(x, weight):
            y = body(x, weight)
            return lax.pad(y, np.float32(0), [(0, old - new, 0) for old, new in zip(x.shape, y.shape, strict=True)])

        def scanned(x, weight):
            last, all_ = lax.scan(lambda x, _: (step(x, weight), x), x, length=trips)
            return last + all_[0]

        return Weighted(
            self.pick(
                scanned,
                lambda x, weight: lax.fori_loop(0, trips, lambda _, y: step(y, weight) - x, jnp.ones_like(x)),
                lambda x, weight: lax.cond(x.sum() > 0, step, lambda x, _: -x, x, weight),
                jax.checkpoint(step),
                jax.jit(step),
            )
        )


class Weighted(NamedTuple):
    function: object


OPS = (
    "padding padding holes roll stencil difference slices flip concatenation repeat shuffle update update taken resize"
)
OPS = [*OPS.split(), "convolution", "convolution", "convolution", "pool", "pool", "running", "statistic", "dense"]
OPS += ["position", "control", "control"]


def chain(rng, shape, length, names=OPS):
    """A function of a tensor and a scalar weight. It lists its ops in `words`."""
    steps, words = [], []
    while len(steps) < length:
        drawn = getattr(Draw(rng, shape), name := names[rng.integers(len(names))])()
        step = drawn.function if isinstance(drawn, Weighted) else lambda x, _, drawn=drawn: drawn(x)
        try:
            made = jax.eval_shape(step, jax.ShapeDtypeStruct(shape, "f"), np.float32(1)).shape
        except (TypeError, ValueError):
            continue
        if min(made[1:3]) > 1 and 0 < math.prod(made) < 40_000:
            shape, steps, words = made, [*steps, step], [*words, f"{name} {made}"]

    def run(x, weight):
        for step in steps:
            x = step(x, weight)
            # This keeps the numbers small, and hides no wrong one.
            x = x - lax.stop_gradient(7 * jnp.floor((x + 3) / 8))
        return x

    run.words = words
    return run


class Case(NamedTuple):
    whole: object
    sharded: object
    arguments: tuple
    words: str


def draw_case(seed, names=OPS, has_gradient=None):
    rng = np.random.default_rng(seed)
    sizes, spec = MESHES[rng.integers(len(MESHES))], SPECS[rng.integers(len(SPECS))]
    devices = np.array(jax.devices())[rng.permutation(8) if rng.random() < 0.4 else np.arange(8)]
    mesh = Mesh(devices[: math.prod(sizes)].reshape(sizes), ("a", "b"))
    sides = [int(rng.choice([8, 12, 16, 24, 24, 32, 48, rng.integers(3, 40)])) for _ in "hw"]
    shape = int(rng.choice([1, 2, 4])), *sides, int(rng.integers(1, 4))
    model = chain(rng, shape, int(rng.integers(1, 5)), names)
    has_gradient = rng.random() < 0.6 if has_gradient is None else has_gradient

    def whole(x, weight):
        if not has_gradient:
            return model(x, weight)
        y, pull = jax.vjp(model, x, weight)
        return y, pull(jnp.sign(y))

    def sharded(x, weight):
        return whole(lax.with_sharding_constraint(x, NamedSharding(mesh, P(*spec))), weight)

    arguments = rng.integers(-3, 4, shape).astype("f"), np.float32(1)
    words = f"seed {seed}: {shape} as {spec} on {sizes}, {'gradient of ' * has_gradient}{model.words}"
    return Case(jax.jit(whole), jax.jit(sharded, in_shardings=NamedSharding(mesh, P())), arguments, words)
