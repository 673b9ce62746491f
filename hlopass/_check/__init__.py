"""Compile and run a program with and without the passes, and compare both with a reference.

`hlopass.check` and `hlopass-opt --check` come here, and so does `explain` for a sharded program. The two *sides* of a
comparison are *stock* (the module as JAX lowers it) and the rewritten module. The files, in reading order:

- `api.py`: `hlopass.check`, which turns a function and its arguments into two modules and their inputs.
- `comparison.py`: runs both sides and the reference. `compile_only.py` does the same for a device that is absent.
- `results.py`: what they return, and the report that it prints.
- `execute.py`: compiles and runs a module without a JAX function around it.
- `child.py`, `trial_compile.py`, `devices.py`: compile in a child process, to survive a crash or to use a GPU compiler.
- `unshard.py`, `widen.py`, `reference.py`: derive the modules that serve as references.
- `accuracy.py`: decides whether an output is right, rounding noise or wrong.
- `labels.py`: traces an instruction of the compiled program back to the op that it came from.
- `hlo_graph.py`, `hlo_stats.py`: read the compiled program, and count its collectives and kernels.
- `profile.py`: where the time goes. `traffic.py`: what a device receives.
- `large_arrays.py`, `whole_fields.py`: whether a device holds an array that should be sharded, and why.
"""
