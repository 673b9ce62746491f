"""Compile and run a module as it is, with no JAX function around it.

`check` compares modules that JAX never sees: rewritten, unsharded or widened ones. So it talks to the PJRT client
itself, and sets the compile options as `jax.jit` would.
"""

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
    """All that is needed to compile a module. It is hashable, and can be sent to another process."""

    bytecode: bytes
    platform: str
    device_count: int
    free_inputs: tuple[bool, ...]
    """For each argument, whether the entry point states no sharding for it. As under `jax.jit`, XLA then
    chooses one.
    """
    free_outputs: tuple[bool, ...]
    """The same for each result."""

    @classmethod
    def from_module(cls, module: ir.Module, platform: str) -> CompileJob:
        """Build the job for a module whose entry point is `main`."""
        main = ir.SymbolTable(module.operation)["main"]
        stream = io.BytesIO()
        module.operation.write_bytecode(stream)
        inputs = _lacks_sharding(main, "arg_attrs", len(main.type.inputs))
        outputs = _lacks_sharding(main, "res_attrs", len(main.type.results))
        return cls(stream.getvalue(), platform, device_count(module), inputs, outputs)

    def compile(self, host_callbacks: Sequence[Any] = ()) -> Any:
        """Compile the module for this process's devices, and return the loaded executable.

        `host_callbacks` are those of JAX's lowering. They are needed only to run the executable.
        """
        client = backend.get_backend(self.platform)
        devices = client.local_devices()[: self.device_count]
        if len(devices) < self.device_count:
            raise ValueError(f"it needs {self.device_count} {self.platform} devices, and there are {len(devices)}")
        return client.compile_and_load(*self.arguments_for(devices), list(host_callbacks))

    def arguments_for(self, devices: Sequence[Any]) -> tuple[ir.Module, Any, Any]:
        """Return the module, the devices and the options that a client's `compile` takes."""
        options = backend.get_compile_options(
            num_replicas=1, num_partitions=self.device_count, device_assignment=np.array([devices])
        )
        options.executable_build_options.allow_spmd_sharding_propagation_to_parameters = self.free_inputs or [False]
        options.executable_build_options.allow_spmd_sharding_propagation_to_output = self.free_outputs or [False]
        return ir.Module.parse(self.bytecode, make_ir_context()), DeviceList(tuple(devices)), options


class LoadedProgram:
    """An executable, with the inputs to run it on."""

    def __init__(self, executable: Any, inputs: Sequence[np.ndarray]) -> None:
        self.executable = executable
        self._host_inputs = inputs
        # The temporary bytes on one device.
        self.memory: int = executable.get_compiled_memory_stats().temp_size_in_bytes

    def with_inputs(self, inputs: Sequence[np.ndarray]) -> LoadedProgram:
        """Return the same executable with other inputs."""
        return LoadedProgram(self.executable, inputs)

    def run(self) -> tuple[list[list[jax.Array]], float]:
        """Run once, and return the shards of each output and the seconds taken. Copying the inputs is not timed."""
        # A module may donate its inputs, so each run gets fresh copies. Without x64, JAX would narrow 64-bit arrays.
        shardings = self._shardings(self.executable.get_parameter_shardings(), len(self._host_inputs))
        with jax.enable_x64():
            inputs = jax.block_until_ready(jax.device_put([array.copy() for array in self._host_inputs], shardings))
        start = time.perf_counter()
        outputs = self.executable.execute_sharded(inputs).disassemble_into_single_device_arrays()
        return jax.block_until_ready(outputs), time.perf_counter() - start

    def outputs(self, shapes: Sequence[Sequence[int] | None]) -> list[np.ndarray]:
        """Run once, and return the outputs as NumPy arrays.

        `shapes` has the unsharded shape of each. A token has None there, and comes back as an empty array.
        """
        shards, _ = self.run()
        shardings = self._shardings(self.executable.get_output_shardings(), len(shards))
        arrays = []
        with jax.enable_x64():
            for shape, sharding, pieces in zip(shapes, shardings, shards, strict=True):
                if shape is None:
                    arrays.append(np.zeros(0))
                else:
                    arrays.append(np.asarray(jax.make_array_from_single_device_arrays(tuple(shape), sharding, pieces)))
        return arrays

    def _shardings(self, protos: Sequence[Any] | None, count: int) -> list[jax.sharding.Sharding]:
        """Convert the `OpSharding`s that the executable reports for `count` arrays. If it reports none, all are
        replicated.
        """
        devices = self.executable.local_devices()
        if len(devices) == 1 or not protos:
            return [GSPMDSharding.get_replicated(devices)] * count
        return [GSPMDSharding(devices, proto) for proto in protos]


def _lacks_sharding(main: ir.OpView, name: str, count: int) -> tuple[bool, ...]:
    """Return for each of `count` arguments or results of `main` whether it has no sharding.

    `name` is the attribute that lists them: `arg_attrs` or `res_attrs`.
    """
    if name not in main.attributes:
        return (True,) * count
    return tuple("sdy.sharding" not in entry and "mhlo.sharding" not in entry for entry in main.attributes[name])
