"""The parser and the printer of `mhlo.sharding` strings, behind `Sharding.parse` and `Sharding.to_text`.

jaxlib has a parser too, but it aborts the process on some malformed strings. This one raises `ShardingError`. It
returns a `ShardingFields` record, which `Sharding` checks further and brings into normal form. It reads these forms:

    {replicated}   {manual}   {unknown}   {unreduced}   {maximal device=3}
    {devices=[2,2]0,3,2,1}                                        a list of devices
    {devices=[2,1,4]<=[4,2]T(1,0) last_tile_dim_replicate}        a transposed iota, here with a subgroup
    {replicated shard_as 1 metadata={op_name="f"}}                any of the above with a shard group or metadata
    {mesh['a'=2,'b'=4], [{'a'}, {}], unreduced={'b'}}             over a named mesh
    {{replicated}, {maximal device=0}}                            a tuple
"""

from __future__ import annotations

import codecs
import itertools
import re
from collections.abc import Callable
from typing import Any, TypeVar, cast

from hlopass.dialect_utils.sharding.convert import from_mesh_sharding
from hlopass.dialect_utils.sharding.fields import (
    METADATA_FIELDS,
    REDUCTION_OP_TYPE,
    SUBGROUP_KINDS,
    MetadataEntry,
    ShardGroup,
    ShardingFields,
    ShardingKind,
)
from hlopass.dialect_utils.sharding.mesh import Axes, Axis, Mesh, MeshSharding
from hlopass.dialect_utils.sharding.tiles import MAX_LISTED_DEVICES, MAX_RANK, ShardingError, TileAssignment

_Item = TypeVar("_Item")
# White space and `/* comments */`.
_SPACE = re.compile(r"(?:\s+|/\*.*?\*/)*+", re.ASCII | re.DOTALL)
# An integer, a keyword, `<=`, a string in either kind of quotes, any other character, or nothing at the end.
_TOKEN = re.compile(r"""-?\d+|[a-z_]+|<=|"(?:[^"\\]|\\.)*+"|'[^'\\]*'|.|""", re.ASCII | re.DOTALL)
# A string in double quotes whose escapes are all valid C escapes.
_STRING = re.compile(r'''"(?:[^"\\]|\\(?:[abfnrtv\\'"]|[0-3][0-7]{2}|x[0-9a-fA-F]{2}))*+"''')
# The bytes that are printed as a named escape, such as `\n`.
_ESCAPES = {ord(character): "\\" + name for character, name in zip("\n\r\t\"'\\", "nrt\"'\\", strict=True)}
# The kinds of sharding that are written as a single keyword.
_KEYWORD_KINDS = ("replicated", "manual", "unknown", "unreduced")
# XLA marks the elements of a tuple with a comment such as `/*index=5*/` at this interval.
_INDEX_COMMENT_INTERVAL = 5


def parse_sharding(text: str) -> ShardingFields:
    """Parse one sharding, and raise `ShardingError` if the text is malformed or continues after it."""
    parser = _ShardingParser(text)
    sharding = parser.parse_sharding()
    if parser.token:
        raise parser.unexpected("the end of the sharding")
    return sharding


def format_sharding(sharding: ShardingFields, *, with_metadata: bool) -> str:
    """Print a sharding as XLA prints it."""
    if sharding.kind == "tuple":
        parts = []
        for index, element in enumerate(sharding.elements):
            comment = f"/*index={index}*/" if index and index % _INDEX_COMMENT_INTERVAL == 0 else ""
            parts.append(comment + format_sharding(element, with_metadata=with_metadata))
        return "{" + ", ".join(parts) + "}"

    metadata = sharding.metadata if with_metadata else ()
    if sharding.named_mesh_text:
        # The text over a named mesh already says how its parts are reduced.
        entries = [_format_metadata(entry) for entry in metadata if entry.get("op_type") != REDUCTION_OP_TYPE]
        suffix = f", metadata={{{', '.join(entries)}}}" if entries else ""
        return "{" + sharding.named_mesh_text + suffix + "}"

    words = [f"devices={sharding.tiles}" if sharding.tiles else sharding.kind]
    if sharding.kind == "maximal":
        words.append(f"device={sharding.device}")
    if sharding.subgroups == ("replicated",):
        words.append("last_tile_dim_replicate")
    elif sharding.subgroups:
        words.append(f"last_tile_dims={{{', '.join(sharding.subgroups)}}}")
    if sharding.shard_group:
        words += map(str, sharding.shard_group)
    if entries := [_format_metadata(entry) for entry in metadata]:
        words.append("metadata=" + (entries[0] if len(entries) == 1 else f"{{{', '.join(entries)}}}"))
    return "{" + " ".join(words) + "}"


def _format_metadata(entry: MetadataEntry) -> str:
    """Print one metadata entry, such as `{op_name="conv" source_line=7}`."""
    fields = (f"{name}={_quote(value) if isinstance(value, str) else value}" for name, value in entry.items())
    return "{" + " ".join(fields) + "}"


def _quote(text: str) -> str:
    """Put `text` in double quotes, with C escapes. A byte that is not printable ASCII is written in octal."""

    def escape(byte: int) -> str:
        if byte in _ESCAPES:
            return _ESCAPES[byte]
        return chr(byte) if 32 <= byte < 127 else f"\\{byte:03o}"

    return '"' + "".join(map(escape, text.encode(errors="surrogateescape"))) + '"'


class _ShardingParser:
    """A top-down parser with one token of lookahead.

    Each `_parse_*` method starts at the current token and consumes what it reads. XLA's tuples are flat, so no method
    is recursive, and no input can overflow the stack.
    """

    def __init__(self, text: str) -> None:
        self._text = text
        # The current token is `text[_start:_end]`. It is empty at the end of the text.
        self.token = ""
        self._start = 0
        self._end = 0
        self._advance()

    def _advance(self) -> str:
        """Move to the next token, and return the one that was current."""
        previous = self.token
        self._start = cast(re.Match[str], _SPACE.match(self._text, self._end)).end()
        self.token = cast(re.Match[str], _TOKEN.match(self._text, self._start)).group()
        self._end = self._start + len(self.token)
        return previous

    def _error(self, message: str) -> ShardingError:
        """Return an error that points at the current token."""
        return ShardingError(f"{message}, at character {self._start + 1}")

    def unexpected(self, wanted: str) -> ShardingError:
        """Return the error for finding the current token where `wanted` should be."""
        return self._error(f"expected {wanted} but found {repr(self.token[:40]) if self.token else 'the end'}")

    def _accept(self, token: str) -> bool:
        """Consume the current token if it is `token`, and return whether it was."""
        found = self.token == token
        if found:
            self._advance()
        return found

    def _expect(self, *tokens: str) -> None:
        """Consume exactly these tokens, or raise."""
        for token in tokens:
            if not self._accept(token):
                raise self.unexpected(repr(token))

    def _parse_integer(self) -> int:
        """Parse an integer with no more digits than an int64 has."""
        if not re.fullmatch(r"-?[0-9]{1,19}", self.token):
            raise self.unexpected("a number of at most 19 digits")
        return int(self._advance())

    def _parse_list(self, parse_item: Callable[[], _Item], limit: int = MAX_RANK) -> list[_Item]:
        """Parse from 1 to `limit` items with commas between them."""
        items = [parse_item()]
        while self._accept(","):
            if len(items) == limit:
                raise self._error(f"this list is past the limit of {limit} items")
            items.append(parse_item())
        return items

    def _parse_enclosed(self, brackets: str, parse_item: Callable[[], _Item]) -> list[_Item]:
        """Parse a list, which may be empty, between a pair of `brackets` such as "[]"."""
        opening = brackets[0]
        closing = brackets[1]
        self._expect(opening)
        items = [] if self.token == closing else self._parse_list(parse_item)
        self._expect(closing)
        return items

    def parse_sharding(self) -> ShardingFields:
        """Parse a single sharding or a tuple of them."""
        self._expect("{")
        if self.token not in ("{", "}"):
            return self._parse_body()
        elements = [] if self.token == "}" else self._parse_list(self._parse_tuple_element, MAX_LISTED_DEVICES)
        self._expect("}")
        return ShardingFields("tuple", elements=tuple(elements))

    def _parse_tuple_element(self) -> ShardingFields:
        """Parse a sharding that must not be a tuple itself."""
        self._expect("{")
        if self.token == "{":
            raise self._error("tuple shardings do not nest: list the leaves in one tuple")
        return self._parse_body()

    def _parse_body(self) -> ShardingFields:
        """Parse a single sharding after its opening brace. Its attributes may come in any order."""
        if self.token in ("mesh", "maximal_mesh", "single_device"):
            return self._parse_named_mesh_body()
        value_parsers: dict[str, Callable[[], object]] = {
            **dict.fromkeys((*_KEYWORD_KINDS, "maximal", "last_tile_dim_replicate"), lambda: None),
            **dict.fromkeys(("shard_as", "shard_like", "device"), self._parse_integer),
            "devices": self._parse_tile_assignment,
            "last_tile_dims": lambda: self._parse_enclosed("{}", self._parse_subgroup_kind),
            "metadata": self._parse_metadata,
        }
        attributes: dict[str, Any] = {}
        while not self._accept("}"):
            if self.token not in value_parsers:
                raise self.unexpected("a sharding attribute, such as 'devices' or 'replicated', or '}'")
            if self.token in attributes:
                raise self._error(f"'{self.token}' is given twice")
            name = self._advance()
            if name in ("device", "devices", "last_tile_dims", "metadata"):
                self._expect("=")
            attributes[name] = value_parsers[name]()
        return _combine_attributes(attributes)

    def _parse_subgroup_kind(self) -> str:
        """Parse one entry of `last_tile_dims={...}`."""
        if self.token not in SUBGROUP_KINDS:
            raise self.unexpected(f"one of {', '.join(SUBGROUP_KINDS)}")
        return self._advance()

    def _parse_tile_assignment(self) -> TileAssignment:
        """Parse an array of devices: `[2,2]0,3,2,1` or `[2,4]<=[4,2]T(1,0)`."""
        shape = self._parse_enclosed("[]", self._parse_integer)
        if self._accept("<="):
            return self._parse_iota(shape)
        tiles = TileAssignment.from_list(shape, self._parse_list(self._parse_integer, MAX_LISTED_DEVICES))
        if tiles.size == 1:
            raise self._error("a list of one device must be written as 'maximal device=N'")
        return tiles

    def _parse_iota(self, shape: list[int]) -> TileAssignment:
        """Parse `[8]` or `[4,2]T(1,0)` as an array of this `shape`. Only an iota of one dimension may omit the `T`."""
        reshape = self._parse_enclosed("[]", self._parse_integer)
        if len(reshape) < 2 and self.token != "T":
            return TileAssignment.from_iota(shape, reshape, [0])
        self._expect("T")
        return TileAssignment.from_iota(shape, reshape, self._parse_enclosed("()", self._parse_integer))

    def _parse_metadata(self) -> tuple[MetadataEntry, ...]:
        """Parse one entry, `{op_name="f"}`, or a list of them, `{{op_name="f"}, {op_name="g"}}`."""
        self._expect("{")
        if self.token != "{":
            return (self._parse_metadata_fields(),)

        def parse_entry() -> MetadataEntry:
            self._expect("{")
            return self._parse_metadata_fields()

        entries = self._parse_list(parse_entry, MAX_LISTED_DEVICES)
        self._expect("}")
        return tuple(entries)

    def _parse_metadata_fields(self) -> MetadataEntry:
        """Parse a metadata entry after its opening brace."""
        fields: dict[str, str | int] = {}
        while not self._accept("}"):
            if self.token not in METADATA_FIELDS or self.token in fields:
                raise self.unexpected("a new metadata field, such as 'op_name', or '}'")
            name = self._advance()
            self._expect("=")
            field_type, _ = METADATA_FIELDS[name]
            fields[name] = self._parse_string() if field_type is str else self._parse_integer()
        return fields

    def _parse_string(self) -> str:
        """Parse a string in double quotes. Its escapes stand for bytes, which together must be valid UTF-8."""
        if _STRING.fullmatch(self.token):
            try:
                # "unicode_escape" gives one character for each byte, and Latin-1 turns those back into bytes.
                text = codecs.decode(self.token[1:-1].encode(), "unicode_escape").encode("latin-1").decode()
            except UnicodeError:
                pass
            else:
                self._advance()
                return text
        raise self.unexpected("a quoted UTF-8 string")

    def _parse_named_mesh_body(self) -> ShardingFields:
        """Parse a sharding over a named mesh, after its opening brace: `mesh['a'=2,'b'=4], [{'a'}, {}]}`.

        The result is the equivalent array of devices. It also keeps the source text, to be printed the same way.
        """
        start = self._start
        keyword = self._advance()
        if keyword == "mesh":
            sharding = self._parse_sharding_on_mesh(self._parse_mesh())
        else:
            # This is `maximal_mesh[device_id=3]` or `single_device[device_id=3]`.
            self._expect("[", "device_id", "=")
            sharding = ShardingFields("maximal", device=self._parse_integer())
            self._expect("]")
            self._accept(",")
        sharding = sharding._replace(named_mesh_text=self._text[start : self._start].rstrip(", \t\r\n"))
        if self._accept("metadata"):
            self._expect("=")
            sharding = sharding._replace(metadata=self._parse_metadata() + sharding.metadata)
        self._expect("}")
        return sharding

    def _parse_mesh(self) -> Mesh:
        """Parse `['a'=2,'b'=2],` and the `device_ids=(3,2,1,0),` that may follow it. The ids may also be an iota."""

        def parse_sized_axis() -> tuple[str, int]:
            name = self._parse_axis_name()
            self._expect("=")
            return name, self._parse_integer()

        shape = self._parse_enclosed("[]", parse_sized_axis)
        sizes = [size for _, size in shape] or [1]
        TileAssignment.from_iota(sizes, sizes, range(len(sizes)))  # Raises if a size or the device count is invalid.
        if len(dict(shape)) < len(shape):
            raise self._error("the mesh names an axis twice")
        self._expect(",")
        if not self._accept("device_ids"):
            return Mesh(tuple(shape))
        self._expect("=", "(")
        if self.token == "[":
            tiles = self._parse_iota(sizes)
        else:
            tiles = TileAssignment.from_list(sizes, self._parse_list(self._parse_integer, MAX_LISTED_DEVICES))
        self._expect(")", ",")
        return Mesh(tuple(shape), tuple(tiles.reshape([tiles.size]).array().tolist()))

    def _parse_sharding_on_mesh(self, mesh: Mesh) -> ShardingFields:
        """Parse what follows a mesh: a keyword such as `manual`, or axes such as `[{'a'}, {}], unreduced={'b'}`."""
        reduction: tuple[MetadataEntry, ...] = ()
        if self.token in _KEYWORD_KINDS:
            kind = cast(ShardingKind, self._advance())
            if kind == "unreduced" and self._accept("="):
                reduction = self._parse_reduction()
            self._accept(",")
            return ShardingFields(kind, metadata=reduction)

        dimensions = tuple(self._parse_enclosed("[]", lambda: self._parse_axes(mesh)))
        axis_sets: dict[str, Axes] = {}
        while self._accept(","):
            # Anything but a new set of axes, such as `metadata`, is left for the caller.
            if self.token not in ("replicated", "unreduced", "manual") or self.token in axis_sets:
                break
            name = self._advance()
            self._expect("=")
            if name == "unreduced" and self.token != "{":
                reduction = self._parse_reduction()
            axis_sets[name] = self._parse_axes(mesh)

        # After sorting, the sub-axes of one axis are neighbours, so an overlap shows in some adjacent pair.
        used = sorted(axis for axes in (*dimensions, *axis_sets.values()) for axis in axes)
        for first, second in itertools.pairwise(used):
            if first == second or not first.is_independent_of(second):
                raise self._error(f"the axis '{first.name}' is used twice")
        sharding = MeshSharding(mesh, dimensions, axis_sets.get("unreduced", ()))
        return from_mesh_sharding(sharding, axis_sets.get("manual", ()))._replace(metadata=reduction)

    def _parse_reduction(self) -> tuple[MetadataEntry, ...]:
        """Parse the op that combines unreduced parts, and return the metadata that records it.

        A tiled sharding has no field for that op, so XLA keeps it in a metadata entry. A sum, the default, needs none.
        """
        if self.token not in ("sum", "max", "min"):
            raise self.unexpected("sum, max or min")
        name = self._advance()
        return () if name == "sum" else ({"op_type": REDUCTION_OP_TYPE, "op_name": name.upper()},)

    def _parse_axis_name(self) -> str:
        """Parse `'a'`, and return the name without its quotes."""
        if len(self.token) < 3 or self.token[0] != "'":
            raise self.unexpected("an axis name in single quotes")
        return self._advance()[1:-1]

    def _parse_axes(self, mesh: Mesh) -> Axes:
        """Parse axes and sub-axes of `mesh`: `{'a', 'b':(1)2, ?}`.

        As in Shardy, a sub-axis is written `(pre_size)size` (see `Axis`), and `?` marks a dimension that is open to
        further sharding. The `?` and axes of size 1 are dropped.
        """

        def parse_axis() -> Axis | None:
            if self._accept("?"):
                return None
            name = self._parse_axis_name()
            if name not in dict(mesh.shape):
                raise self._error(f"the mesh has no axis '{name}'")
            if not self._accept(":"):
                return mesh.axis(name)
            self._expect("(")
            pre_size = self._parse_integer()
            self._expect(")")
            size = self._parse_integer()
            if pre_size < 1 or size < 2 or mesh.axis(name).size % (pre_size * size):
                raise self._error(f"({pre_size}){size} is not a sub-axis of '{name}'")
            return Axis(name, pre_size, size)

        return tuple(axis for axis in self._parse_enclosed("{}", parse_axis) if axis and axis.size > 1)


def _combine_attributes(attributes: dict[str, Any]) -> ShardingFields:
    """Check that the parsed attributes of one sharding fit together, and return the sharding that they describe."""
    kinds = [name for name in (*_KEYWORD_KINDS, "maximal", "devices") if name in attributes]
    subgroup_names = [name for name in ("last_tile_dim_replicate", "last_tile_dims") if name in attributes]
    group_names = [name for name in ("shard_as", "shard_like") if name in attributes]
    for names in (kinds, subgroup_names, group_names):
        if len(names) > 1:
            raise ShardingError(f"'{names[0]}' and '{names[1]}' exclude each other")
    if not kinds:
        raise ShardingError(f"a sharding needs one of {', '.join(_KEYWORD_KINDS)}, maximal or devices")
    if ("maximal" in attributes) != ("device" in attributes):
        raise ShardingError("'maximal' and 'device' go together")
    if subgroup_names and "devices" not in attributes:
        raise ShardingError(f"'{subgroup_names[0]}' needs 'devices'")

    subgroups: Any = ["replicated"] if "last_tile_dim_replicate" in attributes else attributes.get("last_tile_dims", [])
    return ShardingFields(
        kind="tiled" if "devices" in attributes else cast(ShardingKind, kinds[0]),
        tiles=attributes.get("devices"),
        subgroups=tuple(subgroups),
        device=attributes.get("device"),
        shard_group=cast(ShardGroup, (group_names[0], attributes[group_names[0]])) if group_names else None,
        metadata=attributes.get("metadata", ()),
    )
