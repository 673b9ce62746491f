"""Measured times as plain data: one line of JSON for each contest between ways to compute the same thing.

    {"name": "...", "source": "device, JAX version", "tasks": [task, ...], "entries": [entry, ...]}

An entry has a `name`, one of `forms` for each task (null is the op as it is), and the `seconds` that they took
together. An entry of another system has no forms. There may be `compile_seconds`, an `error` against a reference,
and a `problem`, which says why the time is null or does not count. A contest may name the `platform` of its forms.
A task, a form and their parts are objects with a class under `is`, and those of its fields that differ from their
defaults.
"""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, TextIO

from hlopass.dialect_utils.conv.convolution import Convolution, Window
from hlopass.dialect_utils.ir.dtypes import DType
from hlopass.passes.lib.conv.forms.form import Form
from hlopass.passes.lib.conv.forms.lowerings.base import BaseLowering
from hlopass.passes.lib.conv.forms.transforms.base import Transform
from hlopass.passes.lib.conv.problem.sparsity import Sparsity
from hlopass.passes.lib.conv.problem.task import Problem, Task

FOLDER = Path(__file__).with_name("measurements")


@dataclasses.dataclass(frozen=True)
class Entry:
    name: str
    forms: tuple[Form | None, ...]
    seconds: float | None
    compile_seconds: float | None = None
    error: float | None = None
    problem: str | None = None


@dataclasses.dataclass(frozen=True)
class Contest:
    name: str
    source: str
    tasks: tuple[Task, ...]
    entries: tuple[Entry, ...]
    platform: str | None = None
    has_default_precision: bool = False
    """Whether its forms multiplied as hlopass has them by default. Otherwise they had the op's own precision."""


def write(file: TextIO, contest: Contest) -> None:
    print(json.dumps(_plain(contest), separators=(",", ":")), file=file, flush=True)


def read(paths: Iterable[Path]) -> Iterator[Contest]:
    classes = [Contest, Entry, Task, Problem, Convolution, Window, DType, Sparsity, Form]
    classes += [*_kinds(Transform), *_kinds(BaseLowering)]
    by_name = {kind.__name__: kind for kind in classes} | {"range": lambda bounds: range(*bounds)}
    for path in paths:
        number = 1
        try:
            for number, line in enumerate(path.read_text("utf-8-sig").splitlines(), 1):  # noqa: B007
                yield from [_value(json.loads(line), by_name)] if line.strip() else []
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise SystemExit(f"{path}:{number}: error: cannot read a record of a contest: {error}") from None


def merged(contests: Iterable[Contest]) -> list[Contest]:
    """One contest for each name and source, with all its entries."""
    found: dict[tuple[str, str], Contest] = {}
    for contest in contests:
        earlier = found.get(key := (contest.name, contest.source))
        found[key] = dataclasses.replace(contest, entries=earlier.entries + contest.entries) if earlier else contest
    return list(found.values())


def _kinds(base: type) -> list[type]:
    return [kind for child in base.__subclasses__() for kind in (child, *_kinds(child))]


def _plain(value: Any) -> Any:
    if dataclasses.is_dataclass(value):
        fields = (field.name for field in dataclasses.fields(value) if getattr(value, field.name) != field.default)
        return {"is": type(value).__name__} | {name: _plain(getattr(value, name)) for name in fields}
    if isinstance(value, range):
        return {"is": "range", "bounds": [value.start, value.stop, value.step]}
    if isinstance(value, float):
        return float(f"{value:.4g}")
    return [_plain(item) for item in value] if isinstance(value, tuple) else value


def _value(plain: Any, classes: dict[str, Any]) -> Any:
    if isinstance(plain, dict):
        return classes[plain["is"]](**{name: _value(item, classes) for name, item in plain.items() if name != "is"})
    return tuple(_value(item, classes) for item in plain) if isinstance(plain, list) else plain
