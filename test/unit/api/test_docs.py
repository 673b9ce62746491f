"""Check that the tutorial runs, that the generated pages are current, and that every public name is documented."""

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
    """Save each source block of the page as a file, and run each shell block, in order."""
    printed = ""
    for language, code in re.findall(r"```(\w+)\n(.*?)```", (DOCS / "writing-a-pass.md").read_text(), re.DOTALL):
        if language == "sh":
            result = command("bash", "-e", "-c", code)
            printed += result.text + result.errors
            assert result.status == 0, printed
        elif language != "toml":
            # Each such block starts with a comment that names its file.
            file_name = code.split()[1]
            (tmp_path / file_name).write_text(code)
    assert "PASS: my-passes :: merge_transposes.mlir" in printed
    assert "remark: transpose-merge-pairs: one transpose by [0, 1]" in printed
    assert "folded into the kernel" in printed
    assert re.search(r"use_it\.py:11 .* one transpose by \[1, 2, 0\]", printed)


@pytest.mark.parametrize("script", ["generate_passes.py", "generate_reference.py"])
def test_a_generated_page_is_current(script):
    generator = runpy.run_path(str(DOCS / script))
    assert generator["PAGE"].read_text(encoding="utf-8") == generator["render_page"](), f"run docs/{script}"


def test_the_reference_has_every_public_name_for_passes():
    page = (DOCS / "reference.md").read_text(encoding="utf-8")
    names = ["register_pass", "Run", "PassError", *hlopass.dialect_utils.__all__]
    assert [name for name in names if f"\n## `{name}`\n" not in page] == []


def test_every_flag_option_and_public_name_is_documented():
    flags = (DOCS / "command-line.md").read_text()
    api = (DOCS / "api.md").read_text()
    assert [name for name in [*_SWITCHES, *_VALUES] if f"`--{name}" not in flags] == []
    assert [name for name in [*TEXT_TYPES, *hlopass.__all__] if f"`{name}" not in api] == []


def test_every_link_and_every_path_in_the_docs_exists():
    def anchors(page):
        headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.MULTILINE)
        return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}

    root = DOCS.parent
    broken = []
    for page in [*root.glob("*.md"), *DOCS.glob("*.md")]:
        text = page.read_text("utf-8")
        for file, anchor in re.findall(r"(?<!\w)\[[^\[\]]+\]\(([\w./-]*)#?([\w-]*)\)", text):
            target = page.parent / file if file else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append((page.name, file, anchor))
        paths = re.findall(r"`((?:benchmarks|dialect_utils|docs|examples|hlopass|passes|test)/[\w./-]*)`", text)
        broken += [(page.name, path) for path in paths if not (root / path).exists()]
    assert broken == []
