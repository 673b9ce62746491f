"""The GPU cost model, against the times that were measured for hand-written forms."""

import pytest

from benchmarks.gpu_measurements import measurements, ranking
from hlopass.passes.conv.search import choice
from hlopass.passes.conv.targets import target_for
from hlopass.passes.conv.targets.gpu import cost


@pytest.fixture(scope="module")
def measured():
    return list(measurements())


def expected(measurement):
    return sum(
        cost.WEIGHTS.seconds(cost.form_counts(task, form) if form else cost.stock_counts(task))
        for task, form in measurement.ops
    )


def test_forms_are_ranked_as_they_were_measured(measured):
    right, pairs, losses = ranking(measured, [expected(m) for m in measured])
    assert right >= 0.93 * pairs
    assert {loss for contest, loss in losses.items() if contest.endswith("step")} == {1}


def test_an_op_is_rewritten_where_a_form_was_clearly_faster_and_nowhere_that_it_was_slower(measured):
    for stock in (m for m in measured if m.name == "stock" and len(m.ops) == 1):
        task = stock.ops[0][0]
        best = min((m.seconds for m in measured if m.contest == stock.contest and m is not stock), default=None)
        if best and (stock.seconds > 2.6 * best or stock.seconds < best):
            assert (choice.by_model(task, target_for("cuda")).form is not None) == (stock.seconds > best), stock.contest
