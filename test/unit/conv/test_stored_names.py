"""Checks that ops and forms keep the names that tuning files and measurement records already hold.

The files in `stored_names/` were written by the code that wrote version 1 of the tuning file. Their forms and tasks are
in the format of `benchmarks/fit/records.py`. Lines may be added to them, but no line may change.
"""

import json
from pathlib import Path

import pytest

from benchmarks.fit import records
from hlopass.dialect_utils.ir.dtypes import F32
from hlopass.passes.lib.conv.forms.form import Form
from hlopass.passes.lib.conv.forms.lowerings.base import BaseLowering, Zeros
from hlopass.passes.lib.conv.forms.lowerings.products import ProductLowering
from hlopass.passes.lib.conv.forms.transforms.base import Transform
from hlopass.passes.lib.conv.search.tuning.stored_names import STORED_NAMES, op_key, stored_name
from hlopass.passes.lib.targets import target_for
from hlopass.passes.lib.targets.cpu.direct_lowering import DirectConvolution
from hlopass.passes.lib.targets.cpu.gemm_lowering import ImplicitGemm
from hlopass.passes.lib.targets.cpu.winograd import Winograd


def samples(name):
    """Return the objects of one file in `stored_names/`."""
    lines = (Path(__file__).with_name("stored_names") / name).read_text("utf-8").splitlines()
    assert lines
    return [json.loads(line) for line in lines]


def subclasses(base):
    """Return all of hlopass's subclasses of `base`, at any depth."""
    children = [child for child in base.__subclasses__() if child.__module__.startswith("hlopass.")]
    return {found for child in children for found in (child, *subclasses(child))}


def test_forms_keep_their_stored_names():
    for sample in samples("forms.jsonl"):
        form = records.from_json(sample["form"])
        assert stored_name(form) == sample["name"]
        assert records.to_json(form) == sample["form"]
    assert stored_name(Form((), Zeros())) == "zeros, as no input is read"
    assert stored_name(None) == "original"


# No stored name depends on the machine, so these have None for it.
@pytest.mark.parametrize(
    ("lowering", "name"),
    [
        (DirectConvolution(None, F32, "n"), "generated kernel, vectors along the batch"),
        (DirectConvolution(None, F32, "g"), "generated kernel, vectors along the groups"),
        (DirectConvolution(None, F32, "c"), "generated kernel, vectors along the input features"),
        (DirectConvolution(None, F32, "f", "bf16"), "generated kernel, vectors along the output features"),
        (DirectConvolution(None, F32, "o"), "generated kernel, vectors along the outputs"),
        (DirectConvolution(None, F32, "w"), "generated kernel, vectors along the taps"),
        (ImplicitGemm(None, "bf16"), "generated kernel, packed panels"),
        (ImplicitGemm(None, "", True), "generated kernel, packed panels, skipping the input's zeros"),
        (Winograd(None, F32, (6,), True), "Winograd's algorithm at 6 points, in generated kernels"),
        (Winograd(None, F32, (4, 4), False), "Winograd's algorithm at 4x4 points, in generated kernels"),
    ],
)
def test_generated_kernels_keep_their_stored_names(lowering, name):
    assert stored_name(Form((), lowering)) == name


def test_ops_keep_their_keys():
    for sample in samples("keys.jsonl"):
        target = target_for(sample["platform"])
        if sample["kernels"]:
            target = target.in_this_process(kernels=True)
        assert op_key(records.from_json(sample["task"]), sample["precision"], target) == sample["key"]


def test_every_transform_and_base_lowering_has_a_stored_name():
    """If this fails after a class was renamed, rename its key in `STORED_NAMES` too, and keep the string."""
    concrete = (subclasses(Transform) | subclasses(BaseLowering)) - {ProductLowering}
    assert {cls.__name__ for cls in concrete} == set(STORED_NAMES)
