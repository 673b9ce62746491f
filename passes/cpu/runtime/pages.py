"""Sparing XLA's large buffers their page faults.

XLA allocates a program's temporaries and results afresh on every run. The C library maps new pages for a large block,
and each 4 KiB then faults and is cleared: half of a fast network's step. So a block that XLA frees is kept for a
moment, for the next run, and Linux is asked for huge pages under a new one.

XLA has no hook for its allocations, so jaxlib's links to `free` and to the aligned allocators are pointed at wrappers.
Every block stays an ordinary one of the C library's, which any other library may free.
"""

from __future__ import annotations

import ctypes
import functools
from pathlib import Path

from hlopass.passes.cpu.machine import Compiled, keep_for_ever
from hlopass.passes.cpu.runtime.allocator import NEVER, Limits, allocator_text
from hlopass.passes.cpu.runtime.links import address_of, jaxlibs_links

_MODE = Path("/sys/kernel/mm/transparent_hugepage/enabled")
# NumPy advises from the same size.
_LEAST_ADVISED = 4 << 20
_LEAST_KEPT = 1 << 20

_limits = Limits(_LEAST_ADVISED, _LEAST_KEPT)


def advise(is_wanted: bool) -> None:
    _limits.advised = _LEAST_ADVISED if is_wanted else NEVER


def reuse(is_wanted: bool) -> None:
    _limits.kept = _LEAST_KEPT if is_wanted else NEVER


def install() -> None:
    """Does nothing where there is no gain, or no safe way."""
    names = ["aligned_alloc", "posix_memalign"]
    if _limits.kept != NEVER and _can_keep():
        names.append("free")
    elif _limits.advised == NEVER or not _takes_advice():
        return
    # A version of jaxlib may use only one of the two allocators.
    for name in names:
        if (link := jaxlibs_links().get(name.encode())) is not None:
            link.value = _wrappers().address(f"wrapped_{name}")


@functools.cache
def _can_keep() -> bool:
    """A preloaded allocator keeps blocks itself, and may not tell their sizes."""
    return bool(jaxlibs_links()) and address_of("free") == address_of("free", "libc.so.6")


@functools.cache
def _takes_advice() -> bool:
    return _MODE.is_file() and "[madvise]" in _MODE.read_text()


@functools.cache
def _wrappers() -> Compiled:
    wrappers = Compiled(allocator_text(ctypes.addressof(_limits)))
    keep_for_ever((wrappers, _limits))
    return wrappers
