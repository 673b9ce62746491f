"""The pass manager: it registers passes, turns the text of a pipeline into steps, and runs them on a module.

In reading order:

- `registry.py` has `register_pass` and the table of passes by name.
- `run.py` has `Run`, which a pass receives beside its module, and the remarks that it records there.
- `options.py` has the options that apply to a whole pipeline, such as `fast_math`.
- `syntax.py` parses the text of a pipeline and of each pass's own options.
- `pipeline.py` lists the default passes, and resolves the parsed text into steps.
- `runner.py` runs the steps. The JAX hook and all the other entry points go through it.
"""
