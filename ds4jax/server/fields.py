"""From a body's JSON to Structs, with errors that name the field.

A field that counts only in some cases is declared `Any` or `Json`, and converted when it is used. Otherwise a value
that has no effect could fail a request.
"""

import re
from typing import Any

import msgspec

from ds4jax.server.errors import ApiError

VERBATIM = ("schema", "parameters", "input_schema", "input", "arguments")  # an object there is the client's own data
PLACE = re.compile(r" - at (?:`key` in )?`\$([\w.\[\]]*)`$")  # how msgspec's message ends


class FieldError(ApiError, ValueError):
    """A ValueError, so that msgspec tells where the Struct is that raises one."""

    def __init__(self, path: str, problem: str) -> None:
        super().__init__(f"{path or 'the body'} {problem}", param=path or None)
        self.problem = problem


def normalised(value: Any, key: str = "") -> Any:
    """Without null fields, and with 5.0 as 5. msgspec would refuse both."""
    if isinstance(value, dict) and key not in VERBATIM:
        return {name: normalised(item, name) for name, item in value.items() if item is not None}
    if isinstance(value, list):
        return [normalised(item) for item in value]
    return int(value) if isinstance(value, float) and value.is_integer() else value


def convert[T](value: Any, kind: type[T] | Any, path: str = "") -> T | Any:
    """`path` says where the value is: in the body, or in the Struct that calls."""
    try:
        return msgspec.convert(value, kind, str_keys=True)
    except msgspec.ValidationError as error:
        message, *place = PLACE.split(str(error))
        path += "".join(place)
        if isinstance(inner := error.__cause__, FieldError):
            path, problem = f"{path}.{inner.param}", inner.problem
        elif missing := re.fullmatch("Object missing required field `(.*)`", message):
            path, problem = f"{path}.{missing[1]}", "is missing"
        elif unknown := re.fullmatch("Invalid (?:enum )?value (.*)", message):
            problem = f"{unknown[1]} is not supported"
        else:
            problem = f"is not valid: {message}"
    raise FieldError(path.removeprefix("."), problem)


def refuse(name: str, value: Any, why: str, *harmless: Any) -> None:
    """For a field that would change the result, unless it is empty or has one of these values."""
    if value and value not in harmless:
        raise FieldError(name, f"is not supported: {why}")
