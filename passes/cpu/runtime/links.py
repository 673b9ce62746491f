"""Pointing jaxlib's links to the C library at other functions. No other library's links change."""

from __future__ import annotations

import ctypes
import functools
import platform
from collections.abc import Iterator
from pathlib import Path

import numpy as np

_RELOCATIONS, _RELOCATION_BYTES, _STRINGS, _SYMBOLS = 23, 2, 5, 6


@functools.cache
def jaxlibs_links() -> dict[bytes, ctypes.c_uint64]:
    """By the name of a function, the pointer through which jaxlib calls it. Empty where there is no safe way."""
    if platform.libc_ver()[0] != "glibc" or platform.machine() not in ("x86_64", "aarch64"):
        return {}
    maps = [line.split(maxsplit=5) for line in Path("/proc/self/maps").read_text().splitlines()]
    own = [fields for fields in maps if fields[-1].endswith("/libjax_common.so")]
    writable = [range(*(int(end, 16) for end in fields[0].split("-"))) for fields in own if fields[1].startswith("rw")]
    slots = _links(own[0][-1]) if writable else ()
    return {name: ctypes.c_uint64.from_address(at) for name, at in slots if any(at in own for own in writable)}


def address_of(function: str, library: str | None = None) -> int | None:
    """By default, of the one that the process uses, which may be a preloaded one."""
    return ctypes.cast(ctypes.CDLL(library)[function], ctypes.c_void_p).value


def _links(path: str) -> Iterator[tuple[bytes, int]]:
    """The functions that a loaded library calls in others, each with the address of its pointer to them."""
    # glibc's handle is its `link_map`: the load address, the name, and the dynamic section.
    base, _, dynamic = (ctypes.c_uint64 * 3).from_address(ctypes.CDLL(path)._handle)
    tags = {}
    while (entry := (ctypes.c_uint64 * 2).from_address(dynamic))[0]:
        tags[entry[0]], dynamic = entry[1], dynamic + 16
    # Newer versions of glibc leave a read-only section's addresses relative.
    relocations, symbols, strings = (
        tags[tag] + base * (tags[tag] < base) for tag in (_RELOCATIONS, _SYMBOLS, _STRINGS)
    )
    table = np.frombuffer(ctypes.string_at(relocations, tags[_RELOCATION_BYTES]), np.uint64).reshape(-1, 3)
    for offset, info, _ in table.tolist():
        yield ctypes.string_at(strings + ctypes.c_uint32.from_address(symbols + 24 * (info >> 32)).value), base + offset
