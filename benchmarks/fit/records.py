"""Reading and writing the measured times that the cost models are fitted to and judged by.

A file has one line of JSON for each *contest*: a set of ways to compute the same convolutions, with their times.

    {"is": "Contest", "name": "...", "source": "device, JAX version", "tasks": [task, ...], "entries": [entry, ...]}

A contest, an entry, a task, a form and their parts are all objects with the stored name of their class under `is`, and
those of their fields that differ from their defaults. `_STORED` has the stored names, which are frozen, so that classes
and fields can be renamed. `benchmarks.fit.cpu` and `benchmarks.gpu` write such files.
"""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from hlopass.dialect_utils.conv.convolution import Convolution, Window
from hlopass.dialect_utils.ir.dtypes import DType
from hlopass.passes.lib.conv.forms.form import Form
from hlopass.passes.lib.conv.forms.lowerings.base import Zeros
from hlopass.passes.lib.conv.forms.lowerings.fourier import Fourier
from hlopass.passes.lib.conv.forms.lowerings.products import LibraryConvolution, Matmul, MultiplyReduce, WideConvolution
from hlopass.passes.lib.conv.forms.lowerings.shifts import Patches, ShiftedSum
from hlopass.passes.lib.conv.forms.transforms.drop import DropDimension
from hlopass.passes.lib.conv.forms.transforms.groups import BlockDiagonal, BlockDiagonalGradient
from hlopass.passes.lib.conv.forms.transforms.phases import SplitPhases
from hlopass.passes.lib.conv.forms.transforms.reverse_kernel import ReverseKernel
from hlopass.passes.lib.conv.forms.transforms.swap import SwapOperands
from hlopass.passes.lib.conv.forms.transforms.tile_loop import TileLoop
from hlopass.passes.lib.conv.forms.transforms.toeplitz_blocks import ToeplitzBlocks, ToeplitzGradient
from hlopass.passes.lib.conv.problem.sparsity import Sparsity
from hlopass.passes.lib.conv.problem.task import Problem, Task

# The measurements that come with the project.
FOLDER = Path(__file__).with_name("measurements")


@dataclasses.dataclass(frozen=True)
class Entry:
    """One way to compute a contest's tasks, and its time."""

    name: str
    forms: tuple[Form | None, ...]
    """One form for each task, where None is the op as it is. An entry of another system, such as PyTorch, has none."""
    seconds: float | None
    """The time of all the tasks together, or None if they did not run."""
    compile_seconds: float | None = None
    error: float | None = None
    """How far the result was from a reference, if it was compared with one."""
    problem: str | None = None
    """Why the time is None, or does not count."""


@dataclasses.dataclass(frozen=True)
class Contest:
    """Several ways to compute the same tasks, timed on the same machine."""

    name: str
    source: str
    """Where the times were measured: the device and the version of JAX."""
    tasks: tuple[Task, ...]
    entries: tuple[Entry, ...]
    platform: str | None = None
    """The platform whose forms these are, if that was recorded."""
    has_default_precision: bool = False
    """Whether the forms multiplied at the precision that hlopass gives them by default, and not at the op's own."""


class _StoredClass(NamedTuple):
    """How the instances of one dataclass are stored."""

    cls: type
    renamed: Mapping[str, str] = {}
    """The stored name of each field that has another name in the code."""


_PRODUCT_FIELDS = {"strategies": "letters", "block_sizes": "tiles", "transposes_kernel": "flipped"}
# Each key is the stored name of a class. Users keep files that earlier releases wrote, so never change a stored name.
# When a field of one of these classes is renamed, add its stored name to `renamed`.
_STORED = {
    "Contest": _StoredClass(Contest),
    "Entry": _StoredClass(Entry),
    # Tasks.
    "Task": _StoredClass(Task),
    "Problem": _StoredClass(Problem),
    "Convolution": _StoredClass(Convolution),
    "Window": _StoredClass(Window),
    "NumberType": _StoredClass(DType),
    "Sparsity": _StoredClass(Sparsity),
    # Forms and their transforms.
    "Form": _StoredClass(Form, {"transforms": "moves", "lowering": "ending"}),
    "Banded": _StoredClass(ToeplitzBlocks, {"block_size": "tile"}),
    "BlockDiagonal": _StoredClass(BlockDiagonal),
    "Chunks": _StoredClass(TileLoop),
    "CrossGroups": _StoredClass(BlockDiagonalGradient),
    "CrossedBand": _StoredClass(ToeplitzGradient, {"block_size": "tile"}),
    "Drop": _StoredClass(DropDimension),
    "Phases": _StoredClass(SplitPhases),
    "Swap": _StoredClass(SwapOperands),
    "Unreverse": _StoredClass(ReverseKernel),
    # Base lowerings. Those that call generated kernels are not stored in records.
    "Fourier": _StoredClass(Fourier),
    "LibraryConvolution": _StoredClass(LibraryConvolution, _PRODUCT_FIELDS),
    "MatrixProduct": _StoredClass(Matmul, _PRODUCT_FIELDS),
    "Patches": _StoredClass(Patches),
    "Reduction": _StoredClass(MultiplyReduce, _PRODUCT_FIELDS),
    "ShiftedSum": _StoredClass(ShiftedSum),
    "WideConvolution": _StoredClass(WideConvolution, _PRODUCT_FIELDS),
    "Zeros": _StoredClass(Zeros),
}
_STORED_NAMES = {stored.cls: name for name, stored in _STORED.items()}


def write(file: TextIO, contest: Contest) -> None:
    """Append a contest as one line, and flush it, so that an interrupted run loses nothing."""
    print(json.dumps(to_json(contest), separators=(",", ":")), file=file, flush=True)


def read(paths: Iterable[Path]) -> Iterator[Contest]:
    """Yield the contests of the files. Exit with the file's name and the line number at one that cannot be read."""
    for path in paths:
        line_number = 1
        try:
            for line_number, line in enumerate(path.read_text("utf-8-sig").splitlines(), 1):  # noqa: B007
                if line.strip():
                    yield from_json(json.loads(line))
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise SystemExit(f"{path}:{line_number}: error: cannot read a record of a contest: {error}") from None


def merged(contests: Iterable[Contest]) -> list[Contest]:
    """Return one contest for each name and source, with the entries of all that share them."""
    found: dict[tuple[str, str], Contest] = {}
    for contest in contests:
        key = contest.name, contest.source
        earlier = found.get(key)
        found[key] = dataclasses.replace(contest, entries=earlier.entries + contest.entries) if earlier else contest
    return list(found.values())


def to_json(value: Any) -> Any:
    """Convert a contest, or any part of one, to JSON values under the stored names. Floats keep four digits."""
    if dataclasses.is_dataclass(value):
        name = _STORED_NAMES[type(value)]
        stored = {"is": name}
        for field in dataclasses.fields(value):
            item = getattr(value, field.name)
            if item != field.default:
                stored[_STORED[name].renamed.get(field.name, field.name)] = to_json(item)
        return stored
    if isinstance(value, range):
        return {"is": "range", "bounds": [value.start, value.stop, value.step]}
    if isinstance(value, float):
        return float(f"{value:.4g}")
    return [to_json(item) for item in value] if isinstance(value, tuple) else value


def from_json(stored: Any) -> Any:
    """Rebuild the value that `to_json` converted."""
    if isinstance(stored, list):
        return tuple(from_json(item) for item in stored)
    if not isinstance(stored, dict):
        return stored
    if stored["is"] == "range":
        return range(*stored["bounds"])
    cls, renamed = _STORED[stored["is"]]
    names_in_code = {stored_name: name for name, stored_name in renamed.items()}
    return cls(**{names_in_code.get(key, key): from_json(item) for key, item in stored.items() if key != "is"})
