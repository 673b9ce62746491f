"""Times measured on NVIDIA GPUs for hand-written forms, each beside the planner's form that does the same work.

JAX 0.11.2 at default precision (TF32), in milliseconds. The steps of 4-D layers ran on one H200, and the single
ops on one H100. A hand-written form's gradients were JAX's own; `twins` gives their counterparts here.
"""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from benchmarks.draws import tasks_of
from benchmarks.layer import GPU_LAYERS_4D, LAYERS
from hlopass.passes.conv.forms.endings.products import LibraryConvolution, MatrixProduct, Reduction
from hlopass.passes.conv.forms.endings.shifts import ShiftedSum
from hlopass.passes.conv.forms.form import Form
from hlopass.passes.conv.forms.moves.chunks import Chunks
from hlopass.passes.conv.forms.moves.groups import BlockDiagonal, CrossGroups
from hlopass.passes.conv.forms.moves.phases import Phases
from hlopass.passes.conv.problem.task import Task

# One letter for each spatial dimension: keep, sum over taps, taps in, taps out, or t for a band.
STEPS = {
    "ncnet_first": {"skkk": 29.0, "ikkk": 19.0, "kkkt": 18.0, "iikk": 6.1, "ikkt": 3.7},
    "ncnet_middle": {"skkk": 101, "ikkk": 67, "okkk": 64, "kkkt": 156, "iokk": 20.7},
    "ncnet_last": {"skkk": 103, "okkk": 24.8, "kkkt": 21.7, "ookk": 6.9, "okkt": 3.7},
    "lattice_4d": {"skkk": 4.9, "ikkk": 4.0, "okkk": 3.3, "kkkt": 5.1, "iokk": 1.85},
    "fmri_4d": {"skkk": 7.3, "ikkk": 6.5, "okkk": 5.8, "iokk": 4.5},
}
STOCK_NCNET_MIDDLE_OUTPUT = 263

# At 32 times the batch: the output, the input gradient and the kernel gradient.
OPS = {
    "unet3d_up": {"stock": (0.43, 0.12, 8.51), "one dot": (0.10, 0.09, 0.09)},
    "wavenet_dilated": {"stock": (0.26, 0.25, 16.35), "phases": (0.30, 0.30, 0.34), "patches": (0.38, 0.39, 0.40)},
    "deeplab_atrous": {"stock": (0.15, 0.15, 4.38), "phases": (0.28, 0.28, 0.38), "patches": (0.52, 0.48, 0.63)},
    "blur_2d": {"stock": (1.33, 1.52, 5.60), "kt": (0.33, 0.33, 0.67), "ik": (3.44, 2.04, 4.57)},
    # The kernel gradient of the bands, 0.59, has no counterpart among the planner's forms.
    "conformer_depthwise": {"stock": (4.23, 4.21, 1.97), "bands": (0.58, 0.49), "shifted": (1.06, 0.99, 1.47)},
    "dcgan_up": {"stock": (0.45, 0.08, 1.35), "phases out": (0.18, 0.21, 0.27)},
    "convnext_depthwise": {"stock": (0.39, 0.39, 4.84), "blocks": (0.72, 0.72, 1.24), "shifted": (0.71, 0.73, 1.58)},
    "unet3d_stem": {"stock": (0.64, 0.95, 0.94), "kkt": (0.21, 0.38, 0.44), "iik": (0.46, 0.63, 0.80)},
    "mobilenet_depthwise": {"stock": (0.53, 0.59, 0.54), "shifted": (0.21, 0.68, 0.58)},
}
# Whole stock steps at 32 times the batch, on the H200.
STOCK_STEPS = {"unet3d_body": 1.73, "resnet_stem": 1.16}


class Measurement(NamedTuple):
    """Measurements of one `contest` are of the same computation. A form of None is the op as JAX writes it."""

    contest: str
    name: str
    ops: list[tuple[Task, Form | None]]
    seconds: float


def measurements() -> Iterator[Measurement]:
    for layer, times in STEPS.items():
        tasks = _tasks(GPU_LAYERS_4D[layer])
        for name, time in times.items():
            yield Measurement(f"{layer} step", name, list(zip(tasks, twins(name, tasks), strict=True)), time / 1e3)
    output = _tasks(GPU_LAYERS_4D["ncnet_middle"])[0]
    yield Measurement("ncnet_middle output", "stock", [(output, None)], STOCK_NCNET_MIDDLE_OUTPUT / 1e3)
    for layer, forms in OPS.items():
        tasks = _tasks(dataclasses.replace(LAYERS[layer], batch=32 * LAYERS[layer].batch))
        for name, times in forms.items():
            ops = ("output", "input gradient", "kernel gradient")
            for op, task, form, time in zip(ops, tasks, twins(name, tasks), times, strict=False):
                yield Measurement(f"{layer} {op}", name, [(task, form)], time / 1e3)
    for layer, time in STOCK_STEPS.items():
        tasks = _tasks(dataclasses.replace(LAYERS[layer], batch=32 * LAYERS[layer].batch))
        yield Measurement(f"{layer} step", "stock", [(task, None) for task in tasks], time / 1e3)


def _tasks(layer) -> list[Task]:
    # The hand-written forms had no guard against NaN.
    return [dataclasses.replace(task, fast_math=True) for task in tasks_of(layer, "cuda")]


def twins(name: str, tasks: list[Task]) -> list[Form | None]:
    """The forms of the three ops of a hand-written layer."""
    rank = tasks[0].problem.conv.rank
    keep, ins, plain, twos = "k" * rank, "i" * rank, (0,) * rank, (2,) * rank
    phases, dense = tuple(map(Phases, range(rank))), LibraryConvolution(keep, plain)
    patches = [MatrixProduct(ins, plain), MatrixProduct("o" * rank, plain), MatrixProduct(ins, plain, "n")]
    match name:
        case "stock":
            return [None] * 3
        case "one dot":
            endings = MatrixProduct(ins, twos), MatrixProduct(ins, plain), MatrixProduct(ins, twos, "n")
        case "patches":
            endings = patches
        case "bands":
            endings = [MatrixProduct(ins, (32,), "w", flipped=True)] * 2
        case "shifted":
            endings = ShiftedSum(), ShiftedSum(), Reduction(ins, plain, "g")
        case "phases":
            return [Form(phases, dense)] * 3
        case "phases out":
            return [
                Form((), LibraryConvolution(keep, twos)),
                Form(phases, dense),
                Form((), LibraryConvolution(keep, twos)),
            ]
        case "blocks":
            return [Form((move,), dense) for move in (BlockDiagonal(32), BlockDiagonal(32), CrossGroups(32))]
        case _:
            return [_lettered(name, index, task) for index, task in enumerate(tasks)]
    return [Form((), ending) for ending in endings]


def _lettered(name: str, op: int, task: Task) -> Form:
    # What each move becomes in the output, the input gradient and the kernel gradient. Here b is a whole band.
    letters = [{"k": "kkk", "s": "iii", "i": "ioi", "o": "oib", "t": "bbo"}[move][op] for move in name]
    windows = task.problem.conv.windows
    tiles = tuple(window.output * (letter == "b") for letter, window in zip(letters, windows, strict=True))
    loops = tuple(Chunks(f"{'wwo'[op]}{d}", 1) for d, move in enumerate(name) if move == "s")
    return Form(loops, LibraryConvolution("".join(letters).replace("b", "i"), tiles))


def ranking(found: Sequence[Measurement], expected: Sequence[float]) -> tuple[int, int, dict[str, float]]:
    """Of the pairs of forms measured 25% apart or more, how many the model orders rightly and how many there are.

    Then, for each contest, the measured time of the model's choice over that of the best form.
    """
    right = pairs = 0
    losses = {}
    for contest in dict.fromkeys(m.contest for m in found):
        own = [(guess, m.seconds) for m, guess in zip(found, expected, strict=True) if m.contest == contest]
        for (guess, seconds), (other_guess, other_seconds) in itertools.permutations(own, 2):
            if seconds * 1.25 <= other_seconds:
                pairs, right = pairs + 1, right + (guess < other_guess)
        if len(own) > 1:
            losses[contest] = min(own)[1] / min(seconds for _, seconds in own)
    return right, pairs, losses
