"""The names under which kernels are stored, and the conversion between kernels and JSON values.

A serialized executable holds a JSON description of each kernel that it calls, and must load in every later release. The
names in that JSON are therefore frozen. They are all in the table below, so a class or a field can be renamed freely:
only the table has to follow. `description.py` is the main user. An elementwise graph is not stored by its fields, but
as the list of strings that `stored_graphs.py` defines.

In format 2, a dataclass is a JSON object with its stored field names as keys. In the older format 1, it is a list.
"""

from __future__ import annotations

import dataclasses
import functools
import types
import typing
from collections.abc import Mapping
from typing import Any, NamedTuple

from hlopass.passes.lib.cpu.elementwise import ElementwiseGraph
from hlopass.passes.lib.cpu.runtime.stored_graphs import decode_graph, encode_graph


class Stored(NamedTuple):
    """How one dataclass is stored."""

    name: str
    """The stored name of the class. It is written only for a kernel, as the "kind" of its description."""
    fields: str
    """The stored names of its fields, with spaces between them. Format 1 lists the values in this order, unnamed."""
    renamed: Mapping[str, str] = {}
    """The name in the code of each stored field that has another name there."""


# The renamings that several classes share.
_DTYPE = {"number": "dtype"}
_GRAPH = {"program": "graph"}

# Each key is the name of a class in the code. Never change or reorder a stored name. A new field goes last, and needs a
# default, which older descriptions then get.
STORED = {
    "DirectConvKernel": Stored("Convolve", "number bits nest epilogue", _DTYPE | {"nest": "schedule"}),
    "GemmConvKernel": Stored(
        "DenseLayer", "number bits blocks examples is_packed epilogue prologue", _DTYPE | {"blocks": "blocking"}
    ),
    "GemmGradientKernel": Stored(
        "DenseGradient", "number bits blocks parts rounding prologue", _DTYPE | {"blocks": "blocking"}
    ),
    "DepthwiseKernel": Stored("Depthwise", "number bits tiling epilogue prologue", _DTYPE),
    "DepthwiseGradientKernel": Stored("DepthwiseGradient", "number bits tiling prologue", _DTYPE),
    "WinogradTransformKernel": Stored(
        "Transform", "number bits batch tilings features is_back", _DTYPE | {"is_back": "is_backward"}
    ),
    "ReduceWindowKernel": Stored("Slide", "number bits reducer windows", _DTYPE),
    "WindowSelectKernel": Stored("Choose", "number bits reducer windows reads_padding", _DTYPE),
    "WindowScatterKernel": Stored("Route", "number bits reducer windows", _DTYPE),
    "CumulativeKernel": Stored("Scan", "number bits reducer outer length inner is_backwards", _DTYPE),
    "PadKernel": Stored("Repad", "number bits shape axes", _DTYPE),
    "TransposeKernel": Stored("Transpose", "number bits shape permutation", _DTYPE),
    "ResizeKernel": Stored(
        "Resample",
        "number bits outer size length inner taps shift",
        _DTYPE | {"size": "input_size", "length": "output_size"},
    ),
    "ColumnSumsKernel": Stored(
        "ColumnSums", "number bits rows columns is_whole program", _DTYPE | _GRAPH | {"is_whole": "is_full_size"}
    ),
    "LoopFusionKernel": Stored(
        "Sweep",
        "number bits outer rows columns stretch operands program results",
        _DTYPE | _GRAPH | {"stretch": "strip_rows"},
    ),
    # The values that those kernels hold.
    "Buffer": Stored("Buffer", "number shape", _DTYPE),
    "Schedule": Stored(
        "Nest",
        "problem lanes vector rows row_count column_count packed unrolled blocks parts tiles_each chunks_each"
        " columns_each jam",
        {
            "vector": "vector_axis",
            "rows": "row_axis",
            "packed": "is_packed",
            "unrolled": "is_unrolled",
            "blocks": "block_sizes",
            "tiles_each": "tiles_per_chunk",
            "chunks_each": "chunks_per_task",
            "columns_each": "strips_per_task",
            "jam": "jam_factor",
        },
    ),
    "GemmBlocking": Stored(
        "Blocks",
        "problem lanes vectors tiles panels depth narrow has_pairs skips_zeros tile_rows",
        {
            "vectors": "vectors_per_row",
            "tiles": "tiles_per_chunk",
            "panels": "panels_per_group",
            "narrow": "operand_dtype",
        },
    ),
    "DepthwiseTiling": Stored("DepthwiseTiling", "problem is_gradient lanes tile_rows block_channels bands is_staged"),
    "WinogradTiling": Stored("Tiling", "size tiles step low matrix"),
    "Epilogue": Stored("Epilogue", "program spreads sums", _GRAPH | {"spreads": "broadcasts"}),
    "Prologue": Stored("Prologue", "graph broadcasts"),
    "OperandBroadcast": Stored("Spread", "repeats count features"),
    "Problem": Stored("Problem", "conv input_order kernel_order result_order"),
    "Convolution": Stored("Convolution", "windows batch groups inputs outputs"),
    "Window": Stored("Window", "size taps stride low high input_dilation kernel_dilation reversed"),
    "AxisMap": Stored("Axis", "size stretches", {"stretches": "pieces"}),
    "AffinePiece": Stored("Stretch", "start stop source step"),
}
_field_types = functools.cache(typing.get_type_hints)


class UnknownFieldError(ValueError):
    """A description has a field that this release does not know, so a later release must have written it."""


def to_json(value: Any) -> Any:
    """Return the fields of a dataclass under their stored names, or the tokens of an elementwise graph.

    `json.dumps` takes this function as its `default`, and calls it again for the dataclasses in what it returns.
    """
    if isinstance(value, ElementwiseGraph):
        return encode_graph(value)
    return {stored: getattr(value, name) for stored, name in _field_names(type(value)).items()}


def from_json(annotation: Any, value: Any) -> Any:
    """Rebuild a value of the annotated type from what `json.loads` gave for it."""
    if annotation is ElementwiseGraph:
        return decode_graph(value)
    if isinstance(annotation, type) and dataclasses.is_dataclass(annotation):
        names = _field_names(annotation)
        if isinstance(value, list):
            # This is format 1, which may have had fewer fields than the class has now.
            value = dict(zip(list(names)[: len(value)], value, strict=True))
        if unknown := value.keys() - names.keys():
            raise UnknownFieldError(min(unknown))
        field_types = _field_types(annotation)
        return annotation(**{names[key]: from_json(field_types[names[key]], item) for key, item in value.items()})
    if isinstance(annotation, types.GenericAlias):
        # The only containers in a kernel are of the type `tuple[T, ...]`.
        item_type = typing.get_args(annotation)[0]
        return tuple(from_json(item_type, item) for item in value)
    # What is left is a scalar, such as an `int` or a `str`.
    return annotation(value)


def _field_names(cls: type) -> dict[str, str]:
    """Map each stored field name of a class to its name in the code, in the stored order."""
    stored = STORED[cls.__name__]
    return {name: stored.renamed.get(name, name) for name in stored.fields.split()}
