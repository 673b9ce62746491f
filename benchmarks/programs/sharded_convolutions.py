"""Sharded convolutions on 8 devices, shared by the benchmark and the tests. Data is channels-last."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

Function = Callable[..., Any]


@dataclass(frozen=True)
class ShardedConvolution:
    """A convolution program with the shardings of its operands and its result."""

    plain: Function
    """The program with no shardings in it, as a function of an input and a kernel."""
    shapes: Sequence[tuple[int, ...]]
    operand_specs: tuple[P, ...]
    result_spec: P
    axes: tuple[tuple[str, int], ...] = (("d", 8),)
    """The names and sizes of the mesh axes."""
    gradients: bool = False
    """Whether the program returns the two gradients, for a cotangent that is its third argument."""
    pins: tuple[P, P, P] | None = None
    """Sharding constraints on the two operands and on the result, if there are any."""
    explicit: bool = False
    """Whether the mesh axes are explicit, so that shardings are part of the types."""
    may_gather: bool = False
    """Whether even the best partitioning needs an all-gather."""

    def arguments(self) -> list[np.ndarray]:
        """Return arrays of small integers, whose sums are the same in any order."""
        shapes = list(self.shapes)
        if self.gradients:
            shapes.append(jax.eval_shape(self.plain, *(np.empty(shape, np.float32) for shape in shapes)).shape)
        rng = np.random.default_rng(0)
        return [rng.integers(-2, 3, shape).astype(np.float32) for shape in shapes]

    def unsharded(self) -> Function:
        """Return the program for one device, which is the reference."""
        return jax.jit(self._step(self.plain))

    def shardings(self) -> tuple[tuple[NamedSharding, ...], Any]:
        """Return the shardings of the arguments and of the results."""
        operands = tuple(map(self._named, self.operand_specs))
        result = self._named(self.result_spec)
        return ((*operands, result), operands) if self.gradients else (operands, result)

    def sharded(self) -> Any:
        """Return the jitted program with its shardings."""

        def layer(x: jax.Array, kernel: jax.Array) -> jax.Array:
            if self.explicit:
                return self.plain(x, kernel, out_sharding=self._named(self.result_spec))
            if self.pins is None:
                return self.plain(x, kernel)
            on_x, on_kernel, on_y = (partial(lax.with_sharding_constraint, shardings=self._named(p)) for p in self.pins)
            return on_y(self.plain(on_x(x), on_kernel(kernel)))

        operands, results = self.shardings()
        return jax.jit(self._step(layer), in_shardings=operands, out_shardings=results)

    def _step(self, layer: Function) -> Function:
        """Return the layer, or the function that computes its gradients."""
        return (lambda x, kernel, dy: jax.vjp(layer, x, kernel)[1](dy)) if self.gradients else layer

    def _named(self, spec: P) -> NamedSharding:
        """Return the sharding of a spec on this program's mesh."""
        names, sizes = zip(*self.axes, strict=True)
        kind = AxisType.Explicit if self.explicit else AxisType.Auto
        return NamedSharding(jax.make_mesh(sizes, names, (kind,) * len(names)), spec)


def layer(x: jax.Array, kernel: jax.Array) -> jax.Array:
    """Apply an ordinary layer of any rank. The kernel's shape determines the number of groups."""
    spatial = "DEFG"[: x.ndim - 2]
    names = f"N{spatial}C", f"{spatial}IO", f"N{spatial}C"
    groups = x.shape[-1] // kernel.shape[-2]
    return lax.conv_general_dilated(x, kernel, [1] * len(spatial), "SAME", None, None, names, groups)


def rows(x: jax.Array, kernel: jax.Array, *, encoding: str, **options: Any) -> jax.Array:
    """Convolve each row of an image with a 1-D kernel of its own, so that the height is a parallel dimension.

    docs/sharding.md describes the three encodings "a", "b" and "c" of such a dimension.
    """
    n = x.shape[1]
    return lax.conv_general_dilated(
        x,
        kernel[::-1] if encoding == "c" else kernel,
        window_strides=({"a": n - 1, "b": 1, "c": n}[encoding], 1),
        padding=[(n - 1, n - 1) if encoding == "c" else (0, 0), (1, 1)],
        lhs_dilation=(n - 1 if encoding == "c" else n, 1),
        rhs_dilation=(n - 1 if encoding == "b" else 1, 1),
        dimension_numbers=("NHWC", "HWIO", "NHWC"),
        **options,
    )


def _reshaped_rows(x: jax.Array, kernel: jax.Array) -> jax.Array:
    """Apply `rows` between other ops, so that only propagation can tell its shardings."""
    y = rows(jnp.abs(x).transpose(1, 0, 2, 3), 2 * kernel.reshape(len(kernel), 3, x.shape[-1], -1), encoding="b")
    return y.sum(axis=(0, 2, 3))


def _per_example_gradients(images: jax.Array, kernel: jax.Array) -> jax.Array:
    """Compute the kernel's gradient for each image on its own."""
    loss = jax.grad(lambda kernel, image: jnp.square(layer(image[None], kernel)).sum())
    return jax.vmap(loss, in_axes=(None, 0))(kernel, images)


FIRST = P("d")
SECOND = P(None, "d")
LAST = P(None, None, None, "d")
WHOLE = P()


def _rows(encoding: str, height: int = 16, **changes: Any) -> ShardedConvolution:
    """Return the program of `rows`, sharded along the height, with some fields changed."""
    shapes = (4, height, 12, 6), (height, 3, 6, 10)
    return replace(ShardedConvolution(partial(rows, encoding=encoding), shapes, (SECOND, FIRST), SECOND), **changes)


def _groups(count: int, data: P, kernel: P, **changes: Any) -> ShardedConvolution:
    """Return the gradients of a layer with `count` groups, with its data and its kernel sharded as given."""
    return ShardedConvolution(
        layer, [(8, 8, 8, 32), (3, 3, 32 // count, 32)], (data, kernel), data, gradients=True, **changes
    )


_PINNED = {"operand_specs": (WHOLE, WHOLE), "pins": (SECOND, FIRST, SECOND)}
_UNEVEN = {**_PINNED, "result_spec": WHOLE, "may_gather": True}
_BY_BATCH = {"axes": (("d", 4), ("b", 2)), "operand_specs": (P("b", "d"), FIRST), "result_spec": P("b", "d")}
_ENSEMBLE = ShardedConvolution(jax.vmap(layer), [(8, 4, 8, 8, 4), (8, 3, 3, 4, 6)], (FIRST, FIRST), FIRST)

WORKLOADS = {
    "a_forward": _rows("a"),
    "a_gradient": _rows("a", gradients=True),
    "a_gradient_one_each": _rows("a", 8, gradients=True),
    "b_forward": _rows("b"),
    "b_gradient": _rows("b", gradients=True),
    "c_forward": _rows("c"),
    "c_gradient": _rows("c", gradients=True),
    "c_gradient_one_each": _rows("c", 8, gradients=True),
    "only_lhs": _rows("a", operand_specs=(SECOND, WHOLE)),
    "only_kernel": _rows("a", operand_specs=(WHOLE, FIRST)),
    "uneven_forward": _rows("a", 12, **_UNEVEN),
    "uneven_gradient": _rows("a", 12, gradients=True, **_UNEVEN),
    "parallel_by_batch": _rows("a", 8, gradients=True, **_BY_BATCH),
    "partly_replicated": _rows("a", 8, gradients=True, axes=(("d", 4), ("copies", 2))),
    "only_constraint": _rows("b", **_PINNED),
    "only_propagation": ShardedConvolution(_reshaped_rows, [(16, 4, 12, 6), (16, 180)], (FIRST, FIRST), FIRST),
    "explicit_axes": _rows("a", gradients=True, explicit=True),
    "ensemble_forward": _ENSEMBLE,
    "ensemble_gradient": replace(_ENSEMBLE, gradients=True),
    "per_example_gradient": ShardedConvolution(
        _per_example_gradients, [(16, 8, 8, 4), (3, 3, 4, 6)], (FIRST, WHOLE), FIRST
    ),
    "grouped_batch_gradient": _groups(4, FIRST, WHOLE),
    "depthwise_batch_gradient": _groups(32, FIRST, WHOLE),
    "grouped_feature_gradient": _groups(8, LAST, LAST),
    "few_groups_feature_gradient": _groups(4, LAST, LAST, may_gather=True),
    "depthwise_feature_gradient": _groups(32, LAST, LAST),
    "halo_4d_gradient": ShardedConvolution(
        layer, [(2, 8, 4, 4, 4, 3), (3, 3, 3, 3, 3, 5)], (P("b", "d"), WHOLE), P("b", "d"), (("b", 2), ("d", 4)), True
    ),
}
