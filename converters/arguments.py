"""Checks of the kinds of argument that both `convert` and the engine take."""

import contextlib
import functools
import inspect
import numbers
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from converters.errors import Ds4jaxError


def file_path(name: str, value: Any) -> Path:
    """Every path from a user comes through here, and has its `~` expanded."""
    with contextlib.suppress(TypeError, ValueError):
        if (text := os.fspath(value)) == "":
            raise Ds4jaxError(f"{name} must be a path, but the path is empty")
        if isinstance(text, str) and b"\0" not in os.fsencode(text):
            path = Path(os.path.expanduser(text))
            return path.absolute() if str(path).startswith("~") else path  # or `./~` would be expanded next time
    raise Ds4jaxError(f"{name} must be a path, not {value!r}")


def boolean(name: str, value: Any) -> bool:
    if not isinstance(value, numbers.Integral | np.bool_) or value not in (0, 1):
        raise Ds4jaxError(f"{name} must be True or False, not {value!r}")
    return bool(value)


def callback(name: str, value: Any) -> None:
    if value is not None and not callable(value):
        raise Ds4jaxError(f"{name} must be a function or None, not {value!r}")


def known_options[**Arguments, Result](function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Options often come from a user's own file, so one that is not in the signature is a `Ds4jaxError`."""

    @functools.wraps(function)
    def checked(*arguments: Arguments.args, **options: Arguments.kwargs) -> Result:
        known = [name for name in inspect.signature(checked).parameters if name != "self"]
        if unknown := [name for name in options if name not in known]:
            raise Ds4jaxError(f"{function.__name__} has no option {unknown[0]!r}; it takes {', '.join(known)}")
        return function(*arguments, **options)

    return checked
