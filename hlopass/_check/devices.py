"""The devices that XLA can compile for on a machine that lacks them.

JAX can describe a topology of devices that compile but do not run. That needs the compiler's plugin, and for a GPU its
specifications. `compile_only.py` uses these devices for `check(compile_for=...)`.
"""

from __future__ import annotations

import importlib.util
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from jax.experimental import topologies

from hlopass._check.child import ChildFailure, run_in_child
from hlopass._check.execute import CompileJob
from hlopass._check.hlo_stats import CompiledStats, compiled_stats_of
from hlopass.passes.lib.manager.syntax import did_you_mean

# The time that the compiler gets for one program.
_MAX_COMPILE_SECONDS = 300


@dataclass(frozen=True)
class OfflineDevice:
    """A kind of device to compile for, with the name that `compile_for` takes. There is a subclass for each
    platform.
    """

    name: str

    platform: ClassVar[str]
    _PACKAGES: ClassVar[tuple[str, ...]]
    """The Python packages that hold the compiler. Any one of them will do."""
    _REQUIREMENT: ClassVar[str]
    """What to `pip install` if none of the packages is there."""
    _ENVIRONMENT: ClassVar[Mapping[str, str]] = {"JAX_PLATFORMS": "cpu"}
    """The variables of the child process. By default they keep JAX from looking for a real device."""

    @property
    def why_missing(self) -> str | None:
        """A message that says how to install the compiler, or None if it is installed."""
        if any(map(importlib.util.find_spec, self._PACKAGES)):
            return None
        return f'XLA\'s compiler for {self.name} is not installed: pip install "{self._REQUIREMENT}"'

    def compile(
        self, jobs: Iterable[CompileJob], max_seconds: int = _MAX_COMPILE_SECONDS
    ) -> dict[CompileJob, CompiledStats | ChildFailure]:
        """Compile each job in a child process, and return the structure of its program or why it failed."""
        return run_in_child(self._compile_in_child, jobs, self._ENVIRONMENT, max_seconds)

    def _compile_in_child(self, job: CompileJob) -> CompiledStats:
        """Compile one job, and count what it consists of. The executable itself cannot leave the child process."""
        devices = self._fake_devices(job.device_count)[: job.device_count]
        return compiled_stats_of(devices[0].client.compile(*job.arguments_for(devices)), job.device_count)

    def _fake_devices(self, count: int) -> Sequence[Any]:
        """Return at least `count` devices of this kind, which can compile and cannot run."""
        raise NotImplementedError


@dataclass(frozen=True)
class _OfflineGpu(OfflineDevice):
    """An NVIDIA GPU, which XLA knows only by its specifications."""

    target_config: str
    """The specifications, as the text of XLA's `GpuTargetConfigProto`."""

    platform = "cuda"
    _REQUIREMENT = "jax[cuda13]"
    _PACKAGES = "jax_cuda13_plugin", "jax_cuda12_plugin"

    def _fake_devices(self, count: int) -> Sequence[Any]:
        return topologies.get_topology_desc(
            platform="cuda", target_config=self.target_config, topology=f"1x1x{count}"
        ).devices


_H100_SXM = """
platform_name: "CUDA"
device_description_str: "NVIDIA H100 80GB HBM3"
dnn_version_info { major: 9 minor: 12 }
gpu_device_info {
  name: "NVIDIA H100 80GB HBM3"
  cuda_compute_capability { major: 9 feature_extension: ACCELERATED_FEATURES }
  driver_version: "13.0.0" runtime_version: "13.0.0" compile_time_toolkit_version: "13.0.0"
  dnn_version: "9.12.0" cub_version: "3.1.2"
  clock_rate_ghz: 1.98 core_count: 132 fpus_per_core: 128
  device_memory_size: 84942979072 l2_cache_size: 52428800 memory_bandwidth: 3352320000000
  registers_per_core_limit: 65536 shared_memory_per_core: 233472 threads_per_core_limit: 2048
  registers_per_block_limit: 65536 shared_memory_per_block: 49152 shared_memory_per_block_optin: 232448
  threads_per_block_limit: 1024 threads_per_warp: 32
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
  thread_dim_limit_x: 1024 thread_dim_limit_y: 1024 thread_dim_limit_z: 64
}
"""

# The devices by name.
DEVICES: dict[str, OfflineDevice] = {device.name: device for device in [_OfflineGpu("h100", _H100_SXM)]}


def device_named(name: str) -> OfflineDevice:
    """Return the device of this name. Raise `ValueError` if there is none, and `ImportError` if its compiler is
    missing.
    """
    if (device := DEVICES.get(str(name).lower())) is None:
        hint = did_you_mean(str(name), DEVICES) or f"; choose one of {', '.join(DEVICES)}"
        raise ValueError(f"cannot compile for the unknown device '{name}'{hint}")
    if reason := device.why_missing:
        raise ImportError(reason)
    return device
