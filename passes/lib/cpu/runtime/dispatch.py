"""The native code of the execute stage, which all kernels share. It checks a call's buffers, and runs its tasks.

The code is LLVM IR text, which `loading.py` compiles once, together with that of `handover.py` and `pages.py`. It never
calls Python. Each function below returns one piece of the text, and explains it.

XLA's FFI calls a kernel in two *stages*: *instantiate*, which makes the op's `OpState`, and *execute*, for each run.
`abi.py` defines that struct, the `KernelState` that it points to, and the structs of XLA.

A kernel's tasks are distributed over XLA's thread pool, and no thread waits. The calling thread and its *helpers* each
take the next task until none is left, and whoever finishes the last one sets the future that XLA holds. A task writes
its own part of the result, so the number of threads changes no value.
"""

from __future__ import annotations

import ctypes

from hlopass.passes.lib.cpu.runtime import abi
from hlopass.passes.lib.cpu.runtime.abi import Api, Buffer, Buffers, Frame, KernelState, OpState


def dispatcher_text(state_type: int) -> str:
    """Return the LLVM IR of `@execute`, `@retain` and `@release`, and of the functions that they call.

    `state_type` is the address of the integer that will hold XLA's id for the type `OpState`.
    """
    pieces = [
        _declarations_text(),
        _api_helpers_text(),
        _unpack_text(),
        _worker_text(),
        _answer_version_text(),
        _execute_text(state_type),
        _reference_counting_text(),
    ]
    return "".join(pieces)


def _declarations_text() -> str:
    """Return the C functions, the error message and the type `%Job` that the other pieces use.

    A *job* is the state that the threads of one call share. It is on the heap, since the helpers may outlive the call
    of `@execute`. Its fields are, by index and byte offset:

        0    0  the index of the next task to take
        1    8  how many tasks have not yet been reported as finished
        2   16  how many threads still use the job
        3   24  the number of tasks
        4   32  the kernel's task function
        5   40  XLA's `Api`
        6   48  the future to set at the end
        7   56  the addresses of the operands and then the results
        8       the kernel's parameters, right after that array

    So a job takes 64 bytes, plus 8 for each of the `MAX_BUFFERS` addresses.
    """
    message = "hlopass: a kernel was called with other shapes or types than it was generated for"
    return f"""
declare ptr @malloc(i64)
declare void @free(ptr)
declare i32 @memcmp(ptr, ptr, i64)
@message = constant [{len(message) + 1} x i8] c"{message}\\00"

; next task, tasks not yet finished, threads that still use this, tasks, function, API, future, buffers, parameters
%Job = type {{ i64, i64, i64, i64, ptr, ptr, ptr, [{abi.MAX_BUFFERS} x ptr], ptr }}
"""


def _api_helpers_text() -> str:
    """Return the functions that read structs and call XLA.

    - `@pointer` and `@number` load a pointer or an i64 from a byte offset in a struct.
    - `@api` calls the function at an offset in XLA's `Api`, and returns its error or null. Each of those functions
      takes one struct: a header of 16 bytes, and then up to four words. `%a`, `%b` and `%c` go to the offsets 16, 24
      and 32. `%size` is the size that the struct states, which is where its last field ends: 24 for one pointer, or 28
      for a pointer and an i32. The caller reads any output from the struct in `%out`.
    - `@succeeded` tests such an error and frees it, for the calls whose failure is harmless.
    """
    return f"""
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
"""


def _unpack_text() -> str:
    """Return `@unpack`, which checks XLA's list of operands or results, and collects their addresses.

    The kernel's code has its shapes built in, so other buffers would make it read or write out of bounds. `%shapes`
    points into `KernelState.shapes`. For an f32 buffer of shape (2, 3), that table holds 11, 2, 2, 3: the data type,
    the rank and the dimensions. A null `%shapes` gives null, so two calls can be chained and checked once.

    The comparison of `%surplus` is unsigned, so it also refuses a list with too few buffers.
    """
    return f"""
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
"""


def _worker_text() -> str:
    """Return `@work`, which each thread of a job runs, and `@leave`, by which the last thread frees the job.

    A thread takes tasks from an atomic counter until none is left, and then subtracts all that it has finished from
    the job's count at once. The thread that brings the count to zero sets the future. A helper that starts late and
    finishes nothing also sees zero, but must not set the future again.
    """
    return f"""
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
"""


def _answer_version_text() -> str:
    """Return `@answer_version`, which both stages call first, since XLA may only be asking for their metadata.

    Its one store fills in `Metadata.version`, a struct of 24 bytes, and sets the `traits` after it to 0.
    """
    # XLA refuses a target that names a version which is too old for it, so this names the installed one.
    major, minor = abi.installed_version()
    return f"""
; Whether XLA only asks which version of its FFI the target needs. That is answered here.
define internal i1 @answer_version(ptr %frame) {{
start:
  %extension = call ptr @pointer(ptr %frame, i64 {Frame.extension.offset})
  %is_extended = icmp ne ptr %extension, null
  br i1 %is_extended, label %which, label %no
which:
  %kind_at = getelementptr i8, ptr %extension, i64 {abi.Extension.type.offset}
  %kind = load i32, ptr %kind_at
  %asks = icmp eq i32 %kind, {abi.EXTENSION_METADATA}
  br i1 %asks, label %version, label %no
version:
  %metadata = call ptr @pointer(ptr %extension, i64 {abi.Extension.metadata.offset})
  %version_at = getelementptr i8, ptr %metadata, i64 {abi.Metadata.version.offset}
  store {{ i64, ptr, i32, i32, i32 }} {{ i64 24, ptr null, i32 {major}, i32 {minor}, i32 0 }}, ptr %version_at
  ret i1 true
no:
  ret i1 false
}}
"""


def _execute_text(state_type: int) -> str:
    """Return `@execute`, which XLA calls with a `Frame` for each run of a kernel. It returns an error or null.

    Its steps, by the label of their first block:

    - `state`: fetch the `OpState` that the instantiate stage has left.
    - `check`: check the buffers, or `refuse` the call. One spare operand is allowed, which `kernel-prepare-calls` adds.
    - `pages`: if the op asks for huge pages, pass its buffers to `@note_pages` of `pages.py`, with the ids of the run
      and the device.
    - `one_task`: decide whether to use several threads. That needs several tasks, a pool of several threads, memory
      for a job, and a future. If any of them is lacking, go to `alone`.
    - `share`: give the future to XLA, and fill in the job, for the pool's threads, but no more than there are tasks.
    - `call_helper`: schedule `@work` for each thread but this one. The others make up for one that cannot be scheduled.
    - `join`: run `@work` on this thread too, and return without waiting for the helpers.
    - `alone`: run all tasks in order on this thread. There is then no future.
    """
    return f"""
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
  %code = inttoptr i64 {abi.ERROR_INVALID_ARGUMENT} to ptr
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
"""


def _reference_counting_text() -> str:
    """Return `@retain` and `@release`, which create and destroy an `OpState`, and count the users of its kernel.

    `loading.py` calls `@retain`, which returns null if there is no memory. It frees only kernels that have no users.
    The count of users is the first field of a `KernelState`, so the atomic ops apply to `%kernel` itself.
    """
    return f"""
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
