"""Random sharded convolutions, as JAX programs and with a NumPy reference, for the tests of partitioning.

This file also has the `partitioner` fixture, and a counter of the collectives in a compiled program.
"""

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
    """Run the test under Shardy, and also under GSPMD on the versions of JAX that have it."""
    before = jax.config.jax_use_shardy_partitioner
    jax.config.update("jax_use_shardy_partitioner", request.param == "shardy")
    yield request.param
    jax.config.update("jax_use_shardy_partitioner", before)


def count_collectives(compiled):
    """Count the collectives of each kind in the HLO of a compiled program."""
    pattern = r" (all-gather|all-reduce|all-to-all|collective-permute|reduce-scatter)(?:-start)?\("
    return collections.Counter(re.findall(pattern, compiled.as_text()))


def op_shapes(conv, layout):
    """Return the shapes of the op's input, kernel and result, with their dimensions in the order of `layout`."""
    on_batch, on_features = (conv.groups, 1) if layout.batch_grouped else (1, conv.groups)
    shapes = (
        (on_batch * conv.batch, *conv.input_shape[1:-2], on_features * conv.inputs),
        (*conv.kernel_shape[:-3], conv.inputs, conv.groups * conv.outputs),
        (*conv.result_shape[:-2], conv.groups * conv.outputs),
    )
    return [
        in_layout_order(axes, shape)
        for axes, shape in zip((layout.input, layout.kernel, layout.result), shapes, strict=True)
    ]


def in_layout_order(axes, items):
    """Reorder one item for each dimension, so that item `i` ends up at position `axes[i]`."""
    return tuple(items[axes.index(axis)] for axis in range(len(axes)))


# `lax.conv_general_dilated` cannot express everything that the op can, such as a reversed window. This primitive can.
convolve = jax.extend.core.Primitive("any_convolution")
convolve.def_abstract_eval(lambda x, k, *, conv, layout: jax.core.ShapedArray(op_shapes(conv, layout)[2], x.dtype))
mlir.register_lowering(
    convolve,
    lambda _, x, k, *, conv, layout: [build_convolution(conv, layout, Tensor(x), Tensor(k), x.type.element_type).value],
)


def reference(conv, layout, x, kernel):
    """Compute the convolution in NumPy, one tap at a time."""
    x = x.transpose(layout.input)
    kernel = kernel.transpose(layout.kernel)
    if layout.batch_grouped:
        x = np.moveaxis(x.reshape(conv.groups, conv.batch, *x.shape[1:]), 0, -2)
    x = x.reshape(conv.input_shape)
    kernel = kernel.reshape(*kernel.shape[:-1], conv.groups, conv.outputs)
    y = np.zeros(conv.result_shape, x.dtype)
    for taps in itertools.product(*(range(window.taps) for window in conv.windows)):
        outputs, inputs = [range(conv.batch)], [range(conv.batch)]
        for tap, w in zip(taps, conv.windows, strict=True):
            # Find where each output reads the dilated input, and keep the outputs that meet a real element there.
            offset = (w.taps - 1 - tap if w.reversed else tap) * w.kernel_dilation - w.low
            positions = np.arange(w.output) * w.stride + offset
            is_real = (positions % w.input_dilation == 0) & (positions >= 0) & (positions < w.size * w.input_dilation)
            outputs.append(np.flatnonzero(is_real))
            inputs.append(positions[outputs[-1]] // w.input_dilation)
        y[np.ix_(*outputs)] += np.einsum("...gi,igo->...go", x[np.ix_(*inputs)], kernel[taps])
    return y.reshape(*y.shape[:-2], -1).transpose(np.argsort(layout.result))


@dataclass(frozen=True)
class ShardedConvolution:
    """One drawn convolution, with a sharding for each of its tensors."""

    conv: Convolution
    layout: Layout
    specs: tuple[P, P, P]
    """The shardings of the input, the kernel and the result."""

    def arguments(self, rng):
        """Draw an input and a kernel of small integers, whose sums are exact in any order."""
        return [rng.integers(-3, 4, shape).astype(np.float32) for shape in op_shapes(self.conv, self.layout)[:2]]

    def apply(self, mesh, x, kernel):
        """Trace the convolution, with its operands and its result constrained to their shardings on `mesh`."""

        def constrain(array, spec):
            return jax.lax.with_sharding_constraint(array, NamedSharding(mesh, spec))

        y = convolve.bind(
            constrain(x, self.specs[0]), constrain(kernel, self.specs[1]), conv=self.conv, layout=self.layout
        )
        return constrain(y, self.specs[2])


def draw_mesh(rng):
    """Draw one of `MESHES`, on the first devices."""
    shape = MESHES[rng.integers(len(MESHES))]
    devices = np.array(jax.devices()[: math.prod(shape.values())])
    return jax.sharding.Mesh(devices.reshape(list(shape.values())), tuple(shape))


def parallel_window(rng, n):
    """Draw a parallel dimension of size `n`, in one of XLA's three encodings or the two more that their
    gradients have.
    """
    stride, pad, input_dilation, kernel_dilation = [
        (n - 1, 0, n, 1),
        (1, 0, n, n - 1),
        (n, n - 1, n - 1, 1),
        (n, (n - 1) ** 2, 1, n - 1),
        (1, n - 1, n - 1, n),
    ][rng.integers(5)]
    return Window(n, n, stride, pad, pad, input_dilation, kernel_dilation, bool(rng.integers(2)))


def any_window(rng, size, taps):
    """Draw a stride, padding and dilations for this size and number of taps, such that there is at least one output."""
    while True:
        stride, input_dilation, kernel_dilation = (int(rng.choice([1, 1, 1, 2, 3])) for _ in range(3))
        low, high = rng.integers(-1, 4 + taps // 4, 2).tolist()
        if (
            window := Window(size, taps, stride, low, high, input_dilation, kernel_dilation, rng.random() < 0.2)
        ).output:
            return window


def draw_layout(rng, rank, groups):
    """Draw an order of dimensions for each tensor, and whether the groups are batch groups."""
    return Layout(*(tuple(rng.permutation(rank + 2).tolist()) for _ in range(3)), groups > 1 and rng.random() < 0.5)


def draw_any(rng, mesh):
    """Draw a convolution whose three tensors are sharded independently of one another, evenly or not."""

    def window():
        size = int(rng.integers(2, 10))
        if rng.random() < 0.35:
            return parallel_window(rng, size)
        return any_window(rng, size + 3, int(rng.choice([1, 2, 3, size, size + 2])))

    rank = int(rng.choice([0, 1, 1, 2, 2, 3]))
    batch, groups, inputs, outputs = (int(rng.choice(sizes)) for sizes in [[1, 2, 3, 4], [1, 1, 2, 4, 6]] * 2)
    conv = Convolution(tuple(window() for _ in range(rank)), batch, groups, inputs, outputs)

    def spec():
        targets = {str(name): rng.integers(rank + 3) for name in rng.permutation(mesh.axis_names)}
        return P(*(tuple(name for name in targets if targets[name] == axis) or None for axis in range(rank + 2)))

    return ShardedConvolution(conv, draw_layout(rng, rank, groups), (spec(), spec(), spec()))


def draw_agreeing(rng, mesh):
    """Draw a convolution whose three tensors agree on what each mesh axis shards, evenly, so that nothing needs
    gathering.
    """
    rank = int(rng.choice([1, 1, 2, 2, 4]))
    # Features inside a group cannot be sharded alone, so a draw has either groups or sharded features.
    grouped = rng.random() < 0.5
    # Assign each mesh axis to one part of the convolution, where an integer is a spatial dimension.
    parts = [*(["groups"] if grouped else ["inputs", "outputs"]), "batch", *range(min(rank, 2)), "nothing"]
    targets = {str(name): parts[rng.integers(len(parts))] for name in rng.permutation(mesh.axis_names)}
    axes = collections.defaultdict(tuple, {part: tuple(n for n in targets if targets[n] == part) for part in parts})

    def size(part, min_per_shard=1):
        """Draw a size for `part` that its mesh axes divide."""
        return math.prod(mesh.shape[name] for name in axes[part]) * int(rng.integers(min_per_shard, min_per_shard + 2))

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
        in_layout_order(
            layout.input, [on_batch + axes["batch"], *(axes[i] for i in range(rank)), on_features + axes["inputs"]]
        ),
        in_layout_order(layout.kernel, [*on_kernel, axes["inputs"], axes["groups"] + axes["outputs"]]),
        in_layout_order(layout.result, [axes["batch"], *on_result, axes["groups"] + axes["outputs"]]),
    )
    return ShardedConvolution(conv, layout, tuple(P(*(names or None for names in spec)) for spec in specs))


def lower_draws(draws, mesh, arguments, *, sharded_borders, platform="cpu"):
    """Lower all `draws` as one program, which takes less time to compile than one for each.

    With `sharded_borders`, the program's arguments and results have the draws' shardings. Otherwise they are
    replicated.
    """

    def program(arguments):
        return [draw.apply(mesh, *pair) for draw, pair in zip(draws, arguments, strict=True)]

    borders = [[NamedSharding(mesh, spec if sharded_borders else P()) for spec in draw.specs] for draw in draws]
    jitted = jax.jit(program, in_shardings=([b[:2] for b in borders],), out_shardings=[b[2] for b in borders])
    return jitted.trace(arguments).lower(lowering_platforms=(platform,))
