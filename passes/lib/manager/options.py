"""The options that every pass of a pipeline sees."""

from __future__ import annotations

import re
from dataclasses import dataclass

from hlopass.passes.lib.manager.syntax import suggestion

PLATFORMS = ("cpu", "cuda", "rocm", "oneapi", "tpu")
ACCELERATORS = PLATFORMS[1:]

_UNITS = {"": 1, "b": 1}
for _power, _prefix in enumerate("kmgt", start=1):
    _UNITS |= {_prefix: 1024**_power, f"{_prefix}ib": 1024**_power, f"{_prefix}b": 1000**_power}


@dataclass(frozen=True)
class Options:
    """Hashable, because JAX keys its caches by it."""

    passes: str | None = None
    skip: tuple[str, ...] = ()
    tune: bool = False
    fast_math: bool = False
    memory_limit: int | None = None
    strict: bool = False
    dump_to: str | None = None
    kernels: bool = True
    huge_pages: bool = True

    def memory_budget(self, own_bytes: int) -> int:
        """The temporary bytes allowed, on one device, to an op whose operands and results take `own_bytes`."""
        return max(8 * own_bytes, 64 << 20) if self.memory_limit is None else self.memory_limit


def parse_size(text: str) -> int:
    """The bytes in a size such as `4096`, `1e9` or `512MiB`."""
    size = re.fullmatch(r"\s*(\d{1,20}(?:\.\d*)?(?:e\+?\d{1,2})?)\s*([a-z]*)\s*", text.lower())
    if not size or size[2] not in _UNITS:
        raise ValueError(f"the memory limit must be a size in bytes, such as 1048576 or 512MiB, not '{text}'")
    return int(float(size[1]) * _UNITS[size[2]])


def checked_platform(name: str) -> str:
    if name not in PLATFORMS:
        hint = "" if name == "gpu" else suggestion(str(name), PLATFORMS)
        raise ValueError(f"unknown platform '{name}'{hint or '; choose one of ' + ', '.join(PLATFORMS)}")
    return name
