"""A `Layer` in PyTorch, on the same numbers as in JAX."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import numpy as np
import torch
from torch.nn import functional

from benchmarks.programs.layer import Layer

# As XLA does on a GPU: time cuDNN's algorithms for each shape, and multiply matrices in TF32 too.
torch.backends.cudnn.benchmark = torch.backends.cuda.matmul.allow_tf32 = True


def conv4d(x: torch.Tensor, kernel: torch.Tensor, padding: Sequence[tuple[int, int]]) -> torch.Tensor:
    """Compute a 4-D convolution, which PyTorch lacks, in the usual way: one `conv3d` for each tap of the first
    dimension.
    """
    rows = functional.pad(x.movedim(2, 0), [0, 0] * 5 + list(padding[0]))
    taps = kernel.shape[2]
    others = [high for _, high in padding[1:]]
    slabs = (rows[tap : len(rows) - taps + 1 + tap].flatten(0, 1) for tap in range(taps))
    y = sum(functional.conv3d(slab, kernel[:, :, tap], padding=others) for tap, slab in enumerate(slabs))
    return y.unflatten(0, (-1, len(x))).movedim(0, 2)


class TorchLayer:
    """A channels-last `Layer` and its arguments, converted to PyTorch's conventions."""

    def __init__(self, layer: Layer, arguments: list, device: str, channels_last: bool) -> None:
        self.layer = layer
        self.device = device
        x, kernel, cotangent = self._mirrored([np.array(argument, np.float32) for argument in arguments], (1, 0, 1))
        kernel = np.moveaxis(kernel, (-1, -2), (0, 1))
        if layer.transposed:
            kernel = np.flip(kernel.swapaxes(0, 1), range(2, kernel.ndim))
        self.x, self.kernel, self.cotangent = (
            torch.tensor(array.copy(), dtype=getattr(torch, layer.dtype), device=device)
            for array in (np.moveaxis(x, -1, 1), kernel, np.moveaxis(cotangent, -1, 1))
        )
        if channels_last:
            self.x, self.cotangent = (a.movedim(1, -1).contiguous().movedim(-1, 1) for a in (self.x, self.cotangent))
        self.x.requires_grad_(), self.kernel.requires_grad_()

    def forward(self) -> None:
        """Compute the output, and wait for it."""
        with torch.no_grad():
            self._convolve()
        self._wait()

    def step(self) -> tuple[torch.Tensor, ...]:
        """Compute the output and both gradients, and wait for them."""
        y = self._convolve()
        gradients = torch.autograd.grad(y, (self.x, self.kernel), self.cotangent)
        self._wait()
        return y, *gradients

    def results(self) -> list[np.ndarray]:
        """Return the results of a step in JAX's layout."""
        y, dx, dk = (tensor.detach().float().cpu().numpy() for tensor in self.step())
        if self.layer.transposed:
            dk = np.flip(dk, range(2, dk.ndim)).swapaxes(0, 1)
        arrays = [np.moveaxis(y, 1, -1), np.moveaxis(dx, 1, -1), np.moveaxis(dk, (0, 1), (-1, -2))]
        return self._mirrored(arrays, (1, 1, 0))

    def peak_bytes(self) -> int:
        """Return the peak memory of a step, with its arguments."""
        if self.device == "cuda":
            torch.cuda.reset_peak_memory_stats()
            self.step()
            return torch.cuda.max_memory_allocated()
        with torch.autograd.profiler.profile(profile_memory=True) as profile:
            self.step()
        events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
        changes = (event.nbytes() for event in sorted(events, key=lambda event: event.start_ns()))
        return max(itertools.accumulate(changes)) + sum(a.nbytes for a in (self.x, self.kernel, self.cotangent))

    def _mirrored(self, arrays: list[np.ndarray], first_axes: tuple[int, ...]) -> list[np.ndarray]:
        """Reverse each array along the dimensions that JAX pads less at the start than at the end.

        PyTorch pads both ends alike, and on mirrored data it then reads the same inputs as JAX. `first_axes` has the
        axis of each array's first spatial dimension.
        """
        uneven = [d for d, (low, high) in enumerate(self.layer.padding) if low < high]
        return [np.flip(array, [first + d for d in uneven]) for array, first in zip(arrays, first_axes, strict=True)]

    def _wait(self) -> None:
        """Wait for the GPU, if there is one."""
        if self.device == "cuda":
            torch.cuda.synchronize()

    def _convolve(self) -> torch.Tensor:
        """Compute the output with PyTorch's op for this kind of layer."""
        layer = self.layer
        x = self.x
        kernel = self.kernel
        if layer.transposed:
            padding = [taps - 1 - low for taps, (low, _) in zip(layer.window, layer.padding, strict=True)]
            return getattr(functional, f"conv_transpose{layer.rank}d")(x, kernel, None, layer.stride, padding)
        if layer.rank == 4:
            return conv4d(x, kernel, layer.padding)
        padding = [high for _, high in layer.padding]
        convolve = getattr(functional, f"conv{layer.rank}d")
        return convolve(x, kernel, None, layer.stride, padding, layer.dilation, layer.groups)
