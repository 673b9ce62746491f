"""Checks the forms that the default pipeline chooses against the record in `plans/`, so that a change shows in a diff.

The record names forms as the tuning file does. After a change that is meant, write it again with
`HLOPASS_RECORD_PLANS=1 pytest -k test_plans`.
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
from hlopass.passes.lib.conv.forms.lowerings.base import BaseLowering
from hlopass.passes.lib.conv.forms.transforms.base import Transform
from hlopass.passes.lib.conv.search.choice import choose_by_model
from hlopass.passes.lib.conv.search.tuning.stored_names import STORED_NAMES
from hlopass.passes.lib.manager.run import CompileContext

pytestmark = pytest.mark.slow


@pytest.fixture
def remarks_use_stored_names(monkeypatch):
    """Make every transform and base lowering print its stored name, so that rewording a remark changes no record."""
    pending = [Transform, BaseLowering]
    while pending:
        cls = pending.pop()
        pending += cls.__subclasses__()
        if cls.__name__ in STORED_NAMES:
            monkeypatch.setattr(cls, "__str__", STORED_NAMES[cls.__name__])
    # The cached choices hold the text of their remarks.
    choose_by_model.cache_clear()
    yield
    choose_by_model.cache_clear()


@functools.cache
def programs(on_accelerator):
    """Return the benchmark's layers and 200 drawn ones, each as a title and a module for each of its step's
    three ops.
    """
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
def test_plans_are_those_on_record(name, remarks_use_stored_names):
    """A name with a width has generated kernels, with vectors of that many bits. The others are what an export gets."""
    platform, _, bits = name.partition("-")
    context = CompileContext(is_native=True, vector_bits=int(bits)) if bits else CompileContext()
    lines = []
    for title, texts in programs(on_accelerator=platform != "cpu"):
        plans = {op: " | ".join(rewrite(text, platform, context)[1]) for op, text in zip(OPS, texts, strict=True)}
        if any(plans.values()):
            lines += [title, *(f"  {op}: {plan}" for op, plan in plans.items() if plan)]
    record = Path(__file__).with_name("plans") / f"{name}.txt"
    if os.environ.get("HLOPASS_RECORD_PLANS"):
        record.write_text("".join(f"{line}\n" for line in lines), "utf-8")
    assert lines == record.read_text("utf-8").splitlines()
