"""The forms that the default pipeline chooses, against the record in `plans/`, so that a changed plan shows in a diff.

After a change that is meant, write the record again: `HLOPASS_RECORD_PLANS=1 pytest -k test_plans`.
"""

import dataclasses
import functools
import os
from pathlib import Path

import jax
import numpy as np
import pytest
from conv_checks import rewrite

from benchmarks.programs.draws import draw_layer
from benchmarks.programs.layer import GPU_LAYERS_4D, LAYERS, OPS
from hlopass.passes.lib.manager.run import CompileContext

pytestmark = pytest.mark.slow


@functools.cache
def programs(on_accelerator):
    """The benchmark's layers and 200 draws, each as one module for each op of its step."""
    rng = np.random.default_rng(2000)
    layers = LAYERS | {f"draw {number}": draw_layer(rng) for number in range(200)}
    if on_accelerator:
        layers = {
            name: dataclasses.replace(layer, batch=32 * layer.batch) for name, layer in layers.items()
        } | GPU_LAYERS_4D
    return [
        (
            f"{name}: {layer}",
            [jax.jit(lambda *a, f=layer.step, op=op: f(*a)[op]).lower(*layer.shapes()).as_text() for op in range(3)],
        )
        for name, layer in layers.items()
    ]


@pytest.mark.parametrize("name", ["cpu", "cpu-256", "cpu-512", "cuda", "rocm", "tpu"])
def test_plans_are_those_on_record(name):
    """A number is the width of the vectors, with generated kernels. The others are what an export gets."""
    platform, _, bits = name.partition("-")
    lines, destiny = [], CompileContext(is_native=True, vector_bits=int(bits)) if bits else CompileContext()
    for title, texts in programs(platform != "cpu"):
        plans = {op: " | ".join(rewrite(text, platform, destiny)[1]) for op, text in zip(OPS, texts, strict=True)}
        lines += [title, *(f"  {op}: {plan}" for op, plan in plans.items() if plan)] if any(plans.values()) else []
    record = Path(__file__).with_name("plans") / f"{name}.txt"
    if os.environ.get("HLOPASS_RECORD_PLANS"):
        record.write_text("".join(f"{line}\n" for line in lines), "utf-8")
    assert lines == record.read_text("utf-8").splitlines()
