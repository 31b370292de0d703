import dataclasses
import json
import shutil
import sqlite3
from contextlib import closing

import pytest

from converters import Ds4jaxError
from ds4jax.chat.store import FILE_NAME, TokenStore
from ds4jax.text import Tokenizer
from tests.chat.markup import CLOCK, OSLO, TOOLS, block, invoke, parameter

FIRST, NEXT = [{"role": "user", "content": "Weather?"}], {"role": "user", "content": "More."}
ODD_CALL = invoke("forecast", parameter("z", "hello"), parameter("a", '{"y":1.0,  "x":"\\u00e9"}', "false"))


def letter_by_letter(tokenizer, text):
    parts = tokenizer.split_added(text)
    return [t for p in parts for t in ([p] if isinstance(p, int) else [t for c in p for t in tokenizer.encode(c)])]


def sent_back(outcome):
    """As a careless client would: trimmed, with other ids, and the JSON sorted and respaced."""
    calls = [
        {
            "id": f"{i}",
            "function": {"name": name, "arguments": json.dumps(values, sort_keys=True, indent=1).replace(".0", "")},
        }
        for i, (name, values) in enumerate(outcome.calls)
    ]
    texts = {"content": outcome.text.strip() or None, "reasoning_content": outcome.reasoning.strip()}
    results = [{"role": "tool", "tool_call_id": call["id"], "content": "fine"} for call in calls]
    return [{"role": "assistant", "tool_calls": calls} | texts, *(results or [NEXT])]


def converse(model, answers, between=lambda: None, **fields):
    """Every prompt must begin with the one before it and its answer."""
    messages, before = list(FIRST), []
    for answer in [*answers, ""]:
        outcome = model.ask(answer, messages=list(messages), **fields)
        assert model.request.prompt[: len(before)] == before
        assert outcome.finish.usage.cached_tokens >= len(before)
        messages, before = messages + sent_back(outcome), model.backend.sequences[-1]
        between()


@pytest.mark.parametrize("thinking", [False, True])
def test_deepseek_turns_come_back_as_drawn(deepseek, tokenizer, thinking):
    texts = ["hello", " hello\n", f"hello {block(ODD_CALL, CLOCK)}\n", block(OSLO).lstrip()]
    texts = [f"\nhello\n</think>{text}" for text in texts] + [f"unclosed{block(OSLO)}"] if thinking else texts
    converse(deepseek, texts + [letter_by_letter(tokenizer, text) for text in texts], tools=TOOLS, thinking=thinking)


def test_granite_turns_come_back_as_drawn(ibm):
    call = '[{"arguments":{"days":3,"city":"Oslo"},"name":"forecast"}]'
    texts = [f"<tool_call>{call}", f"So <|tool_call|> {call}\n", "Sunny. "]
    converse(ibm, [*texts, letter_by_letter(ibm.tokenizer, "Sunny.")], tools=TOOLS)


def test_turns_outlast_a_restart_in_a_private_file(deepseek, tmp_path):
    deepseek.reopened(folder := tmp_path / "new" / "folder")
    converse(deepseek, [block(ODD_CALL), " hello"], lambda: deepseek.reopened(folder), tools=TOOLS)
    assert [(path.name, path.stat().st_mode & 0o777) for path in folder.iterdir()] == [(FILE_NAME, 0o600)]


def test_only_unusual_turns_are_stored(deepseek, tmp_path):
    deepseek.reopened(tmp_path)
    converse(deepseek, ["hello", "hello ", "hello"])
    deepseek.ask("private </think>hello ", thinking=True)
    deepseek.service.close()
    with closing(sqlite3.connect(tmp_path / FILE_NAME)) as database:
        assert database.execute("SELECT count(*) FROM turns").fetchone() == (1,)


@pytest.mark.parametrize("tools", [[], TOOLS])
def test_dropped_reasoning_stays_dropped_and_a_boundary_precedes_it(deepseek, tools):
    outcome = deepseek.ask("secret</think>hello ", messages=FIRST, thinking=True, tools=tools)
    first, turn = deepseek.request, sent_back(outcome)
    if tools:  # The format would keep it, but this client does not.
        del turn[0]["reasoning_content"]
    deepseek.ask(messages=FIRST + turn, thinking=True, tools=tools)
    assert "secret" not in deepseek.tokenizer.decode(deepseek.request.prompt)
    assert first.boundaries[-1] == len(first.prompt) - 1
    assert deepseek.request.prompt[: first.boundaries[-1]] == first.prompt[:-1]


@pytest.mark.parametrize(
    "answer",
    [
        "A</think>B",
        "A<｜User｜>B",
        "A<é>B",
        "A｜DSML｜B",
        block(invoke("forecast", parameter("city", "a｜DSML｜b"))),
        "A" + block(invoke("forecast", parameter("city", "Oslo"), "unseen words")),
        "A" + block(OSLO)[:-40],
        "A unseen words",
    ],
)
def test_what_a_client_did_not_see_as_markup_never_returns(deepseek, answer):
    messages = FIRST + sent_back(deepseek.ask(answer, messages=FIRST, tools=TOOLS, stop=[" unseen"]))
    deepseek.ask(messages=messages, tools=TOOLS)
    assert deepseek.request.prompt == deepseek.chat.render(messages, thinking=False, tools=TOOLS)


def test_tokens_belong_to_one_conversation_and_one_vocabulary(deepseek, tokenizer, vocabulary, tmp_path):
    deepseek.reopened(tmp_path)
    turn = sent_back(deepseek.ask(letter_by_letter(tokenizer, "hello"), messages=FIRST))
    deepseek.ask(messages=[NEXT, *turn])
    assert deepseek.request.prompt == deepseek.chat.render([NEXT, *turn], thinking=False)

    deepseek.tokenizer = Tokenizer(dataclasses.replace(vocabulary, tokens=[*vocabulary.tokens, "new"]), "deepseek4")
    deepseek.reopened(tmp_path)
    deepseek.ask(messages=FIRST + turn)
    assert deepseek.request.prompt == deepseek.chat.render(FIRST + turn, thinking=False)


def test_store_keeps_to_its_size_and_to_what_is_in_use(tmp_path):
    with closing(TokenStore(tmp_path, max_bytes=100_000)) as store:
        for i in range(100):
            store.put(bytes([i]), [i] * 2000)
            assert store.get([b"\0"]) == {b"\0": [0] * 2000}
        store.put(b"huge", [1] * 100_000)
        assert list(store.get([b"\1", bytes([99]), b"huge"])) == [bytes([99])]
    assert (tmp_path / FILE_NAME).stat().st_size <= 100_000 + 2 * 4096  # An entry is rounded up to pages.


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"not a database" * 100,
        lambda data: data[:5000],
        lambda data: data.replace(b"\x07\0\0\0" * 50, b"\x08\0\0\0" * 50),
        lambda data: data[:63] + b"\x02" + data[64:],  # a later version
    ],
)
def test_damaged_file_is_replaced_with_a_warning(tmp_path, damage):
    with closing(TokenStore(tmp_path)) as store:
        store.put(b"key", [7] * 50)
    (tmp_path / FILE_NAME).write_bytes(damage((tmp_path / FILE_NAME).read_bytes()))
    with pytest.warns(UserWarning, match="replacing"), closing(TokenStore(tmp_path)) as store:
        assert store.get([b"key"]) == {}
        store.put(b"key", [9])
    with closing(TokenStore(tmp_path)) as store:
        assert store.get([b"key"]) == {b"key": [9]}


def test_folder_that_is_a_file_is_refused(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(Ds4jaxError, match="cannot write"):
        TokenStore(tmp_path / "file")


def test_store_goes_on_after_its_folder_is_deleted(tmp_path):
    with closing(TokenStore(folder := tmp_path / "cache")) as store:
        shutil.rmtree(folder)
        with pytest.warns(UserWarning, match=FILE_NAME):
            store.put(b"a", [1])
        store.put(b"b", [2])
    with closing(TokenStore(folder)) as store:
        assert store.get([b"b"]) == {b"b": [2]}
