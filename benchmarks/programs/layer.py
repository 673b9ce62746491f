"""A single convolution layer as JAX functions, and the layers of published models that the benchmarks time."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from hlopass.dialect_utils.conv.convolution import Window
from hlopass.passes.lib.cpu.codegen.footprint import count_input_reads

OPS = "output", "input gradient", "kernel gradient"


@dataclass(frozen=True)
class Layer:
    """The shape of a convolution layer of any rank.

    `size` is the input's spatial shape, and `features` are the input's and the output's. A transposed layer's output is
    `stride` times as large as its input.
    """

    batch: int
    size: tuple[int, ...]
    window: tuple[int, ...]
    features: tuple[int, int]
    stride: int = 1
    groups: int = 1
    dilation: int = 1
    transposed: bool = False
    dtype: str = "float32"
    channels_first: bool = False
    padded: bool = True

    @property
    def rank(self) -> int:
        """The number of spatial dimensions."""
        return len(self.size)

    @property
    def padding(self) -> list[tuple[int, int]]:
        """The low and high padding of each spatial dimension."""
        if self.transposed:
            totals = [taps + self.stride - 2 for taps in self.window]
            return [(total - total // 2, total // 2) for total in totals]
        spans = [(taps - 1) * self.dilation + 1 for taps in self.window]
        return lax.padtype_to_pads(self.size, spans, [self.stride] * self.rank, "SAME" if self.padded else "VALID")

    def forward(self, x: jax.Array, kernel: jax.Array) -> jax.Array:
        """Compute the layer's output."""
        spatial = "0123456"[: self.rank]
        data, weights = (f"NC{spatial}", f"OI{spatial}") if self.channels_first else (f"N{spatial}C", f"{spatial}IO")
        stride, holes = (1, self.stride) if self.transposed else (self.stride, 1)
        return lax.conv_general_dilated(
            x,
            kernel,
            window_strides=[stride] * self.rank,
            padding=self.padding,
            lhs_dilation=[holes] * self.rank,
            rhs_dilation=[self.dilation] * self.rank,
            dimension_numbers=(data, weights, data),
            feature_group_count=self.groups,
        )

    def step(self, x: jax.Array, kernel: jax.Array, cotangent: jax.Array) -> tuple[jax.Array, ...]:
        """Compute the layer's part of a training step: its output and its two gradients."""
        y, gradients = jax.vjp(self.forward, x, kernel)
        return y, *gradients(cotangent)

    def shapes(self) -> list[jax.ShapeDtypeStruct]:
        """Return the shapes of the arguments of `step`."""
        inputs, outputs = self.features
        if self.channels_first:
            shapes = (self.batch, inputs, *self.size), (outputs, inputs // self.groups, *self.window)
        else:
            shapes = (self.batch, *self.size, inputs), (*self.window, inputs // self.groups, outputs)
        x, kernel = (jax.ShapeDtypeStruct(shape, self.dtype) for shape in shapes)
        return [x, kernel, jax.eval_shape(self.forward, x, kernel)]

    def arguments(self) -> list[jax.Array]:
        """Return seeded random arguments for `step`."""
        rng = np.random.default_rng(0)
        return [jnp.asarray(rng.standard_normal(like.shape, np.float32), like.dtype) for like in self.shapes()]

    def exact_step(self, *arguments: jax.Array) -> list[np.ndarray]:
        """Compute `step` of a channels-last layer in float64, as a sum over the taps, with no convolution op."""
        stride, holes = (1, self.stride) if self.transposed else (self.stride, 1)
        sizes = self.shapes()[2].shape[1:-1]

        def forward(x: jax.Array, kernel: jax.Array) -> jax.Array:
            x = lax.pad(x, 0.0, [(0, 0, 0), *((*edges, holes - 1) for edges in self.padding), (0, 0, 0)])
            lengths = (self.batch, *((size - 1) * stride + 1 for size in sizes), x.shape[-1])

            @jax.checkpoint
            def add(y: jax.Array, tap: jax.Array) -> tuple[jax.Array, None]:
                shifted = lax.dynamic_slice(x, (0, *(tap * self.dilation), 0), lengths)
                shifted = lax.slice(shifted, [0] * x.ndim, lengths, (1, *[stride] * self.rank, 1))
                shifted = shifted.reshape(*shifted.shape[:-1], self.groups, -1)
                weights = kernel[tuple(tap)].reshape(kernel.shape[-2], self.groups, -1)
                return y + jnp.einsum("...gc,cgf->...gf", shifted, weights).reshape(y.shape), None

            return lax.scan(add, jnp.zeros(self.shapes()[2].shape), np.array(list(np.ndindex(self.window))))[0]

        with jax.enable_x64():
            x, kernel, cotangent = (jnp.asarray(argument, np.float64) for argument in arguments)
            y, gradients = jax.vjp(jax.jit(forward), x, kernel)
            return [np.asarray(result) for result in (y, *gradients(cotangent))]

    @property
    def flops(self) -> int:
        """The useful flops of a step. Products with padding, or with a transposed layer's holes, do not count."""
        stride, holes = (1, self.stride) if self.transposed else (self.stride, 1)
        sides = zip(self.size, self.window, self.padding, strict=True)
        pairs = math.prod(
            count_input_reads(Window(size, taps, stride, *edges, holes, self.dilation)) for size, taps, edges in sides
        )
        return round(3 * 2 * self.batch * pairs * math.prod(self.features) / self.groups)


# Layers of published models, at sizes that one CPU core runs in milliseconds.
LAYERS = {
    "resnet_3x3": Layer(8, (28, 28), (3, 3), (64, 64)),
    "resnet_stem": Layer(4, (112, 112), (7, 7), (3, 64), stride=2),
    "resnet_down": Layer(8, (28, 28), (3, 3), (64, 128), stride=2),
    "resnext_grouped": Layer(8, (28, 28), (3, 3), (128, 128), groups=32),
    "convnext_depthwise": Layer(8, (28, 28), (7, 7), (96, 96), groups=96),
    "mobilenet_depthwise": Layer(8, (56, 56), (3, 3), (144, 144), stride=2, groups=144),
    "conformer_depthwise": Layer(8, (512,), (31,), (256, 256), groups=256),
    "wavenet_dilated": Layer(4, (4096,), (3,), (64, 64), dilation=16),
    "deeplab_atrous": Layer(4, (33, 33), (3, 3), (128, 128), dilation=6),
    "dcgan_up": Layer(8, (16, 16), (4, 4), (128, 64), stride=2, transposed=True),
    "unet3d_stem": Layer(1, (48,) * 3, (3,) * 3, (1, 16)),
    "unet3d_body": Layer(1, (24,) * 3, (3,) * 3, (32, 32)),
    "unet3d_up": Layer(1, (12,) * 3, (2,) * 3, (64, 32), stride=2, transposed=True),
    "blur_2d": Layer(1, (512, 512), (15, 15), (1, 1)),
    "ncnet_first": Layer(1, (12,) * 4, (5,) * 4, (1, 16)),
    "ncnet_middle": Layer(1, (10,) * 4, (5,) * 4, (16, 16)),
    "ncnet_last": Layer(1, (12,) * 4, (5,) * 4, (16, 1)),
    "lattice_4d": Layer(1, (8,) * 4, (3,) * 4, (32, 32)),
}

# 4-D layers at the sizes that they have on a GPU.
GPU_LAYERS_4D = {
    "ncnet_first": Layer(8, (25,) * 4, (5,) * 4, (1, 16)),
    "ncnet_middle": Layer(8, (25,) * 4, (5,) * 4, (16, 16)),
    "ncnet_last": Layer(8, (25,) * 4, (5,) * 4, (16, 1)),
    "lattice_4d": Layer(8, (16,) * 4, (3,) * 4, (32, 32)),
    "fmri_4d": Layer(2, (16, 32, 32, 32), (3,) * 4, (64, 64), dtype="bfloat16"),
    "hough_4d": Layer(16, (30,) * 4, (5,) * 4, (1, 1)),
}
GPU_LAYERS = {name: replace(layer, batch=32 * layer.batch) for name, layer in LAYERS.items()} | GPU_LAYERS_4D
