"""The native code that asks Linux for huge pages under a program's buffers, before they are first written.

XLA allocates a program's results, and one block for its temporaries, afresh on every run. Each 4 KiB then faults and
is cleared, which can take half of a fast network's step. XLA does not say where the block is, but each buffer has the
same place in it in every run. So the kernels of a run gather their buffers into regions, of those that lie near each
other. In the next run, the kernel that began a region advises all of it, and XLA's own ops gain too.

Advice changes no byte. A region that joins two allocations may be misplaced in the next run, which can cost memory.
"""

from __future__ import annotations

import mmap

from hlopass.passes.cpu.codegen.code import Code, Index, Int, Value, Values, choose, least, most
from hlopass.passes.cpu.runtime import abi

LEAST_NOTED = 1 << 18
# NumPy advises from the same size. The C library reuses a smaller block than a region's least.
_LEAST_RESULT, _LEAST_REGION = 4 << 20, 16 << 20
# A buffer joins a region that is at most this far from it.
_GAP = 32 << 20
_MADV_HUGEPAGE = 14
_RUNS, _REGIONS, _SPANS = 128, 8, 4096

# A run in progress, which its regions follow.
_RUN = "is_locked", "number", "device", "regions"
# Whose span it is, where that op's result starts, what the buffers so far cover, and what that and the advice cover.
_REGION = "key", "origin", "low", "high", "known_low", "known_high"
# How far a region reached below and above its origin.
_SPAN = "key", "below", "above"
_RUN_WORDS = len(_RUN) + _REGIONS * len(_REGION)


class _Record:
    """Named 64-bit integers in memory."""

    def __init__(self, code: Code, base: Value, first: Index, names: tuple[str, ...]) -> None:
        self._code, self._base, self._first, self._names = code, base, first, names

    def pointer(self, name: str) -> Value:
        return self._code.emit("ptr", f"getelementptr i64, {self._base}, i64 {self._first + self._names.index(name)}")

    def __getitem__(self, name: str) -> Int:
        return self._code.integer(f"load i64, {self.pointer(name)}")

    def set(self, **fields: Index) -> None:
        for name, number in fields.items():
            self._code.do(f"store i64 {number}, {self.pointer(name)}")


class _Notes:
    """Writes the code for one call of a kernel."""

    def __init__(self, code: Code) -> None:
        self._code, self._device, self._number = code, Int(code, "%device"), Int(code, "%number")
        self._op = _Record(code, Value("ptr", "%op"), 0, abi.field_names(abi.Op))
        self._kernel = _Record(code, self._pointer(self._op["kernel"]), 0, abi.field_names(abi.Loaded))
        self._first = (self._number * 61 + self._device) % _RUNS * _RUN_WORDS
        self._run = _Record(code, Value("ptr", "@runs"), self._first, _RUN)

    def write(self) -> None:
        code, run = self._code, self._run

        def locked() -> None:
            is_same = self._both(self._equal(run["number"], self._number), self._equal(run["device"], self._device))
            run.set(regions=choose(is_same, run["regions"], 0), number=self._number, device=self._device)
            # The results come first, as only they may begin a region.
            count = self._kernel["operands"] + self._kernel["results"]
            code.each(0, count, lambda index: self._buffer(count - 1 - index))
            code.do(f"store atomic i64 0, {run.pointer('is_locked')} release, align 8")

        # No thread waits: one that finds another here does without.
        code.when(code.integer(f"atomicrmw xchg {run.pointer('is_locked')}, i64 1 acquire") < 1, locked)

    def _buffer(self, index: Index) -> None:
        code = self._code
        start, size = (
            _Record(code, base, index, ("item",))["item"]
            for base in (Value("ptr", "%buffers"), self._pointer(self._kernel["sizes"]))
        )

        def nearest(number: Index, found: Values) -> Values:
            region = self._region(number)
            gap = most(region["known_low"] - (start + size), start - region["known_high"])
            return [Value("i64", str(choose(gap < _GAP, number, Int(code, found[0].name))))]

        def note() -> None:
            count, is_result = self._run["regions"], index > self._kernel["operands"] - 1
            # Backwards, so that the earliest region wins.
            found = code.loop(0, count, lambda step, found: nearest(count - 1 - step, found), [Value("i64", "-1")])
            number = Int(code, found[0].name)
            code.when(number > -1, lambda: self._extend(self._region(number), start, start + size))
            may_begin = self._both(self._both(number < 0, is_result), count < _REGIONS)
            code.when(may_begin, lambda: self._begin(count, start, start + size))
            code.when(is_result, lambda: self._advise(start, start + size, _LEAST_RESULT))

        code.when(size > LEAST_NOTED - 1, note)

    def _begin(self, number: Index, start: Index, end: Index) -> None:
        span = self._span(key := self._op["serial"] * 67 + self._device)
        is_known = self._equal(span["key"], key)
        low, high = start - choose(is_known, span["below"], 0), choose(is_known, start + span["above"], end)
        self._advise(low, high, _LEAST_REGION)
        self._run.set(regions=number + 1)
        (region := self._region(number)).set(key=key, origin=start, low=start, high=end, known_low=low, known_high=high)
        self._extend(region, start, end)

    def _extend(self, region: _Record, start: Index, end: Index) -> None:
        low, high, key = least(region["low"], start), most(region["high"], end), region["key"]
        region.set(low=low, high=high)
        region.set(known_low=least(region["known_low"], low), known_high=most(region["known_high"], high))
        self._span(key).set(key=key, below=region["origin"] - low, above=high - region["origin"])

    def _advise(self, start: Index, end: Index, least_bytes: int) -> None:
        first = start // mmap.PAGESIZE * mmap.PAGESIZE
        call = f"call i32 @madvise({self._pointer(first)}, i64 {end - first}, i32 {_MADV_HUGEPAGE})"
        self._code.when(end - start > least_bytes - 1, lambda: self._code.emit("i32", call))

    def _region(self, number: Index) -> _Record:
        return _Record(self._code, Value("ptr", "@runs"), self._first + len(_RUN) + number * len(_REGION), _REGION)

    def _span(self, key: Index) -> _Record:
        return _Record(self._code, Value("ptr", "@spans"), key % _SPANS * len(_SPAN), _SPAN)

    def _pointer(self, address: Index) -> Value:
        return self._code.emit("ptr", f"inttoptr i64 {address} to ptr")

    def _equal(self, first: Index, second: Index) -> Value:
        return self._code.emit("i1", f"icmp eq i64 {first}, {second}")

    def _both(self, first: Value | bool, second: Value | bool) -> Value:
        assert isinstance(second, Value)
        return self._code.emit("i1", f"and {first}, {second.name}")


def pages_text() -> str:
    """Of `@note_pages`, which a call runs before its tasks."""
    _Notes(code := Code()).write()
    return f"""
declare i32 @madvise(ptr, i64, i32)
@runs = internal global [{_RUNS * _RUN_WORDS} x i64] zeroinitializer
@spans = internal global [{_SPANS * len(_SPAN)} x i64] zeroinitializer
{code.function("note_pages(i64 %number, i64 %device, ptr %op, ptr %buffers)")}"""
