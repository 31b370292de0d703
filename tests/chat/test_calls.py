"""Slips in a model's markup, arguments by their schema, calls as they come, strict tools, and no calls at all."""

import json
import random

import pytest

from ds4jax.text.calls.base import Piece, Toolbox, marked
from tests.chat.markup import block, call, invoke, parameter

TEXT = {"type": "string"}
TOOLS = [{"name": "f", "parameters": {"properties": {"a": TEXT, "b": TEXT}}}, {"name": "g"}]
F, G = ("f", {"a": "x", "b": "y"}), ("g", {})
QF, QG = call(a="x", b="y"), call("g")
DF, DG = invoke("f", parameter("a", "x"), parameter("b", "y")), invoke("g")


def without_last(text, part):
    return "".join(text.rsplit(part, 1))


def spelled(model, name, **arguments):
    """A good call in the model's markup. Values that are no strings are JSON."""
    texts = {key: value if isinstance(value, str) else json.dumps(value) for key, value in arguments.items()}
    if model.chat.calls.lead:
        quoted = {key: json.dumps(isinstance(value, str)) for key, value in arguments.items()}
        return block(invoke(name, *(parameter(key, text, quoted[key]) for key, text in texts.items())))
    if model.chat.can_think:
        return call(name, **texts)
    return f"<tool_call>{json.dumps([{'name': name, 'arguments': arguments}], ensure_ascii=False)}"


@pytest.fixture(params=["deepseek", "qwen", "ibm"])
def model(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(params=["deepseek", "qwen"])
def tagged(request):
    return request.getfixturevalue(request.param)


QWEN_SLIPS = [
    without_last(QF, "</parameter>\n"),
    without_last(QF, "</parameter>\n</function>\n"),
    QF.replace("x\n</parameter>\n", "x\n"),
    "<tool_call><function=f><parameter=a>x <parameter=b>y</parameter></function></tool_call>",
    without_last(QF, "</function>\n"),
    without_last(QF, "\n</tool_call>"),
    QF.removeprefix("<tool_call>\n"),
    *(QF.replace("<tool_call>", opener) for opener in ("<toolcall>", "<tool_calls>", "<function_call>", "<tools>")),
    f"<tool_call>\n{QF}",
    QF.replace("=f>", '="F">'),
    QF.replace("=f>", "=f"),
    QF.replace("<parameter=a>", '<parameter name="a">'),
    '<tool_call>\n{"name": "f", "arguments": {"a": "x", "b": "y"}}\n</tool_call>',
    '<tool_call>\n<function=f>\n{"a": "x", "b": "y"}\n</function>\n</tool_call>',
]
DSML_SLIPS = [
    block(without_last(DF, "</｜DSML｜parameter>")),
    block(DF.replace("</｜DSML｜parameter>", "")),
    block(DF.replace("</｜DSML｜parameter>", "</parameter>")),
    block(DF.replace("</｜DSML｜parameter>", "</｜DSML｜param>")),
    block(DF.replace(' string="true"', "")),
    block(without_last(DF, "</｜DSML｜invoke>\n")),
    block(DF.replace("｜DSML｜invoke", "invoke")),
    without_last(block(DF), "</｜DSML｜tool_calls>"),
    f"\n\n{DF}",
    *(block(DF).replace("tool_calls", word) for word in ("tool_call", "toolcalls", "function_calls", " calls")),
    block(DF).replace("<｜DSML｜tool_calls>", "<tool_calls>"),
]


@pytest.mark.parametrize(
    ("family", "slip", "good"),
    [*(("qwen", slip, f"\n{QG}") for slip in QWEN_SLIPS), *(("deepseek", slip, block(DG)) for slip in DSML_SLIPS)],
)
def test_a_slip_loses_no_call(request, family, slip, good):
    model = request.getfixturevalue(family)
    for rest, calls in ("", [F]), (good, [F, G]):
        outcome = model.ask(f"So.{slip}{rest}", tools=TOOLS)
        assert (outcome.text, outcome.calls, outcome.finish.reason) == ("So.", calls, "calls")
        assert not outcome.finish.broken_calls


@pytest.mark.parametrize(
    "text",
    [
        "<function=other>\n</function>",
        "a <tools> b < c <",
        "<tool_call> is a tag",
        '<invoke name="other">',
        "\n\n\n<b>\n",
    ],
)
def test_prose_that_looks_like_markup_stays_prose(model, text):
    outcome = model.ask(text, tools=TOOLS)
    assert (outcome.text, outcome.calls, outcome.finish.broken_calls) == (text, [], 0)


@pytest.mark.parametrize("value", ["<parameter=c>", "a<parameter=a>", "</function>\n</tool_call> z", "</parameter>"])
def test_a_value_may_hold_tags(tagged, value):
    for text in value, value.replace("=c", ' name="b"'):
        if tagged.chat.calls.lead or text == value:
            assert tagged.ask(spelled(tagged, "f", a=text, b="y"), tools=TOOLS).calls == [("f", {"a": text, "b": "y"})]


def test_what_cannot_be_mended_is_shown_and_counted(model):
    cut = spelled(model, "f", a="x", b="long value").partition("value")[0]
    outcome = model.ask(f"So.{cut}", tools=TOOLS)
    assert (outcome.text, outcome.calls, outcome.finish.reason) == (f"So.{cut}", [], "stop")
    assert (outcome.finish.broken_calls, outcome.finish.warnings) == (1, ["broken calls: 1"])


def test_a_tools_name_may_hold_brackets(model):
    assert model.ask(spelled(model, "a<b>c"), tools=[{"name": "a<b>c"}]).calls == [("a<b>c", {})]


def test_any_damage_loses_no_text_and_is_read_the_same_at_every_split(model):
    rng, format = random.Random(0), model.chat.calls
    good = f"A {spelled(model, 'f', a='x <b>', b='y')}\n{spelled(model, 'g')} B".replace(
        format.marker, marked(format.marker)
    )

    def read(text, size):
        parser = format.parser(Toolbox(TOOLS, lambda text: text.replace("\ud800", "?")))
        pieces = [piece for i in range(0, len(text), size) for piece in parser.push(text[i : i + size])]
        pieces = [piece for piece in [*pieces, *parser.finish(turn_ended=True)] if isinstance(piece, Piece)]
        assert "".join(piece.source for piece in pieces) == text
        return [(piece.kind, piece.call, character) for piece in pieces for character in piece.source]

    for _ in range(300):
        text = good
        for _ in range(rng.randint(1, 3)):
            start, source = rng.randrange(len(text)), rng.randrange(len(good))
            text = text[:start] + good[source : source + rng.choice([0, 0, 15, 40])] + text[start + rng.randrange(25) :]
        assert read(text, 1) == read(text, 7) == read(text, 1000)


NUMBERS = {"type": "array", "items": {"type": "integer"}}
MEANT = [
    ({"type": "integer"}, [" 30", "030", '"30"', 30.0], 30),
    ({"type": "boolean"}, ["true", "True", "TRUE"], True),
    ({"type": ["number", "null"]}, ["null", "None"], None),
    (TEXT, [30], "30"),
    (TEXT, [{"a": 1}], '{"a": 1}'),
    (NUMBERS, ["[1]", ["1"], 1, "1", '"[1]"'], [1]),
    ({"type": "array", "items": TEXT}, ["['a']", "a"], ["a"]),
    ({"type": "object", "properties": {"n": NUMBERS}}, ['{"n": ["1"]}', "{'n': [1]}", {"n": "[1]"}], {"n": [1]}),
    ({"enum": ["Low", "High"]}, ["low", '"Low"', "Low "], "Low"),
    ({"type": "integer"}, ["3x"], "3x"),
    (NUMBERS, ["[1,"], "[1,"),
    ({"type": "array", "items": {"$ref": "#/properties/a"}}, ["x"], "x"),
    (TEXT, [" 007\n"], " 007\n"),
    ({"anyOf": [TEXT, {"enum": ["Low"]}]}, ["low"], "low"),
]


@pytest.mark.parametrize(("schema", "written", "meant"), MEANT)
def test_an_argument_is_what_it_plainly_means(model, schema, written, meant):
    tools = [{"name": "f", "parameters": {"properties": {"a": schema}}}]
    for value in written:
        ((_, arguments),) = model.ask(spelled(model, "f", a=value), tools=tools).calls
        assert json.dumps(arguments) == json.dumps({"a": meant}), value


CODE = 'if a < b:\n    say("é😀 </parameter>\\")  \n\n' * 20


def test_long_strings_are_sent_as_they_come(tagged):
    arguments = {"n": 1, "a": CODE, "short": "s", "b": CODE[::-1]}
    outcome = tagged.ask(
        spelled(tagged, "f", **arguments) + spelled(tagged, "g"), tools=TOOLS, streamed_tools={"f", "g"}
    )
    assert outcome.calls == [("f", arguments), G] and outcome.finish.reason == "calls"
    assert max(map(len, outcome.sent[0][1])) < 400 and len(outcome.sent[1][1]) == 1
    assert len(tagged.ask(spelled(tagged, "f", **arguments), tools=TOOLS).sent[0][1]) == 1


@pytest.mark.parametrize("limit", [None, 600])
def test_a_call_that_breaks_off_in_a_stream_cannot_be_run(tagged, limit):
    answer = spelled(tagged, "f", a=CODE)[:-100]
    outcome = tagged.ask(answer, tools=TOOLS, streamed_tools={"f"}, max_tokens=limit)
    assert (outcome.text, outcome.finish.reason, outcome.finish.broken_calls) == ("", "length", 1)
    assert CODE.startswith(json.loads("".join(outcome.sent[0][1]) + '"}')["a"])


def test_no_call_is_sent_from_reasoning_before_the_turn_ends(tagged):
    draft = spelled(tagged, "f", a=CODE)
    outcome = tagged.ask(f"{draft}</think>No.", thinking=True, tools=TOOLS, streamed_tools={"f"})
    assert (outcome.reasoning, outcome.text, outcome.sent) == (draft, "No.", [])


STRICT = {
    "type": "object",
    "properties": {
        "text": TEXT,
        "unit": {"$ref": "#/$defs/unit"},
        "code": {"type": "string", "pattern": "^[A-Z]{2}$"},
        "note": {"type": ["string", "null"]},
        "days": {"type": "array", "items": {"$ref": "#/$defs/day"}},
        "extra": {"type": "boolean"},
    },
    "required": ["text", "unit", "code", "note", "days"],
    "additionalProperties": False,
    "$defs": {"unit": {"type": "string", "enum": ["c", "f"]}, "day": {"type": "integer", "maximum": 7}},
}
STRICT_TOOLS = [{"name": "f", "parameters": STRICT, "strict": True}, TOOLS[1]]
RIGHT = {"text": "a <b>\n😀", "unit": "f", "code": "NO", "note": None, "days": [1, 7]}


def is_valid(arguments):
    rest = {key: value for key, value in arguments.items() if key != "extra"}
    is_narrow = rest.keys() == RIGHT.keys() and rest["unit"] in ("c", "f") and len(rest["code"]) == 2
    return is_narrow and rest["code"].isupper() and all(type(day) is int and day <= 7 for day in rest["days"])


def in_strict_form(model, arguments):
    """A string with a pattern is JSON in every markup."""
    text = spelled(model, "f", **arguments)
    return text.replace('"true">NO<', '"false">"NO"<').replace(">\nNO\n<", '>\n"NO"\n<')


@pytest.mark.parametrize("choice", ["auto", "required"])
def test_a_strict_tools_good_call_passes(model, choice):
    outcome = model.ask(in_strict_form(model, RIGHT), tools=STRICT_TOOLS, tool_choice=choice)
    assert (outcome.calls, outcome.finish.warnings) == ([("f", RIGHT)], [])
    assert model.ask(spelled(model, "g"), tools=STRICT_TOOLS, tool_choice=choice).calls == [G]
    assert model.request.prompt == model.chat.render(
        [{"role": "user", "content": "U"}], thinking=False, tools=STRICT_TOOLS
    )


@pytest.mark.parametrize("choice", ["auto", "required"])
@pytest.mark.parametrize("wrong", [{"unit": "kelvin"}, {"code": "no"}, {"days": [9]}, {"days": "x"}, {"other": 1}])
def test_a_strict_tool_gets_no_bad_call(model, choice, wrong):
    """The script then cannot go on as written, so what is drawn may not even end."""
    answer = in_strict_form(model, RIGHT | wrong)
    outcome = model.ask(answer, tools=STRICT_TOOLS, tool_choice=choice, max_tokens=500)
    assert all(is_valid(arguments) for _, arguments in outcome.calls)
    drawn = model.tokenizer.decode(model.backend.sequences[-1][len(model.request.prompt) :], special=True)
    assert not drawn.startswith(answer)


def test_a_strict_call_that_the_grammar_did_not_see_is_checked(tagged):
    for arguments, calls in (dict(reversed(RIGHT.items())), [("f", RIGHT)]), (RIGHT | {"days": [9]}, []):
        outcome = tagged.ask(answer := spelled(tagged, "f", **arguments), thinking=True, tools=STRICT_TOOLS)
        assert outcome.calls == calls and (calls or outcome.text in answer) and bool(outcome.text) != bool(calls)


def test_a_slip_inside_a_free_string_does_not_get_past_a_strict_tool(qwen):
    schema = {"properties": {"a": TEXT, "n": {"type": "integer"}}, "required": ["a"]}
    for text, calls in ("1", [("f", {"a": "x", "n": 1})]), ("one", []):
        answer = call(a="x", n=text).replace("x\n</parameter>", "x")
        assert qwen.ask(answer, tools=[{"name": "f", "parameters": schema, "strict": True}]).calls == calls


def test_a_strict_tool_that_cannot_be_enforced_is_said_so(model):
    tools = [{"name": "f", "parameters": {"properties": {"a": {"contains": {}}}}, "strict": True}]
    outcome = model.ask(spelled(model, "f", a=[1]), tools=tools)
    (warning,) = outcome.finish.warnings
    assert outcome.calls == [("f", {"a": [1]})] and "strict is not enforced" in warning and "contains" in warning


def test_with_choice_none_no_markup_comes_back(model):
    outcome = model.ask(f"So.{spelled(model, 'f', a=CODE)}", tools=TOOLS, tool_choice="none", streamed_tools={"f"})
    assert (outcome.text, outcome.calls, outcome.finish.reason) == ("So.", [], "stop") and outcome.finish.warnings
    banned = {} if model.chat.calls.lead else {model.tokenizer.marker(model.chat.calls.marker): -100}
    assert model.request.logit_bias == banned
