"""StableHLO compiler passes that plug into JAX."""

from hlopass._hook import enable
from hlopass.passes.registry import register_pass

__all__ = ["enable", "register_pass"]
