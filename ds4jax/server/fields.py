"""Reading a client's JSON, with errors that name the field. Null counts as absent."""

from collections.abc import Collection
from typing import Any

from ds4jax.server.errors import ApiError

KINDS = {
    bool: "a boolean",
    int: "a whole number",
    float: "a number",
    str: "a string",
    list: "a list",
    dict: "an object",
}
TEXT_PARTS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}


class Fields:
    def __init__(self, value: Any, path: str = "") -> None:
        if not isinstance(value, dict):
            raise ApiError(f"{path or 'the body'} must be an object", param=path or None)
        self.values, self._path = value, path

    def _name(self, name: str) -> str:
        return f"{self._path}.{name}" if self._path else name

    def error(self, name: str, problem: str) -> ApiError:
        return ApiError(f"{self._name(name)} {problem}", param=self._name(name))

    def get(self, name: str, *kinds: type, default: Any = None) -> Any:
        if (value := self.values.get(name)) is None:
            return default
        if type(value) in kinds or (type(value) is int and float in kinds):
            return value
        if type(value) is float and int in kinds and value.is_integer():
            return int(value)
        raise self.error(name, f"must be {' or '.join(KINDS[kind] for kind in kinds)}, not {KINDS[type(value)]}")

    def need(self, name: str, *kinds: type) -> Any:
        if (value := self.get(name, *kinds)) is None:
            raise self.error(name, "is missing")
        return value

    def choice(self, name: str, choices: Collection[str], default: str | None = None) -> Any:
        """It is needed unless there is a default."""
        value = self.need(name, str) if default is None else self.get(name, str, default=default)
        if value != default and value not in choices:
            raise self.error(name, f"must be {' or '.join(map(repr, choices))}, not {value!r}")
        return value

    def child(self, name: str) -> "Fields":
        return Fields(self.get(name, dict, default={}), self._name(name))

    def children(self, name: str, *, needed: bool = False) -> list["Fields"]:
        items = self.need(name, list) if needed else self.get(name, list, default=[])
        return [Fields(item, f"{self._name(name)}[{i}]") for i, item in enumerate(items)]

    def strings(self, name: str) -> list[str]:
        """One string stands for a list of it."""
        value = self.get(name, str, list, default=[])
        if not all(isinstance(item, str) for item in value):
            raise self.error(name, "must hold only strings")
        return [value] if isinstance(value, str) else value

    def parts(self, name: str) -> list["Fields"]:
        """A message's content. A string stands for one part of text."""
        if isinstance(value := self.get(name, str, list), str):
            return [Fields({"type": "text", "text": value})]
        return self.children(name)

    def part_text(self) -> str:
        if (kind := self.need("type", str)) not in TEXT_PARTS:
            raise self.error("type", f"{kind!r} is not supported: the model reads only text")
        return self.need(TEXT_PARTS[kind], str)

    def text(self, name: str, separator: str = "\n") -> str:
        return separator.join(part.part_text() for part in self.parts(name))

    def refuse(self, name: str, why: str, *harmless: Any) -> None:
        """For a field that would change the result, unless it is empty or has one of these values."""
        if (value := self.values.get(name)) and value not in harmless:
            raise self.error(name, f"is not supported: {why}")
