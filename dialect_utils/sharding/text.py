"""The text of `mhlo.sharding` attributes. jaxlib's own parser aborts the process on some malformed ones."""

from __future__ import annotations

import codecs
import itertools
import re
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, TypeVar, cast

from hlopass.dialect_utils.sharding.fields import METADATA_FIELDS, SUBGROUP_KINDS, Metadata, ShardingKind
from hlopass.dialect_utils.sharding.mesh import Axes, Axis, Mesh, MeshSharding
from hlopass.dialect_utils.sharding.tiles import MAX_LISTED_DEVICES, MAX_RANK, ShardingError, TileAssignment

if TYPE_CHECKING:
    from hlopass.dialect_utils.sharding.value import Sharding

_Item = TypeVar("_Item")
_SPACE = re.compile(r"(?:\s+|/\*.*?\*/)*+", re.ASCII | re.DOTALL)
_TOKEN = re.compile(r"""-?\d+|[a-z_]+|<=|"(?:[^"\\]|\\.)*+"|'[^'\\]*'|.|""", re.ASCII | re.DOTALL)
_STRING = re.compile(r'''"(?:[^"\\]|\\(?:[abfnrtv\\'"]|[0-3][0-7]{2}|x[0-9a-fA-F]{2}))*+"''')
_ESCAPES = {ord(c): "\\" + name for c, name in zip("\n\r\t\"'\\", "nrt\"'\\", strict=True)}
# Where a sharding lists its devices, XLA keeps the op that reduces its parts as metadata of this type.
REDUCTION = "sdy::reduction_op"
_PLAIN_KINDS = ("replicated", "manual", "unknown", "unreduced")


def parse(make: type[Sharding], text: str) -> Sharding:
    parser = _Parser(make, text)
    sharding = parser.sharding()
    if parser.token:
        raise parser.unexpected("the end of the sharding")
    return sharding


def spell_sharding(sharding: Sharding, metadata: bool) -> str:
    if sharding.kind == "tuple":
        parts = (
            (f"/*index={index}*/" if index and index % 5 == 0 else "") + spell_sharding(element, metadata)
            for index, element in enumerate(sharding.elements)
        )
        return "{" + ", ".join(parts) + "}"
    # The text over a named mesh already says how its parts are reduced.
    shown = (entry for entry in sharding._metadata if not sharding._named or ("op_type", REDUCTION) not in entry)
    entries = [_spell_metadata(entry) for entry in shown if metadata]
    if sharding._named:
        return "{" + sharding._named + (f", metadata={{{', '.join(entries)}}}" if entries else "") + "}"
    words = [f"devices={sharding._tiles}" if sharding._tiles else sharding.kind]
    if sharding.kind == "maximal":
        words.append(f"device={sharding.unique_device}")
    if sharding.subgroups == ("replicated",):
        words.append("last_tile_dim_replicate")
    elif sharding.subgroups:
        words.append(f"last_tile_dims={{{', '.join(sharding.subgroups)}}}")
    words += map(str, sharding.shard_group or ())
    if entries:
        words.append("metadata=" + (entries[0] if len(entries) == 1 else f"{{{', '.join(entries)}}}"))
    return "{" + " ".join(words) + "}"


def _spell_metadata(entry: Metadata) -> str:
    def quote(text: str) -> str:
        data = text.encode(errors="surrogateescape")
        return '"' + "".join(_ESCAPES.get(c) or (chr(c) if 32 <= c < 127 else f"\\{c:03o}") for c in data) + '"'

    return "{" + " ".join(f"{name}={quote(v) if isinstance(v, str) else v}" for name, v in entry) + "}"


class _Parser:
    """Recursive descent with no recursion: XLA's tuples are flat."""

    def __init__(self, make: type[Sharding], text: str) -> None:
        self._make = make
        self._text = text
        self._start = self._end = 0
        self.token = ""
        self._advance()

    def _advance(self) -> str:
        previous = self.token
        self._start = cast(re.Match[str], _SPACE.match(self._text, self._end)).end()
        self.token = cast(re.Match[str], _TOKEN.match(self._text, self._start)).group()
        self._end = self._start + len(self.token)
        return previous

    def _error(self, message: str) -> ShardingError:
        return ShardingError(f"{message}, at character {self._start + 1}")

    def unexpected(self, wanted: str) -> ShardingError:
        return self._error(f"expected {wanted} but found {repr(self.token[:40]) if self.token else 'the end'}")

    def _accept(self, token: str) -> bool:
        found = self.token == token
        if found:
            self._advance()
        return found

    def _expect(self, *tokens: str) -> None:
        for token in tokens:
            if not self._accept(token):
                raise self.unexpected(repr(token))

    def _number(self) -> int:
        if not re.fullmatch(r"-?[0-9]{1,19}", self.token):
            raise self.unexpected("a number of at most 19 digits")
        return int(self._advance())

    def _list(self, item: Callable[[], _Item], limit: int = MAX_RANK) -> list[_Item]:
        items = [item()]
        while self._accept(","):
            if len(items) == limit:
                raise self._error(f"this list is past the limit of {limit} items")
            items.append(item())
        return items

    def _enclosed(self, brackets: str, item: Callable[[], _Item], limit: int = MAX_RANK) -> list[_Item]:
        self._expect(brackets[0])
        items = [] if self.token == brackets[1] else self._list(item, limit)
        self._expect(brackets[1])
        return items

    def sharding(self) -> Sharding:
        self._expect("{")
        if self.token not in ("{", "}"):
            return self._body()
        elements = [] if self.token == "}" else self._list(self._element, MAX_LISTED_DEVICES)
        self._expect("}")
        return self._make.tuple_of(elements)

    def _element(self) -> Sharding:
        self._expect("{")
        if self.token == "{":
            raise self._error("tuple shardings do not nest: list the leaves in one tuple")
        return self._body()

    def _body(self) -> Sharding:
        if self.token in ("mesh", "maximal_mesh", "single_device"):
            return self._named()
        readers: dict[str, Callable[[], object]] = {
            **dict.fromkeys((*_PLAIN_KINDS, "maximal", "last_tile_dim_replicate"), lambda: None),
            **dict.fromkeys(("shard_as", "shard_like", "device"), self._number),
            "devices": self._tiles,
            "last_tile_dims": lambda: self._enclosed("{}", self._subgroup),
            "metadata": self._metadata,
        }
        found: dict = {}
        while not self._accept("}"):
            if self.token not in readers:
                raise self.unexpected("a sharding attribute, such as 'devices' or 'replicated', or '}'")
            if self.token in found:
                raise self._error(f"'{self.token}' is given twice")
            name = self._advance()
            if name in ("device", "devices", "last_tile_dims", "metadata"):
                self._expect("=")
            found[name] = readers[name]()
        return _assemble(self._make, found)

    def _subgroup(self) -> str:
        if self.token not in SUBGROUP_KINDS:
            raise self.unexpected(f"one of {', '.join(SUBGROUP_KINDS)}")
        return self._advance()

    def _tiles(self) -> TileAssignment:
        shape = self._enclosed("[]", self._number)
        if self._accept("<="):
            return self._iota(shape)
        tiles = TileAssignment.of_list(shape, self._list(self._number, MAX_LISTED_DEVICES))
        if tiles.size == 1:
            raise self._error("a list of one device is spelt 'maximal device=N'")
        return tiles

    def _iota(self, shape: list[int]) -> TileAssignment:
        reshape = self._enclosed("[]", self._number)
        if len(reshape) < 2 and self.token != "T":
            return TileAssignment.of_iota(shape, reshape, [0])
        self._expect("T")
        return TileAssignment.of_iota(shape, reshape, self._enclosed("()", self._number))

    def _metadata(self) -> list[dict[str, str | int]]:
        self._expect("{")
        if self.token != "{":
            return [self._metadata_fields()]

        def entry() -> dict[str, str | int]:
            self._expect("{")
            return self._metadata_fields()

        entries = self._list(entry, MAX_LISTED_DEVICES)
        self._expect("}")
        return entries

    def _metadata_fields(self) -> dict[str, str | int]:
        fields: dict[str, str | int] = {}
        while not self._accept("}"):
            if self.token not in METADATA_FIELDS or self.token in fields:
                raise self.unexpected("a new metadata field, such as 'op_name', or '}'")
            name = self._advance()
            self._expect("=")
            fields[name] = self._string() if METADATA_FIELDS[name][0] is str else self._number()
        return fields

    def _string(self) -> str:
        if _STRING.fullmatch(self.token):
            try:
                text = codecs.decode(self.token[1:-1].encode(), "unicode_escape").encode("latin-1").decode()
            except UnicodeError:
                pass
            else:
                self._advance()
                return text
        raise self.unexpected("a quoted UTF-8 string")

    def _named(self) -> Sharding:
        """The form `{mesh['a'=2,'b'=4], [{'a'}, {}], unreduced={'b'}}`."""
        start = self._start
        if self._advance() == "mesh":
            mesh = self._mesh()
            sharding = self._on_mesh(mesh)
        else:
            self._expect("[", "device_id", "=")
            sharding = self._make.assign_device(self._number())
            self._expect("]")
            self._accept(",")
        sharding = replace(sharding, _named=self._text[start : self._start].rstrip(", \t\r\n"))
        if self._accept("metadata"):
            self._expect("=")
            sharding = sharding.with_metadata(*self._metadata(), *map(dict, sharding._metadata))
        self._expect("}")
        return sharding

    def _mesh(self) -> Mesh:
        def sized_axis() -> tuple[str, int]:
            name = self._axis_name()
            self._expect("=")
            return name, self._number()

        shape = self._enclosed("[]", sized_axis)
        sizes = [size for _, size in shape] or [1]
        TileAssignment.of_iota(sizes, sizes, range(len(sizes)))  # For its checks.
        if len(dict(shape)) < len(shape):
            raise self._error("the mesh names an axis twice")
        self._expect(",")
        if not self._accept("device_ids"):
            return Mesh(tuple(shape))
        self._expect("=", "(")
        tiles = self._iota(sizes) if self.token == "[" else None
        tiles = tiles or TileAssignment.of_list(sizes, self._list(self._number, MAX_LISTED_DEVICES))
        self._expect(")", ",")
        return Mesh(tuple(shape), tuple(tiles.reshape([tiles.size]).array().tolist()))

    def _on_mesh(self, mesh: Mesh) -> Sharding:
        if self.token in _PLAIN_KINDS:
            kind = cast(ShardingKind, self._advance())
            reduction = self._reduction() if kind == "unreduced" and self._accept("=") else []
            self._accept(",")
            return self._make(kind).with_metadata(*reduction)
        reduction = []
        dimensions = tuple(self._enclosed("[]", lambda: self._axes(mesh)))
        sets: dict[str, Axes] = {}
        while self._accept(",") and self.token in {"replicated", "unreduced", "manual"} - sets.keys():
            name = self._advance()
            self._expect("=")
            if name == "unreduced" and self.token != "{":
                reduction = self._reduction()
            sets[name] = self._axes(mesh)
        used = sorted(axis for axes in (*dimensions, *sets.values()) for axis in axes)
        for first, second in itertools.pairwise(used):
            if first == second or not first.is_independent_of(second):
                raise self._error(f"the axis '{first.name}' is used twice")
        sharding = MeshSharding(mesh, dimensions, sets.get("unreduced", ()))
        return self._make._from_mesh(sharding, sets.get("manual", ())).with_metadata(*reduction)

    def _reduction(self) -> list[dict[str, str | int]]:
        if self.token not in ("sum", "max", "min"):
            raise self.unexpected("sum, max or min")
        name = self._advance()
        return [] if name == "sum" else [{"op_type": REDUCTION, "op_name": name.upper()}]

    def _axis_name(self) -> str:
        if len(self.token) < 3 or self.token[0] != "'":
            raise self.unexpected("an axis name in single quotes")
        return self._advance()[1:-1]

    def _axes(self, mesh: Mesh) -> Axes:
        def axis() -> Axis | None:
            if self._accept("?"):
                return None
            if (name := self._axis_name()) not in dict(mesh.shape):
                raise self._error(f"the mesh has no axis '{name}'")
            if not self._accept(":"):
                return mesh.axis(name)
            self._expect("(")
            pre_size = self._number()
            self._expect(")")
            part = Axis(name, pre_size, self._number())
            if pre_size < 1 or part.size < 2 or mesh.axis(name).size % (pre_size * part.size):
                raise self._error(f"({pre_size}){part.size} is not a part of the axis '{name}'")
            return part

        return tuple(part for part in self._enclosed("{}", axis) if part and part.size > 1)


def _assemble(make: type[Sharding], found: dict) -> Sharding:
    """The sharding that a set of attributes describes."""
    kinds = [name for name in (*_PLAIN_KINDS, "maximal", "devices") if name in found]
    subgroups = [name for name in ("last_tile_dim_replicate", "last_tile_dims") if name in found]
    groups = [name for name in ("shard_as", "shard_like") if name in found]
    for names in (kinds, subgroups, groups):
        if len(names) > 1:
            raise ShardingError(f"'{names[0]}' and '{names[1]}' exclude each other")
    if not kinds:
        raise ShardingError(f"a sharding needs one of {', '.join(_PLAIN_KINDS)}, maximal or devices")
    if ("maximal" in found) != ("device" in found):
        raise ShardingError("'maximal' and 'device' go together")
    if subgroups and "devices" not in found:
        raise ShardingError(f"'{subgroups[0]}' needs 'devices'")
    if "devices" in found:
        kept: list[ShardingKind]
        kept = ["replicated"] if "last_tile_dim_replicate" in found else found.get("last_tile_dims", ())
        sharding = make._tiled(found["devices"], kept)
    elif "maximal" in found:
        sharding = make.assign_device(found["device"])
    else:
        sharding = make(cast(ShardingKind, kinds[0]))
    for name in groups:
        sharding = getattr(sharding, name)(found[name])
    return sharding.with_metadata(*found.get("metadata", ()))
