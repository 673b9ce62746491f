"""`python -m hlopass script.py`: run an unchanged script with the passes on."""

from __future__ import annotations

import argparse
import importlib.util
import os
import runpy
import sys

import hlopass


def main() -> None:
    """Enable hlopass, and run the script or module of the command line as Python itself would."""
    parser = argparse.ArgumentParser(
        prog="python -m hlopass",
        usage="%(prog)s [-m] SCRIPT [ARGUMENT ...]",
        description="Run an unchanged Python script with hlopass enabled.",
        epilog="Options come from the environment: HLOPASS_OPTIONS='strict memory_limit=1GiB'.",
    )
    parser.add_argument("-m", action="store_true", help="SCRIPT names a module, as with python -m")
    parser.add_argument("command", nargs=argparse.REMAINDER, metavar="SCRIPT", help="the script and its arguments")
    arguments = parser.parse_args()
    if not arguments.command:
        parser.error("name a script to run")
    script = arguments.command[0]
    # Look up only the top-level package: `find_spec("a.b")` would import `a`, before hlopass is enabled.
    if arguments.m and importlib.util.find_spec(script.partition(".")[0]) is None:
        parser.exit(1, f"{parser.prog}: error: no module is named '{script}'\n")
    if not arguments.m and not os.path.exists(script):
        parser.exit(1, f"{parser.prog}: error: cannot open '{script}': no such file\n")
    try:
        hlopass.enable()
    except (RuntimeError, ValueError) as error:
        parser.exit(1, f"{parser.prog}: error: {error}\n")

    sys.argv = arguments.command
    if arguments.m:
        runpy.run_module(script, run_name="__main__", alter_sys=True)
    else:
        # Python puts a script's folder first on the path, so that the script can import its neighbours.
        if not sys.flags.safe_path:
            sys.path[0] = os.path.dirname(os.path.realpath(script))
        runpy.run_path(script, run_name="__main__")


if __name__ == "__main__":
    main()
