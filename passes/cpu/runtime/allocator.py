"""The native code of the wrappers that `pages.py` installs.

Kept blocks are in a table, behind a flag that no allocation waits for: a thread that finds it taken goes to the C
library. Three rules bound the memory:

1. Before a new block is allocated, kept ones of as many bytes are freed. So the blocks in use and the kept ones never
   add up to more than were once in use together.
2. A thread frees each block after one to two seconds, and ends when the table is empty.
3. Linux may take back the pages of a kept block of `_LEAST_LENT` or more at any time, without swapping them out.
"""

from __future__ import annotations

import ctypes

from hlopass.passes.cpu.runtime.links import address_of

NEVER = 2**63 - 1
_SLOTS = 32
_LEAST_LENT = 32 << 20
_MADV_FREE, _MADV_HUGEPAGE = 8, 14


class Limits(ctypes.Structure):
    """The least sizes of the blocks that are advised, and of those that are kept."""

    _fields_ = [("advised", ctypes.c_int64), ("kept", ctypes.c_int64)]


def allocator_text(limits: int) -> str:
    """`limits` is the address of the `Limits`."""

    def c(function: str) -> str:
        return f"inttoptr (i64 {address_of(function)} to ptr)"

    def limit(offset: int) -> str:
        return f"load atomic i64, ptr inttoptr (i64 {limits + offset} to ptr) monotonic, align 8"

    def each_slot(body: str, after: str) -> str:
        """`body` sees the slot's fields and their addresses, and goes on to %step."""
        return f"""
  br label %enter
enter:
  br label %slot
slot:
  %i = phi i64 [0, %enter], [%i1, %step]
  %block_at = getelementptr %Slot, ptr @slots, i64 %i, i32 0
  %bytes_at = getelementptr %Slot, ptr @slots, i64 %i, i32 1
  %age_at = getelementptr %Slot, ptr @slots, i64 %i, i32 2
  %block = load ptr, ptr %block_at
  %bytes = load i64, ptr %bytes_at
  %is_full = icmp ne ptr %block, null
  {body}
step:
  %i1 = add i64 %i, 1
  %more = icmp ult i64 %i1, {_SLOTS}
  br i1 %more, label %slot, label %{after}"""

    reuse = """
  %spare = sub i64 %bytes, %size
  %most_spare = lshr i64 %size, 5
  %is_near = icmp ule i64 %spare, %most_spare
  %address = ptrtoint ptr %block to i64
  %rest = urem i64 %address, %alignment
  %is_aligned = icmp eq i64 %rest, 0
  %suits = and i1 %is_near, %is_aligned
  %fits = and i1 %suits, %is_full
  br i1 %fits, label %found, label %step"""
    make_room = f"""
  %owed = load i64, ptr %owed_at
  %owes = icmp sgt i64 %owed, 0
  %goes = and i1 %is_full, %owes
  br i1 %goes, label %free, label %step
free:
  call void {c("free")}(ptr %block)
  store ptr null, ptr %block_at
  %less = sub i64 %owed, %bytes
  store i64 %less, ptr %owed_at
  br label %step"""
    age = f"""
  br i1 %is_full, label %full, label %step
full:
  %is_old = load i1, ptr %age_at
  store i1 true, ptr %age_at
  br i1 %is_old, label %free, label %stay
free:
  call void {c("free")}(ptr %block)
  store ptr null, ptr %block_at
  br label %step
stay:
  store i1 true, ptr @has_sweeper
  br label %step"""
    return f"""
; A block or null, its bytes, and whether the sweeper has seen it.
%Slot = type {{ ptr, i64, i1 }}
@slots = internal global [{_SLOTS} x %Slot] zeroinitializer
@is_taken = internal global i32 0
@has_sweeper = internal global i1 false

define internal i1 @take() {{
  %was = atomicrmw xchg ptr @is_taken, i32 1 acquire
  %got = icmp eq i32 %was, 0
  ret i1 %got
}}

define internal void @leave() {{
  store atomic i32 0, ptr @is_taken release, align 4
  ret void
}}

; On the whole huge pages inside a block of at least %least bytes.
define internal void @advise(ptr %block, i64 %size, i64 %least, i32 %advice) {{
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
  call i32 {c("madvise")}(i64 %start, i64 %length, i32 %advice)
  br label %done
done:
  ret void
}}

define internal void @make_room(i64 %size) {{
  %owed_at = alloca i64
  store i64 %size, ptr %owed_at
  {each_slot(make_room, "done")}
done:
  ret void
}}

; A kept block of about this size, or null.
define internal ptr @reuse(i64 %alignment, i64 %size) {{
  %least = {limit(Limits.kept.offset)}
  %is_large = icmp sge i64 %size, %least
  %is_valid = icmp ne i64 %alignment, 0
  %is_wanted = and i1 %is_large, %is_valid
  br i1 %is_wanted, label %try, label %none
try:
  %got = call i1 @take()
  br i1 %got, label %search, label %none
search:
  {each_slot(reuse, "missed")}
found:
  store ptr null, ptr %block_at
  call void @leave()
  ret ptr %block
missed:
  call void @make_room(i64 %size)
  call void @leave()
  br label %none
none:
  ret ptr null
}}

define internal ptr @sweep(ptr %unused) {{
  %self = call i64 {c("pthread_self")}()
  call i32 {c("pthread_detach")}(i64 %self)
  br label %wait
wait:
  call i32 {c("sleep")}(i32 1)
  %got = call i1 @take()
  br i1 %got, label %look, label %wait
look:
  store i1 false, ptr @has_sweeper
  {each_slot(age, "swept")}
swept:
  %is_needed = load i1, ptr @has_sweeper
  call void @leave()
  br i1 %is_needed, label %wait, label %done
done:
  ret ptr null
}}

; Whether the block is now in the table.
define internal i1 @keep(ptr %freed, i64 %size) {{
  %thread = alloca i64
  %has_sweeper = load i1, ptr @has_sweeper
  br i1 %has_sweeper, label %search, label %start
start:
  %error = call i32 {c("pthread_create")}(ptr %thread, ptr null, ptr @sweep, ptr null)
  %started = icmp eq i32 %error, 0
  store i1 %started, ptr @has_sweeper
  br i1 %started, label %search, label %refuse
search:
  {each_slot("br i1 %is_full, label %step, label %found", "refuse")}
found:
  call void @advise(ptr %freed, i64 %size, i64 {_LEAST_LENT}, i32 {_MADV_FREE})
  store ptr %freed, ptr %block_at
  store i64 %size, ptr %bytes_at
  store i1 false, ptr %age_at
  ret i1 true
refuse:
  ret i1 false
}}

define void @wrapped_free(ptr %block) {{
  %size = call i64 {c("malloc_usable_size")}(ptr %block)
  %least = {limit(Limits.kept.offset)}
  %is_large = icmp uge i64 %size, %least
  br i1 %is_large, label %try, label %free
try:
  %got = call i1 @take()
  br i1 %got, label %offer, label %free
offer:
  %is_kept = call i1 @keep(ptr %block, i64 %size)
  call void @leave()
  br i1 %is_kept, label %done, label %free
free:
  call void {c("free")}(ptr %block)
  br label %done
done:
  ret void
}}

define ptr @wrapped_aligned_alloc(i64 %alignment, i64 %size) {{
  %kept = call ptr @reuse(i64 %alignment, i64 %size)
  %is_new = icmp eq ptr %kept, null
  br i1 %is_new, label %new, label %old
old:
  ret ptr %kept
new:
  %block = call ptr {c("aligned_alloc")}(i64 %alignment, i64 %size)
  %least = {limit(Limits.advised.offset)}
  call void @advise(ptr %block, i64 %size, i64 %least, i32 {_MADV_HUGEPAGE})
  ret ptr %block
}}

define i32 @wrapped_posix_memalign(ptr %out, i64 %alignment, i64 %size) {{
  %kept = call ptr @reuse(i64 %alignment, i64 %size)
  %is_new = icmp eq ptr %kept, null
  br i1 %is_new, label %new, label %old
old:
  store ptr %kept, ptr %out
  ret i32 0
new:
  %error = call i32 {c("posix_memalign")}(ptr %out, i64 %alignment, i64 %size)
  %succeeded = icmp eq i32 %error, 0
  br i1 %succeeded, label %ask, label %done
ask:
  %block = load ptr, ptr %out
  %least = {limit(Limits.advised.offset)}
  call void @advise(ptr %block, i64 %size, i64 %least, i32 {_MADV_HUGEPAGE})
  br label %done
done:
  ret i32 %error
}}
"""
