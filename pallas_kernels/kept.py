"""Files beside JAX's compiled programs. Each is a line with a SHA-256 of its name and its contents, and then those.

One that is damaged, or cannot be written, only costs time.
"""

import contextlib
import hashlib
import os
import tempfile
from pathlib import Path

import jax


def path_of(folder: str, name: str) -> Path | None:
    """None if JAX keeps no programs on this machine."""
    cache = jax.config.jax_compilation_cache_dir
    return (
        Path(cache, folder, name) if cache and "://" not in cache and jax.config.jax_enable_compilation_cache else None
    )


def _checksum(path: Path, contents: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + contents).hexdigest().encode()


def read(path: Path | None) -> bytes | None:
    if path:
        with contextlib.suppress(OSError):
            checksum, _, contents = path.read_bytes().partition(b"\n")
            return contents if checksum == _checksum(path, contents) else None
    return None


def write(path: Path | None, contents: bytes) -> None:
    if path:
        with contextlib.suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.NamedTemporaryFile(dir=path.parent, delete_on_close=False) as file:
                file.write(_checksum(path, contents) + b"\n" + contents)
                file.close()
                os.replace(file.name, path)
