"""The `hlopass-opt` command."""

from __future__ import annotations

import sys

from hlopass._support import UnsupportedJaxError, check_jax


def main() -> int:
    try:
        check_jax()
    except UnsupportedJaxError as error:
        print(f"hlopass-opt: error: {error}", file=sys.stderr)
        return 1
    from hlopass._opt.driver import run_command

    return run_command(sys.argv[1:], isolate=True)
