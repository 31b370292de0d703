"""Schemas, required calls and thinking budgets, from a chat request to the masks that a scheduler is given."""

import json
import random
import time

import pytest

from converters import Ds4jaxError
from ds4jax.text import trial
from tests.chat.conftest import deepseek, ibm, shared_ibm
from tests.chat.markup import (
    CLOCK,
    CLOCK_CALL,
    CLOCK_JSON,
    OSLO,
    OSLO_CALL,
    OSLO_JSON,
    TOOLS,
    block,
    invoke,
    parameter,
)
from tests.chat.scripted import unpacked
from tests.text.conftest import granite, granite_vocabulary, reference, tokenizer, vocabulary

__all__ = ["deepseek", "granite", "granite_vocabulary", "ibm", "reference", "shared_ibm", "tokenizer", "vocabulary"]

SCHEMA = TOOLS[0]["parameters"]
ANSWER = '{"city": "Oslo", "days": 3}'


@pytest.mark.parametrize(
    "fields",
    [
        {"thinking": True},
        {"tools": TOOLS},
        {"thinking_budget": 3},
        {"parallel_calls": False},
        {"tools": TOOLS, "tool_choice": "none", "parallel_calls": False},
    ],
)
def test_nothing_to_enforce_needs_no_grammar(deepseek, fields):
    deepseek.ask("A", **fields)
    assert deepseek.request.constraint is None


def test_schema_holds_after_free_reasoning(deepseek, tokenizer):
    outcome = deepseek.ask(f"not JSON</think>{ANSWER} and more", thinking=True, schema=SCHEMA)
    assert (outcome.reasoning, outcome.text, outcome.finish.reason) == ("not JSON", ANSWER, "stop")
    assert deepseek.backend.masks == len(tokenizer.encode(ANSWER)) + 1


def test_schema_overrules_the_model(deepseek, ibm):
    schema = {"properties": {"ok": {"enum": ["yes"]}}, "required": ["ok"], "additionalProperties": False}
    for model in (deepseek, ibm):
        assert json.loads(model.ask("Sorry.", schema=schema | {"type": "object"}).text) == {"ok": "yes"}


def test_json_mode_takes_any_object_but_no_endless_space(ibm):
    pretty = json.dumps({"a": [1, {"b": "é😀 <filename>"}]}, indent=2, ensure_ascii=False)
    assert ibm.ask(ibm.tokenizer.encode(pretty), schema={"type": "object"}).text == pretty
    outcome = ibm.ask("{" + "\n" * 500, schema={"type": "object", "additionalProperties": False})
    assert json.loads(outcome.text) == {} and len(outcome.text) < 70


@pytest.mark.parametrize(("budget", "reasoning"), [(0, ""), (1, "a"), (3, "abc"), (6, "abcdef"), (50, "abcdef")])
def test_budget_closes_the_reasoning(deepseek, budget, reasoning):
    outcome = deepseek.ask("abcdef</think>X", thinking=True, thinking_budget=budget)
    assert outcome.reasoning == reasoning and outcome.text.endswith("X")
    assert outcome.finish.usage.reasoning_tokens == len(reasoning) + 1
    assert deepseek.backend.masks == (budget <= 6)


def test_required_dsml_needs_no_mask_inside_a_string(deepseek):
    code = "if a </ b:\n  <｜DSML｜ 😀\n" * 30
    answer = block(invoke("forecast", parameter("city", code), parameter("days", "[1, 2]", "false")), CLOCK)
    outcome = deepseek.ask(f"hmm</think>{answer}", thinking=True, tools=TOOLS, tool_choice="required")
    assert outcome.calls == [("forecast", {"city": code, "days": [1, 2]}), CLOCK_CALL]
    assert outcome.finish.reason == "calls"
    assert deepseek.backend.masks < len(answer) - len(code)


def test_required_call_comes_even_if_the_model_would_chat(deepseek, ibm):
    outcome = deepseek.ask(block(CLOCK).partition("clock")[2], tools=TOOLS, tool_choice="required", tool_name="clock")
    assert (outcome.calls, outcome.text) == ([CLOCK_CALL], "")
    outcome = ibm.ask("Hello.", tools=TOOLS, tool_choice="required", tool_name="clock")
    assert (outcome.calls, outcome.text, outcome.finish.reason) == ([CLOCK_CALL], "", "calls")


@pytest.mark.parametrize("marker", ["<|tool_call|>", "<tool_call>"])
def test_required_granite_call_follows_its_schema(ibm, marker):
    outcome = ibm.ask(f"{marker}[{OSLO_JSON}, {CLOCK_JSON}]", tools=TOOLS, tool_choice="required")
    assert outcome.calls == [OSLO_CALL, CLOCK_CALL]
    wrong = OSLO_JSON.replace('"Oslo"', 'Oslo"')
    assert ibm.ask(f"{marker}[{wrong}]", tools=TOOLS, tool_choice="required", max_tokens=60).calls[0][0] == "forecast"


def test_another_tool_than_the_named_one_is_never_delivered(deepseek):
    outcome = deepseek.ask(f"hmm{block(OSLO)}", thinking=True, tools=TOOLS, tool_choice="required", tool_name="clock")
    assert outcome.calls == []


def test_one_call_at_most(deepseek, ibm):
    outcome = deepseek.ask("A ｜DSML｜ word.", tools=TOOLS, parallel_calls=False)
    assert (outcome.text, deepseek.backend.masks) == ("A ｜DSML｜ word.", 0)

    outcome = deepseek.ask(f"Wait.{block(OSLO, CLOCK)}", tools=TOOLS, parallel_calls=False)
    assert (outcome.text, outcome.calls, outcome.finish.reason) == ("Wait.", [OSLO_CALL], "calls")
    assert deepseek.tokenizer.decode(deepseek.backend.sequences[-1]).endswith(block(OSLO))

    for marker in ("<|tool_call|>", "<tool_call>"):
        outcome = ibm.ask(f"{marker}[{OSLO_JSON}, {CLOCK_JSON}]", tools=TOOLS, parallel_calls=False)
        assert (outcome.calls, outcome.finish.reason) == ([OSLO_CALL], "calls")


def test_with_tools_and_a_schema_either_may_answer(deepseek, ibm):
    assert deepseek.ask(block(OSLO), tools=TOOLS, schema=SCHEMA).calls == [OSLO_CALL]
    assert ibm.ask(f"<tool_call>[{OSLO_JSON}]", tools=TOOLS, schema=SCHEMA).calls == [OSLO_CALL]
    for model, answer in (
        (deepseek, ANSWER.replace("Oslo", '\\" string=\\"true\\">')),
        (ibm, '{"city": "<tool_call>[]"}'),
    ):
        assert model.ask(answer, tools=TOOLS, schema=SCHEMA).text == answer


def test_long_string_limit_compiles_quickly(ibm):
    ibm.ask("{}", schema={})  # builds the tables
    began = time.process_time()
    outcome = ibm.ask(f"<tool_call>[{OSLO_JSON}]", tools=TOOLS, tool_choice="required")
    assert outcome.calls == [OSLO_CALL]
    assert time.process_time() - began < 2  # It takes some hundredths of a second.


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"type": "array", "contains": {"const": 1}}, "contains"),
        ({"type": "array", "contains": {"const": 1}, "x-guidance": {"lenient": True}}, "contains"),
        ({"type": "string", "pattern": "(a)\\1"}, "backreferences"),
        ({"type": "robot"}, "robot"),
        ({"enum": []}, "Unsatisfiable"),
        ({"$ref": "#"}, "cannot be enforced"),
        ({"enum": [str(i) for i in range(20_000)]}, "too large"),
    ],
)
def test_schema_that_cannot_be_enforced_is_refused_in_one_line(deepseek, schema, cause):
    with pytest.raises(Ds4jaxError, match=rf"\A.{{0,200}}{cause}.{{0,200}}\Z"):
        deepseek.ask(schema=schema)
    assert not deepseek.backend.requests


def test_schema_that_would_crash_or_stall_the_compiler_is_refused(deepseek, monkeypatch):
    chain = {str(i): {"items": {"$ref": f"#/$defs/{i + 1}"}} for i in range(1200)}
    with pytest.raises(Ds4jaxError, match="too deeply"):
        deepseek.ask(schema={"$defs": chain | {"1200": {}}, "$ref": "#/$defs/0"})
    monkeypatch.setattr(trial, "MAX_CPU_SECONDS", 0.2)
    with pytest.raises(Ds4jaxError, match="to compile"):
        deepseek.ask(schema={"allOf": [{"pattern": chr(0x4E00 + i)} for i in range(32)]})
    assert not deepseek.backend.requests


def test_reference_to_another_document_is_not_followed(deepseek, tmp_path):
    (path := tmp_path / "schema.json").write_text('{"type": "null"}')
    with pytest.raises(Ds4jaxError, match="cannot be enforced"):
        deepseek.ask("null", schema={"$ref": path.as_uri()})


def test_grammar_that_fails_midway_fails_the_reply(ibm):
    schema = {"type": "array", "prefixItems": [{"type": "integer"}, {"const": "\U00040000"}], "minItems": 2}
    finish = ibm.ask("[1, ", schema=schema).finish
    assert finish.reason == "failed" and "U+40000" in finish.error and "\n" not in finish.error


DRAFTED = {
    "schema": (f"no</think>{ANSWER}", {"thinking": True, "schema": SCHEMA}),
    "budget": (f"abc</think>{ANSWER}", {"thinking": True, "thinking_budget": 3, "schema": SCHEMA}),
    "required": (block(OSLO, CLOCK), {"tools": TOOLS, "tool_choice": "required"}),
    "waiting": (f"Wait.{block(OSLO)}", {"tools": TOOLS, "parallel_calls": False}),
}


@pytest.mark.parametrize("case", DRAFTED)
def test_masks_after_drafts_are_those_after_pushing_them_and_leave_no_trace(deepseek, tokenizer, case):
    text, fields = DRAFTED[case]
    deepseek.ask(text, **fields)
    constraint, answer = deepseek.request.constraint, deepseek.backend.sequences[-1][len(deepseek.request.prompt) :]
    assert answer == tokenizer.encode(text, special=True)

    def mask_after(tokens):
        return deepseek.backend.grammars.start(constraint, tokens).mask()

    grammar, rng, cut_short = deepseek.backend.grammars.start(constraint), random.Random(0), 0
    want = [mask_after(answer[:length]) for length in range(len(answer) + 1)]
    for place, token in enumerate(answer):
        assert grammar.masks(answer[place : place + 7]) == want[place : place + 8]

        wrong = [token, rng.randrange(tokenizer.size), rng.randrange(tokenizer.size)]
        masks = grammar.masks(wrong)
        assert masks == [mask_after(answer[:place] + wrong[:count]) for count in range(len(masks))]
        if len(masks) <= len(wrong):
            draft, cut_short = wrong[len(masks) - 1], cut_short + 1
            assert draft in tokenizer.stops or not unpacked(masks[-1], tokenizer.size)[draft]

        assert grammar.masks([]) == [want[place]]
        grammar.push(token)
    assert cut_short


def test_no_mask_follows_a_draft_that_ends_the_turn(deepseek, tokenizer):
    deepseek.ask("7", schema={"const": 7})
    grammar, seven = deepseek.backend.grammars.start(deepseek.request.constraint), tokenizer.encode("7")
    first, last = grammar.masks([*seven, min(tokenizer.stops), *seven])
    assert set(unpacked(last, tokenizer.size).nonzero()[0]) == tokenizer.stops and grammar.mask() == first
