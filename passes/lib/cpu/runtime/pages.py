"""The native code that asks Linux for huge pages under a program's buffers, before they are first written.

XLA allocates a program's results, and one block for its temporaries, afresh on every run. Each 4 KiB then faults and is
cleared, which can take half of a fast network's step. Huge pages avoid that, but must be requested with `madvise`,
which is called *advising* here. `@execute` of `dispatch.py` calls `@note_pages` before the tasks of each kernel that
`kernel-prepare-calls` has marked.

XLA does not say where its block is, but each buffer has the same offset in it in every run. So the block is learnt:

1. During a run, the kernels merge their buffers into *intervals* of addresses that are known to be in one allocation.
   The result with which an interval began is its *origin*.
2. Whenever an interval grows, its *extent* is stored for its origin: how far it stretches below and above that.
3. In the next run, the kernel that writes the origin advises the whole extent, and XLA's own ops gain too.

Only the program's own memory may be advised, so an interval must be within one allocation. Two buffers are known to be
so if they overlap, or if one ends where the other starts and that is inside a page: a large allocation is set off from
the next by a header or a page boundary. A gap is bridged only between two intervals that are each longer than the
program's largest result. Neither can then be in a result's allocation, so both are in the block, and so is the gap.
Advice is rounded inwards to pages.

The Python here runs once, to emit that code. Its `RuntimeInt` and `Index` values stand for integers of the emitted
function, so each operator on them emits an instruction. They have no `>=`, so `a > b - 1` stands for `a >= b`.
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

# A kernel's call runs `@note_pages` if it has a buffer of at least this size, and only such a result begins an
# interval. Allocators pack smaller blocks side by side.
LARGE_BUFFER_BYTES = 1 << 18
# A smaller range gets no advice. NumPy advises from the same size.
_MIN_ADVISED_BYTES = 4 << 20
# This stands for the size of the program's largest result if a call does not state it. No gap is then bridged.
UNKNOWN_RESULT_BYTES = 1 << 62
# The constant of that name in Linux's <sys/mman.h>.
_MADV_HUGEPAGE = 14

# The global `@runs` is a hash table of the runs in progress, by run id and device. Each slot has these fields, followed
# by its intervals. What finds no room in this table or the next goes without advice.
_RUN_FIELDS = ("is_locked", "run_id", "device", "interval_count")
# An interval has the key and the address of its origin, and covers the addresses from `low` to just before `high`.
_INTERVAL_FIELDS = ("key", "origin", "low", "high")
_RUN_SLOTS = 64
_MAX_INTERVALS = 64
_WORDS_PER_RUN = len(_RUN_FIELDS) + _MAX_INTERVALS * len(_INTERVAL_FIELDS)
# The slot of a run is `(run_id * _RUN_ID_MULTIPLIER + device) % _RUN_SLOTS`.
_RUN_ID_MULTIPLIER = 61

# The global `@spans` is a hash table of the extents, by *key*: a number for one buffer of one op, which is the same in
# every run. Keys step by `MAX_BUFFERS` from op to op, so a prime size spreads them best.
_EXTENT_SLOTS = 32749
# All devices write extents at once, so each is packed into a single word, which no thread can see half written. From
# the top, it has 25 bits of a tag that tells apart the keys of one slot, and 19 bits each for the distances below and
# above the origin. The distances are rounded down to this unit.
_EXTENT_UNIT_BYTES = 1 << 16
_DISTANCE_LIMIT = 1 << 19
_TAG_LIMIT = 1 << 25


def pages_text() -> str:
    """Return the LLVM IR of `@note_pages`, which a call of a kernel runs before its tasks, and of its two tables.

    Its arguments are XLA's ids of the run and the device, the op's `OpState`, and the addresses of its buffers.
    """
    code = CodeBuilder()
    _NotePagesEmitter(code).emit_body()
    return f"""
declare i32 @madvise(ptr, i64, i32)
@runs = internal global [{_RUN_SLOTS * _WORDS_PER_RUN} x i64] zeroinitializer
@spans = internal global [{_EXTENT_SLOTS} x i64] zeroinitializer
{code.function("note_pages(i64 %number, i64 %device, ptr %op, ptr %buffers)")}"""


class _WordStruct:
    """Emits loads and stores of a struct of 64-bit integers, which starts `offset` words after the pointer `base`."""

    def __init__(self, code: CodeBuilder, base: Value, offset: Index, fields: tuple[str, ...]) -> None:
        self._code = code
        self._base = base
        self._offset = offset
        self._fields = fields

    def pointer(self, field: str) -> Value:
        """Emit the address of a field."""
        word = self._offset + self._fields.index(field)
        return self._code.emit("ptr", f"getelementptr i64, {self._base}, i64 {word}")

    def __getitem__(self, field: str) -> RuntimeInt:
        """Emit a load of a field."""
        return self._code.emit_int(f"load i64, {self.pointer(field)}")

    def store(self, **values: Index) -> None:
        """Emit a store to each of the named fields."""
        for field, value in values.items():
            self._code.emit_void(f"store i64 {value}, {self.pointer(field)}")


class _NotePagesEmitter:
    """Emits the body of `@note_pages`, which notes and advises the buffers of one call of a kernel."""

    def __init__(self, code: CodeBuilder) -> None:
        self._code = code
        self._device = RuntimeInt(code, "%device")
        self._run_id = RuntimeInt(code, "%number")
        self._op = _WordStruct(code, Value("ptr", "%op"), 0, abi.field_names(abi.OpState))
        self._kernel = _WordStruct(code, self._code.pointer_at(self._op["kernel"]), 0, abi.field_names(abi.KernelState))
        self._run_offset = (self._run_id * _RUN_ID_MULTIPLIER + self._device) % _RUN_SLOTS * _WORDS_PER_RUN
        self._run = _WordStruct(code, Value("ptr", "@runs"), self._run_offset, _RUN_FIELDS)

    def emit_body(self) -> None:
        """Emit the whole function: lock the run's slot, note each buffer, and unlock the slot."""
        code = self._code
        run = self._run

        def while_locked() -> None:
            # If the slot belonged to another run, its intervals are dropped.
            is_same = self._and(self._equal(run["run_id"], self._run_id), self._equal(run["device"], self._device))
            run.store(
                interval_count=index_select(is_same, run["interval_count"], 0), run_id=self._run_id, device=self._device
            )
            # The buffers are taken from the last, so that the results come first. Only they may begin an interval.
            buffer_count = self._kernel["operands"] + self._kernel["results"]
            code.for_each(0, buffer_count, lambda index: self._note_buffer(buffer_count - 1 - index))
            self._bridge_gaps()
            code.emit_void(f"store atomic i64 0, {run.pointer('is_locked')} release, align 8")

        # No thread waits: one that finds the slot locked does without advice.
        was_locked = code.emit_int(f"atomicrmw xchg {run.pointer('is_locked')}, i64 1 acquire")
        code.when(was_locked < 1, while_locked)

    def _note_buffer(self, index: Index) -> None:
        """Emit the code that advises one buffer, with its stored extent, and adds it to the run's intervals."""
        code = self._code
        start = self._load_word(Value("ptr", "%buffers"), index)
        size = self._load_word(self._code.pointer_at(self._kernel["sizes"]), index)

        def note() -> None:
            # An operand may be the caller's own array. It has no extent, begins no interval and gets no advice.
            is_result = index > self._kernel["operands"] - 1
            may_be_origin = self._and(is_result, size > LARGE_BUFFER_BYTES - 1)
            # `serial` numbers the op. A buffer with no stored extent gets zeros, and so stands for just its own bytes.
            key = self._op["serial"] * abi.MAX_BUFFERS + index
            below, above = self._load_extent(key)
            low = start - below
            high = start + index_max(size, above)
            code.when(self._and(is_result, self._is_uncovered(low, high)), lambda: self._advise(low, high))
            merged_into = self._merge_into_intervals(low, high)
            count = self._run["interval_count"]

            def begin_interval() -> None:
                self._interval(count).store(key=key, origin=start, low=low, high=high)
                self._run.store(interval_count=count + 1)

            is_new_origin = self._and(merged_into < 0, may_be_origin)
            code.when(self._and(is_new_origin, count < _MAX_INTERVALS), begin_interval)

        code.when(size > 0, note)

    def _bridge_gaps(self) -> None:
        """Emit the code that merges all intervals that are too long for a result's allocation, with their gaps."""
        code = self._code

        def visit(index: Index, carried: Values) -> Values:
            earliest = RuntimeInt(code, carried[0].name)
            interval = self._interval(index)
            is_in_block = interval["high"] - interval["low"] > self._op["pages"]
            return code.branch(is_in_block, lambda: self._merge(index, earliest), lambda: carried)

        code.loop(0, self._run["interval_count"], visit, [Value("i64", "-1")])

    def _is_uncovered(self, low: Index, high: Index) -> Value:
        """Emit whether no interval contains the range. If one does, the range has been advised or written already."""

        def visit(index: Index, carried: Values) -> Values:
            interval = self._interval(index)
            sticks_out = index_max(interval["low"] - low, high - interval["high"]) > 0
            return [self._and(carried[0], sticks_out)]

        return self._code.loop(0, self._run["interval_count"], visit, [Value("i1", "true")])[0]

    def _merge_into_intervals(self, low: Index, high: Index) -> RuntimeInt:
        """Emit the code that merges a range, and all intervals that it touches, into the earliest of those.

        The emitted value is the index of that interval, or -1 if the range touches none. The earliest is kept because
        its origin is written first, so its advice comes in time for the most buffers.
        """
        code = self._code

        def visit(index: Index, carried: Values) -> Values:
            earliest = RuntimeInt(code, carried[0].name)
            interval = self._interval(index)
            overlap_start = index_max(interval["low"], low)
            overlap = index_min(interval["high"], high) - overlap_start
            # An overlap of 0, where one ends just as the other starts, counts only inside a page.
            is_inside_page = overlap_start % mmap.PAGESIZE > 0
            overlap_to_exceed = index_select(is_inside_page, RuntimeInt(code, "-1"), 0)
            touches = overlap > overlap_to_exceed

            def merge() -> Values:
                interval.store(low=index_min(interval["low"], low), high=index_max(interval["high"], high))
                return self._merge(index, earliest)

            return code.branch(touches, merge, lambda: carried)

        # The loop carries the index of the earliest interval that has been touched so far.
        merged_into = code.loop(0, self._run["interval_count"], visit, [Value("i64", "-1")])[0]
        return RuntimeInt(code, merged_into.name)

    def _merge(self, index: Index, earliest: RuntimeInt) -> Values:
        """Emit the merge of interval `index` into interval `earliest`, or into itself if that is -1. Return which."""
        interval = self._interval(index)
        low = interval["low"]
        high = interval["high"]
        # The interval is emptied first: with `low` above every address and `high` below, it touches nothing. If it is
        # the earliest, `_extend` fills it again.
        interval.store(low=RuntimeInt(self._code, str(2**62)), high=0)
        target = index_select(earliest < 0, index, earliest)
        self._extend(self._interval(target), low, high)
        return [Value("i64", str(target))]

    def _extend(self, interval: _WordStruct, start: Index, end: Index) -> None:
        """Emit the code that grows `interval` to cover a range, and stores its new extent for the next run."""
        low = index_min(interval["low"], start)
        high = index_max(interval["high"], end)
        interval.store(low=low, high=high)
        self._store_extent(interval["key"], interval["origin"] - low, high - interval["origin"])

    def _store_extent(self, key: Index, below: Index, above: Index) -> None:
        """Emit the store of an extent, in bytes below and above the origin.

        An extent of 1 MiB below and 6 MiB above is 16 and 96 units, so the word is `(tag * 2**19 + 16) * 2**19 + 96`.
        """
        word = self._tag(key)
        for distance in (below, above):
            word = word * _DISTANCE_LIMIT + index_min(distance // _EXTENT_UNIT_BYTES, _DISTANCE_LIMIT - 1)
        self._code.emit_void(f"store atomic i64 {word}, {self._extent_slot(key)} unordered, align 8")

    def _load_extent(self, key: Index) -> tuple[Index, Index]:
        """Emit the bytes below and above a result's address that an earlier run found in its interval, or zeros."""
        stored = self._code.emit_int(f"load atomic i64, {self._extent_slot(key)} unordered, align 8")
        word = index_select(self._equal(stored // _DISTANCE_LIMIT**2, self._tag(key)), stored, 0)
        below = word // _DISTANCE_LIMIT % _DISTANCE_LIMIT * _EXTENT_UNIT_BYTES
        above = word % _DISTANCE_LIMIT * _EXTENT_UNIT_BYTES
        return below, above

    def _advise(self, start: Index, end: Index) -> None:
        """Emit the call of `madvise` for the whole pages within a range, if the range is large enough."""
        page_start = index_ceil_div(start, mmap.PAGESIZE) * mmap.PAGESIZE
        page_end = end // mmap.PAGESIZE * mmap.PAGESIZE
        call = (
            f"call i32 @madvise({self._code.pointer_at(page_start)}, i64 {page_end - page_start}, i32 {_MADV_HUGEPAGE})"
        )
        self._code.when(end - start > _MIN_ADVISED_BYTES - 1, lambda: self._code.emit("i32", call))

    def _interval(self, index: Index) -> _WordStruct:
        """Return one of the intervals of this run."""
        offset = self._run_offset + len(_RUN_FIELDS) + index * len(_INTERVAL_FIELDS)
        return _WordStruct(self._code, Value("ptr", "@runs"), offset, _INTERVAL_FIELDS)

    def _extent_slot(self, key: Index) -> Value:
        """Emit the address of the word that holds the extent for `key`."""
        return self._code.emit("ptr", f"getelementptr i64, ptr @spans, i64 {key % _EXTENT_SLOTS}")

    def _tag(self, key: Index) -> Index:
        """Emit the number that tells `key` apart from the other keys of its slot."""
        return key // _EXTENT_SLOTS % _TAG_LIMIT

    def _load_word(self, array: Value, index: Index) -> RuntimeInt:
        """Emit a load from an array of 64-bit words."""
        return _WordStruct(self._code, array, index, ("word",))["word"]

    def _equal(self, first: Index, second: Index) -> Value:
        """Emit whether two integers are equal."""
        return self._code.emit("i1", f"icmp eq i64 {first}, {second}")

    def _and(self, first: Value | bool, second: Value | bool) -> Value:
        """Emit whether two conditions both hold. Both must be emitted values, although comparisons may return bools."""
        assert isinstance(second, Value)
        return self._code.emit("i1", f"and {first}, {second.name}")
