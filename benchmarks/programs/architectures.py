"""The benchmark's whole networks, each written once for both Flax and PyTorch.

An architecture is a function of `net` and an input. `net` supplies the layers, and is either a `FlaxLayers` or the
`TorchLayers` of `torch_architectures.py`.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp

CLASSES = 100


class FlaxLayers:
    """The layers in Flax, channels last. Flax names each by its kind and its number, by which PyTorch finds its
    weights.
    """

    relu, relu6, gelu = map(staticmethod, (nn.relu, nn.relu6, lambda x: nn.gelu(x, approximate=False)))
    silu, sigmoid = map(staticmethod, (nn.silu, nn.sigmoid))

    def __init__(self, is_training: bool, convolve: Callable[..., Any] | None = None, dtype: Any = None) -> None:
        self._is_training = is_training
        self._convolve = convolve
        self._dtype = dtype

    def conv(
        self, x: Any, features: int, taps: int, stride: int = 1, groups: int = 1, bias: bool = False, pads: bool = True
    ) -> Any:
        """Apply a convolution of the input's rank. It is padded to keep the size, unless its windows do not overlap."""
        padding = taps // 2 if pads and taps != stride else 0
        options = {"feature_group_count": groups, "use_bias": bias, "conv_general_dilated": self._convolve}
        return nn.Conv(features, (taps,) * (x.ndim - 2), stride, padding, dtype=self._dtype, **options)(x)

    def up(self, x: Any, features: int) -> Any:
        """Double each spatial dimension by a transposed convolution."""
        return nn.ConvTranspose(features, (2,) * (x.ndim - 2), (2,) * (x.ndim - 2), dtype=self._dtype)(x)

    def doubled(self, x: Any) -> Any:
        """Double each spatial dimension by a bilinear resize."""
        return jax.image.resize(x, (len(x), *(2 * size for size in x.shape[1:-1]), x.shape[-1]), "bilinear")

    def batch_norm(self, x: Any) -> Any:
        return nn.BatchNorm(use_running_average=not self._is_training, momentum=0.9, dtype=self._dtype)(x)

    def group_norm(self, x: Any, groups: int) -> Any:
        return nn.GroupNorm(groups, dtype=self._dtype)(x)

    def layer_norm(self, x: Any) -> Any:
        return nn.LayerNorm(dtype=self._dtype)(x)

    def dense(self, x: Any, features: int) -> Any:
        return nn.Dense(features, dtype=self._dtype)(x)

    def max_pool(self, x: Any, taps: int) -> Any:
        """Halve each spatial dimension by a max pool."""
        rank = x.ndim - 2
        return nn.max_pool(x, (taps,) * rank, (2,) * rank, [((taps - 1) // 2,) * 2] * rank)

    def join(self, first: Any, second: Any) -> Any:
        """Concatenate along the channels."""
        return jnp.concatenate([first, second], -1)

    def mean(self, x: Any, keepdims: bool = False) -> Any:
        """Average over the spatial dimensions."""
        return x.mean(tuple(range(1, x.ndim - 1)), keepdims=keepdims)


def resnet18(net: Any, x: Any) -> Any:
    x = net.max_pool(net.relu(net.batch_norm(net.conv(x, 64, 7, 2))), 3)
    width = 64
    for features in (64, 64, 128, 128, 256, 256, 512, 512):
        stride = features // width
        h = net.relu(net.batch_norm(net.conv(x, features, 3, stride)))
        h = net.batch_norm(net.conv(h, features, 3))
        x = net.relu(h + (net.batch_norm(net.conv(x, features, 1, 2)) if stride > 1 else x))
        width = features
    return net.dense(net.mean(x), CLASSES)


def vgg11(net: Any, x: Any) -> Any:
    for stage in ((64,), (128,), (256, 256), (512, 512), (512, 512)):
        for features in stage:
            x = net.relu(net.conv(x, features, 3, bias=True))
        x = net.max_pool(x, 2)
    return net.dense(net.relu(net.dense(net.mean(x), 512)), CLASSES)


def mobilenet_v2(net: Any, x: Any) -> Any:
    x = net.relu6(net.batch_norm(net.conv(x, 32, 3, 2)))
    width = 32
    stages = (1, 16, 1, 1), (6, 24, 2, 2), (6, 32, 3, 2), (6, 64, 4, 2), (6, 96, 3, 1), (6, 160, 3, 2), (6, 320, 1, 1)
    for expansion, features, blocks, first_stride in stages:
        for stride in (first_stride, *[1] * (blocks - 1)):
            wide = expansion * width
            h = net.relu6(net.batch_norm(net.conv(x, wide, 1))) if expansion > 1 else x
            h = net.relu6(net.batch_norm(net.conv(h, wide, 3, stride, wide)))
            h = net.batch_norm(net.conv(h, features, 1))
            x = x + h if stride == 1 and width == features else h
            width = features
    return net.dense(net.mean(net.relu6(net.batch_norm(net.conv(x, 1280, 1)))), CLASSES)


def convnext(net: Any, x: Any) -> Any:
    """Apply ConvNeXt, at the size that is called Atto."""
    for features, blocks in ((40, 2), (80, 2), (160, 6), (320, 2)):
        if features == 40:
            x = net.layer_norm(net.conv(x, features, 4, 4, bias=True))
        else:
            x = net.conv(net.layer_norm(x), features, 2, 2, bias=True)
        for _ in range(blocks):
            h = net.layer_norm(net.conv(x, features, 7, groups=features, bias=True))
            x = x + net.dense(net.gelu(net.dense(h, 4 * features)), features)
    return net.dense(net.layer_norm(net.mean(x)), CLASSES)


def densenet(net: Any, x: Any) -> Any:
    """Apply DenseNet-121, with max pools between its blocks. Each layer normalises all the features before it."""
    x = net.max_pool(net.relu(net.batch_norm(net.conv(x, 64, 7, 2))), 3)
    width = 64
    for layers in (6, 12, 24, 16):
        if width > 64:
            width //= 2
            x = net.max_pool(net.conv(net.relu(net.batch_norm(x)), width, 1), 2)
        for _ in range(layers):
            h = net.conv(net.relu(net.batch_norm(x)), 128, 1)
            x = net.join(x, net.conv(net.relu(net.batch_norm(h)), 32, 3))
            width += 32
    return net.dense(net.mean(net.relu(net.batch_norm(x))), CLASSES)


def unet_3d(net: Any, x: Any) -> Any:
    def block(x: Any, features: int) -> Any:
        for _ in range(2):
            x = net.relu(net.batch_norm(net.conv(x, features, 3)))
        return x

    skips = {}
    for features in (16, 32):
        skips[features] = block(x, features)
        x = net.max_pool(skips[features], 2)
    x = block(x, 64)
    for features in (32, 16):
        x = block(net.join(net.up(x, features), skips[features]), features)
    return net.conv(x, 2, 1, bias=True)


def resnet50(net: Any, x: Any) -> Any:
    x = net.max_pool(net.relu(net.batch_norm(net.conv(x, 64, 7, 2))), 3)
    for features, blocks in ((64, 3), (128, 4), (256, 6), (512, 3)):
        for block in range(blocks):
            stride = 2 if block == 0 and features > 64 else 1
            h = net.relu(net.batch_norm(net.conv(x, features, 1)))
            h = net.relu(net.batch_norm(net.conv(h, features, 3, stride)))
            h = net.batch_norm(net.conv(h, 4 * features, 1))
            x = net.relu(h + (x if block else net.batch_norm(net.conv(x, 4 * features, 1, stride))))
    return net.dense(net.mean(x), 1000)


def efficientnet_b0(net: Any, x: Any) -> Any:
    x = net.silu(net.batch_norm(net.conv(x, 32, 3, 2)))
    width = 32
    stages = (16, 1, 3, 1), (24, 2, 3, 2), (40, 2, 5, 2), (80, 3, 3, 2), (112, 3, 5, 1), (192, 4, 5, 2), (320, 1, 3, 1)
    for features, blocks, taps, first_stride in stages:
        for stride in (first_stride, *[1] * (blocks - 1)):
            wide = width if features == 16 else 6 * width
            h = net.silu(net.batch_norm(net.conv(x, wide, 1))) if wide > width else x
            h = net.silu(net.batch_norm(net.conv(h, wide, taps, stride, wide)))
            squeezed = net.silu(net.conv(net.mean(h, keepdims=True), width // 4, 1, bias=True))
            h = net.batch_norm(net.conv(h * net.sigmoid(net.conv(squeezed, wide, 1, bias=True)), features, 1))
            x = x + h if stride == 1 and width == features else h
            width = features
    return net.dense(net.mean(net.silu(net.batch_norm(net.conv(x, 1280, 1)))), 1000)


def diffusion_decoder(net: Any, x: Any) -> Any:
    """Decode the latents of a diffusion model to an image, by residual blocks with group norms between doublings."""
    x = net.conv(x, 256, 3, bias=True)
    width = 256
    for features in (256, 128, 64, 32):
        h = x = net.doubled(x) if features < width else x
        for _ in range(2):
            h = net.conv(net.silu(net.group_norm(h, 32 if features > 32 else 8)), features, 3, bias=True)
        x = h + (net.conv(x, features, 1, bias=True) if features < width else x)
        width = features
    return net.conv(net.silu(net.group_norm(x, 8)), 3, 3, bias=True)


def wav2vec2(net: Any, x: Any) -> Any:
    """Apply the front end of wav2vec 2's base model, up to the projection that its transformer reads."""
    x = net.gelu(net.group_norm(net.conv(x, 512, 10, 5, pads=False), 512))
    for taps in (3, 3, 3, 3, 2, 2):
        x = net.gelu(net.conv(x, 512, taps, 2, pads=False))
    return net.dense(net.layer_norm(x), 768)


def consensus(net: Any, x: Any) -> Any:
    """Apply the 4-D network of `examples/neighbourhood_consensus.py`."""
    for _ in range(2):
        x = net.relu(net.conv(x, 16, 3, bias=True))
    return net.conv(x, 1, 3, bias=True)


class Network(NamedTuple):
    """An architecture, with the channels-last shape of its input for training."""

    architecture: Callable[[Any, Any], Any]
    shape: tuple[int, ...]


NETWORKS = {
    "resnet18": Network(resnet18, (8, 128, 128, 3)),
    "vgg11": Network(vgg11, (8, 64, 64, 3)),
    "mobilenet_v2": Network(mobilenet_v2, (8, 128, 128, 3)),
    "convnext": Network(convnext, (8, 128, 128, 3)),
    "densenet": Network(densenet, (4, 128, 128, 3)),
    "unet_3d": Network(unet_3d, (2, 32, 32, 32, 1)),
}
# At the sizes that people deploy. Their inference has a batch of 1.
FULL_SIZE = {
    "resnet50": Network(resnet50, (4, 224, 224, 3)),
    "efficientnet_b0": Network(efficientnet_b0, (4, 224, 224, 3)),
    "diffusion_decoder": Network(diffusion_decoder, (4, 16, 16, 4)),
    "wav2vec2": Network(wav2vec2, (4, 16000, 1)),
}
EXAMPLE = Network(consensus, (4, 8, 8, 8, 8, 1))


class FlaxNetwork(nn.Module):
    """An architecture as a Flax module."""

    architecture: Callable[[Any, Any], Any]
    is_training: bool
    convolve: Callable[..., Any] | None = None
    """A function to use in place of `lax.conv_general_dilated`."""
    dtype: Any = None
    """The type that the layers compute in. The weights stay in float32."""

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        return self.architecture(FlaxLayers(self.is_training, self.convolve, self.dtype), x)
