"""Asking Linux for huge pages under XLA's large buffers.

XLA allocates a program's temporaries afresh on every run. The C library maps new pages for a large block, and each
4 KiB then faults: half of a fast network's step. Advised so, the kernel faults 2 MiB at a time. Memory still goes back
to the system when it is freed, which it would not if the C library were told to keep it.

XLA has no hook for its allocations, so jaxlib's own links to the two aligned allocators are pointed at wrappers. No
other library's allocations change.
"""

from __future__ import annotations

import ctypes
import functools
import platform
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from hlopass.passes.native.machine import Compiled, keep_for_ever

_MODE = Path("/sys/kernel/mm/transparent_hugepage/enabled")
# NumPy advises from the same size.
_LEAST_BYTES = 4 << 20
_NEVER = 2**63 - 1
_RELOCATIONS, _RELOCATION_BYTES, _STRINGS, _SYMBOLS = 23, 2, 5, 6

_least_bytes = ctypes.c_int64(_LEAST_BYTES)


def advise(is_wanted: bool) -> None:
    _least_bytes.value = _LEAST_BYTES if is_wanted else _NEVER


def install() -> None:
    if _least_bytes.value != _NEVER:
        _install()


@functools.cache
def _install() -> None:
    """Does nothing where there is no gain, or no safe way."""
    is_known = platform.libc_ver()[0] == "glibc" and platform.machine() in ("x86_64", "aarch64")
    if not is_known or not _MODE.is_file() or "[madvise]" not in _MODE.read_text():
        return
    maps = [line.split(maxsplit=5) for line in Path("/proc/self/maps").read_text().splitlines()]
    own = [fields for fields in maps if fields[-1].endswith("/libjax_common.so")]
    writable = [range(*(int(end, 16) for end in fields[0].split("-"))) for fields in own if fields[1].startswith("rw")]
    if not writable:
        return
    wrappers = Compiled(_wrappers())
    keep_for_ever((wrappers, _least_bytes))
    for name, slot in _links(own[0][-1]):
        if name in (b"aligned_alloc", b"posix_memalign") and any(slot in addresses for addresses in writable):
            ctypes.c_uint64.from_address(slot).value = wrappers.address(f"advised_{name.decode()}")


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


def _wrappers() -> str:
    # Whichever allocator the process uses, a preloaded one too.
    process = ctypes.CDLL(None)
    aligned_alloc, posix_memalign, madvise = (
        f"inttoptr (i64 {ctypes.cast(process[name], ctypes.c_void_p).value} to ptr)"
        for name in ("aligned_alloc", "posix_memalign", "madvise")
    )
    return f"""
; MADV_HUGEPAGE, on the whole huge pages inside the block.
define internal void @advise(ptr %block, i64 %size) {{
  %least = load atomic i64, ptr inttoptr (i64 {ctypes.addressof(_least_bytes)} to ptr) monotonic, align 8
  %is_large = icmp uge i64 %size, %least
  %exists = icmp ne ptr %block, null
  %is_wanted = and i1 %is_large, %exists
  br i1 %is_wanted, label %ask, label %done
ask:
  %address = ptrtoint ptr %block to i64
  %past_start = add i64 %address, {2**21 - 1}
  %start = and i64 %past_start, {-(2**21)}
  %past_end = add i64 %address, %size
  %end = and i64 %past_end, {-(2**21)}
  %length = sub i64 %end, %start
  call i32 {madvise}(i64 %start, i64 %length, i32 14)
  br label %done
done:
  ret void
}}

define ptr @advised_aligned_alloc(i64 %alignment, i64 %size) {{
  %block = call ptr {aligned_alloc}(i64 %alignment, i64 %size)
  call void @advise(ptr %block, i64 %size)
  ret ptr %block
}}

define i32 @advised_posix_memalign(ptr %out, i64 %alignment, i64 %size) {{
  %error = call i32 {posix_memalign}(ptr %out, i64 %alignment, i64 %size)
  %succeeded = icmp eq i32 %error, 0
  br i1 %succeeded, label %ask, label %done
ask:
  %block = load ptr, ptr %out
  call void @advise(ptr %block, i64 %size)
  br label %done
done:
  ret i32 %error
}}
"""
