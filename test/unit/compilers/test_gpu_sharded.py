"""The sharded and the loop cases, compiled for 8 H100s."""

import pytest
from compilers import needs, stock_and_ours

from benchmarks import loops
from benchmarks.sharded_workloads import WORKLOADS
from hlopass._check.census import LONG_WINDOW, LOOP_NEST

pytestmark = [needs("h100"), pytest.mark.slow]


def test_sharded_convolutions_compile_and_gather_no_more_than_stock():
    programs = {name: (workload.sharded(), *workload.arguments()) for name, workload in WORKLOADS.items()}
    for name, (stock, ours) in stock_and_ours("h100", programs).items():
        assert not ours.routines[LOOP_NEST], name
        assert ours.routines[LONG_WINDOW] <= (stock.routines[LONG_WINDOW] if stock else 0), name
        assert WORKLOADS[name].may_gather or not ours.collectives["all-gather"], name
        assert not stock or ours.collectives["all-gather"] <= stock.collectives["all-gather"], name
        assert ours.memory <= 64 << 20, name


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
