"""The registry of the ordinary programs. The other files of this folder add theirs with the `program` decorator."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

Program = tuple[Callable[..., Any], Sequence[Any]]
PROGRAMS: dict[str, Callable[[], Program]] = {}


def program(**variants: tuple[Any, ...]) -> Callable[[Callable[..., Program]], Callable[..., Program]]:
    """Register a function that returns a program and its arguments: once, or once for each variant's parameters."""

    def add(make: Callable[..., Program]) -> Callable[..., Program]:
        named = {f"{make.__name__}, {name}": functools.partial(make, *given) for name, given in variants.items()}
        PROGRAMS.update(named or {make.__name__: make})
        return make

    return add


def normal(*shape: int, dtype: str = "float32", scale: float = 1) -> jax.Array:
    """Return a random array, which is seeded by its shape."""
    return jnp.asarray(scale * np.random.default_rng(shape).standard_normal(shape, np.float32), dtype)
