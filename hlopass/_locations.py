"""Turn the MLIR location of an op into what a user recognises: a line of source, a layer and a JAX primitive.

JAX puts two things into a location: the Python stack at the time of tracing, and a name such as
`jit(step)/transpose(jvp(Net))/Conv_0/conv_general_dilated`. Both stop at the nearest `jit`, so an op in a called
function needs the locations of the calls too. The reports of `explain` and `check` are the users of this module.
"""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from jax.extend.mlir import ir

from hlopass._diagnostics import SourcePosition, source_frames
from hlopass.dialect_utils.ir.ops import jax_op_name

# `check` appends this and a role, such as `input gradient`, to the name of a convolution or a matmul.
ROLE_SEPARATOR = " as "

# A file below a folder of one of these names belongs to an installed package.
_LIBRARY_FOLDERS = {"site-packages", "dist-packages"}
# This matches what JAX puts into a name for its own transformations and control flow. The alternatives are: a
# whole `jit(step)`; the opening of a wrapper such as `jvp(`, and its `)`, but not the scope inside; and single words.
_NOT_A_LAYER = re.compile(r"\b(jit|pjit)\([^()]*\)|\w+\(|\)|\b(while|body|cond|branch_\w+|checkpoint|shard_map)\b")
# A longer source is shown without its folders, to leave room for the other columns of a table.
_MAX_SOURCE_LENGTH = 24


class OpOrigin(NamedTuple):
    """Where an op comes from. Ops that replace it inherit its location, so this is equal before and after a rewrite."""

    source: str
    """The `file:line` in the user's code, or an empty string for an op that XLA added."""
    layer: str
    """The innermost scopes of the op's name, such as `Net/Conv_0`. See `layer_of`."""
    op: str
    """The JAX primitive, with a suffix in the backward pass: `add, backward` or `dot_general, input gradient`."""

    @property
    def primitive(self) -> str:
        """The name of the JAX primitive alone."""
        return self.op.partition(",")[0]

    @property
    def is_backward(self) -> bool:
        """Whether the op belongs to the backward pass of a gradient."""
        return self.op != self.primitive


def origin_of(locations: Sequence[ir.Location]) -> OpOrigin:
    """Return the origin of an op, given the locations of the calls that lead to it and then its own.

    No locations at all mean that XLA made the op, and gave it no name.
    """
    if not locations:
        return OpOrigin("", "", "added by XLA")
    name = "/".join(map(jax_op_name, locations))
    last_part = name.rpartition("/")[2]
    op, _, role = last_part.partition(ROLE_SEPARATOR)
    # JAX wraps the scopes of a backward pass in `transpose(...)`.
    if "transpose(" in name:
        op += f", {role}" if role.endswith("gradient") else ", backward"
    return OpOrigin(source_of(*locations), layer_of(name), op)


def source_of(*locations: ir.Location) -> str:
    """Return the innermost `file:line` of the user's own code, such as the line that calls a library's layer.

    The locations are those of the calls that lead to an op, and then its own. If all their frames are in installed
    packages, the innermost frame is returned.
    """
    frames = _frames_innermost_first(locations)
    if not frames:
        return "unknown"
    file, line, _ = next((frame for frame in frames if not _is_in_library(frame)), frames[0])
    with contextlib.suppress(ValueError):
        file = str(Path(file).relative_to(os.getcwd()))
    return f"{file}:{line}"


def library_source_of(*locations: ir.Location) -> str:
    """Return the line of an installed package that made the op, such as `equinox/_errors.py:115`.

    The result is empty if the user's own code made the op, and also if `source_of` already returns that line.
    """
    frames = _frames_innermost_first(locations)
    if not frames or not _is_in_library(frames[0]) or all(map(_is_in_library, frames)):
        return ""
    parts = Path(frames[0].file).parts
    library_folder = max(index for index, part in enumerate(parts) if part in _LIBRARY_FOLDERS)
    return f"{'/'.join(parts[library_folder + 1 :])}:{frames[0].line}"


def format_source(source: str, library_source: str = "") -> str:
    """Return a source for display, with the line of a library beside it: `a.py:3 (in equinox/_errors.py:115)`."""
    if len(source) > _MAX_SOURCE_LENGTH:
        source = os.path.basename(source)
    return f"{source} (in {library_source})" if library_source else source


def layer_of(name: str) -> str:
    """Return the innermost two of the scopes that Flax, Keras, Equinox or `jax.named_scope` put into an op's name.

    For `jit(step)/transpose(jvp(Net))/Conv_0/conv_general_dilated`, that is `Net/Conv_0`.
    """
    scopes = _NOT_A_LAYER.sub("", name.rpartition("/")[0]).split("/")
    return "/".join([scope for scope in scopes if scope][-2:])


def _frames_innermost_first(locations: Sequence[ir.Location]) -> list[SourcePosition]:
    """Join the stacks of a chain of calls, which is given outermost first."""
    return [frame for location in reversed(locations) for frame in source_frames(location)]


def _is_in_library(frame: SourcePosition) -> bool:
    """Return whether the frame's file belongs to an installed package."""
    return not _LIBRARY_FOLDERS.isdisjoint(Path(frame.file).parts)
