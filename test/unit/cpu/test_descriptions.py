"""Checks that the kernel descriptions of every release load and compute the same, as serialized executables hold them.

Each line of the files in `descriptions/` has a checksum, and then a description. The checksum is the `weighted_sum` of
the result that the description's release gave.
"""

import dataclasses
import json
import typing
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from guarded import DTYPES
from jax.extend import backend
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import func
from jax.interpreters.mlir import make_ir_context

from hlopass.dialect_utils import Tensor
from hlopass.passes.lib.cpu.codegen.vectors import VectorBuilder
from hlopass.passes.lib.cpu.runtime import loading
from hlopass.passes.lib.cpu.runtime.description import Buffer, Call, Kernel, build_call
from hlopass.passes.lib.cpu.runtime.stored_names import STORED, Stored

KERNELS = [kernel for kernel in Kernel.__subclasses__() if kernel.__module__.startswith("hlopass.")]
RECORDS = [
    pytest.param(*line.split(" ", 1), id=f"{path.stem}, line {number}")
    for path in sorted(Path(__file__).with_name("descriptions").glob("*.txt"))
    for number, line in enumerate(path.read_text("utf-8").splitlines(), 1)
]


def run(call, build, *operands):
    """Compile and run a module with the buffers of `call`. `build(arguments, result_types)` builds its results."""
    assert loading.ensure_registered()
    with make_ir_context(), ir.Location.unknown():
        inputs, outputs = (
            [ir.RankedTensorType.get(list(buffer.shape), ir.Type.parse(buffer.dtype)) for buffer in buffers]
            for buffers in (call.operands, call.results)
        )
        module = ir.Module.create()
        main = func.FuncOp("main", (inputs, outputs), ip=ir.InsertionPoint(module.body))
        with ir.InsertionPoint(main.add_entry_block()):
            func.return_(build(main.arguments, outputs))
    device = jax.devices()[0]
    compiled = device.client.compile_and_load(str(module), [device], backend.get_compile_options(1, 1))
    return jax.device_get(compiled.execute(jax.device_put(list(operands), device)))


def weighted_sum(description):
    """Run a description on fixed small integers, and return a checksum in which the position of each result counts."""
    call = Call.read(description.encode())
    operands = [
        ((np.arange(np.prod(buffer.shape)) * 7 + index) % 11 % 5 - 2).astype(DTYPES[buffer.dtype]).reshape(buffer.shape)
        for index, buffer in enumerate(call.operands)
    ]
    results = run(call, lambda given, types: build_call(given, types, {"kernel": description}).results, *operands)
    return sum(y.astype(np.float64).ravel() @ (np.arange(y.size) % 13) for y in results)


@pytest.mark.parametrize(("expected", "description"), RECORDS)
def test_a_stored_description_gives_what_its_release_gave(expected, description):
    assert weighted_sum(description) == pytest.approx(float(expected), rel=0 if expected.endswith(".0") else 1e-4)


def test_every_kind_of_kernel_is_on_record_in_the_format_that_is_written():
    descriptions = [record.values[1] for record in RECORDS]
    written = json.loads(Call.read(descriptions[0].encode()).description())["format"]
    kinds = {
        fields["kind"]
        for fields in map(json.loads, descriptions)
        if isinstance(fields, dict) and fields["format"] == written
    }
    assert kinds == {STORED[kernel.__name__].name for kernel in KERNELS}


def test_the_table_of_stored_names_has_every_field_of_every_kernel():
    found = {}
    pending = [*KERNELS, Buffer]
    while pending:
        annotation = pending.pop()
        pending += typing.get_args(annotation)
        if dataclasses.is_dataclass(annotation) and annotation.__name__ in STORED.keys() - found.keys():
            found[annotation.__name__] = {field.name for field in dataclasses.fields(annotation)}
            pending += [typing.get_type_hints(annotation)[name] for name in found[annotation.__name__]]
    assert found == {
        name: {stored.renamed.get(field, field) for field in stored.fields.split()} for name, stored in STORED.items()
    }


def test_a_field_that_a_description_lacks_gets_its_default():
    call = Call.read(RECORDS[1].values[1].encode())
    fields = json.loads(call.description())
    del fields["kernel"]["epilogue"]
    assert Call.read(json.dumps(fields, sort_keys=True).encode()) == call


@dataclasses.dataclass(frozen=True)
class SumAndProduct(Kernel):
    """A kernel that stores both the sum and the product of two vectors of `count` elements."""

    count: int

    accepts_16_bit = True
    result_count = 2
    tasks = 1

    @property
    def elements(self):
        return [self.count] * 4

    def generate(self, code):
        vectors = VectorBuilder(code, self.dtype, 4)
        x, y, *results = map(code.buffer, range(4))

        def step(first):
            mask = vectors.mask(0, self.count - first)
            pair = [vectors.load(vectors.at(operand, first), mask) for operand in (x, y)]
            for name, result in zip(("fadd", "fmul"), results, strict=True):
                vectors.store(vectors.apply(name, *pair), vectors.at(result, first), mask)

        code.for_each(0, self.count, step, 4)


def test_a_kernel_has_several_results_and_a_type_for_each_buffer(monkeypatch):
    monkeypatch.setitem(STORED, "SumAndProduct", Stored("SumAndProduct", "dtype bits count"))
    # Every bfloat16, so that the sums meet ties, overflow and NaNs of any bits. XLA flushes subnormals.
    x = np.arange(3, 1 << 16, dtype=np.uint16).view(jnp.bfloat16)
    y = np.random.default_rng(0).choice([0.5, 1 + 2**-8, 3, 1e38, np.inf], x.size).astype(np.float32)
    y[:2] = np.array([0x7FFFFFFF, 0xFFFFFFFF], np.uint32).view(np.float32)
    buffers = Buffer("bf16", x.shape), Buffer("f32", x.shape)
    kernel = SumAndProduct("f32", 128, x.size)

    def build(given, types):
        return [result.value for result in kernel.call_for(list(map(Tensor, given)), types)]

    total, product = run(Call(kernel, buffers, buffers), build, x, y)
    assert (total.dtype, product.dtype) == (jnp.bfloat16, np.float32)
    np.testing.assert_array_equal(np.float32(total), np.float32(jnp.add(x, y).astype(jnp.bfloat16)))
    np.testing.assert_array_equal(product, jnp.multiply(x, y))
