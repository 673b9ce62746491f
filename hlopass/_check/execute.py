"""Compiling and running a module as it is, with no JAX function around it."""

from __future__ import annotations

import io
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.extend import backend
from jax.extend.mlir import ir
from jax.interpreters.mlir import make_ir_context

from hlopass._jax_private import DeviceList, GSPMDSharding
from hlopass._reader import device_count


@dataclass(frozen=True)
class CompileJob:
    """All that compiling needs, in a form that another process can be given."""

    bytecode: bytes
    platform: str
    device_count: int
    # As under `jax.jit`, the compiler chooses the shardings that the entry point does not state.
    free_inputs: tuple[bool, ...]
    free_outputs: tuple[bool, ...]

    @classmethod
    def from_module(cls, module: ir.Module, platform: str) -> CompileJob:
        main = ir.SymbolTable(module.operation)["main"]
        stream = io.BytesIO()
        module.operation.write_bytecode(stream)
        inputs = _unstated(main, "arg_attrs", len(main.type.inputs))
        outputs = _unstated(main, "res_attrs", len(main.type.results))
        return cls(stream.getvalue(), platform, device_count(module), inputs, outputs)

    def compile(self, host_callbacks: Sequence[Any] = ()) -> Any:
        client = backend.get_backend(self.platform)
        devices = client.local_devices()[: self.device_count]
        if len(devices) < self.device_count:
            raise ValueError(f"it needs {self.device_count} {self.platform} devices, and there are {len(devices)}")
        return client.compile_and_load(*self.arguments_for(devices), list(host_callbacks))

    def arguments_for(self, devices: Sequence[Any]) -> tuple[ir.Module, Any, Any]:
        """Those of a client's `compile`."""
        options = backend.get_compile_options(1, self.device_count, np.array([devices]))
        options.executable_build_options.allow_spmd_sharding_propagation_to_parameters = self.free_inputs or [False]
        options.executable_build_options.allow_spmd_sharding_propagation_to_output = self.free_outputs or [False]
        return ir.Module.parse(self.bytecode, make_ir_context()), DeviceList(tuple(devices)), options


class LoadedProgram:
    """A compiled module, with its inputs on the devices."""

    def __init__(self, executable: Any, inputs: Sequence[np.ndarray]) -> None:
        self.executable = executable
        self._host_inputs = inputs
        self.memory: int = executable.get_compiled_memory_stats().temp_size_in_bytes

    def with_inputs(self, inputs: Sequence[np.ndarray]) -> LoadedProgram:
        return LoadedProgram(self.executable, inputs)

    def run(self) -> tuple[list[list[jax.Array]], float]:
        """The shards of each output, and the seconds that they took."""
        # A module may consume its inputs, so each run has fresh ones.
        shardings = self._shardings(self.executable.get_parameter_shardings(), len(self._host_inputs))
        with jax.enable_x64():
            inputs = jax.block_until_ready(jax.device_put([array.copy() for array in self._host_inputs], shardings))
        start = time.perf_counter()
        outputs = self.executable.execute_sharded(inputs).disassemble_into_single_device_arrays()
        return jax.block_until_ready(outputs), time.perf_counter() - start

    def outputs(self, shapes: Sequence[Sequence[int] | None]) -> list[np.ndarray]:
        """A token, which has no shape, comes back as an empty array."""
        shards, _ = self.run()
        shardings = self._shardings(self.executable.get_output_shardings(), len(shards))
        with jax.enable_x64():
            return [
                np.zeros(0)
                if shape is None
                else np.asarray(jax.make_array_from_single_device_arrays(tuple(shape), sharding, pieces))
                for shape, sharding, pieces in zip(shapes, shardings, shards, strict=True)
            ]

    def _shardings(self, protos: Sequence[Any] | None, count: int) -> list[jax.sharding.Sharding]:
        devices = self.executable.local_devices()
        if len(devices) == 1 or not protos:
            return [GSPMDSharding.get_replicated(devices)] * count
        return [GSPMDSharding(devices, proto) for proto in protos]


def _unstated(main: ir.OpView, name: str, count: int) -> tuple[bool, ...]:
    if name not in main.attributes:
        return (True,) * count
    return tuple("sdy.sharding" not in entry and "mhlo.sharding" not in entry for entry in main.attributes[name])
