"""How a module calls a generated kernel, and how XLA loads and runs it through its FFI. Nothing here knows any op.

A module holds no machine code. Each kernel is a `custom_call` to one FFI target, with a *description* from which the
code can be generated. XLA calls the target in two stages: *instantiate*, once for each such op when it compiles or
loads an executable, and *execute*, on every run. A kernel's work is divided into *tasks*, which run on XLA's threads.

The files, in reading order:

- `description.py` defines the description and builds the `custom_call`. `stored_names.py` keeps its format stable.
- `loading.py` registers the target, and compiles and caches each kernel at the instantiate stage.
- `abi.py` has the C structs that XLA, Python and the native code share.
- `handover.py` is the native code of the instantiate stage, which calls into `loading.py`.
- `dispatch.py` is the native code of the execute stage, which runs without Python.
- `pages.py` is the native code that asks Linux for huge pages at the execute stage.
"""
