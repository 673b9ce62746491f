"""Listing the forms that a windowed op may take, each with its estimated time and memory.

`__init__.py` turns these into proposals for the profitability check, which takes the first that pays. The IR of the
forms is built in `reduce_window.py` and `select_and_scatter.py`, and the time estimates come from `op_costs`.

A `WindowedOp` is a `reduce_window` or a `select_and_scatter`, with a window for every dimension of its source. If it
has a `pad`, that is a separate op before it, which the windows already include as padding.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from hlopass.dialect_utils.conv.convolution import Windows, is_trivial
from hlopass.dialect_utils.sharding.manual_region import MeshContext
from hlopass.dialect_utils.sharding.module_shardings import ModuleShardings, OpShardings
from hlopass.dialect_utils.tensor.tensor import Tensor
from hlopass.dialect_utils.windows.cumulative import CumulativeReduction
from hlopass.dialect_utils.windows.read import WindowedOp
from hlopass.dialect_utils.windows.reducers import accumulation_dtype
from hlopass.passes.cpu_passes.window_select_form import reduce_window, select_and_scatter
from hlopass.passes.lib.cpu.kernels.cumulative import CumulativeKernel
from hlopass.passes.lib.cpu.kernels.pool import MAX_LANE_STRIDE, collapse_windows
from hlopass.passes.lib.cpu.machine import Machine
from hlopass.passes.lib.manager.run import Run
from hlopass.passes.lib.targets import target_of
from hlopass.passes.lib.targets.cpu import op_costs

# The mask form computes a `select_and_scatter` from slices, compares and selects, with one mask for each tap. It builds
# several ops for each tap, so it is only offered for windows of at most this many taps.
_MAX_MASK_TAPS = 32
# If the windows overlap, the limit is this, and the window must extend along one dimension other than the last. With
# other overlapping windows, masks took up to four times as long as XLA's own scatter.
_MAX_OVERLAPPING_MASK_TAPS = 4
# The generated kernels store the index of the chosen tap as a float, and float32 is exact below this.
_MAX_KERNEL_TAPS = 2**24


class WindowForm(NamedTuple):
    """One way to compute a windowed op. Its figures are for one device."""

    description: str
    """What the remark calls this form."""
    build: Callable[..., Tensor]
    """Builds the result from the op's tensor operands: its source, and for a `select_and_scatter` also the gradient."""
    seconds: float = 0
    """The estimated time."""
    scratch_elements: int = 0
    """The total size of its temporary tensors."""
    kernel_calls: int = 0
    """How many calls to generated kernels it makes."""


class WindowCandidates(NamedTuple):
    """The forms of one op, and the time that they have to beat."""

    stock_seconds: float
    """The estimated time of XLA's own code, on one device."""
    forms: list[WindowForm]
    """The forms, in a fixed order of preference, with generated kernels first. There may be none."""
    shards: int = 1
    """The number of shards into which the op's tensors are split."""


def local_forms(windowed: WindowedOp, run: Run) -> WindowCandidates:
    """Return the forms of an op that is local to a device: its windows have the sizes that one device computes on."""
    windows = windowed.windows
    may_generate = windowed.dtype.kind == "float" and target_of(run).is_native
    if isinstance(windowed.ops[0], stablehlo.SelectAndScatterOp):
        forms = list(_select_and_scatter_forms(windowed, run, may_generate=may_generate))
        return WindowCandidates(op_costs.stock_select_and_scatter(windows), forms)
    if cumulative := CumulativeReduction.match(windows):
        return _cumulative_forms(windowed, cumulative, run, may_generate=may_generate)
    forms = list(_reduce_window_forms(windowed, run, may_generate=may_generate))
    return WindowCandidates(op_costs.stock_reduce_window(windows, windowed.reducer, windowed.dtype.name), forms)


def sharded_forms(
    windowed: WindowedOp, call_sites: list[OpShardings], shardings: ModuleShardings, module: ir.Module, run: Run
) -> WindowCandidates | str:
    """Return the forms of a sharded op, or the reason why it has none.

    Each form is a local form inside a manual region. That needs no communication, so all of the op's tensors must be
    sharded alike, evenly, and only along dimensions that have no window. `call_sites` has one entry for each distinct
    way in which the calls of the op's function shard it. All calls share the rewritten op, so there must be just one.
    """
    op = windowed.ops[0]
    # The last operand is the scalar initial value, and is skipped. A sharding is None where it is unknown.
    found = [sharding for site in call_sites for sharding in (*site.operands[:-1], *site.results)]
    distinct = {(sharding.dimensions, sharding.unreduced) for sharding in found if sharding}
    if len(call_sites) != 1 or None in found or len(distinct) > 1:
        return "its tensors are not all known to be sharded alike"
    sharding = found[0]
    assert sharding is not None
    dimensions = sharding.dimensions
    counts = sharding.shard_counts
    for axis, (window, count) in enumerate(zip(windowed.windows, counts, strict=True)):
        if window.size % count or sharding.unreduced:
            return "it is sharded unevenly, or is unreduced"
        if count > 1 and not is_trivial(window):
            return f"it is sharded along dimension {axis}, which has a window"
    shard_windows = [replace(w, size=w.size // count) for w, count in zip(windowed.windows, counts, strict=True)]
    local = local_forms(replace(windowed, windows=tuple(shard_windows)), run)

    def build_in_region(form: WindowForm, *operands: Tensor) -> Tensor:
        devices = MeshContext.for_module(module, shardings, sharding.mesh, call_sites[0].manual)
        result_type = ir.RankedTensorType.get(op.result.type.shape, operands[0].element_type)

        def body(*shards: Tensor) -> Tensor:
            return form.build(*shards).convert(result_type.element_type)

        return devices.run_locally(body, [(operand, dimensions) for operand in operands], result_type, dimensions)

    forms = [
        form._replace(description=f"on each shard, {form.description}", build=functools.partial(build_in_region, form))
        for form in local.forms
    ]
    return WindowCandidates(local.stock_seconds, forms, shards=math.prod(counts))


def _with_vector_bits(build: Callable[..., Tensor], run: Run) -> Callable[..., Tensor]:
    """Return `build` with this CPU's vector width passed as `bits`.

    Finding the width loads LLVM, so it is put off until the form has been chosen and is built.
    """
    return lambda *operands: build(*operands, bits=Machine.for_width(run._context.vector_bits).bits)


def _cumulative_forms(
    windowed: WindowedOp, cumulative: CumulativeReduction, run: Run, *, may_generate: bool
) -> WindowCandidates:
    """Return the forms of a `cumsum` or its kin. `may_generate` says whether generated kernels are possible."""
    reducer = windowed.reducer
    # The sizes before, along and after the dimension of the running total.
    sizes = cumulative.collapsed_shape([w.size for w in windowed.windows])
    forms = []
    if may_generate:
        build = functools.partial(_build_cumulative_kernel, cumulative=cumulative, reducer=reducer)
        seconds = op_costs.kernel_cumulative(*sizes, windowed.dtype.name)
        description = "generated kernel for a running total"
        forms.append(WindowForm(description, _with_vector_bits(build, run), seconds, kernel_calls=1))
    xla_cumulative_seconds = op_costs.stock_cumulative(*sizes, windowed.dtype.name)
    if not windowed.pad:
        return WindowCandidates(xla_cumulative_seconds, forms)
    # XLA recognises a running total only if the padding is the `reduce_window`'s own. After a separate `pad` it visits
    # every tap, so folding the pad in is a form too.
    forms.append(
        WindowForm("a running total", functools.partial(cumulative.build, reducer=reducer), xla_cumulative_seconds)
    )
    return WindowCandidates(op_costs.stock_reduce_window(windowed.windows, reducer, windowed.dtype.name), forms)


def _build_cumulative_kernel(x: Tensor, cumulative: CumulativeReduction, reducer: str, bits: int) -> Tensor:
    """Build the call to a generated kernel, with vectors of `bits` bits, for a cumulative reduction of `x`."""
    dtype = accumulation_dtype(x.element_type)
    kernel = CumulativeKernel(dtype.name, bits, reducer, *cumulative.collapsed_shape(x.shape), cumulative.is_backwards)
    return kernel.call([x], x.shape, x.element_type)


def _reduce_window_forms(windowed: WindowedOp, run: Run, *, may_generate: bool) -> Iterator[WindowForm]:
    """Yield the forms of a pooling or a sliding window: generated kernels, and StableHLO ops if it is large.

    Both forms reduce a large window in several *steps*, each of which is a reduction over short windows.
    """
    windows = windowed.windows
    reducer = windowed.reducer
    steps = reduce_window.list_steps(windows)
    is_split = reduce_window.is_worth_splitting(windows)
    split_description = "short windows, one dimension at a time"
    # The last step writes the op's result, and each of the others writes a temporary.
    intermediate_elements = sum(map(_count_outputs, steps[:-1]))

    # A kernel vectorises along the last dimension, which needs a small stride and more than one output there.
    # The outputs are counted as the kernel sees them, after it has merged the dimensions that it can.
    last = windows[-1]
    if may_generate and last.stride <= MAX_LANE_STRIDE and collapse_windows(windows, may_flatten=True)[-1].output > 1:
        build = functools.partial(reduce_window.build_with_kernels, reducer=reducer, windows=windows)
        seconds = sum(
            op_costs.kernel_reduce_window(collapse_windows(step, may_flatten=True), reducer, windowed.dtype.name)
            for step in steps
        )
        scratch_elements = intermediate_elements
        if last.input_dilation > 1:
            # The kernel reads a copy of the input that has the holes filled in.
            scratch_elements += math.prod(w.size for w in windows) * last.input_dilation
        description = f"generated kernels for {split_description}" if is_split else "generated kernel"
        yield WindowForm(description, _with_vector_bits(build, run), seconds, scratch_elements, kernel_calls=len(steps))

    if is_split:
        dtype = accumulation_dtype(windowed.source.type.element_type)
        seconds = sum(op_costs.reduce_window_upper_bound(step, reducer, dtype.name) for step in steps)
        build = functools.partial(reduce_window.build_with_ops, reducer=reducer, windows=windows)
        yield WindowForm(split_description, build, seconds, intermediate_elements)


def _select_and_scatter_forms(windowed: WindowedOp, run: Run, *, may_generate: bool) -> Iterator[WindowForm]:
    """Yield the forms of the gradient of max or min pooling: generated kernels, and masks for a small window."""
    windows = windowed.windows
    reducer = windowed.reducer
    taps = math.prod(w.taps for w in windows)
    inputs = math.prod(w.size for w in windows)
    outputs = _count_outputs(windows)

    vector_axis = select_and_scatter.choose_vector_axis(windows) if may_generate else None
    if vector_axis is not None and taps < _MAX_KERNEL_TAPS:
        build = functools.partial(select_and_scatter.build_with_kernels, reducer=reducer, windows=windows)
        # The kernels vectorise along `vector_axis`, which has no window. Unless it is last, the input, the incoming
        # gradient and the result are all transposed. `transposed` counts their elements.
        transposed = 0 if vector_axis == len(windows) - 1 else 2 * inputs + outputs
        seconds = op_costs.kernel_select_and_scatter(windows, windows[vector_axis].size, transposed)
        description = "generated kernels that choose a tap and route the gradient"
        # The first kernel stores the index of the chosen tap for each output.
        scratch_elements = outputs + transposed
        yield WindowForm(description, _with_vector_bits(build, run), seconds, scratch_elements, kernel_calls=2)

    # One dimension other than the last has all the taps.
    is_along_one_outer_axis = max((w.taps for w in windows[:-1]), default=0) == taps
    overlaps = any(w.taps > w.stride for w in windows)
    if taps <= _MAX_MASK_TAPS and (not overlaps or (is_along_one_outer_axis and taps <= _MAX_OVERLAPPING_MASK_TAPS)):
        build = functools.partial(select_and_scatter.build_with_masks, reducer=reducer, windows=windows)
        seconds = op_costs.masked_select_and_scatter(windows)
        yield WindowForm("masks of the chosen tap", build, seconds, scratch_elements=outputs + inputs)


def _count_outputs(windows: Windows) -> int:
    """Return the number of window positions, which is the size of the pooled tensor."""
    return math.prod(w.output for w in windows)
