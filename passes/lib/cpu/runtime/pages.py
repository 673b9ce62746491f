"""The native code that asks Linux for huge pages under a program's buffers, before they are first written.

XLA allocates a program's results, and one block for its temporaries, afresh on every run. Each 4 KiB then faults and
is cleared, which can take half of a fast network's step. XLA does not say where the block is, but each buffer has the
same place in it in every run. So the kernels of a run join their buffers into regions. In the next run, the kernel
that began a region advises all of it, and XLA's own ops gain too.

Only the program's own memory may be advised, so a region must lie in one allocation. Two buffers are known to do so if
they overlap, or if one ends where the other starts and that is inside a page: a large allocation is set off from the
next by a header or a page boundary. A gap is never bridged, however small, and advice is rounded inwards to pages.
"""

from __future__ import annotations

import mmap

from hlopass.passes.lib.cpu.codegen.code import (
    CodeBuilder,
    Index,
    RuntimeInt,
    Value,
    Values,
    index_ceil_div,
    index_max,
    index_min,
    index_select,
)
from hlopass.passes.lib.cpu.runtime import abi

# A call is noted if it has a buffer of this size, and only such a result begins a region. Allocators pack smaller
# blocks side by side.
LARGE_BYTES = 1 << 18
# NumPy advises from the same size.
_LEAST_ADVISED = 4 << 20
_MADV_HUGEPAGE = 14
# The sizes of the tables. What finds no room goes without advice. Keys step by 24, so a prime spreads them best.
_RUNS, _REGIONS, _SPANS = 64, 64, 32749

# A run in progress, which its regions follow in memory.
_RUN = "is_locked", "number", "device", "regions"
# The key of the result that began a region, that result's address, and the addresses that the region covers.
_REGION = "key", "origin", "low", "high"
_RUN_WORDS = len(_RUN) + _REGIONS * len(_REGION)
# A span says how far a region reached below and above its origin, in units of 64 KiB, and whose it is. All devices
# write spans at once, so one is packed into a single word, which no thread can see half written.
_SPAN_UNIT, _REACH_LIMIT, _TAG_LIMIT = 1 << 16, 1 << 19, 1 << 25


class _Record:
    """Named 64-bit integers in memory."""

    def __init__(self, code: CodeBuilder, base: Value, first: Index, names: tuple[str, ...]) -> None:
        self._code, self._base, self._first, self._names = code, base, first, names

    def pointer(self, name: str) -> Value:
        return self._code.emit("ptr", f"getelementptr i64, {self._base}, i64 {self._first + self._names.index(name)}")

    def __getitem__(self, name: str) -> RuntimeInt:
        return self._code.emit_int(f"load i64, {self.pointer(name)}")

    def set(self, **fields: Index) -> None:
        for name, number in fields.items():
            self._code.emit_void(f"store i64 {number}, {self.pointer(name)}")


class _Notes:
    """Writes the code that notes the buffers of one call of a kernel."""

    def __init__(self, code: CodeBuilder) -> None:
        self._code, self._device, self._number = code, RuntimeInt(code, "%device"), RuntimeInt(code, "%number")
        self._op = _Record(code, Value("ptr", "%op"), 0, abi.field_names(abi.Op))
        self._kernel = _Record(code, self._pointer(self._op["kernel"]), 0, abi.field_names(abi.Loaded))
        self._first = (self._number * 61 + self._device) % _RUNS * _RUN_WORDS
        self._run = _Record(code, Value("ptr", "@runs"), self._first, _RUN)

    def write(self) -> None:
        code, run = self._code, self._run

        def locked() -> None:
            is_same = self._both(self._equal(run["number"], self._number), self._equal(run["device"], self._device))
            run.set(regions=index_select(is_same, run["regions"], 0), number=self._number, device=self._device)
            # The results come first, as only they may begin a region.
            count = self._kernel["operands"] + self._kernel["results"]
            code.for_each(0, count, lambda index: self._note_buffer(count - 1 - index))
            code.emit_void(f"store atomic i64 0, {run.pointer('is_locked')} release, align 8")

        # No thread waits: one that finds another here does without.
        code.when(code.emit_int(f"atomicrmw xchg {run.pointer('is_locked')}, i64 1 acquire") < 1, locked)

    def _note_buffer(self, index: Index) -> None:
        code = self._code
        start = _Record(code, Value("ptr", "%buffers"), index, ("item",))["item"]
        size = _Record(code, self._pointer(self._kernel["sizes"]), index, ("item",))["item"]

        def note() -> None:
            # An operand may be the caller's own array. It has no span, begins no region and gets no advice.
            is_result = index > self._kernel["operands"] - 1
            may_begin = self._both(is_result, size > LARGE_BYTES - 1)
            key = self._op["serial"] * abi.MOST_BUFFERS + index
            below, above = self._load_span(key)
            low, high = start - below, start + index_max(size, above)
            code.when(self._both(is_result, self._is_new(low, high)), lambda: self._advise(low, high))
            joined, count = self._join(low, high), self._run["regions"]

            def begin() -> None:
                self._region(count).set(key=key, origin=start, low=low, high=high)
                self._run.set(regions=count + 1)

            code.when(self._both(self._both(joined < 0, may_begin), count < _REGIONS), begin)

        code.when(size > 0, note)

    def _is_new(self, low: Index, high: Index) -> Value:
        """Tell whether no region holds the range. One that does has been advised, or has been written already."""

        def compare(number: Index, is_new: Values) -> Values:
            region = self._region(number)
            return [self._both(is_new[0], index_max(region["low"] - low, high - region["high"]) > 0)]

        return self._code.loop(0, self._run["regions"], compare, [Value("i1", "true")])[0]

    def _join(self, low: Index, high: Index) -> RuntimeInt:
        """Add a range to the earliest region that it meets, with all others that it meets. Return which, or -1."""
        code = self._code

        def visit(number: Index, carried: Values) -> Values:
            earliest, region = RuntimeInt(code, carried[0].name), self._region(number)
            seam = index_max(region["low"], low)
            overlap = index_min(region["high"], high) - seam
            meets = overlap > index_select(seam % mmap.PAGESIZE > 0, RuntimeInt(code, "-1"), 0)

            def merge() -> Values:
                union = index_min(region["low"], low), index_max(region["high"], high)
                # The region is emptied first: if it is the earliest, `_extend` fills it again.
                region.set(low=RuntimeInt(code, str(2**62)), high=0)
                self._extend(self._region(target := index_select(earliest < 0, number, earliest)), *union)
                return [Value("i64", str(target))]

            return code.branch(meets, merge, lambda: carried)

        return RuntimeInt(code, code.loop(0, self._run["regions"], visit, [Value("i64", "-1")])[0].name)

    def _extend(self, region: _Record, start: Index, end: Index) -> None:
        low, high = index_min(region["low"], start), index_max(region["high"], end)
        region.set(low=low, high=high)
        self._store_span(region["key"], region["origin"] - low, high - region["origin"])

    def _store_span(self, key: Index, below: Index, above: Index) -> None:
        word = key // _SPANS % _TAG_LIMIT
        for reach in (below, above):
            word = word * _REACH_LIMIT + index_min(reach // _SPAN_UNIT, _REACH_LIMIT - 1)
        self._code.emit_void(f"store atomic i64 {word}, {self._span(key)} unordered, align 8")

    def _load_span(self, key: Index) -> tuple[Index, Index]:
        """Return the bytes below and above a result's address that an earlier run found in its region, or zeros."""
        stored = self._code.emit_int(f"load atomic i64, {self._span(key)} unordered, align 8")
        word = index_select(self._equal(stored // _REACH_LIMIT**2, key // _SPANS % _TAG_LIMIT), stored, 0)
        return word // _REACH_LIMIT % _REACH_LIMIT * _SPAN_UNIT, word % _REACH_LIMIT * _SPAN_UNIT

    def _advise(self, start: Index, end: Index) -> None:
        first, last = index_ceil_div(start, mmap.PAGESIZE) * mmap.PAGESIZE, end // mmap.PAGESIZE * mmap.PAGESIZE
        call = f"call i32 @madvise({self._pointer(first)}, i64 {last - first}, i32 {_MADV_HUGEPAGE})"
        self._code.when(end - start > _LEAST_ADVISED - 1, lambda: self._code.emit("i32", call))

    def _region(self, number: Index) -> _Record:
        return _Record(self._code, Value("ptr", "@runs"), self._first + len(_RUN) + number * len(_REGION), _REGION)

    def _span(self, key: Index) -> Value:
        return self._code.emit("ptr", f"getelementptr i64, ptr @spans, i64 {key % _SPANS}")

    def _pointer(self, address: Index) -> Value:
        return self._code.emit("ptr", f"inttoptr i64 {address} to ptr")

    def _equal(self, first: Index, second: Index) -> Value:
        return self._code.emit("i1", f"icmp eq i64 {first}, {second}")

    def _both(self, first: Value | bool, second: Value | bool) -> Value:
        assert isinstance(second, Value)
        return self._code.emit("i1", f"and {first}, {second.name}")


def pages_text() -> str:
    """Return the LLVM IR of `@note_pages`, which a call runs before its tasks."""
    _Notes(code := CodeBuilder()).write()
    return f"""
declare i32 @madvise(ptr, i64, i32)
@runs = internal global [{_RUNS * _RUN_WORDS} x i64] zeroinitializer
@spans = internal global [{_SPANS} x i64] zeroinitializer
{code.function("note_pages(i64 %number, i64 %device, ptr %op, ptr %buffers)")}"""
