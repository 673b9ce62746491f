"""Checks the cost models against the times in benchmarks/fit/measurements, and the format of those files."""

import dataclasses
import io
import json

import numpy as np
import pytest

from benchmarks.fit import cpu, gpu, records
from benchmarks.fit.least_squares import Ranking
from benchmarks.programs.draws import tasks_of
from benchmarks.programs.layer import GPU_LAYERS
from hlopass.dialect_utils.ir.dtypes import F32
from hlopass.passes.lib.conv.forms.form import needs_guard
from hlopass.passes.lib.conv.search.choice import choose_by_model
from hlopass.passes.lib.targets import target_for
from hlopass.passes.lib.targets.gpu import cost

CUDA = target_for("cuda")


@pytest.mark.parametrize("path", sorted(records.FOLDER.glob("?pu*.jsonl")), ids=lambda path: path.name)
def test_records_are_written_as_they_were_read(path):
    text = io.StringIO()
    for contest in records.read([path]):
        records.write(text, contest)
    assert text.getvalue() == path.read_text("utf-8")


def test_a_damaged_record_is_an_error_with_its_line(tmp_path):
    first = (records.FOLDER / "gpu.jsonl").read_text("utf-8").splitlines()[0]
    (path := tmp_path / "times.jsonl").write_text(f"{first}\n\n{first[:50]}", "utf-8-sig", newline="\r\n")
    with pytest.raises(SystemExit, match=r"times\.jsonl:3: error: cannot read a record"):
        list(records.read([path]))


def test_the_gpu_weights_are_the_fit_to_the_measurements():
    fitted = gpu.fitted(gpu.contests())
    del fitted["call"]
    assert json.loads(cost.WEIGHTS.file.read_text("utf-8")) == pytest.approx(fitted, rel=1e-2, abs=1e-9)


def test_the_gpu_model_chooses_well_among_times_that_it_was_not_fitted_to():
    # A choice that loses less than `min_gain` on average cannot turn an expected gain into a loss on average.
    ranking = gpu.held_out(gpu.contests())
    assert ranking.mean_loss < CUDA.min_gain**0.5
    assert {loss for name, loss in ranking.losses.items() if " step," in name} == {1}


def test_an_op_is_rewritten_where_a_form_was_clearly_faster_and_nowhere_that_it_was_slower():
    for contest in gpu.contests():
        times = {entry.forms == (None,): entry.seconds for entry in sorted(contest.entries, key=lambda e: -e.seconds)}
        # Clearly faster means by `min_gain` twice over, as the model may err on both times.
        if len(contest.tasks) == 1 and len(times) == 2 and not 1 <= times[True] / times[False] <= CUDA.min_gain**2:
            assert bool(choose_by_model(contest.tasks[0], CUDA).form) == (times[True] > times[False]), contest.name


def test_the_gpu_model_charges_for_a_guard_full_precision_and_widened_operands():
    task = tasks_of(GPU_LAYERS["blur_2d"], "cuda")[0]
    form = choose_by_model(task, CUDA).form
    unguarded = CUDA.form_cost(dataclasses.replace(task, fast_math=True), form).seconds
    assert needs_guard(form, task) and CUDA.form_cost(task, form).seconds > unguarded + 1e-9 * gpu.FLOORS["host waits"]
    task = tasks_of(GPU_LAYERS["unet3d_body"], "cuda")[0]
    assert CUDA.stock_seconds(dataclasses.replace(task, precision=("HIGHEST",) * 2)) > 2 * CUDA.stock_seconds(task)
    in_bfloat16 = tasks_of(dataclasses.replace(GPU_LAYERS["unet3d_body"], dtype="bfloat16"), "cuda")[0]
    widened = dataclasses.replace(in_bfloat16, result_type=F32)
    assert CUDA.stock_seconds(in_bfloat16) < CUDA.stock_seconds(task) < CUDA.stock_seconds(widened)


def test_the_cpu_model_chooses_well_among_times_that_it_was_not_fitted_to():
    ranking = Ranking.of(cpu.contests(), cpu.expected)
    assert len(ranking.losses) > 1000 and ranking.mean_loss < target_for("cpu").min_gain ** 0.5
    assert np.percentile(list(ranking.losses.values()), 75) < target_for("cpu").min_gain
