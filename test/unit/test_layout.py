"""The layers of docs/architecture.md, against the imports."""

import ast
import graphlib
from pathlib import Path

import pytest

from hlopass.passes.lib.manager.options import PLATFORMS

ROOT = Path(__file__).parents[2]
# A layer imports only itself and those before it. What is in none of them, the doors, may import all.
LAYERS = [
    "hlopass._jax_private",
    *(
        f"hlopass.dialect_utils.{name}"
        for name in ("ir", "tensor", "conv", "loops", "indexing", "sharding", "windows", "halo")
    ),
    "hlopass.dialect_utils",
    "hlopass.passes.lib.manager",
    "hlopass.passes.lib.sharding_rules",
    *(f"hlopass.passes.lib.conv.{name}" for name in ("problem", "forms", "weights", "target", "rewrite", "search")),
    "hlopass.passes.lib.cpu",
    "hlopass.passes.lib.targets",
    "hlopass.passes.lib",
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


def test_no_modules_import_each_other():
    """What is imported only for annotations, under `if TYPE_CHECKING`, does not count."""
    imported = {module: set() for module in SOURCES}
    for module, path in SOURCES.items():
        for node in (
            node for top in ast.parse(path.read_bytes()).body if not isinstance(top, ast.If) for node in ast.walk(top)
        ):
            if isinstance(node, ast.ImportFrom):
                imported[module] |= {node.module, *(f"{node.module}.{name.name}" for name in node.names)}
    assert set(graphlib.TopologicalSorter(imported).static_order()) > set(SOURCES)


@pytest.mark.parametrize("platform", [*PLATFORMS, "gpu"])
def test_only_the_targets_and_the_options_name_a_platform(platform):
    naming = {module for module, node in nodes(ast.Constant) if node.value == platform}
    # Generated code is for the CPU alone.
    assert {module for module in naming if ".targets." not in module and ".cpu.runtime." not in module} == {
        "hlopass.passes.lib.manager.options"
    }
