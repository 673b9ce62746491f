"""The `hlopass-opt` command, which runs passes on a file as `mlir-opt` does. The files, in reading order:

- `driver.py`: reads the input, runs the passes, reports, and writes the output.
- `arguments.py`: the flags and the help.
- `printing.py`: prints the module, and times the passes.
- `expectations.py`: `--verify-diagnostics`.
- `checking.py`: `--check` and `--compile-for`.
- `isolation.py`: the child process that turns a crash of MLIR into an error.
"""

from __future__ import annotations

import sys

from hlopass._support import UnsupportedJaxError, check_jax


def main() -> int:
    """Run the command, and return its exit status."""
    try:
        check_jax()
    except UnsupportedJaxError as error:
        print(f"hlopass-opt: error: {error}", file=sys.stderr)
        return 1
    # This import fails under an unsupported JAX, so it comes after the check.
    from hlopass._opt.driver import run_command

    return run_command(sys.argv[1:], isolate=True)
