"""The layers of docs/architecture.md, against the imports."""

import ast
from pathlib import Path

import pytest

from hlopass.passes.manager.options import PLATFORMS

ROOT = Path(__file__).parents[2]
# A layer imports only itself and those before it. What is in none of them, the doors, may import all.
LAYERS = [
    "hlopass._jax_private",
    *(f"hlopass.dialect_utils.{name}" for name in ("ir", "tensor", "conv", "loops", "sharding")),
    "hlopass.dialect_utils",
    "hlopass.passes.manager",
    "hlopass.passes.native",
    *(f"hlopass.passes.conv.{name}" for name in ("problem", "forms", "targets", "rewrite", "search", "partition")),
    "hlopass.passes.windows",
    "hlopass.passes.padding",
    "hlopass.passes.layout",
    "hlopass.passes",
]
SOURCES = {
    ".".join(("hlopass", *path.relative_to(ROOT).with_suffix("").parts)): path
    for top in ("dialect_utils", "passes")
    for path in (ROOT / top).rglob("*.py")
}


def layer(module):
    return next((index for index, name in enumerate(LAYERS) if f"{module}.".startswith(f"{name}.")), len(LAYERS))


def nodes(kind):
    for module, path in SOURCES.items():
        yield from ((module, node) for node in ast.walk(ast.parse(path.read_bytes())) if isinstance(node, kind))


def test_imports_point_downwards():
    imports = [(module, node.module) for module, node in nodes(ast.ImportFrom) if node.module.startswith("hlopass")]
    assert len(imports) > 100
    assert [(module, other) for module, other in imports if layer(other) > layer(module)] == []


@pytest.mark.parametrize("platform", [*PLATFORMS, "gpu"])
def test_only_the_targets_and_the_options_name_a_platform(platform):
    naming = {module for module, node in nodes(ast.Constant) if node.value == platform}
    # Generated code is for the CPU alone.
    assert {module for module in naming if ".targets." not in module and ".native." not in module} == {
        "hlopass.passes.manager.options"
    }
