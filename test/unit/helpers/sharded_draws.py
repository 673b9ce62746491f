"""Random convolutions with meshes and shardings, as JAX programs and in NumPy."""

import collections
import itertools
import math
import re
from dataclasses import dataclass, replace

import jax
import jax.extend
import numpy as np
import pytest
from jax.interpreters import mlir
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from hlopass.dialect_utils import Tensor
from hlopass.dialect_utils.conv.convolution import Convolution, Window
from hlopass.dialect_utils.conv.op import Layout, build_convolution

MESHES = [{"a": 8}, {"a": 4, "b": 2}, {"a": 2, "b": 4}, {"a": 2, "b": 2, "c": 2}, {"a": 3, "b": 2}, {"a": 2, "b": 1}]


@pytest.fixture(params=["shardy", "gspmd"] if jax.__version_info__ < (0, 12) else ["shardy"])
def partitioner(request):
    before = jax.config.jax_use_shardy_partitioner
    jax.config.update("jax_use_shardy_partitioner", request.param == "shardy")
    yield request.param
    jax.config.update("jax_use_shardy_partitioner", before)


def count_collectives(compiled):
    pattern = r" (all-gather|all-reduce|all-to-all|collective-permute|reduce-scatter)(?:-start)?\("
    return collections.Counter(re.findall(pattern, compiled.as_text()))


def op_shapes(conv, layout):
    """The shapes of the input, the kernel and the result."""
    on_batch, on_features = (conv.groups, 1) if layout.batch_grouped else (1, conv.groups)
    shapes = (
        (on_batch * conv.batch, *conv.input_shape[1:-2], on_features * conv.inputs),
        (*conv.kernel_shape[:-3], conv.inputs, conv.groups * conv.outputs),
        (*conv.result_shape[:-2], conv.groups * conv.outputs),
    )
    return [
        place(axes, shape) for axes, shape in zip((layout.input, layout.kernel, layout.result), shapes, strict=True)
    ]


def place(axes, items):
    return tuple(items[axes.index(axis)] for axis in range(len(axes)))


# `lax.conv_general_dilated` cannot say everything that the op can, such as a reversed window.
convolve = jax.extend.core.Primitive("any_convolution")
convolve.def_abstract_eval(lambda x, k, *, conv, layout: jax.core.ShapedArray(op_shapes(conv, layout)[2], x.dtype))
mlir.register_lowering(
    convolve,
    lambda _, x, k, *, conv, layout: [build_convolution(conv, layout, Tensor(x), Tensor(k), x.type.element_type).value],
)


def reference(conv, layout, x, kernel):
    x, kernel = x.transpose(layout.input), kernel.transpose(layout.kernel)
    if layout.batch_grouped:
        x = np.moveaxis(x.reshape(conv.groups, conv.batch, *x.shape[1:]), 0, -2)
    x, kernel = x.reshape(conv.input_shape), kernel.reshape(*kernel.shape[:-1], conv.groups, conv.outputs)
    y = np.zeros(conv.result_shape, x.dtype)
    for taps in itertools.product(*(range(window.taps) for window in conv.windows)):
        outputs, inputs = [range(conv.batch)], [range(conv.batch)]
        for tap, w in zip(taps, conv.windows, strict=True):
            at = np.arange(w.output) * w.stride + (w.taps - 1 - tap if w.reversed else tap) * w.kernel_dilation - w.low
            outputs.append(np.flatnonzero((at % w.input_dilation == 0) & (at >= 0) & (at < w.size * w.input_dilation)))
            inputs.append(at[outputs[-1]] // w.input_dilation)
        y[np.ix_(*outputs)] += np.einsum("...gi,igo->...go", x[np.ix_(*inputs)], kernel[taps])
    return y.reshape(*y.shape[:-2], -1).transpose(np.argsort(layout.result))


@dataclass(frozen=True)
class Draw:
    conv: Convolution
    layout: Layout
    specs: tuple[P, P, P]

    def arguments(self, rng):
        return [rng.integers(-3, 4, shape).astype(np.float32) for shape in op_shapes(self.conv, self.layout)[:2]]

    def apply(self, mesh, x, kernel):
        def pin(array, spec):
            return jax.lax.with_sharding_constraint(array, NamedSharding(mesh, spec))

        y = convolve.bind(pin(x, self.specs[0]), pin(kernel, self.specs[1]), conv=self.conv, layout=self.layout)
        return pin(y, self.specs[2])


def draw_mesh(rng):
    shape = MESHES[rng.integers(len(MESHES))]
    devices = np.array(jax.devices()[: math.prod(shape.values())])
    return jax.sharding.Mesh(devices.reshape(list(shape.values())), tuple(shape))


def parallel_window(rng, n):
    """XLA's three encodings, and the two more that their gradients have."""
    stride, pad, left, right = [
        (n - 1, 0, n, 1),
        (1, 0, n, n - 1),
        (n, n - 1, n - 1, 1),
        (n, (n - 1) ** 2, 1, n - 1),
        (1, n - 1, n - 1, n),
    ][rng.integers(5)]
    return Window(n, n, stride, pad, pad, left, right, bool(rng.integers(2)))


def any_window(rng, size, taps):
    while True:
        stride, left, right = (int(rng.choice([1, 1, 1, 2, 3])) for _ in range(3))
        low, high = rng.integers(-1, 4 + taps // 4, 2).tolist()
        if (window := Window(size, taps, stride, low, high, left, right, rng.random() < 0.2)).output:
            return window


def draw_layout(rng, rank, groups):
    return Layout(*(tuple(rng.permutation(rank + 2).tolist()) for _ in range(3)), groups > 1 and rng.random() < 0.5)


def draw_any(rng, mesh):
    """Each tensor is sharded its own way, evenly or not."""

    def window():
        size = int(rng.integers(2, 10))
        if rng.random() < 0.35:
            return parallel_window(rng, size)
        return any_window(rng, size + 3, int(rng.choice([1, 2, 3, size, size + 2])))

    rank = int(rng.choice([0, 1, 1, 2, 2, 3]))
    batch, groups, inputs, outputs = (int(rng.choice(sizes)) for sizes in [[1, 2, 3, 4], [1, 1, 2, 4, 6]] * 2)
    conv = Convolution(tuple(window() for _ in range(rank)), batch, groups, inputs, outputs)

    def spec():
        places = {str(name): rng.integers(rank + 3) for name in rng.permutation(mesh.axis_names)}
        return P(*(tuple(name for name in places if places[name] == axis) or None for axis in range(rank + 2)))

    return Draw(conv, draw_layout(rng, rank, groups), (spec(), spec(), spec()))


def draw_agreeing(rng, mesh):
    """The three tensors agree on what each mesh axis cuts, evenly, so nothing needs gathering."""
    rank = int(rng.choice([1, 1, 2, 2, 4]))
    # Features inside a group cannot be cut alone, so a draw has either groups or sharded features.
    grouped = rng.random() < 0.5
    parts = [*(["groups"] if grouped else ["inputs", "outputs"]), "batch", *range(min(rank, 2)), "nothing"]
    places = {str(name): parts[rng.integers(len(parts))] for name in rng.permutation(mesh.axis_names)}
    axes = collections.defaultdict(tuple, {part: tuple(n for n in places if places[n] == part) for part in parts})

    def size(part, least=1):
        return math.prod(mesh.shape[name] for name in axes[part]) * int(rng.integers(least, least + 2))

    windows, on_kernel, on_result = [], [], []
    for index in range(rank):
        kind = rng.choice(["parallel", "layer", "strided", "transposed", "gradient"]) if index < 2 else "layer"
        n = size(index, 2)
        window = {
            "parallel": parallel_window(rng, n),
            "layer": Window(n, 3, 1, 1, 1),
            "strided": Window(2 * n, 3, 2, 0, 1),
            "transposed": Window(n, 3, 1, 2, 1, 2),
            "gradient": Window(2 * n, 2 * n, 1, 1, 1),
        }[kind]
        windows.append(replace(window, reversed=False))
        on_kernel.append(axes[index] if kind in ("parallel", "gradient") else ())
        on_result.append(() if kind == "gradient" else axes[index])
    conv = Convolution(
        tuple(windows), size("batch"), size("groups", 2) if grouped else 1, *map(size, ("inputs", "outputs"))
    )
    layout = draw_layout(rng, rank, 1 if axes["batch"] else conv.groups)
    on_batch, on_features = (axes["groups"], ()) if layout.batch_grouped else ((), axes["groups"])
    specs = (
        place(layout.input, [on_batch + axes["batch"], *(axes[i] for i in range(rank)), on_features + axes["inputs"]]),
        place(layout.kernel, [*on_kernel, axes["inputs"], axes["groups"] + axes["outputs"]]),
        place(layout.result, [axes["batch"], *on_result, axes["groups"] + axes["outputs"]]),
    )
    return Draw(conv, layout, tuple(P(*(names or None for names in spec)) for spec in specs))


def lower_draws(draws, mesh, arguments, *, sharded_borders, platform="cpu"):
    """One program for all draws, which takes less time to compile than one for each."""

    def program(arguments):
        return [draw.apply(mesh, *pair) for draw, pair in zip(draws, arguments, strict=True)]

    borders = [[NamedSharding(mesh, spec if sharded_borders else P()) for spec in draw.specs] for draw in draws]
    jitted = jax.jit(program, in_shardings=([b[:2] for b in borders],), out_shardings=[b[2] for b in borders])
    return jitted.trace(arguments).lower(lowering_platforms=(platform,))
