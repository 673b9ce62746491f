"""Check whether the installed JAX is one that hlopass can plug into.

This module is safe to import under any JAX, so the package and the commands can use it before anything else.
"""

from __future__ import annotations

import importlib
import inspect
import re

import jax

OLDEST_JAX = "0.10.2"
NEWEST_TESTED_JAX = "0.12.2"

# The hook reads these keyword arguments of JAX's `lower_jaxpr_to_module`.
_LOWERING_PARAMETERS = {"platforms", "num_partitions", "lowering_parameters"}


class UnsupportedJaxError(RuntimeError):
    """The installed JAX is too old, or has changed the private parts that hlopass uses."""


def check_jax() -> None:
    """Raise `UnsupportedJaxError` unless hlopass can work with this JAX.

    A JAX that is newer than the tested ones is accepted, as long as the private parts that hlopass uses are there.
    """
    if _version_numbers(jax.__version__) < _version_numbers(OLDEST_JAX):
        raise UnsupportedJaxError(
            f"hlopass needs JAX {OLDEST_JAX} or later, and found {jax.__version__}: run pip install --upgrade jax"
        )
    try:
        lowering = importlib.import_module("hlopass._jax_private").lowering
        if missing := _LOWERING_PARAMETERS - set(inspect.signature(lowering.lower_jaxpr_to_module).parameters):
            raise AttributeError(f"lower_jaxpr_to_module has no parameter '{min(missing)}'")
    except (ImportError, AttributeError) as error:
        raise UnsupportedJaxError(
            f"hlopass does not support JAX {jax.__version__} ({error}): "
            f"upgrade hlopass, or install a JAX from {OLDEST_JAX} to {NEWEST_TESTED_JAX}"
        ) from error


def _version_numbers(version: str) -> list[int]:
    """Return the first three numbers of a version, for comparing: [0, 12, 2] for `0.12.2.dev20260101`."""
    return [int(number) for number in re.findall(r"\d+", version)[:3]]
