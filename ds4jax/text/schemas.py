"""From a client's JSON schema to one that llguidance can enforce."""

import contextlib
import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

from converters import Ds4jaxError
from ds4jax.text.arguments import Expected, items
from ds4jax.text.trial import try_grammar
from ds4jax.text.values import to_json

type Schema = dict[str, Any]

# With no bound, a model that wants to say something else writes white space for ever.
OPTIONS = {"whitespace_pattern": r"[ \t\n]{1,64}"}
FORMATS = ("date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri")
UUID = "^[0-9a-f]{8}-[0-9a-f]{4}-%s[0-9a-f]{3}-[89ab][0-9a-f]{3}-[0-9a-f]{12}$"
# Keywords, by where they hold further schemas.
BY_NAME = ("properties", "patternProperties", "$defs", "definitions")
IN_PLACE = ("items", "prefixItems", "additionalItems", "additionalProperties", "anyOf", "oneOf", "allOf")
# Values with which a keyword restricts nothing.
IDLE: dict[str, list[Any]] = {
    "uniqueItems": [False],
    "not": [False],
    "propertyNames": [True, {}, {"type": "string"}],
    **{word: [True, {}] for word in ("unevaluatedProperties", "unevaluatedItems", "then", "else")},
    **{word: [{}] for word in ("dependencies", "dependentRequired", "dependentSchemas")},
}
PATTERN_PIECE = re.compile(r"\\.|\[(?:\\.|[^]\\])*]?|\(\?<?[=!]|.", re.DOTALL)
ANNOTATIONS = ("description", "title", "examples")
MAX_CHARACTERS = 65_536  # of a grammar
MAX_NAMES = 256  # that are taken from a list of an object's
MAX_PROBES = 8  # of objects whose patterns may leave no name


def json_rule(schema: Mapping[str, Any]) -> str:
    """Options of the client's own, which could turn checks off, are replaced."""
    return "%json " + to_json({**schema, "x-guidance": OPTIONS})


def check_size(characters: int) -> None:
    if characters > MAX_CHARACTERS:
        raise Ds4jaxError(f"the schema is too large to enforce: the limit is {MAX_CHARACTERS:,} characters")


def property_rule(root: Mapping[str, Any], schema: Any) -> str:
    """For a part of `root`, to which its references lead."""
    text = to_json({"allOf": [schema]} | ({"$defs": {"root": root}} if '"$ref"' in to_json(schema) else {}))
    return json_rule(json.loads(text.replace('"$ref": "#', '"$ref": "#/$defs/root')))


def _inner(schema: Mapping[str, Any]) -> Iterator[Any]:
    for word, value in schema.items():
        if word in BY_NAME and isinstance(value, dict):
            yield from value.values()
        elif word in IN_PLACE:
            yield from items(value) or [value]


def _every(schema: Any) -> Iterator[Schema]:
    """A schema may be changed before those in it are looked for."""
    if isinstance(schema, dict):
        yield schema
        for inner in list(_inner(schema)):
            yield from _every(inner)


def is_described(schema: Mapping[str, Any]) -> bool:
    """Whether it says anything that a grammar cannot."""
    return any(own.get(word) for own in _every(schema) for word in ANNOTATIONS)


def enforceable(schema: Mapping[str, Any], *, loosely: bool) -> tuple[Schema, set[str]]:
    """It allows only what the schema does. `loosely`, it also lets go of some keywords, which are returned."""
    root, loosened, probes = json.loads(to_json(schema)), set[str](), 0
    for own in _every(root):
        _simplify(own, root)
        named = own["properties"] if isinstance(own.get("properties"), dict) else {}
        names = [*named, *items(own.get("required"))]
        if names and own.get("additionalProperties") is False and isinstance(own.get("patternProperties"), dict):
            if (probes := probes + 1) > MAX_PROBES:
                raise Ds4jaxError(f"the schema is too complex to enforce: over {MAX_PROBES} objects have patterns")
            _close(own, list(map(str, names)))
        if loosely:
            loosened.update(_loosen(own))
    return root, loosened


def _simplify(schema: Schema, root: Schema) -> None:
    for word in [word for word, value in schema.items() if word in ANNOTATIONS or value in IDLE.get(word, ())]:
        del schema[word]
    if not {"then", "else"} & schema.keys():
        schema.pop("if", None)
    if schema.get("not") in ({}, True):
        del schema["not"]
        schema["allOf"] = [False]
    if version := re.fullmatch("uuid([1-8])", str(schema.get("format"))):
        schema.setdefault("pattern", UUID % version[1])
    if schema.get("format") not in FORMATS:  # the others only annotate
        schema.pop("format", None)
    keys = Expected(root, schema.get("propertyNames"))
    if keys.choices and len(keys.schemas) <= 2 and not {"properties", "patternProperties"} & schema.keys():
        _allow_only(schema, keys.choices[:MAX_NAMES])
        del schema["propertyNames"]


def _close(schema: Schema, names: list[str]) -> None:
    """If the patterns match only names that are listed, llguidance allows a comma that no name can follow."""
    listed, patterns = {name: True for name in names}, dict.fromkeys(schema["patternProperties"], True)
    probe = {"properties": listed, "patternProperties": patterns, "additionalProperties": False}
    with contextlib.suppress(Ds4jaxError):
        return try_grammar(f"start: {json_rule(probe)}", to_json(listed)[:-1] + ', "')
    _allow_only(schema, names)


def _allow_only(schema: Schema, names: list[str]) -> None:
    closed = {"properties": dict.fromkeys(names, True), "additionalProperties": False}
    schema["allOf"] = [*items(schema.get("allOf")), closed]


def _loosen(schema: Schema) -> Iterator[str]:
    """What Pydantic and Zod write, and no grammar can hold."""
    yield from (word for word in ("uniqueItems", "propertyNames") if schema.pop(word, None))
    if "oneOf" in schema and "anyOf" not in schema:
        schema["anyOf"] = schema.pop("oneOf")
        yield "oneOf"
    if isinstance(pattern := schema.get("pattern"), str) and (plain := _without_assertions(pattern)) != pattern:
        schema["pattern"] = plain
        yield "a pattern's look-around"


def _without_assertions(pattern: str) -> str:
    kept, depth = [], 0  # of brackets, within a look-around
    for piece in PATTERN_PIECE.findall(pattern):
        if depth or piece.startswith("(?"):
            depth += piece.startswith("(") - (piece == ")")
        elif piece not in (r"\b", r"\B"):
            kept.append(piece)
    return "".join(kept)
