"""Drawing random convolution layers, and reading them as tasks of the planner. Fits, benchmarks and tests share
this.
"""

from __future__ import annotations

import math

import jax
import numpy as np

from benchmarks.programs.layer import Layer
from hlopass.passes.lib.conv.problem.task import Task
from hlopass.passes.lib.conv.rewrite.read import find_conv_sites
from hlopass.passes.lib.manager.run import Run
from hlopass.passes.lib.targets import target_for


def tasks_of(layer: Layer, platform: str = "cpu", mapped: tuple[int, ...] = (0, 0, 0)) -> list[Task]:
    """Return the planner's tasks for a layer's output, input gradient and kernel gradient, as JAX writes those ops.

    `mapped` gives, for each argument of the step, the size of an axis to `vmap` over, or 0 for none.
    """
    step = jax.vmap(layer.step, tuple(0 if size else None for size in mapped)) if any(mapped) else layer.step
    pairs = zip(mapped, layer.shapes(), strict=True)
    shapes = [jax.ShapeDtypeStruct((size, *like.shape) if size else like.shape, like.dtype) for size, like in pairs]
    tasks = []
    for index in range(3):
        with jax.enable_x64(layer.dtype == "float64"):
            module = jax.jit(lambda *args, index=index: step(*args)[index]).lower(*shapes).compiler_ir()
        with module.context:
            (site,) = find_conv_sites(module, Run(platform), target_for(platform), lambda op: True)
        tasks.append(site.task)
    return tasks


def draw_layer(
    rng: np.random.Generator, most_flops: float = 1.5e9, most_elements: float = 4e6, rank: int | None = None
) -> Layer:
    """Draw a dense, grouped, depthwise or one-channel layer, by default of rank 1 to 4.

    Sizes are about uniform in their logarithm. A layer is drawn again until it is valid and within the limits.
    """

    def pick(*values):
        return values[rng.integers(len(values))]

    def between(low: int, high: int) -> int:
        return round(math.exp(rng.uniform(math.log(low), math.log(high))))

    def features() -> int:
        return pick(between(1, 12), 8 * between(1, 32), 8 * between(1, 16), between(1, 100))

    rank = rank or pick(1, 1, 2, 2, 2, 2, 2, 3, 3, 4)
    kind = pick("dense", "dense", "dense", "grouped", "depthwise", "filter")
    while True:
        groups, inputs, outputs = {
            "dense": (1, features(), features()),
            "grouped": (between(2, 48), *pick((between(2, 32),) * 2, (between(1, 16), between(2, 16)))),
            "depthwise": (max(2, features()), 1, pick(1, 1, 1, 2)),
            "filter": (1, pick(1, 1, 1, 2, 3), pick(1, 1, 1, 2, 4)),
        }[kind]
        side = between(*{1: (32, 60_000), 2: (6, 600), 3: (5, 80), 4: (4, 20), 5: (3, 10), 6: (3, 7)}[rank])
        size = tuple(max(3, round(side * pick(1, 1, 1, rng.uniform(0.6, 1.5)))) for _ in range(rank))
        wide = {1: between(3, 600), 2: between(3, 31), 3: between(2, 9), 4: 5, 5: 3, 6: 3}[rank]
        taps = wide if kind == "filter" else pick(1, 2, 3, 3, 3, 3, 4, 5, 7 if rank < 3 else 3, wide)
        window = tuple(min(length, pick(taps, taps, taps, taps, 3)) for length in size)
        stride = pick(1, 1, 1, 1, 2, 2, pick(3, 4, 8) if rank < 3 else 1)
        transposed = stride > 1 and rng.random() < 0.4
        dilation = 1 if stride > 1 else pick(1, 1, 1, 1, between(2, 16 if rank == 1 else 6))
        fits = all((taps - 1) * dilation < length for taps, length in zip(window, size, strict=True))
        layer = Layer(
            between(1, 32),
            size,
            window,
            (groups * inputs, groups * outputs),
            stride,
            groups,
            dilation,
            transposed,
            channels_first=rng.random() < 0.3,
            padded=rng.random() < 0.75 or not fits,
        )
        positions = layer.batch * math.prod(size)
        made = positions * stride ** (rank if transposed else -rank)
        flops = 2 * (positions if transposed else made) * math.prod(window) * groups * inputs * outputs
        elements = groups * max(positions * inputs, made * outputs)
        if fits and flops < most_flops and 2e4 < elements < most_elements and (stride < 3 or min(window) >= stride):
            return layer


def draw_network_layer(rng: np.random.Generator, most_flops: float = 2.5e9, most_elements: float = 5e6) -> Layer:
    """Draw a layer as large networks have them: channels last, with round numbers of features and small batches."""

    def pick(*values):
        return values[rng.integers(len(values))]

    def features() -> int:
        return pick(2, 2, 2, 3, 3, 5, 7, 9) * pick(8, 8, 16, 16, 32, 64, 128, 256)

    kind = pick("dense", "dense", "pointwise", "pointwise", "first", "grouped", "depthwise", "depthwise")
    rank = pick(1, 2, 2, 2, 2, 3)
    while True:
        groups, inputs, outputs = {
            "first": (1, pick(1, 3, 3, 4), features()),
            "grouped": (pick(2, 4, 8, 12, 16, 32), *(pick(4, 8, 16, 24, 32, 48, 64),) * 2),
            "depthwise": (features(), 1, 1),
        }.get(kind, (1, features(), features()))
        side = round(math.exp(rng.uniform(*np.log({1: (40, 8000), 2: (4, 256), 3: (4, 48)}[rank]))))
        long = pick(9, 15, 31, 63, 127) if rank == 1 and kind != "dense" else 3
        taps = 1 if kind == "pointwise" else pick(3, 3, 5, 7 if rank < 3 else 3, long, long)
        stride = pick(1, 1, 1, 2)
        batch = pick(1, 1, 2, 4, 8, 16)
        positions = batch * side**rank
        flops = 2 * positions / stride**rank * taps**rank * groups * inputs * outputs
        elements = max(groups * positions * max(inputs, outputs / stride**rank), taps**rank * groups * inputs * outputs)
        if taps <= side and 4e6 < flops < most_flops and elements < most_elements:
            return Layer(batch, (side,) * rank, (taps,) * rank, (groups * inputs, groups * outputs), stride, groups)
