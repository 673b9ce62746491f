"""The native code of the instantiate stage, by which XLA has Python load a kernel.

That is the stage of XLA's FFI that prepares a custom call, before the execute stage (`dispatch.py`) runs it.

XLA could call a Python callback directly, but for Ctrl-C. Python raises `KeyboardInterrupt` in its main thread, between
any two instructions, and a callback that ends in an exception returns garbage to XLA. So this code hands the callback
over to a thread that it starts for the purpose. Ctrl-C then takes effect when XLA has finished compiling, as it does in
stock JAX. `loading.py` compiles this text together with that of `dispatch.py`.
"""

from __future__ import annotations

import ctypes


def handover_text(callback: int) -> str:
    """Return the LLVM IR of `@instantiate`, which XLA calls with a call frame. It uses functions of `dispatch.py`.

    `callback` is the address of a function that takes the frame, and returns an error of XLA's or null.
    `@instantiate` runs it on a new thread, releases the GIL while it waits, and returns the callback's result. If no
    thread can be started, it runs the callback on the calling thread. If XLA only asks which version of the FFI is
    needed, `@answer_version` replies, and the callback does not run.

    The calling thread may or may not hold the GIL. So it first makes sure that it does, and only then releases it.
    """

    def python_api(name: str) -> str:
        """Return a constant pointer to a function of Python's C API."""
        address = ctypes.cast(getattr(ctypes.pythonapi, name), ctypes.c_void_p).value
        return f"inttoptr (i64 {address} to ptr)"

    return f"""
declare i32 @pthread_create(ptr, ptr, ptr, ptr)
declare i32 @pthread_join(i64, ptr)

define ptr @instantiate(ptr %frame) {{
start:
  %thread_at = alloca i64
  %error_at = alloca ptr
  %callback = inttoptr i64 {callback} to ptr
  %is_answered = call i1 @answer_version(ptr %frame)
  br i1 %is_answered, label %answered, label %hand_over
answered:
  ret ptr null
hand_over:
  %failure = call i32 @pthread_create(ptr %thread_at, ptr null, ptr %callback, ptr %frame)
  %has_thread = icmp eq i32 %failure, 0
  br i1 %has_thread, label %wait, label %here
here:
  %error_here = call ptr %callback(ptr %frame)
  ret ptr %error_here
wait:
  ; This thread may hold the GIL, which the other one needs.
  %gil = call i32 {python_api("PyGILState_Ensure")}()
  %state = call ptr {python_api("PyEval_SaveThread")}()
  %thread = load i64, ptr %thread_at
  call i32 @pthread_join(i64 %thread, ptr %error_at)
  call void {python_api("PyEval_RestoreThread")}(ptr %state)
  call void {python_api("PyGILState_Release")}(i32 %gil)
  %error = load ptr, ptr %error_at
  ret ptr %error
}}
"""
