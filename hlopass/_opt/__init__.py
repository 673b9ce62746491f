"""The `hlopass-opt` command."""

from __future__ import annotations

import sys


def main() -> int:
    from hlopass._opt.driver import run_command

    return run_command(sys.argv[1:])
