"""Cutting an ordinary spatial dimension: each device needs a little of its neighbours' input."""

from __future__ import annotations

from dataclasses import dataclass, replace

from jax.extend.mlir.dialects import stablehlo

from hlopass.dialect_utils.conv.convolution import Window
from hlopass.dialect_utils.ir.numbers import index_type
from hlopass.dialect_utils.sharding.manual_region import Devices
from hlopass.dialect_utils.sharding.mesh import Axes, count_shards
from hlopass.dialect_utils.tensor.sizes import ceil_div
from hlopass.dialect_utils.tensor.tensor import Tensor


@dataclass(frozen=True, slots=True)
class Halo:
    """Shard `i` extends its input by `before` and `after` elements, spreads them `dilation` apart, and convolves
    `window.size` of them, from `start + i * drift` on.
    """

    window: Window
    before: int
    after: int
    start: int
    drift: int
    dilation: int = 1


def plan_halo(window: Window, shards: int, cut_taps: bool) -> Halo:
    """Gives each shard an equal share of the outputs or, with `cut_taps`, of the taps."""
    spread, held = window.input_dilation, ceil_div(window.size, shards)
    if cut_taps:
        local, outputs = replace(window, taps=ceil_div(window.taps, shards)), window.output
        step = local.taps * window.kernel_dilation
    else:
        local, outputs = window, ceil_div(window.output, shards)
        step = outputs * window.stride
    extent = (outputs - 1) * window.stride + local.span
    # Where each shard starts to read in the dilated input, counted from the first element that it holds.
    drift = step - held * spread
    starts = [shard * drift - window.low for shard in range(shards)]
    firsts = [ceil_div(start, spread) for start in starts]
    lasts = [max(first, (start + extent - 1) // spread) for start, first in zip(starts, firsts, strict=True)]
    before, after = max(0, -min(firsts)), max(0, max(lasts) + 1 - held)
    if drift % spread == 0:
        local = replace(local, size=lasts[0] + 1 - firsts[0], low=firsts[0] * spread + window.low)
        return Halo(local.with_output(outputs), before, after, firsts[0] + before, drift // spread)
    # The shards start at different phases of the input dilation, which one window cannot say: make the holes real.
    local = replace(local, size=extent, low=0, high=0, input_dilation=1)
    return Halo(local, before, after, starts[0] + before * spread + spread - 1, drift, spread)


def exchange(x: Tensor, axis: int, halo: Halo, devices: Devices, axes: Axes, shard: Tensor | None) -> Tensor:
    """The input of `halo.window`. `shard` holds this device's index along `axes`, and is needed if the start drifts."""
    held = x.shape[axis]
    before, after = (min(width, held * (count_shards(axes) - 1)) for width in (halo.before, halo.after))
    parts = [x]
    for done in range(0, before, held):
        edge = x.slice({axis: range(max(0, held - (before - done)), held)})
        parts.insert(0, devices.shift(edge, axes, done // held + 1))
    for done in range(0, after, held):
        edge = x.slice({axis: range(min(held, after - done))})
        parts.append(devices.shift(edge, axes, -(done // held + 1)))
    x = Tensor.concatenate(parts, axis).pad({axis: (halo.before - before, halo.after - after, 0)})
    x = x.pad({axis: (halo.dilation - 1,) * 3})
    if shard is None:
        return x.slice({axis: range(halo.start, halo.start + halo.window.size)})

    shards = count_shards(axes)
    integer = index_type(x.shape[axis], shards, abs(halo.start) + shards * abs(halo.drift))

    def number(value: int) -> Tensor:
        return Tensor.full((), value, integer)

    starts = [number(0).value] * x.rank
    starts[axis] = (number(halo.start) + shard.reshape(()).convert(integer) * number(halo.drift)).value
    sizes = [halo.window.size if index == axis else size for index, size in enumerate(x.shape)]
    return Tensor(stablehlo.dynamic_slice(x.value, starts, sizes))
