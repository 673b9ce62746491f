"""The options that every pass of a pipeline sees."""

from __future__ import annotations

from dataclasses import dataclass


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

    def memory_budget(self, own_bytes: int) -> int:
        """The temporary bytes allowed, on one device, to an op whose operands and results take `own_bytes`."""
        return max(8 * own_bytes, 64 << 20) if self.memory_limit is None else self.memory_limit
