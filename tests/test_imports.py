"""Imports run one way: ds4jax → converters → pallas_kernels."""

import ast
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
NOT_SHIPPED = {"benchmarks", "tests"}


def imported_packages(path):
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield node.module.partition(".")[0]


@pytest.mark.parametrize(
    ("folder", "banned"),
    [
        ("pallas_kernels", {"converters", "ds4jax", *NOT_SHIPPED}),
        ("converters", {"ds4jax", *NOT_SHIPPED}),
        ("ds4jax", NOT_SHIPPED),
        ("ds4jax/text", {"jax", "jaxlib", "flax", "pallas_kernels"}),
        ("ds4jax/cli", {"pallas_kernels"}),
    ],
)
def test_a_folder_imports_nothing_above_it(folder, banned):
    files = list((ROOT / folder).rglob("*.py"))
    assert files
    assert not {(str(path), package) for path in files for package in imported_packages(path) if package in banned}
