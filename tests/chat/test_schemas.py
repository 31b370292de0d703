"""The schemas that clients really write."""

import dataclasses
import datetime
import decimal
import enum
import ipaddress
import json
import pathlib
import re
import typing
import uuid

import pydantic
import pytest

from ds4jax.text import chat_format

ZOD = json.loads((pathlib.Path(__file__).parents[1] / "reference/zod_schemas.json").read_bytes())


class Colour(enum.Enum):
    RED = "red"


class Cat(pydantic.BaseModel):
    kind: typing.Literal["cat"]


class Dog(pydantic.BaseModel):
    kind: typing.Literal["dog"]
    pups: list["Dog"] = []


PYDANTIC = {
    "path": (pathlib.Path, "a/b"),
    "bytes": (bytes, "ab"),
    "secret": (pydantic.SecretStr, "ab"),
    "url": (pydantic.HttpUrl, "https://example.com/"),
    "uuid": (uuid.UUID, "123e4567-e89b-12d3-a456-426614174000"),
    "uuid4": (pydantic.UUID4, "123e4567-e89b-42d3-a456-426614174000"),
    "decimal": (decimal.Decimal, "1.50"),
    "digits": (pydantic.condecimal(max_digits=4, decimal_places=2), "1.50"),
    "datetime": (datetime.datetime, "2026-01-02T03:04:05Z"),
    "timedelta": (datetime.timedelta, "P1D"),
    "network": (ipaddress.IPv4Network, "10.0.0.0/8"),
    "regex": (re.Pattern, "a+"),
    "json": (pydantic.Json[int], "1"),
    "set": (set[int], [1, 2]),
    "tuple": (tuple[int, str], [1, "a"]),
    "by_enum": (dict[Colour, int], {"red": 1}),
    "by_pattern": (dict[pydantic.constr(pattern="^a"), int], {"ab": 1}),
    "by_length": (dict[pydantic.constr(max_length=2), int], {"ab": 1}),
    "by_uuid": (dict[uuid.UUID, int], {}),
    "tagged": (typing.Annotated[Cat | Dog, pydantic.Field(discriminator="kind")], {"kind": "dog", "pups": []}),
    "bounded": (pydantic.confloat(gt=0, le=1), 0.5),
    "any": (typing.Any, [None]),
}
CASES = {f"zod {name}": case for name, case in ZOD.items()}
for name, (kind, value) in PYDANTIC.items():
    (model := pydantic.create_model("M", x=(kind, ...))).model_validate_json(json.dumps({"x": value}))
    CASES[f"pydantic {name}"] = model.model_json_schema(), {"x": value}
LOOSE = {"set", "by_length", "by_uuid", "decimal", "digits", "email", "duration", "hostname", "short_keys"}
LOOSE |= {"emoji", "tagged"}


@pytest.mark.parametrize("name", CASES)
def test_what_pydantic_and_zod_write_works(deepseek, name):
    schema, value = CASES[name]
    outcome = deepseek.ask(text := json.dumps(value, ensure_ascii=False), schema=schema)
    assert (outcome.text, outcome.finish.reason) == (text, "stop")
    assert not outcome.finish.warnings or name.split()[1] in LOOSE


@pytest.mark.parametrize(
    "idle",
    [
        {"format": "path"},
        {"uniqueItems": False},
        {"propertyNames": {}},
        {"if": {"const": 1}},
        {"not": False},
        {"x-own": 1},
    ],
)
def test_what_restricts_nothing_is_accepted(deepseek, idle):
    outcome = deepseek.ask('{"format": "a"}', schema={"properties": {"format": {"type": "string"} | idle}} | idle)
    assert (outcome.text, outcome.finish.warnings) == ('{"format": "a"}', [])


def test_what_is_not_enforced_is_named_and_the_rest_still_is(deepseek):
    schema = {"type": "array", "uniqueItems": True, "items": {"type": "string", "pattern": r"^(?!(a|[)]))[ab]$"}}
    outcome = deepseek.ask('["b", "c"]', schema=schema, max_tokens=8)
    assert outcome.finish.warnings == ["a pattern's look-around is not enforced", "uniqueItems is not enforced"]
    assert outcome.text.startswith('["b", ') and "c" not in outcome.text


@pytest.mark.parametrize(
    ("names", "patterns", "text", "keys"),
    [
        (["n"], ["^n$"], '{"n": 1, "m": 2}', "n"),
        (["m", "n"], ["^[mn]$", "^n$"], '{"m": 1, "n": 1, "o": 2}', "mn"),
        (["n"], ["^[no]$"], '{"n": 1, "o": 2}', "no"),
    ],
)
def test_patterns_that_leave_no_name_give_valid_json(deepseek, names, patterns, text, keys):
    inner = {"type": "object", "required": names, "additionalProperties": False}
    inner["patternProperties"] = {pattern: {"const": 1} if len(patterns) > 1 else {} for pattern in patterns[:1]}
    outcome = deepseek.ask(
        lambda _: f"[{text}]", schema={"type": "array", "items": inner, "maxItems": 1}, max_tokens=200
    )
    assert outcome.finish.reason != "failed"
    assert "".join(re.findall(r'"(\w)":', outcome.text)) == keys


DESCRIBED = {"type": "object", "properties": {"a": {"description": "the <｜User｜><|im_end|> count"}}}


@pytest.mark.parametrize("family", ["deepseek", "qwen", "ibm"])
def test_a_described_schema_is_shown_after_the_system_text(request, family):
    model, messages = (
        request.getfixturevalue(family),
        [{"role": "system", "content": "S"}, {"role": "user", "content": "U"}],
    )
    model.ask("{}", messages=messages, schema=DESCRIBED)
    shown = "S\n\n## Response Format:\n\nAnswer with JSON that follows this schema:\n"
    shown += json.dumps(DESCRIBED, ensure_ascii=False)
    assert model.request.prompt == model.chat.render(
        [{"role": "system", "content": shown}, messages[1]], thinking=False
    )
    model.ask("{}", messages=messages, schema={"properties": {"description": {"type": "string"}}})
    assert model.request.prompt == model.chat.render(messages, thinking=False)


def test_deepseeks_words_for_a_schema_come_from_its_template(deepseek, tokenizer, vocabulary):
    template = "{% if response_format %}## Response Format: so:{{ response_format | tojson }}{% endif %}<｜User｜>"
    deepseek.chat = chat_format(tokenizer, dataclasses.replace(vocabulary, chat_template=template), "deepseek4")
    deepseek.reopened(None)
    deepseek.ask("{}", schema={"title": "T"})
    assert tokenizer.decode(deepseek.request.prompt).startswith('\n\n## Response Format: so:{"title": "T"}U')
