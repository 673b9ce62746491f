"""StableHLO compiler passes that plug into JAX."""

from typing import TYPE_CHECKING

from hlopass import _support

__all__ = [
    "PassError",
    "Run",
    "check",
    "dialect_utils",
    "disable",
    "enable",
    "explain",
    "leave_alone",
    "optimize",
    "register_pass",
]

try:
    _support.check_jax()
except _support.UnsupportedJaxError:
    # The commands import this package before they can report anything, so the error waits for a first use.
    if not TYPE_CHECKING:

        def __getattr__(name: str) -> None:
            if name in __all__:
                _support.check_jax()
            raise AttributeError(f"module 'hlopass' has no attribute '{name}'")

else:
    from hlopass import dialect_utils
    from hlopass._check.api import check
    from hlopass._explain import explain
    from hlopass._hook import disable, enable, leave_alone
    from hlopass._optimize import optimize
    from hlopass.passes.lib.manager.registry import register_pass
    from hlopass.passes.lib.manager.run import PassError, Run
