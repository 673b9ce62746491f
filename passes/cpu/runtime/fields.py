"""Frozen dataclasses of numbers, strings, tuples and such dataclasses, to and from what JSON holds."""

from __future__ import annotations

import dataclasses
import functools
import types
import typing
from typing import Any

# Format 1 lists each class's fields without their names, in this order. Never change it.
_FORMAT_1 = {
    "Convolve": "number bits nest epilogue",
    "Nest": "problem lanes vector rows row_count column_count packed unrolled blocks parts tiles_each chunks_each"
    " columns_each jam",
    "Problem": "conv input_order kernel_order result_order",
    "Convolution": "windows batch groups inputs outputs",
    "Window": "size taps stride low high input_dilation kernel_dilation reversed",
    "Epilogue": "program spreads",
    "Spread": "repeats count",
    "Transform": "number bits batch tilings features is_back",
    "Tiling": "size tiles step low matrix",
    "Slide": "number bits reducer windows",
    "Choose": "number bits reducer windows reads_padding",
    "Route": "number bits reducer windows",
    "Scan": "number bits reducer outer length inner is_backwards",
    "ColumnSums": "number bits rows columns is_whole program",
    "Repad": "number bits shape axes",
    "Axis": "size stretches",
    "Stretch": "start stop source step",
}
_hints = functools.cache(typing.get_type_hints)


class UnknownField(ValueError):
    pass


def fields_of(value: Any) -> dict[str, Any]:
    """For `json.dumps` to call on each dataclass."""
    return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}


def from_fields(kind: Any, plain: Any) -> Any:
    """A field that is missing gets its default, so a class may gain fields."""
    if isinstance(kind, type) and dataclasses.is_dataclass(kind):
        if isinstance(plain, list):
            plain = dict(zip(_FORMAT_1[kind.__name__].split()[: len(plain)], plain, strict=True))
        hints = _hints(kind)
        if unknown := plain.keys() - hints.keys():
            raise UnknownField(min(unknown))
        return kind(**{name: from_fields(hints[name], item) for name, item in plain.items()})
    if isinstance(kind, types.GenericAlias):
        return tuple(from_fields(typing.get_args(kind)[0], item) for item in plain)
    return kind(plain)
