from __future__ import annotations

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from hlopass.dialect_utils.ir.call_graph import CallGraph
from hlopass.dialect_utils.ir.constants import Constants
from hlopass.dialect_utils.ir.numbers import F32, NumberType
from hlopass.dialect_utils.ir.ops import copy_frontend_attributes, find_ops, is_unused, ops_between, replace_op
from hlopass.dialect_utils.loops.trips import Trips
from hlopass.dialect_utils.tensor.tensor import Tensor
from hlopass.passes.manager.registry import register_pass
from hlopass.passes.manager.run import Run, shared_shardings
from hlopass.passes.targets import target_of
from hlopass.passes.windows import slide
from hlopass.passes.windows.choice import Form, local_form, sharded_form
from hlopass.passes.windows.read import Windowed, read

_PLANNED = "hlopass.planned"


@register_pass("window-select-form", needs=["stablehlo.reduce_window", "stablehlo.select_and_scatter"])
def select_form(module: ir.Module, run: Run) -> None:
    """Give pooling, its gradient, sliding windows and running sums a faster form on CPU.

        reduce_window           ->  a generated kernel; a large window as short ones, one dimension at a time
        reduce_window of ones   ->  a product of one count for each dimension
        a running sum           ->  a generated kernel; along a sharded axis, one total from each shard
        select_and_scatter      ->  generated kernels, or masks of the chosen tap

    The reducer is +, *, max or min, and a pad of its identity before the op is planned as part of it. Ties and NaNs go
    where XLA sends them. Narrow floats are computed in float32. An op that is sharded only where it has no window runs
    on each shard. [windows.md](windows.md) describes the forms.

    Left alone: every op on GPU and TPU; any other reducer or initial value; an op that is too small to gain; one that
    is sharded unevenly, or along a window other than a running sum's; dynamic shapes.
    """
    if not target_of(run).rewrites_windows:
        return
    ops = find_ops(module, stablehlo.ReduceWindowOp, stablehlo.SelectAndScatterOp)
    shardings, graph = shared_shardings(module, run), CallGraph(module)
    constants, trips = Constants(graph), Trips(graph)
    # Shardings are known only for the module as it came.
    for op, sites in [(op, shardings.at_call_sites(op)) for op in ops if _PLANNED not in op.attributes]:
        is_local = bool(sites) and all(site.is_local for site in sites)
        if isinstance(found := read(op, constants, absorb=is_local), str):
            run.left_alone(op, found)
            continue
        runs = run._destiny.runs * trips.of(op)
        if (
            found.reducer == "add"
            and constants.uniform(found.source) == 1
            and max(w.output for w in found.windows) < 1e5
        ):
            form: Form | str = Form(
                "a product of counts", lambda x, found=found: slide.counts(found.windows, x.element_type)
            )
        else:
            form = (
                local_form(found, run, runs) if is_local else sharded_form(found, sites, shardings, module, run, runs)
            )
        if isinstance(form, str):
            run.left_alone(op, form)
        else:
            run.rewrote(op, form.words)
            _replace(found, form)


def _replace(found: Windowed, form: Form) -> None:
    op, *after = found.ops
    operands, element_type = [found.source, *list(op.operands)[1:-1]], op.result.type.element_type
    with ir.InsertionPoint(op), op.location:
        number = NumberType.of(element_type)
        wide = F32.to_ir() if number.kind == "float" and number.bits < 32 else element_type
        y = form.build(*(Tensor(own).convert(wide) for own in operands)).convert(element_type)
        copy_frontend_attributes(op, y.value, operands)
        for made in ops_between(y.value, operands):
            if isinstance(made, stablehlo.ReduceWindowOp):
                made.attributes[_PLANNED] = ir.UnitAttr.get()
    replace_op(found.ops[-1], y.value)
    for dead in [*[op] * len(after), found.pad]:
        if dead and is_unused(dead):
            dead.erase()
