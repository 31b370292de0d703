"""Operations, lowered for CUDA and kept on disk beside JAX's compiled programs.

JAX finds a compiled program by its lowered form, so without this every start would lower every kernel again. A file is
a SHA-256 of the rest, a line that describes the results, and the module. One that cannot be used is made anew.
"""

import ast
import contextlib
import contextvars
import dataclasses
import hashlib
import os
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import jaxlib
from jax.export import Exported
from jax.extend import backend

FORMAT = "kernels-v1"
# What else decides how a function is lowered.
_SETTINGS = (
    "jax_enable_x64",
    "jax_default_matmul_precision",
    "jax_use_shardy_partitioner",
    "jax_export_calling_convention_version",
)
# Read on import: the files may be replaced while the process runs.
_SOURCE = hashlib.sha256(b"".join(map(Path.read_bytes, sorted(Path(__file__).parent.rglob("*.py"))))).hexdigest()

type Lowered = tuple[Exported, Any]  # a function of leaves, and the tree of its results

# Is given each function that no earlier start has lowered.
on_new = contextvars.ContextVar[Callable[[Exported], object]]("on_new", default=lambda _: None)


def _export(function: Callable[..., Any], shapes: list[jax.ShapeDtypeStruct]) -> Lowered:
    trees = []

    def flat(*leaves: jax.Array) -> list[jax.Array]:
        results, tree = jax.tree.flatten(function(*leaves))
        trees.append(tree)
        return results

    return jax.export.export(jax.jit(flat), platforms=["cuda"])(*shapes), trees[0]


def _describe(x: Any) -> Any:
    """Results, as a literal."""
    if isinstance(x, jax.core.ShapedArray):
        return {"shape": x.shape, "dtype": x.dtype.name}
    if dataclasses.is_dataclass(x) or hasattr(x, "_fields"):
        fields = list(x if isinstance(x, tuple) else vars(x).values())
        return {"module": type(x).__module__, "name": type(x).__name__, "fields": _describe(fields)}
    return type(x)(map(_describe, x)) if isinstance(x, list | tuple) else x


def _blanks(x: Any) -> Any:
    """Zeros, in the form that `_describe` was given."""
    if not isinstance(x, dict):
        return type(x)(map(_blanks, x)) if isinstance(x, list | tuple) else x
    if "shape" in x:
        return jnp.zeros(**x)
    kind: Any = getattr(sys.modules[x["module"]], x["name"])
    if not (kind.__module__.startswith(f"{__package__}.") and (dataclasses.is_dataclass(kind) or kind._fields)):
        raise ValueError(f"{kind} is no operation's result")
    return kind(*_blanks(x["fields"]))  # type: ignore[operator]


def _read(path: Path, shapes: list[jax.ShapeDtypeStruct]) -> Lowered:
    checksum, contents = path.read_bytes().split(b"\n", 1)
    if checksum != hashlib.sha256(path.name.encode() + contents).hexdigest().encode():
        raise ValueError(f"{path} is damaged")
    line, module = contents.split(b"\n", 1)
    kept, results = ast.literal_eval(line.decode())
    shell, tree = _export(lambda *_: _blanks(results), shapes)
    return dataclasses.replace(shell, mlir_module_serialized=module, module_kept_var_idx=kept), tree


def _write(path: Path, exported: Exported, tree: Any) -> None:
    line = repr((exported.module_kept_var_idx, _describe(jax.tree.unflatten(tree, exported.out_avals))))
    contents = line.encode() + b"\n" + exported.mlir_module_serialized
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile(dir=path.parent, delete_on_close=False) as file:
        file.write(hashlib.sha256(path.name.encode() + contents).hexdigest().encode() + b"\n" + contents)
        file.close()
        os.replace(file.name, path)


def lowered(function: Callable[..., Any], shapes: list[jax.ShapeDtypeStruct], name: str, identity: Any) -> Lowered:
    """The `repr` of `identity` must tell this function from every other of that name, in any process."""
    folder = jax.config.jax_compilation_cache_dir
    if not folder or "://" in folder or not jax.config.jax_enable_compilation_cache:
        return _export(function, shapes)
    architecture = getattr(backend.get_default_device(), "compute_capability", None)  # where Mosaic looks
    versions = _SOURCE, jax.__version__, jaxlib.__version__, [getattr(jax.config, name) for name in _SETTINGS]
    key = hashlib.sha256(repr((identity, shapes, architecture, versions)).encode()).hexdigest()
    path = Path(folder, FORMAT, f"{name}-{key}")
    with contextlib.suppress(OSError, ValueError):
        return _read(path, shapes)
    result = _export(function, shapes)
    # Each lowering has bytes of its own. Programs are found in the next start only if they hold the file's.
    with contextlib.suppress(OSError, ValueError):
        return _read(path, shapes)
    with contextlib.suppress(OSError):
        _write(path, *result)
    on_new.get()(result[0])
    return result
