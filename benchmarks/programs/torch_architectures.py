"""The networks of `architectures.py` in PyTorch and in ONNX Runtime, with the weights of the Flax version."""

from __future__ import annotations

import collections
import io
import os
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from benchmarks.programs.torch_layer import conv4d


class TorchLayers:
    """The methods of `FlaxLayers` in PyTorch, channels first. Each call takes the next weights of its kind of layer."""

    relu, relu6, gelu = map(staticmethod, (functional.relu, functional.relu6, functional.gelu))
    silu, sigmoid = map(staticmethod, (functional.silu, torch.sigmoid))

    def __init__(self, weights: dict[str, dict[str, torch.Tensor]], is_training: bool) -> None:
        self._weights = weights
        self._is_training = is_training
        self._counts: dict[str, int] = collections.defaultdict(int)

    def conv(
        self, x: Any, features: int, taps: int, stride: int = 1, groups: int = 1, bias: bool = False, pads: bool = True
    ) -> Any:
        weights = self._next("Conv")
        padding = taps // 2 if pads and taps != stride else 0
        if x.ndim == 6:
            return conv4d(x, weights["kernel"], [(taps // 2,) * 2] * 4) + weights["bias"].reshape(-1, 1, 1, 1, 1)
        convolve = getattr(functional, f"conv{x.ndim - 2}d")
        return convolve(x, weights["kernel"], weights.get("bias"), stride, padding, 1, groups)

    def doubled(self, x: Any) -> Any:
        return functional.interpolate(x, scale_factor=2, mode="bilinear")

    def group_norm(self, x: Any, groups: int) -> Any:
        weights = self._next("GroupNorm")
        return functional.group_norm(x, groups, weights["scale"], weights["bias"], 1e-6)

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
            x.movedim(1, x.ndim - 1), weights["scale"].shape, weights["scale"], weights["bias"], 1e-6
        ).movedim(x.ndim - 1, 1)

    def dense(self, x: Any, features: int) -> Any:
        weights = self._next("Dense")
        return functional.linear(x.movedim(1, x.ndim - 1), weights["kernel"], weights["bias"]).movedim(x.ndim - 1, 1)

    def max_pool(self, x: Any, taps: int) -> Any:
        return (functional.max_pool2d if x.ndim == 4 else functional.max_pool3d)(x, taps, 2, (taps - 1) // 2)

    def join(self, first: Any, second: Any) -> Any:
        return torch.cat([first, second], 1)

    def mean(self, x: Any, keepdims: bool = False) -> Any:
        return x.mean(tuple(range(2, x.ndim)), keepdims)

    def _next(self, kind: str) -> dict[str, torch.Tensor]:
        """Return the weights of the next layer of a kind, by Flax's name for it, such as "Conv_3"."""
        self._counts[kind] += 1
        return self._weights[f"{kind}_{self._counts[kind] - 1}"]


def in_torchs_order(layer: str, array: Any) -> np.ndarray:
    """Convert a weight from Flax's layout to PyTorch's. PyTorch also reverses the kernel of a transposed
    convolution.
    """
    array = np.array(array)
    if array.ndim < 2:
        return array
    if layer.startswith("ConvTranspose"):
        return np.flip(np.moveaxis(array, (-2, -1), (0, 1)), range(2, array.ndim)).copy()
    return np.moveaxis(array, (-1, -2), (0, 1)).copy()


class TorchNetwork:
    """A network in PyTorch, with its input.

    `variables` and `x` are Flax's. `channels_last` picks the memory layout, and `compiles` applies `torch.compile`.
    """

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

        self._x = tensor(np.moveaxis(np.array(x), -1, 1))
        weights = collections.defaultdict(dict)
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

    def infer(self) -> torch.Tensor:
        """Run inference, and return the output with its channels last."""
        with torch.no_grad():
            return self._apply(self._x, False).movedim(1, -1)

    def step(self, autocast: bool = False) -> tuple[float, dict[tuple[str, str], torch.Tensor]]:
        """Run a training step, and return the loss and the gradients by layer and weight."""
        with torch.autocast(self._x.device.type, torch.bfloat16, autocast):
            y = self._apply(self._x, True)
        loss = (y.to(self._x.dtype) - 1).square().mean()
        gradients = torch.autograd.grad(loss, list(self._parameters.values()))
        return loss.item(), dict(zip(self._parameters, gradients, strict=True))

    def in_onnx_runtime(self) -> Callable[[], np.ndarray]:
        """Export the network, and return a function that runs its inference in ONNX Runtime.

        The weights are constants there, and it has a thread for each core.
        """
        os.environ["ORT_DISABLE_TELEMETRY"] = "1"
        import onnxruntime

        onnxruntime.disable_telemetry_events()
        module = torch.nn.Module()
        file = io.BytesIO()
        options = onnxruntime.SessionOptions()
        module.forward = lambda x: self._apply(x, False)
        weights = [weight.requires_grad_(False) for weight in self._parameters.values()]
        with warnings.catch_warnings(action="ignore"):
            torch.onnx.export(module, (self._x,), file, input_names=["x"], opset_version=20, dynamo=False)
        for weight in weights:
            weight.requires_grad_()
        options.intra_op_num_threads = len(os.sched_getaffinity(0))
        # Its threads would otherwise keep a core busy while the next system has its turn.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        session = onnxruntime.InferenceSession(file.getvalue(), options, ["CPUExecutionProvider"])
        inputs = {"x": self._x.contiguous().numpy()}
        return lambda: np.moveaxis(session.run(None, inputs)[0], 1, -1)
