"""The native code by which XLA has Python load a kernel.

Python raises `KeyboardInterrupt` in its main thread, between any two instructions, and a callback that it leaves
returns garbage to XLA. So the callback runs on a thread that is started for it, and Ctrl-C takes effect when XLA has
finished compiling, as it does in stock JAX.
"""

from __future__ import annotations

import ctypes


def handover_text(callback: int) -> str:
    """`callback` is the address of a function from XLA's call frame to its error. It calls helpers of `dispatch.py`."""

    def python(name: str) -> str:
        return f"inttoptr (i64 {ctypes.cast(getattr(ctypes.pythonapi, name), ctypes.c_void_p).value} to ptr)"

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
  %gil = call i32 {python("PyGILState_Ensure")}()
  %state = call ptr {python("PyEval_SaveThread")}()
  %thread = load i64, ptr %thread_at
  call i32 @pthread_join(i64 %thread, ptr %error_at)
  call void {python("PyEval_RestoreThread")}(ptr %state)
  call void {python("PyGILState_Release")}(i32 %gil)
  %error = load ptr, ptr %error_at
  ret ptr %error
}}
"""
