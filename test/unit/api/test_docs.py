"""The tutorial runs, and the references are current."""

import re
import runpy
from pathlib import Path

import pytest

import hlopass
from hlopass._opt.arguments import _SWITCHES, _VALUES
from hlopass._settings import TEXT_TYPES

DOCS = Path(__file__).parents[3] / "docs"


@pytest.mark.slow
def test_the_tutorial(command, tmp_path):
    printed = ""
    for language, code in re.findall(r"```(\w+)\n(.*?)```", (DOCS / "writing-a-pass.md").read_text(), re.DOTALL):
        if language == "sh":
            result = command("bash", "-e", "-c", code)
            printed += result.text + result.errors
            assert result.status == 0, printed
        elif language != "toml":
            (tmp_path / code.split()[1]).write_text(code)
    assert "PASS: my-passes :: merge_transposes.mlir" in printed
    assert "remark: transpose-merge-pairs: one transpose by [0, 1]" in printed
    assert "folded into the kernel" in printed
    assert re.search(r"use_it\.py:11 .* one transpose by \[1, 2, 0\]", printed)


def test_the_pass_reference_is_current():
    generator = runpy.run_path(str(DOCS / "generate_passes.py"))
    assert generator["PAGE"].read_text(encoding="utf-8") == generator["reference"](), "run docs/generate_passes.py"


def test_every_flag_option_and_public_name_is_documented():
    flags, api = (DOCS / "command-line.md").read_text(), (DOCS / "api.md").read_text()
    assert [name for name in [*_SWITCHES, *_VALUES] if f"`--{name}" not in flags] == []
    assert [name for name in [*TEXT_TYPES, *hlopass.__all__] if f"`{name}" not in api] == []
