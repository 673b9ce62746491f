"""The devices that XLA can compile for on a machine that lacks them."""

from __future__ import annotations

import importlib.util
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from jax.experimental import topologies

from hlopass._check.child import ChildFailure, run_in_child
from hlopass._check.execute import CompileJob
from hlopass._check.hlo_stats import CompiledStats, compiled_stats_of
from hlopass.passes.lib.manager.syntax import suggestion

_MOST_SECONDS = 300


@dataclass(frozen=True)
class OfflineDevice:
    name: str

    platform: ClassVar[str]
    _PACKAGES: ClassVar[tuple[str, ...]]
    """Any one of these holds the compiler."""
    _REQUIREMENT: ClassVar[str]
    _ENVIRONMENT: ClassVar[Mapping[str, str]] = {"JAX_PLATFORMS": "cpu"}

    @property
    def why_missing(self) -> str | None:
        if any(map(importlib.util.find_spec, self._PACKAGES)):
            return None
        return f'XLA\'s compiler for {self.name} is not installed: pip install "{self._REQUIREMENT}"'

    def compile(
        self, jobs: Iterable[CompileJob], most_seconds: int = _MOST_SECONDS
    ) -> dict[CompileJob, CompiledStats | ChildFailure]:
        return run_in_child(self._census, jobs, self._ENVIRONMENT, most_seconds)

    def _census(self, job: CompileJob) -> CompiledStats:
        devices = self._describe(job.device_count)[: job.device_count]
        return compiled_stats_of(devices[0].client.compile(*job.arguments_for(devices)), job.device_count)

    def _describe(self, count: int) -> Sequence[Any]:
        """At least `count` devices, which can compile and cannot run."""
        raise NotImplementedError


@dataclass(frozen=True)
class _Gpu(OfflineDevice):
    data_sheet: str
    """XLA's GpuTargetConfigProto, as text."""

    platform = "cuda"
    _REQUIREMENT = "jax[cuda13]"
    _PACKAGES = "jax_cuda13_plugin", "jax_cuda12_plugin"

    def _describe(self, count: int) -> Sequence[Any]:
        return topologies.get_topology_desc(
            platform="cuda", target_config=self.data_sheet, topology=f"1x1x{count}"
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

DEVICES: dict[str, OfflineDevice] = {device.name: device for device in [_Gpu("h100", _H100_SXM)]}


def device_named(name: str) -> OfflineDevice:
    """Raises `ValueError` for an unknown name, and `ImportError` if the compiler is missing."""
    if (device := DEVICES.get(str(name).lower())) is None:
        hint = suggestion(str(name), DEVICES) or f"; choose one of {', '.join(DEVICES)}"
        raise ValueError(f"cannot compile for the unknown device '{name}'{hint}")
    if reason := device.why_missing:
        raise ImportError(reason)
    return device
