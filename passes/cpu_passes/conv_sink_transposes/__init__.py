"""The pass `conv-sink-transposes`, which runs a channels-first network with its channels last.

It runs before the convolutions get their forms. So all later passes see the program that a user would have written
channels last, and give it the same kernels. The files are, in reading order:

views         the shape arithmetic: where a tensor's features are, and its shape once they are last
nodes         what moves as one: an op, or a tensor that a call or a loop hands on
rules         the nodes of most ops, with `convolutions`, `products` and `control_flow` for the rest
propagation   finds the nodes that are connected to the convolutions and can move
placement     chooses those that do, and so the borders at which tensors are transposed
rewrite       changes the module
"""

from __future__ import annotations

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from hlopass.dialect_utils.conv.op import read_convolution, why_untouchable
from hlopass.dialect_utils.ir.call_graph import CallGraph
from hlopass.dialect_utils.ir.constants import Constants
from hlopass.dialect_utils.ir.ops import find_ops, is_safe_to_replace
from hlopass.dialect_utils.loops.run_counts import RunCounter
from hlopass.passes.cpu_passes.conv_sink_transposes.convolutions import convolution_node
from hlopass.passes.cpu_passes.conv_sink_transposes.nodes import LayoutNode
from hlopass.passes.cpu_passes.conv_sink_transposes.placement import MovedRegion, choose_regions, saved_share
from hlopass.passes.cpu_passes.conv_sink_transposes.propagation import LayoutGraph
from hlopass.passes.cpu_passes.conv_sink_transposes.rewrite import move_features_last
from hlopass.passes.lib.conv.rewrite.read import task_for
from hlopass.passes.lib.cpu.fusion.tensor_types import dtype_of
from hlopass.passes.lib.cpu.runtime import loading
from hlopass.passes.lib.cpu.storage import size_in_bytes
from hlopass.passes.lib.manager.registry import register_pass
from hlopass.passes.lib.manager.run import CompileContext, Run, shared_shardings
from hlopass.passes.lib.targets import target_of

_KERNEL_DTYPES = "bf16", "f16", "f32", "f64"


@register_pass("conv-sink-transposes", needs=["stablehlo.convolution"])
def sink_transposes(module: ir.Module, run: Run) -> None:
    """Run a channels-first network with its channels last, and transpose only on its way in and on its way out.

        conv(f(conv(x, k)), l), all in NCHW  ->  transpose(conv(f(conv(transpose(x), k)), l)), all in NHWC

    Equinox and ports from PyTorch have their features first, while the generated kernels of wide layers have them last.
    `f` may hold elementwise ops, broadcasts, reductions, reshapes, transposes, concatenations, pads, slices, pools,
    resizes and dense layers, also in called functions, loops and branches. That covers norms, residuals and their
    gradients. The borders are put where the fewest bytes are transposed. The weights stay as they are.

    The pass acts on convolutions that have no form yet, so it runs before `conv-select-form` wherever it is listed.

    Left alone: every op without generated kernels; tensors with under 8 features; depthwise layers with no dense layer
    near them; layers whose borders would cost as much as they save, such as one on its own; sharded ops.
    """
    if not target_of(run).is_native:
        return
    nodes = [node for op in find_ops(module, stablehlo.ConvolutionOp) if (node := _read_convolution_node(op))]
    if not nodes:
        return
    calls = CallGraph(module)
    counter = RunCounter(calls)
    shardings = shared_shardings(module, run)
    nodes = [node for node in nodes if shardings.is_local(node.op)]
    shares = {
        node: saved_share(*read_convolution(node.op)) for node in nodes if _is_worth_a_kernel(node.op, counter, run)
    }
    if not shares:
        return

    graph = LayoutGraph(nodes, Constants(calls), shardings)
    shares = {node: shares[node] for node in graph.nodes if node in shares}
    # A border takes a buffer, which must be no larger than those that a layer's own transposes would take.
    largest = max((size_in_bytes(slot.value) for node in shares for slot in node.slots), default=0)
    regions = choose_regions(graph, shares, counter, min(largest, run.options.memory_budget(largest)))
    if regions and not loading.ensure_registered():
        return

    _leave_remarks(regions, shares, run)
    if regions:
        move_features_last(module, [node for region in regions for node in region.nodes])


def _leave_remarks(regions: list[MovedRegion], shares: dict[LayoutNode, float], run: Run) -> None:
    """Leave a remark on the first convolution of each region, or on that of a network that stays as it is."""
    for region in regions:
        layers = [node for node in region.nodes if node in shares]
        counts = f"convolutions: {len(layers)}, transposes at the borders: {region.border_count}"
        run.rewrote((layers or region.nodes)[0].op, f"it and the ops around it run channels last ({counts})")
    gaining = [node for node, share in shares.items() if share > 0]
    # A layer on its own has up to three convolutions, with its gradients, and is not this pass's business.
    if not regions and len(gaining) > 3:
        run.left_alone(gaining[0].op, "running channels last would add as many transposes as it saves")


def _read_convolution_node(op: ir.OpView) -> LayoutNode | None:
    """Return the node of a channels-first convolution of floats that may be rewritten, or None for any other."""
    numbers = stablehlo.ConvDimensionNumbers(op.dimension_numbers)
    last = len(numbers.input_spatial_dimensions) + 1
    # This is all the time that a channels-last layer, or its kernel gradient, spends in the pass.
    is_channels_last = numbers.input_feature_dimension == numbers.output_feature_dimension == last
    if is_channels_last or numbers.input_batch_dimension == numbers.kernel_output_feature_dimension == last:
        return None
    if why_untouchable(op) or not is_safe_to_replace(op) or dtype_of(op.lhs) not in _KERNEL_DTYPES:
        return None
    _, layout = read_convolution(op)
    return convolution_node(op, layout)


def _is_worth_a_kernel(op: ir.OpView, counter: RunCounter, run: Run) -> bool:
    """Tell whether a convolution takes long enough for `conv-select-form` to plan it."""
    seconds = target_of(run).stock_seconds(task_for(*read_convolution(op), op, run))
    return CompileContext.is_worth_planning(seconds, run._context.runs * counter.count_runs(op))
