"""Choosing the form of a windowed op."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from hlopass.dialect_utils.conv.convolution import is_trivial
from hlopass.dialect_utils.ir.numbers import NumberType
from hlopass.dialect_utils.sharding.manual_region import Devices
from hlopass.dialect_utils.sharding.mesh import count_shards
from hlopass.dialect_utils.sharding.module_shardings import ModuleShardings, OpShardings
from hlopass.dialect_utils.tensor.tensor import Tensor
from hlopass.passes.cpu.kernels.pool import MOST_STRIDE, collapsed
from hlopass.passes.cpu.runtime import loading
from hlopass.passes.manager.run import Destiny, Run
from hlopass.passes.targets import target_of
from hlopass.passes.windows import scatter, slide
from hlopass.passes.windows.read import Windowed
from hlopass.passes.windows.running import Running

# What XLA:CPU takes for each tap of each window, and for each element of a running sum: from 1 to 10 ns.
_STOCK_SECONDS = 2e-9
_MOST_MASKS = 32


class Form(NamedTuple):
    words: str
    build: Callable[..., Tensor]


def local_form(found: Windowed, run: Run, runs: int) -> Form | str:
    """The form, or why there is none."""
    op, windows, reducer = found.ops[0], found.windows, found.reducer
    is_scatter = isinstance(op, stablehlo.SelectAndScatterOp)
    running = None if is_scatter else Running.of(windows)
    work = math.prod(w.size if running and not found.pad else w.output * w.taps for w in windows)
    if not windows or not Destiny.is_worth(_STOCK_SECONDS * work, runs):
        return "it is too small to gain"
    is_float = NumberType.of(found.source.type.element_type).kind == "float"
    is_native = is_float and target_of(run).is_native and loading.start()
    if running and (is_native or found.pad):
        build = functools.partial(running.as_kernel if is_native else running.as_op, reducer=reducer)
        return Form("generated kernel for a running total" if is_native else "a running total", build)
    if is_scatter:
        taps, reads_padding = (
            math.prod(w.taps for w in windows),
            not any(w.low or w.high for w in windows) or bool(found.pad),
        )
        if is_native and scatter.lane_axis(windows) is not None and taps < 2**24:
            build = functools.partial(scatter.as_kernels, reducer=reducer, windows=windows, reads_padding=reads_padding)
            return Form("generated kernels that choose a tap and route the gradient", build)
        # Overlapping masks that are interleaved along the last dimension took twice as long as XLA's own scatter.
        if reads_padding and taps <= _MOST_MASKS and windows[-1].taps <= windows[-1].stride:
            return Form(
                "masks of the chosen tap", functools.partial(scatter.as_masks, reducer=reducer, windows=windows)
            )
    elif not running:
        words = "short windows, one dimension at a time" if slide.is_large(windows) else ""
        if is_native and windows[-1].stride <= MOST_STRIDE and collapsed(windows, may_flatten=True)[-1].output > 1:
            build = functools.partial(slide.in_steps, reducer=reducer, windows=windows, step=slide.as_kernel)
            return Form(f"generated kernels for {words}" if words else "generated kernel", build)
        if words:
            return Form(words, functools.partial(slide.in_steps, reducer=reducer, windows=windows, step=slide.as_op))
    return "no form is expected to be clearly faster"


def sharded_form(
    found: Windowed, sites: list[OpShardings], shardings: ModuleShardings, module: ir.Module, run: Run, runs: int
) -> Form | str:
    """Each device computes its own shard."""
    op = found.ops[0]
    known = [own for site in sites for own in (*site.operands[:-1], *site.results)]
    if len(sites) != 1 or None in known or len({own and (own.dimensions, own.unreduced) for own in known}) > 1:
        return "its tensors are not all known to be sharded alike"
    sharding = known[0]
    assert sharding is not None
    cut, counts = sharding.dimensions, sharding.shard_counts
    running = Running.of(found.windows) if isinstance(op, stablehlo.ReduceWindowOp) else None
    across = running if running and counts[running.axis] > 1 else None
    for axis, (window, count) in enumerate(zip(found.windows, counts, strict=True)):
        if window.size % count or sharding.unreduced:
            return "it is sharded unevenly, or is unreduced"
        if count > 1 and not is_trivial(window) and not across:
            return f"it is sharded along dimension {axis}, which has a window"
    windows = [replace(w, size=w.size // count) for w, count in zip(found.windows, counts, strict=True)]
    if across:
        windows[across.axis] = across.window(windows[across.axis].size)
    local = local_form(replace(found, windows=tuple(windows)), run, runs)
    if isinstance(local, str):
        if not across:
            return local
        local = Form("a running total", functools.partial(across.as_op, reducer=found.reducer))
    devices = Devices.of(module, shardings, sharding.mesh, sites[0].manual)

    def build(*operands: Tensor) -> Tensor:
        result = ir.RankedTensorType.get(op.result.type.shape, operands[0].element_type)
        if not across:
            return devices.run_locally(local.build, [(own, cut) for own in operands], result, cut)
        axes = cut[across.axis]
        shards = Tensor.iota([count_shards(axes)], 0, ir.IntegerType.get_signless(32))

        def body(x: Tensor, shard: Tensor) -> Tensor:
            return across.across(local.build(x), found.reducer, devices, axes, shard)

        return devices.run_locally(body, [(operands[0], cut), (shards, [axes])], result, cut)

    return Form(f"on each shard, {local.words}{', and one total from each shard' * bool(across)}", build)
