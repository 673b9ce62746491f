"""What every target promises the planner."""

import dataclasses

import numpy as np
import pytest
import reference

from hlopass.passes.conv.forms.endings.base import Zeros
from hlopass.passes.conv.forms.form import Form, needs_guard
from hlopass.passes.conv.forms.moves.drop import is_all_zeros
from hlopass.passes.conv.problem.task import Problem, Task
from hlopass.passes.conv.problem.work import Sweep
from hlopass.passes.conv.targets import target_for
from hlopass.passes.conv.targets.weights import UnpricedWorkError

PRICED = ["cpu", "cuda", "rocm"]


def tasks(count):
    rng = np.random.default_rng(5)
    drawn = (Problem.of(*reference.draw(rng, number % 7)) for number in range(count))
    return [Task(problem, fast_math=rng.random() < 0.3) for problem in drawn if not is_all_zeros(problem)]


@pytest.mark.parametrize("platform", PRICED)
def test_every_form_has_a_price_and_one_needs_no_guard(platform):
    target = target_for(platform)
    for task in tasks(200):
        forms = target.forms(task)
        assert all(target.price(task, form).seconds > 0 for form in forms) and target.stock_seconds(task) > 0
        assert not all(needs_guard(form, dataclasses.replace(task, fast_math=False)) for form in forms)


@pytest.mark.parametrize("platform", [*PRICED, "metal"])
def test_unknown_work_is_an_error_and_never_free(platform):
    class Sorting(Zeros):
        def work(self, problem):
            return [Sweep("sort", 10**9, 1000)]

    with pytest.raises(UnpricedWorkError):
        target_for(platform).price(tasks(3)[0], Form((), Sorting()))
