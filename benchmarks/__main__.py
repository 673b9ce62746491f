"""The entry point of the benchmarks: `python -m benchmarks` lists the commands, each with its summary.

A command is a module that can be run with `python -m`. They are found by reading the files, since importing them would
need the optional packages of each.
"""

from __future__ import annotations

import ast
from pathlib import Path

_ROOT = Path(__file__).parent


def commands() -> dict[str, str]:
    """Map the name of each runnable module to the first line of its docstring."""
    found = {}
    for path in sorted(_ROOT.glob("*/**/*.py")):
        tree = ast.parse(path.read_bytes())
        if any(isinstance(node, ast.If) and ast.unparse(node.test) == "__name__ == '__main__'" for node in tree.body):
            parts = path.relative_to(_ROOT.parent).with_suffix("").parts
            name = ".".join(parts).removesuffix(".__main__")
            found[name] = (ast.get_docstring(tree) or "").partition("\n")[0]
    return found


def main() -> None:
    """Print the commands."""
    print("docs/benchmarks.md has the figures and the method of each command.\n")
    for name, summary in commands().items():
        print(f"python -m {name}\n    {summary}")


if __name__ == "__main__":
    main()
