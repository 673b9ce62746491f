"""A whole network as a workload of the accelerator benchmark.

Its results are checked against those of stock JAX's step, which costs only a few steps at any size.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from benchmarks.cpu.networks import programs
from benchmarks.gpu.measures import Accuracy
from benchmarks.programs.architectures import Network
from hlopass.passes.lib.conv.target import Target

_NUDGED_RUNS = 3
# A result may be off by this many times what rounding does to stock's, and by shares of its size and of the largest.
# Rounding flips a few ReLUs, and one flip changes the gradients of all layers before it.
_NOISE_FACTOR = 4
_SHARE = 2e-2
_SHARE_OF_LARGEST = 1e-4


@dataclass(frozen=True)
class NetworkWork:
    """A network's training step, as a `Workload`."""

    network: Network
    file: Path
    """The file that holds the reference results, which may have been computed in another process."""
    in_pieces: bool = False
    """Whether a 4-D layer is a sum of 3-D ones, which stock JAX can train on a GPU."""

    @property
    def rank(self) -> int:
        return len(self.network.shape) - 2

    def program(self) -> tuple[Callable[..., Any], Sequence[Any]]:
        step, _, arguments = programs(self.network, _sum_over_first_taps if self.in_pieces else None)
        return step, jax.eval_shape(lambda: arguments)

    def arguments(self) -> Sequence[Any]:
        return jax.device_get(programs(self.network)[2])

    def keep_reference(self, step: Callable[..., Any], arguments: Sequence[Any], precision: str) -> None:
        """Save the results of `step` as the reference, with each result's noise.

        The noise is how far the result moves when the arguments change in the last bit of the device's `precision`.
        """
        rng = np.random.default_rng(0)
        last_bit = float(jnp.finfo(precision).eps)

        def nudged(array: np.ndarray) -> np.ndarray:
            return array * (1 + last_bit * rng.integers(-1, 2, array.shape, np.int8)).astype(array.dtype)

        expected = jax.tree.leaves(jax.device_get(step(*arguments)))
        noise = [_distances(step(*jax.tree.map(nudged, arguments)), expected) for _ in range(_NUDGED_RUNS)]
        draft = self.file.with_suffix(".new.npz")
        np.savez(draft, np.max(noise, 0), *expected)
        draft.replace(self.file)

    def judge(self, arguments: Sequence[Any], results: Any, default_for: Target | None = None) -> Accuracy:
        """Compare results with the saved reference. `results` may be just the first of them, which is the loss."""
        if not self.file.exists():
            return Accuracy(None)
        with np.load(self.file) as kept:
            noise, *expected = kept.values()
        count = len(jax.tree.leaves(results))
        noise = noise[:count]
        expected = expected[:count]
        distances = _distances(results, expected)
        sizes = np.array([np.linalg.norm(array) for array in expected])
        allowed = _NOISE_FACTOR * noise + _SHARE * sizes + _SHARE_OF_LARGEST * sizes.max()
        return Accuracy(float(np.linalg.norm(distances) / np.linalg.norm(sizes)), not (distances <= allowed).all())

    def in_pytorch(self, device: str, channels_last: bool) -> tuple[Callable[[], Any], Accuracy]:
        from benchmarks.programs.torch_architectures import TorchNetwork

        twin = TorchNetwork(self.network.architecture, *(arguments := self.arguments()), channels_last, device=device)
        return twin.step, self.judge(arguments, twin.step()[0])


def _distances(results: Any, expected: Sequence[np.ndarray]) -> np.ndarray:
    """Return the 2-norm of each result's difference from its reference."""
    pairs = zip(jax.tree.leaves(jax.device_get(results)), expected, strict=True)
    return np.array([np.linalg.norm(np.float64(result) - wanted) for result, wanted in pairs])


def _sum_over_first_taps(x: jax.Array, kernel: jax.Array, strides: Any, padding: Any, **_: Any) -> jax.Array:
    """Compute an ungrouped, unstrided, channels-last 4-D convolution as a sum of 3-D ones."""
    padded = jnp.pad(x, [(0, 0), padding[0], *[(0, 0)] * 4])
    rows = x.shape[1] + sum(padding[0]) - len(kernel) + 1
    slabs = (padded[:, tap : tap + rows].reshape(-1, *x.shape[2:]) for tap in range(len(kernel)))
    numbers = "NDHWC", "DHWIO", "NDHWC"
    y = sum(
        lax.conv_general_dilated(slab, taps, strides[1:], padding[1:], dimension_numbers=numbers)
        for slab, taps in zip(slabs, kernel, strict=True)
    )
    return y.reshape(len(x), rows, *y.shape[1:])
