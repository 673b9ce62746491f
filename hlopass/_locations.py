"""Where an op comes from, in the user's terms."""

from __future__ import annotations

import contextlib
import os
import re
from pathlib import Path

from jax.extend.mlir import ir

from hlopass._diagnostics import source_frames

_LIBRARY_FOLDERS = {"site-packages", "dist-packages"}
# What JAX puts in a name for its own transformations and control flow.
_NOT_A_LAYER = re.compile(r"\b(jit|pjit)\([^()]*\)|\w+\(|\)|\b(while|body|cond|branch_\w+|checkpoint|shard_map)\b")


def source_of(location: ir.Location) -> str:
    """The innermost line of the user's own code: the one that calls a library's layer, not one inside the layer."""
    places = list(source_frames(location))
    users_places = [place for place in places if _LIBRARY_FOLDERS.isdisjoint(Path(place.file).parts)]
    if not places:
        return "unknown"
    file, line, _ = (users_places or places)[0]
    with contextlib.suppress(ValueError):
        file = str(Path(file).relative_to(os.getcwd()))
    return f"{file}:{line}"


def layer_of(name: str) -> str:
    """The innermost two of the scopes that Flax, Keras, Equinox or `jax.named_scope` put in an op's name."""
    scopes = _NOT_A_LAYER.sub("", name.rpartition("/")[0]).split("/")
    return "/".join([scope for scope in scopes if scope][-2:])
