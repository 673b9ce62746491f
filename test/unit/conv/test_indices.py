"""Check that the indices that convolution forms and halo exchanges compute do not overflow.

An axis of 2**31 elements takes gigabytes, so values are checked with 8-bit indices on axes of a few hundred elements.
"""

import jax
import numpy as np
import pytest
import reference
from conv_checks import lower
from jax import lax
from jax.extend.mlir.dialects import stablehlo
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from test_forms import CPU, run, with_loops

import hlopass
from hlopass.dialect_utils import Loop, find_ops
from hlopass.dialect_utils.conv.convolution import Convolution, Window
from hlopass.dialect_utils.conv.op import Layout
from hlopass.dialect_utils.ir import dtypes
from hlopass.passes.lib.conv.forms.transforms.drop import is_all_zeros
from hlopass.passes.lib.conv.problem.task import Problem, Task
from hlopass.passes.lib.conv.search.tuning.module import module_text

pytestmark = pytest.mark.usefixtures("quick_compiles")


@pytest.fixture
def short_indices(monkeypatch):
    """Make rewrites use 8-bit indices wherever they would use 32-bit ones."""
    monkeypatch.setattr(dtypes, "_SHORT_INDEX_BITS", 8)


def draw_near_the_limit(rng):
    """Draw a one-dimensional convolution whose sizes lie around the largest 8-bit index, and whose result is not all
    zero.
    """

    def pick(*values):
        return int(rng.choice(values))

    while True:
        size = int(rng.integers(40, 300))
        taps = pick(2, 3, 9, size // 2, size - 3)
        window = Window(
            size,
            taps,
            stride=pick(1, 2, 7, 50),
            low=pick(0, 1, 30),
            high=pick(0, 2, 30),
            input_dilation=pick(1, 1, 2, 3),
            kernel_dilation=pick(1, 1, 3, 60),
        )
        # These are the batch, the groups, the input features and the output features. Sometimes one is near 128.
        counts = [pick(1, 2), pick(1, 1, 2), pick(1, 3), pick(1, 2)]
        if rng.random() < 0.3:
            counts[rng.integers(4)] = int(rng.integers(120, 140))
        conv = Convolution((window,), *counts)
        if conv.windows[0].output and not is_all_zeros(Problem.from_layout(conv, Layout.channels_last(1))):
            return conv


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(2))
def test_forms_widen_their_indices_where_they_would_wrap(seed, short_indices):
    rng = np.random.default_rng(seed)
    layout = Layout.channels_last(1)
    texts = ""
    for case in range(30):
        conv = draw_near_the_limit(rng)
        task = Task(Problem.from_layout(conv, layout))
        form = rng.choice(CPU.forms(task))
        form = with_loops(rng, task, form) if case % 3 else form
        x, kernel = reference.operands(rng, conv, layout)
        expected = reference.convolve(conv, layout, x, kernel)
        np.testing.assert_array_equal(run(task, form, x, kernel), expected, f"{form}\n{conv}")
        texts += module_text(task, CPU, form)
    # The draws must have needed both widths, in scalars and in tensors of indices.
    assert all(type_text in texts for type_text in ("<i8>", "<i64>", "xi8>", "xi64>"))


@pytest.mark.parametrize(("size", "index_type"), [(64, "i8"), (1600, "i64")])
def test_the_start_index_of_a_shard_is_widened_when_needed(size, index_type, short_indices):
    def weighted(x, weights):
        return jax.numpy.roll(x, 1) * weights

    rows = NamedSharding(Mesh(jax.devices(), "d"), P("d"))
    x, weights = np.random.default_rng(0).random((2, size), "f")
    with hlopass.enable(passes="space-partition", strict=True):
        lowered = jax.jit(weighted, in_shardings=(rows, NamedSharding(rows.mesh, P()))).lower(x, weights)
    (op,) = find_ops(lowered.compiler_ir(), stablehlo.DynamicSliceOp)
    assert str(op.start_indices[0].type.element_type) == index_type
    np.testing.assert_array_equal(lowered.compile()(x, weights), weighted(x, weights))


@pytest.mark.parametrize("platform", ["cpu", "cuda"])
def test_a_loop_reaches_the_end_of_a_signal_of_more_than_two_billion_samples(platform):
    def convolve(x, kernel):
        return lax.conv_general_dilated(x, kernel, (16,), "VALID", preferred_element_type=np.int32)

    shapes = (jax.ShapeDtypeStruct((1, 1, size), np.int8) for size in (2**31 + 2**26, 32))
    module = lower(convolve, *shapes, platform=platform, memory_limit="6GiB").compiler_ir()
    (loop,) = map(Loop, find_ops(module, stablehlo.WhileOp))
    (read,) = (op for op in loop.ops if isinstance(op, stablehlo.DynamicSliceOp))
    (start,) = read.start_indices
    # `Loop.index` returns None for arithmetic that overflows.
    _, last_start = loop.index(start).bounds(range(loop.trips))
    assert last_start + read.slice_sizes[0] >= 2**31 + 2**26 - 16
