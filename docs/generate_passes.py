"""Writes passes.md from the passes' docstrings and options: `python docs/generate_passes.py`."""

from pathlib import Path

from hlopass.passes.lib.manager.pipeline import DEFAULT_PIPELINE
from hlopass.passes.lib.manager.registry import PASSES, Pass
from hlopass.passes.lib.manager.syntax import format_value

PAGE = Path(__file__).with_name("passes.md")
INTRODUCTION = """\
# Passes

<!-- Generated from the docstrings by `python docs/generate_passes.py`. -->

The default pipeline runs the numbered passes in order. Name a pass as a flag of [`hlopass-opt`](command-line.md),
`--some-pass="some-option=3"`, or in the [`passes` option](api.md#options), `"some-pass{some-option=3}"`.

| | Pass | Job |
|---|---|---|"""


def reference() -> str:
    others = sorted(name for name in PASSES if name not in DEFAULT_PIPELINE and not PASSES[name].is_plugin)
    passes = [PASSES[name] for name in (*DEFAULT_PIPELINE, *others)]
    rows = [
        f"| {number if number <= len(DEFAULT_PIPELINE) else ''} | [`{one.name}`](#{one.name}) | {one.summary} |"
        for number, one in enumerate(passes, start=1)
    ]
    return "\n".join([INTRODUCTION, *rows, *map(_section, passes)]) + "\n"


def _section(one: Pass) -> str:
    lines = ["", f"## `{one.name}`", "", one.documentation]
    if one.defaults:
        lines += ["", "| Option | Default |", "|---|---|"]
        lines += [f"| `{name.replace('_', '-')}` | `{format_value(value)}` |" for name, value in one.defaults.items()]
    return "\n".join(lines)


if __name__ == "__main__":
    PAGE.write_text(reference(), encoding="utf-8")
