"""The jobs of the accelerator benchmark, and their order. A job times one workload on one system.

The run stops at a deadline, so the jobs that matter most come first.
"""

from __future__ import annotations

import dataclasses
import importlib.util
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import jax
from jax.extend import backend

from benchmarks.fit.records import Contest
from benchmarks.gpu.measures import JaxStep, JobResult, LayerWork, SingleOp, TorchStep, Workload
from benchmarks.programs.draws import tasks_of
from benchmarks.programs.layer import GPU_LAYERS, LAYERS, OPS
from hlopass.passes.lib.conv.forms.form import Form
from hlopass.passes.lib.conv.search.choice import choose_by_model, forms_to_time
from hlopass.passes.lib.conv.target import Target
from hlopass.passes.lib.targets import target_for

STOCK = "stock"
BY_HAND = "stock, in 3-D pieces"
HLOPASS = "hlopass"
PYTORCH = "PyTorch"
FAST_MATH = "hlopass, fast_math"
DEFAULT = "default"
TUNED = "tuned"
# On an accelerator, a network's batch is this many times that on CPU.
_LARGER_BATCH = 16
# DenseNet is not among them: it has only layers that ResNet has too, and takes over a minute to compile for a GPU.
_NETWORK_NAMES = "resnet18", "vgg11", "mobilenet_v2", "convnext", "unet_3d"


class BenchmarkHost(NamedTuple):
    """The machine that the benchmark runs on."""

    source: str
    """The kind of device and the version of JAX, as they are recorded with each time."""
    platform: str
    """The platform of its device."""
    target: Target
    """The target whose forms are run. On CPU it may be another platform's, to test that platform's forms."""

    @staticmethod
    def here(platform: str | None) -> BenchmarkHost:
        """Open the first device and describe it. `platform` overrides the target."""
        device = jax.local_devices()[0]
        found = next(name for name, client in backend.backends().items() if client is device.client)
        target = target_for(platform or found).in_this_process(kernels=False)
        return BenchmarkHost(f"{device.device_kind}, JAX {jax.__version__}", found, target)


class Job(NamedTuple):
    """One measurement, which pickles so that a worker process can run it."""

    contest: Contest
    """The record that its entry goes into, with no entries yet."""
    system: str
    measure: Callable[[], JobResult]
    forms: tuple[Form | None, ...] = ()
    """The form of a single op, where None is the op as it is. It is empty for a whole training step."""
    patience: int = 1
    """A factor on the usual time limit."""

    @property
    def is_hlopass(self) -> bool:
        """Whether it measures hlopass, and not a baseline."""
        return self.system in (HLOPASS, FAST_MATH, DEFAULT, TUNED)


def workloads(is_small: bool, folder: Path) -> dict[str, Workload]:
    """Return the workloads by name, the most important first. The networks keep their references in `folder`."""
    layers: dict[str, Workload] = {
        name: LayerWork(layer) for name, layer in (LAYERS if is_small else GPU_LAYERS).items()
    }
    example = {}
    networks = {}
    if importlib.util.find_spec("flax"):
        from benchmarks.gpu.networks import NetworkWork
        from benchmarks.programs.architectures import EXAMPLE, NETWORKS

        shape = EXAMPLE.shape if is_small else (16, 20, 20, 20, 20, 1)
        example["consensus_4d"] = NetworkWork(EXAMPLE._replace(shape=shape), folder / "consensus_4d.npz")
        for name in _NETWORK_NAMES:
            network = NETWORKS[name]
            shape = (network.shape[0] * (1 if is_small else _LARGER_BATCH), *network.shape[1:])
            networks[name] = NetworkWork(network._replace(shape=shape), folder / f"{name}.npz")
    return example | {name: work for name, work in layers.items() if work.rank > 3} | networks | layers


def jobs(machine: BenchmarkHost, works: dict[str, Workload]) -> list[Job]:
    """Return all jobs in order: whole steps, single ops in stock and by default, and then the forms that tuning
    tries.
    """
    steps = [job for name, work in works.items() for job in _steps(machine, name, work)]
    # On a GPU each of these aborts, and costs a new process.
    steps.sort(key=lambda job: job.system == STOCK and job.measure.work.rank > 3)
    layers = {name: work for name, work in works.items() if isinstance(work, LayerWork)}
    ops = [job for name, work in layers.items() for job in _ops(machine, name, work)]
    return steps + sorted(ops, key=lambda job: job.system == TUNED)


def _steps(machine: BenchmarkHost, name: str, work: Workload) -> Iterator[Job]:
    """Yield the jobs that time one workload's training step on each system."""
    target = machine.target
    contest = Contest(f"{name} step", machine.source, (), (), target.platform)
    if not isinstance(work, LayerWork) and work.rank > 3:
        yield Job(contest, BY_HAND, JaxStep(dataclasses.replace(work, in_pieces=True), target, is_reference=True))
    yield Job(contest, STOCK, JaxStep(work, target, is_reference=not isinstance(work, LayerWork) and work.rank <= 3))
    for system in (HLOPASS, FAST_MATH):
        step = JaxStep(work, target, is_enabled=True, fast_math=system == FAST_MATH)
        yield Job(contest, system, step, patience=5 if target.needs_tuning else 1)
    if importlib.util.find_spec("torch") and machine.platform in ("cpu", "cuda", "rocm"):
        yield Job(contest, PYTORCH, TorchStep(work, "cpu" if machine.platform == "cpu" else "cuda"))


def _ops(machine: BenchmarkHost, name: str, work: LayerWork) -> Iterator[Job]:
    """Yield the jobs that time each of a layer's three ops: as it is, in the default form, and in the other forms."""
    target = machine.target
    for op, task in zip(OPS, tasks_of(work.layer, target.platform), strict=True):
        contest = Contest(f"{name} {op}", machine.source, (task,), (), target.platform, has_default_precision=True)
        default = choose_by_model(task, target).form
        forms: list[tuple[str, Form | None]] = []
        if not target.must_change(task) or target.platform == "cpu":
            forms.append((STOCK, None))
        if default:
            forms.append((DEFAULT, default))
        forms += [(TUNED, form) for form in forms_to_time(task, target) if form != default]
        yield from (
            Job(contest, system, SingleOp(task, target, form, work.layer.dtype), (form,)) for system, form in forms
        )
