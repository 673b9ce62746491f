"""Write passes.md from the docstrings and options of the built-in passes: `python docs/generate_passes.py`.

Run this after changing either. `test/unit/api/test_docs.py` fails while the page is out of date.
"""

from pathlib import Path

from hlopass.passes.lib.manager.pipeline import DEFAULT_PIPELINE
from hlopass.passes.lib.manager.registry import PASSES, RegisteredPass
from hlopass.passes.lib.manager.syntax import format_value

PAGE = Path(__file__).with_name("passes.md")
INTRODUCTION = """\
# Passes

<!-- Generated from the docstrings by `python docs/generate_passes.py`. -->

The default pipeline runs the numbered passes in order. Name a pass as a flag of [`hlopass-opt`](command-line.md),
`--some-pass="some-option=3"`, or in the [`passes` option](api.md#options), `"some-pass{some-option=3}"`.

| | Pass | Job |
|---|---|---|"""


def render_page() -> str:
    """Return the page: a table of the built-in passes, those of the default pipeline first, and a section for each."""
    other_names = sorted(name for name in PASSES if name not in DEFAULT_PIPELINE and not PASSES[name].is_plugin)
    passes = [PASSES[name] for name in (*DEFAULT_PIPELINE, *other_names)]
    rows = []
    for position, registered in enumerate(passes, start=1):
        label = position if registered.name in DEFAULT_PIPELINE else ""
        rows.append(f"| {label} | [`{registered.name}`](#{registered.name}) | {registered.summary} |")
    return "\n".join([INTRODUCTION, *rows, *map(_render_section, passes)]) + "\n"


def _render_section(registered: RegisteredPass) -> str:
    """Return one pass's section: its docstring, and a table of its options with their defaults."""
    lines = ["", f"## `{registered.name}`", "", registered.documentation]
    if registered.defaults:
        lines += ["", "| Option | Default |", "|---|---|"]
        for name, default in registered.defaults.items():
            lines.append(f"| `{name.replace('_', '-')}` | `{format_value(default)}` |")
    return "\n".join(lines)


if __name__ == "__main__":
    PAGE.write_text(render_page(), encoding="utf-8")
