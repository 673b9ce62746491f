"""The forms that a windowed op may take, with their prices."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from hlopass.dialect_utils.conv.convolution import Windows, is_trivial
from hlopass.dialect_utils.sharding.manual_region import Devices
from hlopass.dialect_utils.sharding.module_shardings import ModuleShardings, OpShardings
from hlopass.dialect_utils.tensor.tensor import Tensor
from hlopass.dialect_utils.windows.cumulative import Cumulative
from hlopass.dialect_utils.windows.read import Windowed
from hlopass.dialect_utils.windows.reducers import computed_in
from hlopass.passes.cpu_passes.window_select_form import scatter, slide
from hlopass.passes.lib.cpu.kernels.cumulative import CumulativeKernel
from hlopass.passes.lib.cpu.kernels.pool import MAX_LANE_STRIDE, collapse_windows
from hlopass.passes.lib.cpu.machine import Machine
from hlopass.passes.lib.manager.run import Run
from hlopass.passes.lib.targets import target_of
from hlopass.passes.lib.targets.cpu import op_costs

_MOST_MASKS, _MOST_OVERLAPPING = 32, 4


class WindowForm(NamedTuple):
    """Its figures are for one device."""

    words: str
    build: Callable[..., Tensor]
    seconds: float = 0
    scratch: int = 0
    """The elements of its temporaries."""
    kernels: int = 0


class Forms(NamedTuple):
    """Best first."""

    stock_seconds: float
    forms: list[WindowForm]
    shards: int = 1


def local_forms(found: Windowed, run: Run) -> Forms:
    windows, reducer, number = found.windows, found.reducer, found.dtype

    def with_bits(build: Callable[..., Tensor]) -> Callable[..., Tensor]:
        """LLVM, which knows this CPU, is loaded only for a kernel that is built."""
        return lambda *operands: build(*operands, bits=Machine.for_width(run._context.vector_bits).bits)

    native = with_bits if number.kind == "float" and target_of(run).is_native else None
    if isinstance(found.ops[0], stablehlo.SelectAndScatterOp):
        return Forms(op_costs.stock_scatter(windows), list(_scatters(found, native)))
    if not (running := Cumulative.of(windows)):
        return Forms(op_costs.stock_slide(windows, reducer, number.name), list(_slides(found, native)))
    sizes, forms = running.sizes([w.size for w in windows]), []
    if native:
        build = native(functools.partial(_cumulative_kernel, running=running, reducer=reducer))
        forms.append(
            WindowForm(
                "generated kernel for a running total", build, op_costs.kernel_running(*sizes, number.name), kernels=1
            )
        )
    if not found.pad:
        return Forms(op_costs.stock_running(*sizes, number.name), forms)
    forms.append(
        WindowForm(
            "a running total",
            functools.partial(running.as_op, reducer=reducer),
            op_costs.stock_running(*sizes, number.name),
        )
    )
    return Forms(op_costs.stock_slide(windows, reducer, number.name), forms)


def _cumulative_kernel(x: Tensor, running: Cumulative, reducer: str, bits: int) -> Tensor:
    kernel = CumulativeKernel(
        computed_in(x.element_type).name, bits, reducer, *running.sizes(x.shape), running.is_backwards
    )
    return kernel.call([x], x.shape, x.element_type)


_Native = Callable[[Callable[..., Tensor]], Callable[..., Tensor]] | None


def _slides(found: Windowed, native: _Native) -> Iterator[WindowForm]:
    windows, reducer, steps = found.windows, found.reducer, slide.steps_of(found.windows)
    words = "short windows, one dimension at a time" if slide.is_large(windows) else ""
    scratch = sum(map(_outputs, steps[:-1]))
    if native and windows[-1].stride <= MAX_LANE_STRIDE and collapse_windows(windows, may_flatten=True)[-1].output > 1:
        build = native(functools.partial(slide.as_kernels, reducer=reducer, windows=windows))
        seconds = sum(
            op_costs.kernel_slide(collapse_windows(step, may_flatten=True), reducer, found.dtype.name) for step in steps
        )
        dilated = math.prod(w.size for w in windows) * windows[-1].input_dilation * (windows[-1].input_dilation > 1)
        words_of_kernels = f"generated kernels for {words}" if words else "generated kernel"
        yield WindowForm(words_of_kernels, build, seconds, scratch + dilated, len(steps))
    if words:
        seconds = sum(
            op_costs.most_slide(step, reducer, computed_in(found.source.type.element_type).name) for step in steps
        )
        yield WindowForm(words, functools.partial(slide.as_ops, reducer=reducer, windows=windows), seconds, scratch)


def _scatters(found: Windowed, native: _Native) -> Iterator[WindowForm]:
    windows, reducer = found.windows, found.reducer
    taps, inputs = math.prod(w.taps for w in windows), math.prod(w.size for w in windows)
    if native and (lanes := scatter.lane_axis(windows)) is not None and taps < 2**24:
        build = functools.partial(scatter.as_kernels, reducer=reducer, windows=windows)
        transposed = (2 * inputs + _outputs(windows)) * (lanes != len(windows) - 1)
        seconds = op_costs.kernel_scatter(windows, windows[lanes].size, transposed)
        words = "generated kernels that choose a tap and route the gradient"
        yield WindowForm(words, native(build), seconds, _outputs(windows) + transposed, kernels=2)
    # Other masks that overlap took up to four times as long as XLA's own scatter.
    is_line = max((w.taps for w in windows[:-1]), default=0) == taps <= _MOST_OVERLAPPING
    if taps <= _MOST_MASKS and (is_line or all(w.taps <= w.stride for w in windows)):
        build = functools.partial(scatter.as_masks, reducer=reducer, windows=windows)
        yield WindowForm("masks of the chosen tap", build, op_costs.masks_scatter(windows), _outputs(windows) + inputs)


def _outputs(windows: Windows) -> int:
    return math.prod(w.output for w in windows)


def sharded_forms(
    found: Windowed, sites: list[OpShardings], shardings: ModuleShardings, module: ir.Module, run: Run
) -> Forms | str:
    """Each device computes its own shard. Or why it cannot."""
    op = found.ops[0]
    known = [sharding for site in sites for sharding in (*site.operands[:-1], *site.results)]
    if len(sites) != 1 or None in known or len({each and (each.dimensions, each.unreduced) for each in known}) > 1:
        return "its tensors are not all known to be sharded alike"
    sharding = known[0]
    assert sharding is not None
    cut, counts = sharding.dimensions, sharding.shard_counts
    for axis, (window, count) in enumerate(zip(found.windows, counts, strict=True)):
        if window.size % count or sharding.unreduced:
            return "it is sharded unevenly, or is unreduced"
        if count > 1 and not is_trivial(window):
            return f"it is sharded along dimension {axis}, which has a window"
    windows = [replace(w, size=w.size // count) for w, count in zip(found.windows, counts, strict=True)]
    stock_seconds, forms, _ = local_forms(replace(found, windows=tuple(windows)), run)

    def build(local: WindowForm, *operands: Tensor) -> Tensor:
        devices = Devices.of(module, shardings, sharding.mesh, sites[0].manual)
        result = ir.RankedTensorType.get(op.result.type.shape, operands[0].element_type)

        def compute(*shards: Tensor) -> Tensor:
            return local.build(*shards).convert(result.element_type)

        return devices.run_locally(compute, [(operand, cut) for operand in operands], result, cut)

    def on_shards(local: WindowForm) -> WindowForm:
        return local._replace(words=f"on each shard, {local.words}", build=functools.partial(build, local))

    return Forms(stock_seconds, list(map(on_shards, forms)), math.prod(counts))
