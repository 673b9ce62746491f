"""The networks of `architectures.py` in PyTorch, with the weights of their Flax twins."""

from __future__ import annotations

import collections
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from benchmarks.pytorch import conv4d


class TorchLayers:
    relu, relu6, gelu = map(staticmethod, (functional.relu, functional.relu6, functional.gelu))

    def __init__(self, weights: dict[str, dict[str, torch.Tensor]], is_training: bool) -> None:
        self._weights, self._is_training = weights, is_training
        self._counts: dict[str, int] = collections.defaultdict(int)

    def conv(self, x: Any, features: int, taps: int, stride: int = 1, groups: int = 1, bias: bool = False) -> Any:
        weights, convolve = self._next("Conv"), functional.conv2d if x.ndim == 4 else functional.conv3d
        if x.ndim == 6:
            return conv4d(x, weights["kernel"], [(taps // 2,) * 2] * 4) + weights["bias"].reshape(-1, 1, 1, 1, 1)
        return convolve(
            x, weights["kernel"], weights.get("bias"), stride, 0 if taps == stride else taps // 2, 1, groups
        )

    def up(self, x: Any, features: int) -> Any:
        weights = self._next("ConvTranspose")
        return functional.conv_transpose3d(x, weights["kernel"], weights["bias"], 2)

    def batch_norm(self, x: Any) -> Any:
        weights = self._next("BatchNorm")
        return functional.batch_norm(
            x, weights["mean"], weights["var"], weights["scale"], weights["bias"], self._is_training
        )

    def layer_norm(self, x: Any) -> Any:
        weights = self._next("LayerNorm")
        return functional.layer_norm(
            x.movedim(1, -1), weights["scale"].shape, weights["scale"], weights["bias"], 1e-6
        ).movedim(-1, 1)

    def dense(self, x: Any, features: int) -> Any:
        weights = self._next("Dense")
        return functional.linear(x.movedim(1, -1), weights["kernel"], weights["bias"]).movedim(-1, 1)

    def max_pool(self, x: Any, taps: int) -> Any:
        return (functional.max_pool2d if x.ndim == 4 else functional.max_pool3d)(x, taps, 2, (taps - 1) // 2)

    def join(self, first: Any, second: Any) -> Any:
        return torch.cat([first, second], 1)

    def mean(self, x: Any) -> Any:
        return x.mean(tuple(range(2, x.ndim)))

    def _next(self, kind: str) -> dict[str, torch.Tensor]:
        self._counts[kind] += 1
        return self._weights[f"{kind}_{self._counts[kind] - 1}"]


def in_torchs_order(layer: str, array: Any) -> np.ndarray:
    array = np.array(array)
    if array.ndim < 2:
        return array
    if layer.startswith("ConvTranspose"):
        return np.flip(np.moveaxis(array, (-2, -1), (0, 1)), range(2, array.ndim)).copy()
    return np.moveaxis(array, (-1, -2), (0, 1)).copy()


class Twin:
    def __init__(
        self,
        architecture: Callable[..., Any],
        variables: Any,
        x: Any,
        channels_last: bool,
        compiles: bool = False,
        device: str = "cpu",
    ) -> None:
        def tensor(array: np.ndarray) -> torch.Tensor:
            converted = torch.tensor(array, device=device)
            return (
                converted.movedim(1, -1).contiguous().movedim(-1, 1)
                if channels_last and converted.ndim > 2
                else converted.contiguous()
            )

        self._x, weights = tensor(np.moveaxis(np.array(x), -1, 1)), collections.defaultdict(dict)
        self._parameters = {}
        for collection, layers in variables.items():
            for layer, arrays in layers.items():
                for name, array in arrays.items():
                    weights[layer][name] = weight = tensor(in_torchs_order(layer, array))
                    if collection == "params":
                        self._parameters[layer, name] = weight.requires_grad_()
        weights = dict(weights)

        def apply(x: torch.Tensor, is_training: bool) -> torch.Tensor:
            return architecture(TorchLayers(weights, is_training), x)

        if compiles:
            # All twins share the code of `apply`. PyTorch would give later ones dynamic shapes, and then give up.
            torch.compiler.reset()
        self._apply = torch.compile(apply, dynamic=False) if compiles else apply

    def infer(self) -> None:
        with torch.no_grad():
            self._apply(self._x, False)

    def step(self) -> tuple[float, dict[tuple[str, str], torch.Tensor]]:
        loss = (self._apply(self._x, True) - 1).square().mean()
        gradients = torch.autograd.grad(loss, list(self._parameters.values()))
        return loss.item(), dict(zip(self._parameters, gradients, strict=True))
