import dataclasses
import functools
import random

import numpy as np
import pytest

from converters.errors import Ds4jaxError
from ds4jax.text import Tokenizer
from ds4jax.text.bpe import PATTERNS, splitter, token_bytes


@pytest.mark.parametrize(
    "pieces",
    [
        ["Hello", ",", " world", "!"],
        ["It", "'s", " ", "123", "45", ".", "67"],
        ["a", "  ", "1"],
        ["x", " =", " f", "(y", ");\n\n", "   ", " return"],
        ["你好", "，", "world", " ", "世界"],
        ["café", " 😀\r\n"],
    ],
)
def test_deepseek_pieces(pieces):
    found = splitter("deepseek4").pre_tokenize_str("".join(pieces))
    assert [token_bytes(piece).decode() for piece, _ in found] == pieces


def test_bytes_have_their_ids_in_the_real_deepseek_vocabulary(tokenizer):
    assert tokenizer.encode("a,! 1.\r\n") == [67, 14, 3, 223, 19, 16, 204, 201]


def test_merges_apply_and_nothing_is_added(tokenizer, vocabulary):
    assert [vocabulary.tokens[i] for i in tokenizer.encode("hello all")] == ["hello", "Ġa", "ll"]
    assert tokenizer.encode("") == []
    assert (tokenizer.bos, tokenizer.size) == (0, len(vocabulary.tokens))
    assert tokenizer.stops == {1, tokenizer.added["<end>"]}


def test_any_text_survives_a_round_trip(tokenizer):
    rng = random.Random(0)
    ranges = [range(0x80), range(0x80, 0xD800), range(0xE000, 0x110000)]
    for _ in range(200):
        text = "".join(chr(rng.choice(rng.choice(ranges))) for _ in range(20))
        assert tokenizer.decode(tokenizer.encode(text)) == text


def test_added_tokens_are_plain_text_unless_asked_for(tokenizer):
    for text, token in tokenizer.added.items():
        assert token not in tokenizer.encode(text)
        assert tokenizer.decode(tokenizer.encode(text)) == text
        assert tokenizer.encode(f"a{text}a", special=True) == [67, token, 67]
        assert tokenizer.decode([token], special=True) == text


def test_merges_do_not_lead_to_an_added_token(vocabulary):
    hello = vocabulary.tokens.index("hello")
    tokenizer = Tokenizer(dataclasses.replace(vocabulary, control=[hello]), "deepseek4")
    assert [vocabulary.tokens[i] for i in tokenizer.encode("hello")] == ["hell", "o"]


def test_vocabulary_without_added_tokens(vocabulary):
    tokenizer = Tokenizer(dataclasses.replace(vocabulary, control=[], user_defined=[]), "deepseek4")
    assert tokenizer.encode("hello <think>", special=True) == tokenizer.encode("hello <think>")


def test_control_and_stop_tokens_are_hidden_but_not_those_that_parsers_need(tokenizer):
    text = "<｜User｜><think>a</think>｜DSML｜<|tool_call|><é><end><｜end▁of▁sentence｜>"
    assert tokenizer.decode(tokenizer.encode(text, special=True)) == "<think>a</think>｜DSML｜<|tool_call|><é>"


def test_decode_takes_numpy_ids(tokenizer):
    assert tokenizer.decode(np.array(tokenizer.encode("hello"), np.int32)) == "hello"


@pytest.mark.parametrize(("token", "cause"), [(-1, "outside"), (275, "outside"), (1.0, "integer"), ("a", "integer")])
def test_bad_ids_are_refused(tokenizer, token, cause):
    with pytest.raises(Ds4jaxError, match=cause):
        tokenizer.decode([token])
    with pytest.raises(Ds4jaxError, match=cause):
        tokenizer.stream().push(token)


@pytest.mark.parametrize("special", [False, True])
@pytest.mark.parametrize(("text", "cause"), [("a\ud83d", "lone surrogate, U.D83D"), (b"a", "not bytes")])
def test_bad_text_is_refused(tokenizer, text, cause, special):
    with pytest.raises(Ds4jaxError, match=cause):
        tokenizer.encode(text, special=special)


def test_stream_holds_an_emoji_until_it_is_whole(tokenizer):
    stream = tokenizer.stream()
    assert [stream.push(token) for token in tokenizer.encode("a😀")] == ["a", "", "", "", "😀"]
    assert stream.push(tokenizer.encode("😀")[0]) == ""
    assert stream.flush() == "\ufffd"


@pytest.mark.parametrize("special", [False, True])
def test_stream_joins_to_decode_whatever_the_bytes(tokenizer, special):
    rng = np.random.default_rng(0)
    for tokens in rng.integers(tokenizer.size, size=(1000, 12)):
        stream = tokenizer.stream(special=special)
        text = "".join(map(stream.push, tokens)) + stream.flush()
        assert text.encode() == tokenizer.decode(tokens, special=special).encode()


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        ({"merges": ["h e", "zz q"]}, "merge 1"),
        ({"merges": ["q q"]}, "merge 0"),
        ({"merges": ["he"]}, "merge 0"),
        ({"merges": ["h e l"]}, "merge 0"),
        ({"tokens": []}, "no tokens"),
        ({"tokens": ["\ud800"]}, "surrogate"),
        ({"control": [275]}, "control token 275"),
        ({"user_defined": [-1]}, "user-defined token -1"),
        ({"stops": [999]}, "stop token 999"),
        ({"bos": 999}, "BOS token 999"),
    ],
)
def test_damaged_vocabulary_is_refused(vocabulary, damage, cause):
    with pytest.raises(Ds4jaxError, match=f"damaged vocabulary.*{cause}"):
        Tokenizer(dataclasses.replace(vocabulary, **damage), "deepseek4")


def test_unknown_architecture_is_refused(vocabulary):
    with pytest.raises(Ds4jaxError, match="'llama'"):
        Tokenizer(vocabulary, "llama")


@pytest.mark.parametrize("architecture", PATTERNS)
def test_slices_change_no_token_and_no_place(granite_vocabulary, monkeypatch, architecture):
    words, rng = Tokenizer(granite_vocabulary, architecture), random.Random(0)
    pieces = [
        "the",
        " ",
        "  ",
        "\n",
        "\r\n",
        "'s",
        "'",
        "1234",
        "²",
        "e\u0301",
        "=\u0338",
        "_",
        ".",
        "世界",
        "。",
        "A",
        "😀",
    ]
    parts = [rng.choice([*pieces, None]) for _ in range(4000)]
    whole = words.encode_with_places(parts)
    monkeypatch.setattr("ds4jax.text.tokenizer.LONG_TEXT", 0)
    assert words.encode_with_places(parts) == whole and len(list(words.encode_slices(parts))) > 300


def test_a_text_with_no_words_is_sliced_too(tokenizer):
    sizes = [len(ids) for ids, _ in tokenizer.encode_slices(["x" * 300_000])]
    assert sizes == [2**18, 300_000 - 2**18]


def test_arguments_of_the_wrong_kind_are_named(tokenizer):
    for call in tokenizer.stream, functools.partial(tokenizer.encode, "a"), functools.partial(tokenizer.decode, [5]):
        with pytest.raises(Ds4jaxError, match="special must be True or False"):
            call(special="false")
    with pytest.raises(Ds4jaxError, match="tokens must be"):
        tokenizer.decode(None)
