"""The user's folders, by the XDG Base Directory Specification."""

import os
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
