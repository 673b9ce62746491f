"""Runs lit on each file of test/lit."""

from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1] / "lit"


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted(str(path.relative_to(ROOT)) for path in ROOT.rglob("*.mlir")))
def test_lit(name, command):
    result = command("lit", "--verbose", ROOT / name)
    if result.status != 0 or "PASS: " not in result.text:
        pytest.fail(result.text + result.errors, pytrace=False)
