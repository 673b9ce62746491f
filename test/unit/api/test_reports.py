"""The reports of `explain` and `check` fit on one screen, rank what matters first, and count both sides alike."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import sine_passes  # noqa: F401
from jax import lax
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import hlopass
from hlopass._check.accuracy import Difference
from hlopass._check.hlo_graph import HloInstruction
from hlopass._check.profile import REST, time_table
from hlopass._check.results import Comparison, Outcome
from hlopass.dialect_utils import Loop, find_ops

X = np.arange(1, 9, dtype=np.float32)
MESH = Mesh(jax.devices(), ("x",))


@pytest.fixture(autouse=True)
def no_trial_compile(monkeypatch):
    """Spare each `check` the start of a child process. XLA does not abort on these programs."""
    monkeypatch.setattr("hlopass._check.comparison.find_crashes", lambda *_: {})


def fits_on_a_screen(report):
    lines = str(report).splitlines()
    return len(lines) <= 40 and max(map(len, lines)) <= 120


def many_sines(x):
    """Apply 100 layers of different sizes."""
    for index in range(100):
        x = jnp.pad(x, (0, 1))
        with jax.named_scope(f"layer_{index}"):
            x = jnp.sin(x) + jnp.cos(x)
    return x


@hlopass.register_pass("remark-on-everything")
def remark_on_everything(module, run):
    """Claim that sine 37 saves the most time and its neighbours a little less, and refuse each cosine differently."""
    for index, sine in enumerate(find_ops(module, stablehlo.SineOp)):
        run.rewrote(sine, "a faster sine (timed)" if index == 37 else "a faster sine", gain=780.0 if index != 37 else 3)
        run._expect_saving(1 / (1 + abs(index - 37.1)))
    for index, cosine in enumerate(find_ops(module, stablehlo.CosineOp)):
        run.left_alone(cosine, f"reason {index % 20}")


def test_explain_ranks_by_the_time_saved_and_folds_the_rest():
    explanation = hlopass.explain(many_sines, X, passes="remark-on-everything")
    text = str(explanation)
    assert fits_on_a_screen(explanation) and text.startswith("For cpu: 100 rewritten, 100 left alone.")
    shown = re.findall(r"(layer_\d+) +sine", text)
    assert shown[:3] == ["layer_37", "layer_38", "layer_36"]
    assert f"and {100 - len(shown)} more: {100 - len(shown)} by remark-on-everything" in text
    assert "and 80 more left alone, for 16 other reasons" in text
    assert [row.layer for row in explanation.rows[:100]] == [f"layer_{index}" for index in range(100)]


def test_explain_prints_only_a_gain_that_was_timed():
    explanation = hlopass.explain(many_sines, X, passes="remark-on-everything", verbose=True)
    assert re.findall(r"[\d.]+x\b(?!f)", str(explanation)) == ["3.0x"]
    assert explanation.rows[0].gain == 780


def test_a_verbose_explain_shows_every_row_and_reason():
    text = str(hlopass.explain(many_sines, X, passes="remark-on-everything", verbose=True))
    assert (text.count("a faster sine"), text.count("left alone: reason")) == (100, 20)
    assert " more" not in text


def test_equal_layers_share_a_row_unless_the_report_is_verbose():
    def repeated(x):
        for name in "abc":
            with jax.named_scope(name):
                x = jnp.sin(x)
        return x

    assert re.search(r"a, \.\.\. +sine 8xf32 \(3 times\)", str(hlopass.explain(repeated, X, passes="sine-to-negate")))
    assert str(hlopass.explain(repeated, X, passes="sine-to-negate", verbose=True)).count("sine 8xf32") == 3


def test_rows_without_a_saving_are_ranked_by_size():
    text = str(hlopass.explain(lambda x: (jnp.sin(x[:2]), jnp.sin(x)), X, passes="sine-to-negate"))
    assert re.findall(r"sine (\d)xf32", text) == ["8", "2"]


def test_check_puts_the_worst_outputs_first_and_noise_on_one_line():
    noise = [Difference(f"noise_{index}", (), 1e-9, 1e-8, 1e-8) for index in range(175)]
    wrong = [Difference(f"wrong_{index}", (), 1.0, 1.0 + index, 1e-8) for index in range(50)]
    sides = Outcome(), Outcome(problem="WRONG", differences=(*noise, *wrong))
    report = Comparison(*sides, "stock")
    text = str(report)
    assert fits_on_a_screen(report) and text.startswith("hlopass FAILS the check")
    assert re.findall(r"(?:wrong|noise)_\d+", text) == ["wrong_49", "wrong_48", "wrong_47", "wrong_46"]
    assert text.index("and 46 more wrong outputs") < text.index("175 outputs of hlopass; that is noise")
    assert len(re.findall(r"(?:wrong|noise)_\d+", str(Comparison(*sides, "stock", verbose=True)))) == 225


def test_verbose_reaches_the_report_of_check_and_of_the_command(opt):
    def sines(x):
        return [jnp.sin(x + index) for index in range(9)]

    text = jax.jit(sines).lower(X).as_text()
    for verbose, count in [(False, 4), (True, 9)]:
        assert str(hlopass.check(sines, X, passes="sine-to-negate", verbose=verbose)).count("is off by") == count
        assert (
            opt("--sine-to-negate", "--check", f"--verbose={verbose}".lower(), stdin=text).errors.count("is off by")
            == count
        )


def times_in(text):
    """Return the rows of the table of time by kind, in microseconds, for stock and for hlopass."""
    table = text.partition("time by kind of op")[2].partition("\n\n")[0]
    rows = re.findall(r"^(\w.*?) +([\d.]+) ms +([\d.]+) ms$", table, re.MULTILINE)
    return {kind: [round(float(time) * 1e3) for time in times] for kind, *times in rows}


def test_the_time_of_each_kind_of_op_adds_up_to_the_total():
    def network(x, kernel, weights):
        y = lax.conv_general_dilated(x, kernel, (1, 1), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC"))
        return jnp.sort(jnp.tanh(y).reshape(-1, 256) @ weights), y.sum()

    arguments = [np.ones(shape, np.float32) for shape in [(4, 32, 32, 16), (3, 3, 16, 16), (256, 128)]]
    comparison = hlopass.check(network, *arguments, verbose=True)
    rows = times_in(str(comparison))
    total = rows.pop("in all")
    assert {"convolutions", "matmuls", "sorts", REST} <= rows.keys()
    assert np.sum(list(rows.values()), 0).tolist() == total
    for side, microseconds in zip((comparison.stock, comparison.rewritten), total, strict=True):
        assert f"{side.seconds * 1e3:.3f}" == f"{microseconds / 1e3:.3f}"
        assert sum(side.seconds_by_kind.values()) == pytest.approx(side.seconds)
        assert side.seconds_by_kind["convolutions"] > 0


def test_kinds_that_are_folded_go_to_the_rest():
    side = {"matmuls": 0.0100004, "elementwise": 0.0050004, "sorts": 0.00001, REST: 0.0}
    assert times_in(time_table([side, side], [sum(side.values())] * 2, 5).as_text()) == {
        "matmuls": [10_000] * 2,
        "elementwise": [5000] * 2,
        REST: [11] * 2,
        "in all": [15_011] * 2,
    }


def shift(u):
    """Send each device's 8 floats, or 32 bytes, to its neighbour."""
    permute = [(source, (source + 1) % 8) for source in range(8)]
    return jax.shard_map(lambda shard: lax.ppermute(shard, "x", permute), mesh=MESH, in_specs=P("x"), out_specs=P("x"))(
        u
    )


def sharded_row():
    return jax.device_put(np.ones(64, np.float32), NamedSharding(MESH, P("x")))


def nine_shifts(u):
    return lax.fori_loop(0, 9, lambda _, u: shift(u) + 1, shift(u))


def test_a_loop_of_unknown_length_is_counted_per_trip_apart_from_the_rest():
    def nested(u, trips):
        return lax.fori_loop(0, trips, lambda _, u: lax.fori_loop(0, 3, lambda _, u: shift(u) + 1, u), shift(u))

    comparison = hlopass.check(nested, sharded_row(), np.int32(5))
    for side in (comparison.stock, comparison.rewritten):
        assert (side.traffic.bytes, side.traffic.per_trip.bytes) == (4 * 32, 3 * 32)
    assert re.search(
        r"in all, once .* 1 collective-permute.*\nin all, per trip .* 3 collective-permute", str(comparison)
    )
    assert fits_on_a_screen(comparison)


def test_a_trip_count_that_xla_misses_comes_from_the_stablehlo(monkeypatch):
    monkeypatch.setattr(HloInstruction, "known_trips", None)
    comparison = hlopass.check(nine_shifts, sharded_row())
    for side in (comparison.stock, comparison.rewritten):
        assert (side.traffic.bytes, side.traffic.per_trip) == (10 * 32, None)


def test_a_loop_that_is_unknown_on_one_side_is_counted_per_trip_on_both():
    @hlopass.register_pass("hide-trip-counts")
    def hide_trip_counts(module, run):
        """Make each loop test its counter in a way that neither XLA nor `Loop` can analyse: i * i < bound * bound."""
        for loop in find_ops(module, stablehlo.WhileOp):
            (test,) = [op for op in loop.cond.blocks[0].operations if isinstance(op, stablehlo.CompareOp)]
            with ir.InsertionPoint(test):
                for index, operand in enumerate(test.operands):
                    test.operands[index] = stablehlo.multiply(operand, operand)
            assert Loop(loop).trips is None

    comparison = hlopass.check(nine_shifts, sharded_row(), passes="hide-trip-counts")
    assert comparison
    for side in (comparison.stock, comparison.rewritten):
        assert (side.traffic.bytes, side.traffic.per_trip.bytes) == (2 * 32, 32)
