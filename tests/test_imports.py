"""Imports run one way: ds4jax → converters → pallas_kernels, and inside ds4jax only down `LAYERS`."""

import ast
import importlib.metadata
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
NOT_SHIPPED = ("benchmarks", "tests")
LAYERS = (
    "cli", "server", "worker", "chat", "api", "tuning", "scheduler", "runtime", "memory", "experts", "models", "text",
    "messages", "options", "checks", "console", "collector", "folders",
)  # fmt: skip
WITHOUT_JAX = ("server", "chat", "text", "messages", "options")


def files_of(name):
    path = ROOT / name.replace(".", "/")
    return sorted(path.rglob("*.py")) if path.is_dir() else list(path.parent.glob(f"{path.name}.py"))


def imports(path):
    """With those inside functions, and those that are only for types."""
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            package = path.relative_to(ROOT).parts[: -node.level] if node.level else ()
            yield from (".".join(filter(None, (*package, node.module, alias.name))) for alias in node.names)


def violations(name, banned):
    prefixes = tuple(f"{other}." for other in banned)
    found = ((path.relative_to(ROOT), module) for path in files_of(name) for module in imports(path))
    return [f"{path} imports {module}" for path, module in found if f"{module}.".startswith(prefixes)]


@pytest.mark.parametrize(
    ("name", "banned"),
    [
        ("pallas_kernels", ("converters", "ds4jax", *NOT_SHIPPED)),
        ("converters", ("ds4jax", *NOT_SHIPPED)),
        ("ds4jax", NOT_SHIPPED),
        ("ds4jax.cli", ("pallas_kernels",)),
        ("ds4jax.text", ("pallas_kernels",)),
        ("ds4jax.worker", ("aiohttp", "http")),
        *((f"ds4jax.{layer}", ("jax", "jaxlib", "flax")) for layer in WITHOUT_JAX),
    ],
)
def test_a_folder_imports_nothing_that_it_should_know_nothing_of(name, banned):
    assert files_of(name) and not violations(name, banned)


def test_every_package_that_is_imported_is_declared():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    own = project["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"]
    declared = {re.match(r"[\w-]+", line)[0] for line in project["project"]["dependencies"]}
    modules = {module.partition(".")[0] for name in own for path in files_of(name) for module in imports(path)}
    makers = importlib.metadata.packages_distributions()
    for module in modules - {*own, *sys.stdlib_module_names}:
        assert declared & {name.lower().replace("_", "-") for name in makers[module]}, module


def test_every_part_of_the_package_has_its_layer():
    parts = {path.relative_to(ROOT).parts[1].removesuffix(".py") for path in files_of("ds4jax")}
    assert parts - {"__init__", "__main__"} <= set(LAYERS)


@pytest.mark.parametrize("layer", LAYERS[1:])
def test_a_layer_imports_none_above_it(layer):
    assert not violations(f"ds4jax.{layer}", [f"ds4jax.{above}" for above in LAYERS[: LAYERS.index(layer)]])


def test_jax_does_not_come_in_by_way_of_another_module():
    paths = [path for layer in (*WITHOUT_JAX, "worker.supervisor") for path in files_of(f"ds4jax.{layer}")]
    modules = [".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__") for path in paths]
    program = f"import sys; sys.modules['jax'] = None; import {', '.join(modules)}"
    result = subprocess.run([sys.executable, "-c", program], cwd=ROOT, capture_output=True, text=True)
    assert not result.returncode, result.stderr
