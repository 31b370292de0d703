"""The user's folders, by the XDG Base Directory Specification."""

import contextlib
import os
import stat
from pathlib import Path


def _folder(variable: str, in_home: str) -> Path:
    given = os.environ.get(variable, "")
    base = given if os.path.isabs(given) else os.path.expanduser(f"~/{in_home}")
    if not os.path.isabs(base):
        raise FileNotFoundError(f"there is no home folder, and {variable} names no absolute path")
    return Path(base, "ds4jax")


def cache_folder() -> Path:
    """It may not exist yet. Raises `OSError` for a user with no home."""
    return _folder("XDG_CACHE_HOME", ".cache")


def state_folder() -> Path:
    """Likewise."""
    return _folder("XDG_STATE_HOME", ".local/state")


def trim(folder: Path, size_bytes: int) -> None:
    """Deletes the files in it that were used longest ago, until the rest fit. Other processes may be at work there."""
    found = []
    for path in folder.rglob("*"):
        with contextlib.suppress(OSError):
            if stat.S_ISREG((status := path.lstat()).st_mode):
                found.append((max(status.st_atime, status.st_mtime), status.st_size, path))
    for _, own_bytes, path in sorted(found, reverse=True):
        if (size_bytes := size_bytes - own_bytes) < 0:
            with contextlib.suppress(OSError):
                path.unlink()
