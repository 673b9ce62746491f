"""Every job that `python -m benchmarks.gpu` would run on a GPU compiles for one, at its full size."""

import pytest
from compilers import compiled, needs
from jax.extend.mlir import ir
from jax.interpreters.mlir import make_ir_context

from benchmarks.gpu import jobs
from benchmarks.gpu.measures import JaxStep, SingleOp
from hlopass._check.child import ChildFailure
from hlopass._check.execute import CompileJob
from hlopass.passes.lib.targets import target_for

pytestmark = [needs("h100"), pytest.mark.slow]
PARTS = 4


@pytest.mark.parametrize("part", range(PARTS))
def test_only_stocks_4d_steps_fail_to_compile(part, tmp_path):
    works = dict(list(jobs.workloads(False, tmp_path).items())[part::PARTS])
    modules, aborting = {}, set()
    for job in jobs.jobs(jobs.BenchmarkHost("an H100", "cuda", target_for("cuda")), works):
        name = job.contest.name, job.system, job.forms
        if isinstance(job.measure, SingleOp):
            modules[name] = ir.Module.parse(job.measure.text(), make_ir_context())
        elif isinstance(job.measure, JaxStep):
            modules[name] = job.measure.lowered().compiler_ir()
            aborting |= {name} if job.system == jobs.STOCK and job.measure.work.rank > 3 else set()
    found = compiled("h100", {name: CompileJob.from_module(module, "cuda") for name, module in modules.items()})
    failures = {name: result for name, result in found.items() if isinstance(result, ChildFailure)}
    assert set(failures) <= aborting and len(found) > 40, failures
