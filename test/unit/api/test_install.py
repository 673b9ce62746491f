"""The package works as users install it: from a wheel or a git URL, into an environment that has only JAX."""

import ast
import importlib.metadata
import shutil
import sys
import sysconfig
import tomllib
import venv
from pathlib import Path

import pytest
from packaging.requirements import Requirement

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[3]
# The folders of the repository, and the packages that they are installed as.
SOURCES = {"hlopass": "hlopass", "passes": "hlopass.passes", "dialect_utils": "hlopass.dialect_utils"}
# The script that the new environment runs. It also saves a module for `hlopass-opt`.
JOB = """
import importlib.resources, sys
import jax, numpy as np, hlopass

assert hlopass.__file__.startswith(sys.prefix)
assert importlib.resources.files("hlopass").joinpath("py.typed").is_file()
numbers = ("NCWXYZ", "OIWXYZ", "NCWXYZ")
layer = jax.jit(lambda x, k: jax.lax.conv_general_dilated(x, k, (1,) * 4, "VALID", dimension_numbers=numbers))
x, k = np.ones((2, 4, 8, 8, 8, 8), "float32"), np.ones((4, 4, 3, 3, 3, 3), "float32")
open("layer.mlir", "w").write(layer.lower(x, k).as_text())
hlopass.enable(strict=True)
assert layer.lower(x, k).as_text() != open("layer.mlir").read()
print(np.unique(layer(x, k)))
"""


def test_every_folder_is_listed_as_a_package():
    folders = {
        ".".join([package, *path.parent.relative_to(ROOT / source).parts])
        for source, package in SOURCES.items()
        for path in (ROOT / source).rglob("*.py")
    }
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    assert sorted(listed) == sorted(folders)


def imported_packages(folders):
    """Return the top-level names that the Python files in `folders` import, except the standard library's and ours."""
    names, ours = set(), {"hlopass", "benchmarks"}
    for path in (path for folder in folders for path in (ROOT / folder).rglob("*.py")):
        ours |= {path.stem, path.parent.name}
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                names |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom) and not node.level:
                names.add(node.module)
    return {name.partition(".")[0] for name in names} - sys.stdlib_module_names - ours


@pytest.mark.parametrize(
    ("folders", "extras"),
    [
        (SOURCES, []),
        (["examples"], ["examples"]),
        (["benchmarks"], ["examples", "benchmarks", "solvers", "rivals"]),
        (["test"], ["examples", "test"]),
    ],
)
def test_every_imported_package_is_declared(folders, extras):
    # What another package happens to install does not count: JAX 0.10 brings SciPy with it, and JAX 0.12 does not.
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    listed = project["dependencies"] + [line for extra in extras for line in project["optional-dependencies"][extra]]
    declared = {Requirement(line).name.replace("-", "_") for line in listed}
    # JAX and jaxlib are released together.
    assert imported_packages(folders) - declared <= {"jaxlib"}


def link_distribution(name, site):
    """Link an installed distribution, and those that it requires, into the folder `site`, so that nothing is
    downloaded.
    """
    distribution = importlib.metadata.distribution(name)
    for top in {file.parts[0] for file in distribution.files} - {"..", "__pycache__"}:
        if not (site / top).exists():
            (site / top).symlink_to(distribution.locate_file(top))
    for requirement in map(Requirement, distribution.requires or []):
        if requirement.marker is None or requirement.marker.evaluate({"extra": ""}):
            link_distribution(requirement.name, site)


@pytest.mark.parametrize("way", ["wheel", "git"])
def test_an_install_runs_the_main_job_from_another_directory(way, command, tmp_path):
    def succeed(*words):
        result = command(*words)
        assert result.status == 0, result.text + result.errors
        return result.text

    source = tmp_path / "source"
    for name in SOURCES:
        shutil.copytree(ROOT / name, source / name, symlinks=True, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ["pyproject.toml", "README.md", "LICENSE"]:
        shutil.copy(ROOT / name, source)
    environment = tmp_path / "environment"
    venv.create(environment, symlinks=True)
    site = Path(sysconfig.get_path("purelib", "venv", {"base": environment}))
    for dependency in tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]:
        link_distribution(Requirement(dependency).name, site)

    pip = [sys.executable, "-m", "pip", "--disable-pip-version-check"]
    offline = ["--no-index", "--no-build-isolation"]
    if way == "wheel":
        succeed(*pip, "wheel", *offline, "--no-deps", source)
        [target] = tmp_path.glob("hlopass-*.whl")
    else:
        link_distribution("setuptools", site)
        git = ["git", "-C", source, "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
        for words in [["init"], ["add", "."], ["commit", "--no-gpg-sign", "--message=All"]]:
            succeed(*git, *words)
        target = f"git+{source.as_uri()}"
    succeed(*pip, "--python", environment / "bin" / "python", "install", *offline, target)

    def files(package):
        return {path.name for path in package.rglob("*.*") if "__pycache__" not in path.parts}

    assert files(site / "hlopass") == set().union(*(files(source / name) for name in SOURCES))
    assert not (site / "passes").exists()
    shutil.rmtree(source)
    assert succeed(environment / "bin" / "python", "-c", JOB) == "[324.]\n"
    rewritten = succeed(environment / "bin" / "hlopass-opt", "layer.mlir", "--hlopass-pipeline=platform=cuda")
    assert "@main" in rewritten
    assert "2, 3]->" not in rewritten
