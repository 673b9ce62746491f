"""The sharded and the loop cases, compiled for 8 H100s."""

import pytest
from compilers import compiled, job, needs, stock_and_ours

from benchmarks.programs import training_loops
from benchmarks.programs.sharded_convolutions import WORKLOADS
from benchmarks.sharding import loops
from benchmarks.sharding.space.programs import PROGRAMS, mesh_of
from benchmarks.sharding.space.routine import ROUTINES
from hlopass._check.hlo_stats import LONG_WINDOW, LOOP_NEST
from hlopass._check.traffic import sum_transfers

pytestmark = [needs("h100"), pytest.mark.slow]


def test_sharded_convolutions_compile_and_gather_no_more_than_stock():
    programs = {name: (workload.sharded(), *workload.arguments()) for name, workload in WORKLOADS.items()}
    for name, (stock, ours) in stock_and_ours("h100", programs).items():
        assert not ours.routines[LOOP_NEST], name
        assert ours.routines[LONG_WINDOW] <= (stock.routines[LONG_WINDOW] if stock else 0), name
        assert WORKLOADS[name].may_gather or not ours.collectives["all-gather"], name
        assert not stock or ours.collectives["all-gather"] <= stock.collectives["all-gather"], name
        assert ours.memory <= 64 << 20, name


@pytest.mark.parametrize("half", range(2))
def test_programs_with_sharded_space_move_no_more_than_their_hand_forms(half):
    mesh, names = mesh_of(), list(PROGRAMS)[half::2]
    jobs = {
        (name, is_ours): job(
            "h100", program.plain(mesh) if is_ours else program.by_hand(mesh), *program.shapes(mesh), strict=True
        )
        for name in names
        for program in [PROGRAMS[name]]
        for is_ours in (False, True)
    }
    results = compiled("h100", jobs)
    for name in names:
        (size, kinds), (by_hand, _) = (sum_transfers(results[name, is_ours].transfers) for is_ours in (True, False))
        assert 0 < size <= 1.02 * by_hand and set(kinds) <= {"collective-permute", "all-reduce"}, name
        assert not results[name, True].routines[LOOP_NEST], name


def test_routine_programs_hold_no_more_than_stock():
    mesh, names = mesh_of(), ["insulated_edges", "four_edges", "row_in_a_loop", "point_source", "rbg_noise"]
    programs = {name: (ROUTINES[name].jitted(), ROUTINES[name].field(mesh)) for name in names}
    for name, (stock, ours) in stock_and_ours("h100", programs).items():
        assert ours.memory <= 1.1 * stock.memory + (16 << 10), name


def test_collectives_leave_their_loops():
    jitted = {workload.name: workload.jitted() for workload in loops.workloads(32)}
    programs = {name: (function, *arguments) for name, (function, arguments) in jitted.items()}
    results = stock_and_ours("h100", programs)
    assert {name for name, (_, ours) in results.items() if ours.collectives_in_loops} == {
        "gathered_weights",
        "must_stay",
    }
    assert sum(bool(stock.collectives_in_loops) for stock, _ in results.values()) > 2
    assert all(ours.memory <= 64 << 20 for _, ours in results.values())


def test_training_loops_have_no_more_sums_than_they_need():
    cases = list(training_loops.cases())
    results = compiled("h100", {case.name: job("h100", case.plain, *case.arguments(), strict=True) for case in cases})
    for case in cases:
        counts = sum_transfers(results[case.name].transfers)[1]
        assert counts["all-reduce"] + counts["reduce-scatter"] <= case.sums, case.name
