"""The elementwise graph as a value, its stored form, and the reader that builds it from StableHLO."""

import json
import math
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from hlopass.dialect_utils.ir.call_graph import CallGraph
from hlopass.dialect_utils.ir.constants import Constants
from hlopass.passes.cpu_passes.norm_generate_kernel.region import read_region
from hlopass.passes.lib.cpu.elementwise import (
    ALL_OPCODES,
    IDENTITY,
    BitsNode,
    ConstantNode,
    ElementwiseBuilder,
    ElementwiseGraph,
    InputNode,
    Opcode,
    OpcodeNode,
)
from hlopass.passes.lib.cpu.fusion.expression import read_expression
from hlopass.passes.lib.cpu.runtime.description import Call
from hlopass.passes.lib.cpu.runtime.stored_graphs import STORED_OPCODES, decode_graph, encode_graph

X = np.ones((8, 5), np.float32)
BIAS = np.ones(5, np.float32)


def parse_graph(text):
    """Return the graph with these stored tokens, given with spaces between them."""
    return decode_graph(text.split())


def format_graph(graph):
    """Return the stored tokens of a graph, with spaces between them."""
    return " ".join(encode_graph(graph))


def add_constant(constant):
    """Return the graph of `x + constant`."""
    builder = ElementwiseBuilder()
    return builder.build(builder.apply(Opcode.ADD, builder.input(0), builder.constant(constant)))


def test_the_two_zeros_are_different_constants():
    assert add_constant(0.0) != add_constant(-0.0)
    assert len({add_constant(0.0), add_constant(-0.0), add_constant(0)}) == 2


def test_all_nans_are_the_same_constant():
    graphs = [add_constant(nan) for nan in (float("nan"), float("nan"), -math.nan, np.float32("nan"))]
    assert len(set(graphs)) == 1 and graphs[0] == graphs[2]
    assert not np.signbit(ConstantNode(-math.nan).value)


def test_nodes_of_different_kinds_differ():
    assert len({InputNode(1), ConstantNode(1.0), BitsNode(1)}) == 3


def test_an_operation_needs_the_right_number_of_operands():
    builder = ElementwiseBuilder()
    with pytest.raises(ValueError, match="select takes 3 operands, not 1"):
        builder.apply(Opcode.SELECT, builder.input(0))


def test_truncating_a_builder_forgets_only_the_later_inputs():
    builder = ElementwiseBuilder()
    builder.apply(Opcode.ADD, builder.input(0), builder.input(1))
    builder.truncate(1)
    assert [builder.constant(2.0), builder.input(1), builder.input(0)] == [1, 2, 0]
    assert builder.nodes == [InputNode(0), ConstantNode(2.0), InputNode(1)]


def test_a_subgraph_loads_the_given_nodes_and_drops_the_unused_ones():
    graph = parse_graph("0 1 add =0.0 maximum @4 multiply 2 tanh")
    assert format_graph(graph.subgraph([5], inputs=[2])) == "0 =0.0 maximum @2 multiply"
    assert format_graph(graph.subgraph([7, 2], inputs=[1, 6, 0])) == "1 tanh 2 0 add"


def test_decoding_gives_typed_nodes():
    graph = decode_graph(["0", "1", "subtract", "@2", "multiply", "#-4096", "=-0.0"])
    operations = OpcodeNode(Opcode.SUBTRACT, (0, 1)), OpcodeNode(Opcode.MULTIPLY, (2, 2))
    nodes = InputNode(0), InputNode(1), *operations, BitsNode(-4096), ConstantNode(-0.0)
    assert graph == ElementwiseGraph(nodes, outputs=(3, 4, 5))


@pytest.mark.parametrize(
    "stored",
    [
        "",
        "0",
        "0 =-0.0 maximum =0.0 minimum",
        "0 =nan add =inf =-inf fma",
        "0 =0.10000000149011612 multiply =1e-45 add",
        "0 #-4096 bitand 0 @2 subtract",
        "1 0 GT 0 =2.0 LE or 0 exponential bf16 @8 select",
        # Format 1 wrote a shared value out again, and the two copies stay apart.
        "0 1 subtract 0 1 subtract multiply",
    ],
)
def test_a_stored_graph_survives_a_round_trip(stored):
    tokens = stored.split()
    graph = decode_graph(tokens)
    assert encode_graph(graph) == tokens
    assert decode_graph(tokens) == graph and hash(decode_graph(tokens)) == hash(graph)
    # A kernel's tasks and the order of its sums depend on the size, so it must stay what earlier releases counted.
    assert graph.size == len(tokens)


def test_a_reference_may_point_to_an_input_or_to_another_reference():
    assert parse_graph("0 @0 add @2 @3 select") == parse_graph("0 0 add @2 @2 select")


def test_every_opcode_keeps_its_stored_name():
    released = (
        "add subtract multiply divide fma negate abs maximum minimum exponential tanh chlo.erf chlo.erfc"
        " EQ NE GT GE LT LE and or select bitand bf16 f16"
    )
    assert [STORED_OPCODES[opcode] for opcode in Opcode] == released.split()


def stored_descriptions_with_graphs():
    """Return the recorded descriptions of format 2 that have a graph, as JSON values."""
    lines = (Path(__file__).parent / "descriptions" / "format-2.txt").read_text("utf-8").splitlines()
    return [json.loads(line.split(" ", 1)[1]) for line in lines if '"program":' in line]


def test_the_graphs_of_released_descriptions_are_written_back_as_they_were():
    def tokens_of(description):
        return description["kernel"].get("epilogue", description["kernel"])["program"]

    descriptions = stored_descriptions_with_graphs()
    kinds = {description["kind"] for description in descriptions}
    assert kinds == {"Convolve", "DenseLayer", "Depthwise", "ColumnSums", "Sweep"}
    for description in descriptions:
        call = Call.read(json.dumps(description).encode())
        assert tokens_of(json.loads(call.description())) == tokens_of(description)
        assert Call.read(call.description().encode()) == call


def test_an_opcode_of_a_later_release_is_refused():
    text = json.dumps(stored_descriptions_with_graphs()[0])
    with pytest.raises(ValueError, match="another version of hlopass"):
        Call.read(text.replace('"maximum"', '"sine"').encode())


def lower_main(fn, *args):
    """Return the module of `fn` without any passes, the block of its main function, and its `Constants`."""
    module = jax.jit(fn).lower(*args).compiler_ir()
    return module, module.body.operations[0].body.blocks[0], Constants(CallGraph(module))


def read_result(fn, *args, may_stop=lambda _: True):
    """Read the result of `fn` as far as possible. Return the stored graph and its leaves' patterns, or None."""
    module, block, constants = lower_main(fn, *args)
    root = list(block.operations)[-1].operands[0]
    with module.context:
        expression = read_expression(root, ALL_OPCODES, constants, may_enter=lambda *_: True, may_stop=may_stop)
    if expression is None:
        return None
    assert decode_graph(encode_graph(expression.graph)) == expression.graph
    return format_graph(expression.graph), [leaf.pattern for leaf in expression.leaves]


def test_the_reader_follows_calls_and_broadcasts():
    assert read_result(lambda x, b: jax.nn.relu(x + b), X, BIAS) == ("0 1 add =0.0 maximum", [None, ((1, 5),)])


def test_the_reader_decomposes_compound_ops_and_rounds_16_bit_floats():
    assert read_result(lambda x: jnp.square(-x), X)[0] == "0 negate @1 multiply"
    assert read_result(lambda x: jax.lax.clamp(0.0, x, 6.0), X)[0] == "=0.0 0 maximum =6.0 minimum"
    assert read_result(lambda x: jnp.abs(x * x), X.astype(jnp.bfloat16))[0] == "0 0 multiply bf16 abs"


def test_a_call_that_cannot_be_read_to_its_end_leaves_no_trace():
    unreadable = jax.jit(lambda x, b: (x + b) * jnp.sin(x))
    assert read_result(lambda x, b: unreadable(x, b) - x, X, BIAS) == ("0 1 subtract", [None, None])
    assert read_result(lambda x, b: unreadable(x, b) - x, X, BIAS, may_stop=lambda _: False) is None


def test_an_argument_is_the_identity():
    assert read_result(lambda x: x, X) == (format_graph(IDENTITY), [None])


def test_a_long_chain_does_not_overflow_the_stack():
    def chain(x):
        for _ in range(1000):
            x = jax.lax.neg(x)
        return x

    stored, patterns = read_result(chain, X)
    assert set(stored.split()) == {"0", "negate"} and patterns == [None]


def test_a_region_merges_equal_values_and_raises_the_level_after_a_sum():
    def fn(x):
        return x * x - (x * x).sum(0)

    module, block, constants = lower_main(fn, X)
    with module.context:
        region = read_region(block, [block.arguments[0]], "f32", ALL_OPCODES, constants, lambda _: True)
    assert format_graph(region.graph) == "0 0 multiply @2 1 subtract"
    assert [(result.sum_pattern, region.levels[result.node] > 0) for result in region.results] == [
        (((1, 5),), False),
        (None, True),
    ]
