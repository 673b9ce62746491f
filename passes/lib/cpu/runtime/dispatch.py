"""The native code that all kernels share: it checks the buffers, and deals the tasks out to XLA's threads.

No thread waits. The caller and its helpers each take the next task until none is left, and whoever finishes the last
one sets the future that XLA holds. A task writes its own part of the result, so the threads change no value.
"""

from __future__ import annotations

import ctypes

from hlopass.passes.lib.cpu.runtime import abi
from hlopass.passes.lib.cpu.runtime.abi import Api, Buffer, Buffers, Frame, KernelState, OpState


def dispatcher_text(state_type: int) -> str:
    """`state_type` is the address of the number that XLA gave the type of our state."""
    # XLA refuses a target that names a version which is too old for it.
    major, minor = abi.installed_version()
    message = "hlopass: a kernel was called with other shapes or types than it was generated for"
    return f"""
declare ptr @malloc(i64)
declare void @free(ptr)
declare i32 @memcmp(ptr, ptr, i64)
@message = constant [{len(message) + 1} x i8] c"{message}\\00"

; next task, tasks not yet finished, threads that still use this, tasks, function, API, future, buffers, parameters
%Job = type {{ i64, i64, i64, i64, ptr, ptr, ptr, [{abi.MAX_BUFFERS} x ptr], ptr }}

define internal ptr @pointer(ptr %base, i64 %offset) {{
  %at = getelementptr i8, ptr %base, i64 %offset
  %value = load ptr, ptr %at
  ret ptr %value
}}

define internal i64 @number(ptr %base, i64 %offset) {{
  %at = getelementptr i8, ptr %base, i64 %offset
  %value = load i64, ptr %at
  ret i64 %value
}}

; Calls a function of the API on a struct of `size` bytes with these fields, and leaves the struct in %out.
define internal ptr @api(ptr %api, i64 %offset, ptr %out, i64 %size, ptr %a, ptr %b, ptr %c) {{
  %filled0 = insertvalue {{ i64, ptr, ptr, ptr, ptr, ptr }} zeroinitializer, i64 %size, 0
  %filled1 = insertvalue {{ i64, ptr, ptr, ptr, ptr, ptr }} %filled0, ptr %a, 2
  %filled2 = insertvalue {{ i64, ptr, ptr, ptr, ptr, ptr }} %filled1, ptr %b, 3
  %filled3 = insertvalue {{ i64, ptr, ptr, ptr, ptr, ptr }} %filled2, ptr %c, 4
  store {{ i64, ptr, ptr, ptr, ptr, ptr }} %filled3, ptr %out
  %function = call ptr @pointer(ptr %api, i64 %offset)
  %error = call ptr %function(ptr %out)
  ret ptr %error
}}

; Whether the call succeeded. Its error is freed.
define internal i1 @succeeded(ptr %api, ptr %error) {{
  %arguments = alloca [6 x ptr]
  %fine = icmp eq ptr %error, null
  br i1 %fine, label %done, label %free
free:
  call ptr @api(ptr %api, i64 {Api.error_destroy.offset}, ptr %arguments, i64 24, ptr %error, ptr null, ptr null)
  br label %done
done:
  ret i1 %fine
}}

; Puts the data of `count` buffers in %data. Returns the shapes after theirs, or null if one differs.
; The list may have `spare` more.
define internal ptr @unpack(ptr %list, i64 %count, i64 %spare, ptr %shapes, ptr %data) {{
start:
  %given = call i64 @number(ptr %list, i64 {Buffers.count.offset})
  %items = call ptr @pointer(ptr %list, i64 {Buffers.items.offset})
  %surplus = sub i64 %given, %count
  %as_many = icmp ule i64 %surplus, %spare
  %has_shapes = icmp ne ptr %shapes, null
  %may_fit = and i1 %as_many, %has_shapes
  br i1 %may_fit, label %next, label %differs
next:
  %i = phi i64 [0, %start], [%i1, %fits]
  %shape = phi ptr [%shapes, %start], [%shape1, %fits]
  %more = icmp slt i64 %i, %count
  br i1 %more, label %check, label %done
check:
  %offset = mul i64 %i, 8
  %buffer = call ptr @pointer(ptr %items, i64 %offset)
  %type_at = getelementptr i8, ptr %buffer, i64 {Buffer.type.offset}
  %type = load i32, ptr %type_at
  %wide_type = zext i32 %type to i64
  %rank = call i64 @number(ptr %buffer, i64 {Buffer.rank.offset})
  %known_type = load i64, ptr %shape
  %known_rank = call i64 @number(ptr %shape, i64 8)
  %same_type = icmp eq i64 %wide_type, %known_type
  %same_rank = icmp eq i64 %rank, %known_rank
  %alike = and i1 %same_type, %same_rank
  br i1 %alike, label %compare, label %differs
compare:
  %dimensions = call ptr @pointer(ptr %buffer, i64 {Buffer.dimensions.offset})
  %known_dimensions = getelementptr i64, ptr %shape, i64 2
  %bytes = mul i64 %rank, 8
  %order = call i32 @memcmp(ptr %dimensions, ptr %known_dimensions, i64 %bytes)
  %same = icmp eq i32 %order, 0
  br i1 %same, label %fits, label %differs
fits:
  %address = call ptr @pointer(ptr %buffer, i64 {Buffer.data.offset})
  %slot = getelementptr ptr, ptr %data, i64 %i
  store ptr %address, ptr %slot
  %shape1 = getelementptr i64, ptr %known_dimensions, i64 %rank
  %i1 = add i64 %i, 1
  br label %next
done:
  ret ptr %shape
differs:
  ret ptr null
}}

define internal void @leave(ptr %job) {{
  %users_at = getelementptr %Job, ptr %job, i64 0, i32 2
  %users = atomicrmw sub ptr %users_at, i64 1 acq_rel
  %last = icmp eq i64 %users, 1
  br i1 %last, label %free, label %done
free:
  call void @free(ptr %job)
  br label %done
done:
  ret void
}}

define internal void @work(ptr %job) {{
start:
  %arguments = alloca [6 x ptr]
  %tasks = call i64 @number(ptr %job, i64 24)
  %task = call ptr @pointer(ptr %job, i64 32)
  %api = call ptr @pointer(ptr %job, i64 40)
  %future = call ptr @pointer(ptr %job, i64 48)
  %buffers = getelementptr %Job, ptr %job, i64 0, i32 7
  %parameters = call ptr @pointer(ptr %buffers, i64 {8 * abi.MAX_BUFFERS})
  br label %next
next:
  %finished = phi i64 [0, %start], [%finished1, %run]
  %number = atomicrmw add ptr %job, i64 1 monotonic
  %more = icmp slt i64 %number, %tasks
  br i1 %more, label %run, label %report
run:
  call void %task(i64 %number, ptr %buffers, ptr %parameters)
  %finished1 = add i64 %finished, 1
  br label %next
report:
  %left_at = getelementptr %Job, ptr %job, i64 0, i32 1
  %left = atomicrmw sub ptr %left_at, i64 %finished acq_rel
  call void @leave(ptr %job)
  %all = icmp eq i64 %left, %finished
  %any = icmp ne i64 %finished, 0
  %last = and i1 %all, %any
  br i1 %last, label %finish, label %done
finish:
  call ptr @api(ptr %api, i64 {Api.future_set.offset}, ptr %arguments, i64 24, ptr %future, ptr null, ptr null)
  br label %done
done:
  ret void
}}

; Whether XLA only asks which version of its FFI the target needs. That is answered here.
define internal i1 @answer_version(ptr %frame) {{
start:
  %extension = call ptr @pointer(ptr %frame, i64 {Frame.extension.offset})
  %is_extended = icmp ne ptr %extension, null
  br i1 %is_extended, label %which, label %no
which:
  %kind_at = getelementptr i8, ptr %extension, i64 {abi.Extension.type.offset}
  %kind = load i32, ptr %kind_at
  %asks = icmp eq i32 %kind, {abi.METADATA}
  br i1 %asks, label %version, label %no
version:
  %metadata = call ptr @pointer(ptr %extension, i64 {abi.Extension.metadata.offset})
  %version_at = getelementptr i8, ptr %metadata, i64 {abi.Metadata.version.offset}
  store {{ i64, ptr, i32, i32, i32 }} {{ i64 24, ptr null, i32 {major}, i32 {minor}, i32 0 }}, ptr %version_at
  ret i1 true
no:
  ret i1 false
}}

define ptr @execute(ptr %frame) {{
start:
  %arguments = alloca [6 x ptr]
  %buffers = alloca [{abi.MAX_BUFFERS} x ptr]
  %threads_at = alloca i64
  %is_answered = call i1 @answer_version(ptr %frame)
  br i1 %is_answered, label %done, label %state
state:
  %api = call ptr @pointer(ptr %frame, i64 {Frame.api.offset})
  %context = call ptr @pointer(ptr %frame, i64 {Frame.context.offset})
  %state_type = inttoptr i64 {state_type} to ptr
  ; The stage in which the state was set, INSTANTIATE, is 0.
  %no_state = call ptr @api(
    ptr %api, i64 {Api.state_get.offset}, ptr %arguments, i64 {ctypes.sizeof(abi.State)},
    ptr %context, ptr null, ptr %state_type)
  %has_state = icmp eq ptr %no_state, null
  br i1 %has_state, label %check, label %failed
failed:
  ret ptr %no_state
check:
  %op = call ptr @pointer(ptr %arguments, i64 {abi.State.state.offset})
  %kernel = call ptr @pointer(ptr %op, i64 {OpState.kernel.offset})
  %task = call ptr @pointer(ptr %kernel, i64 {KernelState.task.offset})
  %tasks = call i64 @number(ptr %kernel, i64 {KernelState.tasks.offset})
  %parameters = call ptr @pointer(ptr %kernel, i64 {KernelState.parameters.offset})
  %operands = call i64 @number(ptr %kernel, i64 {KernelState.operands.offset})
  %results = call i64 @number(ptr %kernel, i64 {KernelState.results.offset})
  %shapes = call ptr @pointer(ptr %kernel, i64 {KernelState.shapes.offset})
  %operand_list = getelementptr i8, ptr %frame, i64 {Frame.operands.offset}
  %result_list = getelementptr i8, ptr %frame, i64 {Frame.results.offset}
  %result_data = getelementptr ptr, ptr %buffers, i64 %operands
  %result_shapes = call ptr @unpack(ptr %operand_list, i64 %operands, i64 1, ptr %shapes, ptr %buffers)
  %rest = call ptr @unpack(ptr %result_list, i64 %results, i64 0, ptr %result_shapes, ptr %result_data)
  %differs = icmp eq ptr %rest, null
  br i1 %differs, label %refuse, label %pages
refuse:
  %code = inttoptr i64 {abi.INVALID_ARGUMENT} to ptr
  %refusal = call ptr @api(
    ptr %api, i64 {Api.error_create.offset}, ptr %arguments, i64 28, ptr @message, ptr %code, ptr null)
  ret ptr %refusal
pages:
  %pages_wanted = call i64 @number(ptr %op, i64 {OpState.pages.offset})
  %wants_pages = icmp ne i64 %pages_wanted, 0
  br i1 %wants_pages, label %which_run, label %one_task
which_run:
  %no_run = call ptr @api(ptr %api, i64 {Api.run_id.offset}, ptr %arguments, i64 32, ptr %context, ptr null, ptr null)
  %run = call i64 @number(ptr %arguments, i64 24)
  call i1 @succeeded(ptr %api, ptr %no_run)
  %no_device = call ptr @api(
    ptr %api, i64 {Api.device.offset}, ptr %arguments, i64 28, ptr %context, ptr null, ptr null)
  %device = call i64 @number(ptr %arguments, i64 24)
  call i1 @succeeded(ptr %api, ptr %no_device)
  call void @note_pages(i64 %run, i64 %device, ptr %op, ptr %buffers)
  br label %one_task
one_task:
  %several = icmp sgt i64 %tasks, 1
  br i1 %several, label %count, label %alone
count:
  %no_pool = call ptr @api(
    ptr %api, i64 {Api.thread_count.offset}, ptr %arguments, i64 32, ptr %context, ptr %threads_at, ptr null)
  %has_pool = call i1 @succeeded(ptr %api, ptr %no_pool)
  br i1 %has_pool, label %counted, label %alone
counted:
  %threads = load i64, ptr %threads_at
  %has_helpers = icmp sgt i64 %threads, 1
  br i1 %has_helpers, label %allocate, label %alone
allocate:
  %job = call ptr @malloc(i64 {64 + 8 * abi.MAX_BUFFERS})
  %has_job = icmp ne ptr %job, null
  br i1 %has_job, label %promise, label %alone
promise:
  %no_future = call ptr @api(
    ptr %api, i64 {Api.future_create.offset}, ptr %arguments, i64 24, ptr null, ptr null, ptr null)
  %has_future = call i1 @succeeded(ptr %api, ptr %no_future)
  br i1 %has_future, label %share, label %give_up
give_up:
  call void @free(ptr %job)
  br label %alone
share:
  %future = call ptr @pointer(ptr %arguments, i64 16)
  %future_at = getelementptr i8, ptr %frame, i64 {Frame.future.offset}
  store ptr %future, ptr %future_at
  %fewer = icmp slt i64 %tasks, %threads
  %workers = select i1 %fewer, i64 %tasks, i64 %threads
  %data = load [{abi.MAX_BUFFERS} x ptr], ptr %buffers
  %job1 = insertvalue %Job zeroinitializer, i64 %tasks, 1
  %job2 = insertvalue %Job %job1, i64 %workers, 2
  %job3 = insertvalue %Job %job2, i64 %tasks, 3
  %job4 = insertvalue %Job %job3, ptr %task, 4
  %job5 = insertvalue %Job %job4, ptr %api, 5
  %job6 = insertvalue %Job %job5, ptr %future, 6
  %job7 = insertvalue %Job %job6, [{abi.MAX_BUFFERS} x ptr] %data, 7
  %job8 = insertvalue %Job %job7, ptr %parameters, 8
  store %Job %job8, ptr %job
  br label %call_helper
call_helper:
  %helper = phi i64 [1, %share], [%helper1, %called]
  %no_helper = call ptr @api(
    ptr %api, i64 {Api.schedule.offset}, ptr %arguments, i64 40, ptr %context, ptr @work, ptr %job)
  %has_helper = call i1 @succeeded(ptr %api, ptr %no_helper)
  br i1 %has_helper, label %called, label %not_called
not_called:
  call void @leave(ptr %job)
  br label %called
called:
  %helper1 = add i64 %helper, 1
  %more_helpers = icmp slt i64 %helper1, %workers
  br i1 %more_helpers, label %call_helper, label %join
join:
  call void @work(ptr %job)
  ret ptr null
alone:
  br label %next
next:
  %number = phi i64 [0, %alone], [%number1, %next]
  call void %task(i64 %number, ptr %buffers, ptr %parameters)
  %number1 = add i64 %number, 1
  %more = icmp slt i64 %number1, %tasks
  br i1 %more, label %next, label %done
done:
  ret ptr null
}}

define ptr @retain(ptr %kernel, i64 %serial, i64 %pages) {{
start:
  %op = call ptr @malloc(i64 {ctypes.sizeof(OpState)})
  %has_memory = icmp ne ptr %op, null
  br i1 %has_memory, label %fill, label %done
fill:
  atomicrmw add ptr %kernel, i64 1 acq_rel
  %op1 = insertvalue {{ ptr, i64, i64 }} poison, ptr %kernel, 0
  %op2 = insertvalue {{ ptr, i64, i64 }} %op1, i64 %serial, 1
  %op3 = insertvalue {{ ptr, i64, i64 }} %op2, i64 %pages, 2
  store {{ ptr, i64, i64 }} %op3, ptr %op
  br label %done
done:
  ret ptr %op
}}

; XLA calls this when an executable lets go of an op, perhaps when Python has already shut down.
define void @release(ptr %op) {{
  %kernel = call ptr @pointer(ptr %op, i64 {OpState.kernel.offset})
  atomicrmw sub ptr %kernel, i64 1 acq_rel
  call void @free(ptr %op)
  ret void
}}
"""
