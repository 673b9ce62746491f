"""The native code that asks Linux for huge pages under a program's buffers, before they are first written.

XLA allocates a program's results, and one block for its temporaries, afresh on every run. Each 4 KiB then faults and
is cleared, which can take half of a fast network's step. A kernel advises its result. It also notes where that lies
beside the first kernel's of the same run, so that in the next run the first kernel can advise the block between them,
and XLA's ops gain too. Advice changes no byte, so a wrong range could cost only memory.
"""

from __future__ import annotations

import mmap

from hlopass.passes.cpu.runtime.abi import Api, Loaded, Op

# What a call says of its largest result: nothing; that it may be advised; that it also lies in the block.
MARKS = "", "result", "block"
# NumPy advises from the same size.
LEAST_ADVISED = 4 << 20
_MADV_HUGEPAGE = 14
_RUNS, _SPANS = 256, 1024


def pages_text() -> str:
    """It calls the helpers of `dispatch.py`."""
    return f"""
declare i32 @madvise(ptr, i64, i32)

; A run in progress: its number, its device, and its first op's serial and result.
%Run = type {{ i64, i64, i64, i64 }}
; An op's serial, and how far the block reaches below and above the start of its result.
%Span = type {{ i64, i64, i64 }}
@runs = internal global [{_RUNS} x %Run] zeroinitializer
@spans = internal global [{_SPANS} x %Span] zeroinitializer
@is_noting = internal global i32 0

define internal void @advise(i64 %start, i64 %end) {{
entry:
  %size = sub i64 %end, %start
  %is_large = icmp sge i64 %size, {LEAST_ADVISED}
  br i1 %is_large, label %ask, label %done
ask:
  %first = and i64 %start, {-mmap.PAGESIZE}
  %length = sub i64 %end, %first
  %address = inttoptr i64 %first to ptr
  call i32 @madvise(ptr %address, i64 %length, i32 {_MADV_HUGEPAGE})
  br label %done
done:
  ret void
}}

; Notes a result that lies in the block. Returns the range to advise: all that is known, for a run's first op.
define internal {{ i64, i64 }} @note(i64 %number, i64 %device, i64 %serial, i64 %start, i64 %end) {{
  %spread = mul i64 %number, 61
  %key = add i64 %spread, %device
  %run_index = urem i64 %key, {_RUNS}
  %run_at = getelementptr %Run, ptr @runs, i64 %run_index
  %run = load %Run, ptr %run_at
  %noted_number = extractvalue %Run %run, 0
  %noted_device = extractvalue %Run %run, 1
  %noted_first = extractvalue %Run %run, 2
  %noted_origin = extractvalue %Run %run, 3
  %same_number = icmp eq i64 %noted_number, %number
  %same_device = icmp eq i64 %noted_device, %device
  %is_used = icmp ne i64 %noted_first, 0
  %same_run = and i1 %same_number, %same_device
  %is_later = and i1 %same_run, %is_used
  %first = select i1 %is_later, i64 %noted_first, i64 %serial
  %origin = select i1 %is_later, i64 %noted_origin, i64 %start
  %run1 = insertvalue %Run poison, i64 %number, 0
  %run2 = insertvalue %Run %run1, i64 %device, 1
  %run3 = insertvalue %Run %run2, i64 %first, 2
  %run4 = insertvalue %Run %run3, i64 %origin, 3
  store %Run %run4, ptr %run_at

  %span_index = urem i64 %first, {_SPANS}
  %span_at = getelementptr %Span, ptr @spans, i64 %span_index
  %span = load %Span, ptr %span_at
  %holder = extractvalue %Span %span, 0
  %is_known = icmp eq i64 %holder, %first
  %known = select i1 %is_known, %Span %span, %Span zeroinitializer
  %known_below = extractvalue %Span %known, 1
  %known_above = extractvalue %Span %known, 2
  %this_below = sub i64 %origin, %start
  %this_above = sub i64 %end, %origin
  %below = call i64 @llvm.smax.i64(i64 %known_below, i64 %this_below)
  %above = call i64 @llvm.smax.i64(i64 %known_above, i64 %this_above)
  %span1 = insertvalue %Span poison, i64 %first, 0
  %span2 = insertvalue %Span %span1, i64 %below, 1
  %span3 = insertvalue %Span %span2, i64 %above, 2
  store %Span %span3, ptr %span_at

  %lowest = sub i64 %origin, %below
  %highest = add i64 %origin, %above
  %from = select i1 %is_later, i64 %start, i64 %lowest
  %to = select i1 %is_later, i64 %end, i64 %highest
  %range1 = insertvalue {{ i64, i64 }} poison, i64 %from, 0
  %range2 = insertvalue {{ i64, i64 }} %range1, i64 %to, 1
  ret {{ i64, i64 }} %range2
}}
declare i64 @llvm.smax.i64(i64, i64)

define internal void @prepare_pages(ptr %api, ptr %context, ptr %op, ptr %buffers) {{
entry:
  %arguments = alloca [6 x ptr]
  %mark = call i64 @number(ptr %op, i64 {Op.pages.offset})
  %is_marked = icmp ne i64 %mark, {MARKS.index("")}
  br i1 %is_marked, label %marked, label %done
marked:
  %kernel = call ptr @pointer(ptr %op, i64 {Op.kernel.offset})
  %largest = call i64 @number(ptr %kernel, i64 {Loaded.largest.offset})
  %size = call i64 @number(ptr %kernel, i64 {Loaded.largest_bytes.offset})
  %slot = mul i64 %largest, 8
  %start = call i64 @number(ptr %buffers, i64 %slot)
  %end = add i64 %start, %size
  %is_in_block = icmp eq i64 %mark, {MARKS.index("block")}
  br i1 %is_in_block, label %which_run, label %alone
which_run:
  %no_run = call ptr @api(ptr %api, i64 {Api.run_id.offset}, ptr %arguments, i64 32, ptr %context, ptr null, ptr null)
  %number = call i64 @number(ptr %arguments, i64 24)
  %has_run = call i1 @succeeded(ptr %api, ptr %no_run)
  %no_device = call ptr @api(
    ptr %api, i64 {Api.device.offset}, ptr %arguments, i64 28, ptr %context, ptr null, ptr null)
  %device = call i64 @number(ptr %arguments, i64 24)
  %has_device = call i1 @succeeded(ptr %api, ptr %no_device)
  %has_both = and i1 %has_run, %has_device
  br i1 %has_both, label %lock, label %alone
lock:
  ; No thread waits: one that finds another here leaves its note to a later run.
  %was_noting = atomicrmw xchg ptr @is_noting, i32 1 acquire
  %is_free = icmp eq i32 %was_noting, 0
  br i1 %is_free, label %locked, label %alone
locked:
  %serial = call i64 @number(ptr %op, i64 {Op.serial.offset})
  %range = call {{ i64, i64 }} @note(i64 %number, i64 %device, i64 %serial, i64 %start, i64 %end)
  store atomic i32 0, ptr @is_noting release, align 4
  %from = extractvalue {{ i64, i64 }} %range, 0
  %to = extractvalue {{ i64, i64 }} %range, 1
  call void @advise(i64 %from, i64 %to)
  br label %done
alone:
  call void @advise(i64 %start, i64 %end)
  br label %done
done:
  ret void
}}
"""
