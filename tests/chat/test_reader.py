import dataclasses
import json
import random

import pytest

from ds4jax.chat.reader import Reader
from ds4jax.chat.requests import Call, ChatRequest, Reasoning, Text
from ds4jax.text import Tokenizer, chat_format
from ds4jax.text.bpe import BYTE_OF_SYMBOL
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

SYMBOL_OF_BYTE = {byte: symbol for symbol, byte in BYTE_OF_SYMBOL.items()}
STRINGS = ["02134", "true", "", "    if a < b:\n\treturn '\\n'\n", '"😀" </parameter> }]', "\n", "<｜DSML｜> \\"]
CALL_OF_STRINGS = ("forecast", {f"k{i}": text for i, text in enumerate(STRINGS)})

# The answer; then its reasoning, text and calls.
DSML_CASES = [
    ("hmm 😀</think>café 😀\n\n<", "hmm 😀", "café 😀\n\n<", []),
    ("hmm\n\n", "hmm\n\n", "", []),
    (f"hmm</think>Let me see.{block(OSLO, CLOCK)}", "hmm", "Let me see.", [OSLO_CALL, CLOCK_CALL]),
    (f"</think>A{block(OSLO)}\n B{block(CLOCK)}\n", "", "AB", [OSLO_CALL, CLOCK_CALL]),
    (
        f"</think>{block(invoke('forecast', *(parameter(*p) for p in CALL_OF_STRINGS[1].items())))}",
        "",
        "",
        [CALL_OF_STRINGS],
    ),
    (f"unclosed{block(OSLO)}\n", "unclosed", "", [OSLO_CALL]),
    (f"first{block(CLOCK)} no:{block(OSLO)}", f"first{block(CLOCK)} no:", "", [OSLO_CALL]),
    (f"draft{block(OSLO)}</think>No.", f"draft{block(OSLO)}", "No.", []),
    (f"draft{block(OSLO)} or not", f"draft{block(OSLO)} or not", "", []),
    ("</think>A ｜DSML｜ B </think>", "", "A ｜DSML｜ B </think>", []),
    (f"</think>A{block(OSLO, CLOCK)[:-32]}", "", f"A{CLOCK[:-13]}", [OSLO_CALL]),
    (f"</think>A{block(OSLO)[:-18]}", "", "A", [OSLO_CALL]),
    (f"</think>{block(OSLO.replace('</｜DSML｜invoke>', ''))}", "", "", [OSLO_CALL]),
    (f"</think>{block(OSLO.replace('Oslo</｜DSML｜parameter>', 'Oslo'), CLOCK)}", "", "", [OSLO_CALL, CLOCK_CALL]),
    *(
        (
            f"</think>{block(OSLO.replace('30', bad), CLOCK)}",
            "",
            "",
            [("forecast", {"city": "Oslo", "days": bad}), CLOCK_CALL],
        )
        for bad in ("3x", "NaN", '"\\ud800"')
    ),
]
BAD_OBJECTS = '<tool_call>[{"name": 1}, {"name": "clock", "arguments": []}, {x}'
JSON_CASES = [
    (f"<|tool_call|>[{OSLO_JSON}, {CLOCK_JSON}]", "", "", [OSLO_CALL, CLOCK_CALL]),
    ('So: <tool_call>[{"arguments": {"days": 30, "city": "Oslo"}, "name": "forecast"}] ok', "", "So: ok", [OSLO_CALL]),
    ('<tool_call>\n{"name": "clock"}', "", "", [CLOCK_CALL]),
    ('<tool_call>[{"name": "clock", "arguments": "{}"}]', "", "", [CLOCK_CALL]),
    (f"<|tool_call|>{json.dumps([{'name': 'forecast', 'arguments': CALL_OF_STRINGS[1]}])}", "", "", [CALL_OF_STRINGS]),
    (f"<tool_call>[{OSLO_JSON}, {CLOCK_JSON[:-1]}", "", "", [OSLO_CALL, CLOCK_CALL]),
    (f"<tool_call>[{OSLO_JSON}, {CLOCK_JSON[:-9]}", "", f", {CLOCK_JSON[:-9]}", [OSLO_CALL]),
    (f"<tool_calls>[{OSLO_JSON}]", "", "", [OSLO_CALL]),
    (f"So: [{OSLO_JSON}]", "", "So: ", [OSLO_CALL]),
    (
        '[{"name": "clock"}, {"name": "Ann", "arguments": {}}] ',
        "",
        '[{"name": "clock"}, {"name": "Ann", "arguments": {}}] ',
        [],
    ),
    (f"{BAD_OBJECTS}, {OSLO_JSON}]", "", BAD_OBJECTS, [OSLO_CALL]),
    ("Write <tool_call> or <|tool_call|>, <tool", "", "Write <tool_call> or <|tool_call|>, <tool", []),
]


def cut_at_random(vocabulary, tokenizer, answer, rng):
    """Returns a vocabulary with tokens that cut the answer at other places each time, and those cuts."""
    tokens, cuts = list(vocabulary.tokens), []
    for longest in [1, 1000, *[9] * 12]:
        cuts.append([])
        for part in tokenizer.split_added(answer):
            if isinstance(part, int):
                cuts[-1].append(part)
            symbols = "".join(map(SYMBOL_OF_BYTE.get, part.encode())) if isinstance(part, str) else ""
            while symbols:
                cuts[-1].append(len(tokens))
                tokens.append(symbols[: rng.randint(1, longest)])
                symbols = symbols[len(tokens[-1]) :]
    return dataclasses.replace(vocabulary, tokens=tokens), cuts


@pytest.mark.parametrize(
    ("architecture", "answer", "reasoning", "text", "calls"),
    [("deepseek4", *case) for case in DSML_CASES] + [("granitemoe", *case) for case in JSON_CASES],
)
def test_same_parts_at_every_split(vocabulary, tokenizer, architecture, answer, reasoning, text, calls):
    vocabulary, cuts = cut_at_random(vocabulary, tokenizer, answer, random.Random(0))
    tokenizer = Tokenizer(vocabulary, architecture)
    chat = chat_format(tokenizer, vocabulary, architecture)
    for tokens in cuts:
        events = []
        reader = Reader(tokenizer, chat, ChatRequest(tools=TOOLS), events.append, thinking=chat.can_think)
        for token in tokens:
            reader.push(token)
        reader.finish(turn_ended=True)
        # Encoding each piece shows that it is valid UTF-8.
        pieces = {kind: [e.text.encode() for e in events if type(e) is kind] for kind in (Reasoning, Text)}
        assert all(pieces[Reasoning] + pieces[Text])
        assert (b"".join(pieces[Reasoning]).decode(), b"".join(pieces[Text]).decode()) == (reasoning, text)
        assert [(e.name, json.loads(e.arguments)) for e in events if type(e) is Call] == calls


def test_a_call_comes_as_soon_as_it_is_whole(deepseek, tokenizer):
    events = []
    reader = Reader(tokenizer, deepseek.chat, ChatRequest(tools=TOOLS), events.append, thinking=False)
    for token in tokenizer.encode(block(OSLO)[:-19], special=True):
        reader.push(token)
    assert [event.name for event in events] == ["forecast"]


def test_markup_is_text_when_there_are_no_tools(deepseek, ibm):
    for model, answer in ((deepseek, block(OSLO)), (ibm, f"<|tool_call|>[{OSLO_JSON}]<tool_call>[{OSLO_JSON}]")):
        outcome = model.ask(answer)
        assert (outcome.text, outcome.calls, outcome.finish.reason) == (answer, [], "stop")


def test_markup_spelled_in_plain_tokens_is_text(deepseek, tokenizer):
    assert deepseek.ask(tokenizer.encode(block(OSLO)), tools=TOOLS).text == block(OSLO)


def test_calls_get_fresh_ids_and_end_the_reply(deepseek):
    outcomes = [deepseek.ask(block(OSLO, OSLO), tools=TOOLS) for _ in range(2)]
    assert len({call.id for outcome in outcomes for call in outcome.called}) == 4
    assert outcomes[0].finish.reason == "calls"


def test_a_cut_off_is_reported_as_length(deepseek, tokenizer):
    looping = block(OSLO, invoke("forecast", parameter("city", "again " * 500)))
    outcome = deepseek.ask(looping, tools=TOOLS, max_tokens=400)
    assert (outcome.calls, outcome.finish.reason, outcome.finish.broken_calls) == ([OSLO_CALL], "length", 1)
    assert outcome.text.startswith('<｜DSML｜invoke name="forecast">') and outcome.text in looping

    draft = tokenizer.encode(f"hmm{block(OSLO)}", special=True)
    outcome = deepseek.ask(draft * 2, tools=TOOLS, thinking=True, max_tokens=len(draft))
    assert (outcome.calls, outcome.reasoning, outcome.finish.reason) == ([], f"hmm{block(OSLO)}", "length")


@pytest.mark.parametrize("end", ["<｜end▁of▁sentence｜>", "<end>"])
def test_no_token_that_ends_a_turn_shows(deepseek, end):
    outcome = deepseek.ask(f"A<｜User｜>B{end}C")
    assert (outcome.text, outcome.finish.reason, outcome.finish.usage.answer_tokens) == ("AB", "stop", 3)


def test_a_stop_string_counts_only_in_the_answer_and_cancels_the_request(deepseek):
    deepseek.backend.token_seconds = 0.0002
    outcome = deepseek.ask("END</think>one EN END" + "x" * 1000, thinking=True, stop=["never", "END"])
    assert (outcome.reasoning, outcome.text) == ("END", "one EN ")
    assert (outcome.finish.reason, outcome.finish.stop_string) == ("stop", "END")
    assert outcome.finish.usage[2:4] == (14, 4)
    assert len(deepseek.backend.sequences[-1]) < len(deepseek.request.prompt) + 20

    outcome = deepseek.ask(f"Os{block(OSLO)}", tools=TOOLS, stop=["Oslo", "\n"])
    assert (outcome.text, outcome.calls, outcome.finish.stop_string) == ("Os", [OSLO_CALL], None)


@pytest.mark.parametrize("ending", ["", "STOP more", block(OSLO)])
def test_log_probabilities_spell_the_answer(deepseek, ending):
    outcome = deepseek.ask(f"hmm</think>hello 😀 ST{ending}", thinking=True, tools=TOOLS, stop=["STOP"], top_logprobs=2)
    texts = [event for event in outcome.events if type(event) is Text]
    assert outcome.text == "hello 😀 ST"
    for text in texts:
        assert b"".join(logprob.spelling for logprob in text.logprobs) == text.text.encode()
    assert texts[0].logprobs[0] == (b"hello", -0.25, ((b"hello", -0.25), (b"\n\n", -1.25)))
