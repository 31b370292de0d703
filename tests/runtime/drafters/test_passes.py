"""Whatever is drafted, the answer is the one that plain decoding gives."""

import numpy as np
import pytest

import ds4jax
from ds4jax import Ds4jaxError

SAMPLED = {"temperature": 3, "seed": 5, "min_p": 0.02}
PENALISED = {"repetition_penalty": 1.3, "presence_penalty": 0.5, "frequency_penalty": 0.4}


def answer(engine, length=20, **options):
    """To a prompt of this many tokens."""
    digits = "".join(map(str, np.random.default_rng(length).integers(0, 10, 3 * length)))
    prompt = engine.tokenizer.decode(engine.tokenizer.encode(digits)[:length])
    made = engine.generate(prompt, raw=True, **{"temperature": 0, "max_tokens": 40} | options)
    made.text = "".join(made)
    assert len(made.prompt_tokens) == length
    return made


def assert_same(got, plain):
    assert (got.tokens, got.text, got.finish_reason) == (plain.tokens, plain.text, plain.finish_reason)


@pytest.mark.parametrize("options", [{}, PENALISED, SAMPLED | PENALISED], ids=["greedy", "penalised", "sampled"])
def test_every_number_of_accepted_drafts(tiny_engine, any_loop, oracle, options):
    plain = answer(any_loop(tiny_engine), max_tokens=60, **options)
    oracle(tiny_engine, plain, right=(15, 0, 3, 0, 0, 1, 1, 6, 2, 0, 5, 5, 4))
    assert_same(got := answer(tiny_engine, max_tokens=60, spec=8, **options), plain)
    assert 20 < got.accepted < got.drafted


@pytest.mark.parametrize("count", [0, 1, 2, 3, 4, 10, 11])
def test_max_tokens(tiny_engine, any_loop, oracle, count):
    oracle(tiny_engine, plain := answer(any_loop(tiny_engine), max_tokens=count), right=[99])
    assert_same(got := answer(tiny_engine, max_tokens=count, spec=8), plain)
    assert got.accepted == got.drafted


@pytest.mark.parametrize("length", [110, 126, 127])
def test_the_end_of_the_context(tiny_engine, oracle, length):
    oracle(tiny_engine, plain := answer(tiny_engine, length, max_tokens=None))
    assert_same(answer(tiny_engine, length, max_tokens=None, spec=8), plain)
    assert length + len(plain.tokens) == tiny_engine.context


def test_a_stop_string_or_the_end_of_a_turn_among_accepted_drafts(tiny_engine, oracle, monkeypatch):
    whole = answer(tiny_engine, **PENALISED)
    oracle(tiny_engine, whole, right=[99])
    stop = next(text for token in whole.tokens[2:7] if (text := tiny_engine.tokenizer.decode([token])).isascii())
    assert_same(
        answer(tiny_engine, stop=stop, spec=8, **PENALISED),
        plain := answer(tiny_engine, stop=stop, spec=0, **PENALISED),
    )
    assert plain.finish_reason == "stop"

    monkeypatch.setattr(tiny_engine.tokenizer, "stops", {whole.tokens[4]})
    assert_same(answer(tiny_engine, spec=8, **PENALISED), plain := answer(tiny_engine, spec=0, **PENALISED))
    assert plain.finish_reason == "stop"


def test_lookup_drafts_an_answer_that_repeats(tiny_engine):
    loops = {"max_tokens": 100, "frequency_penalty": -3}
    assert_same(got := answer(tiny_engine, spec=8, **loops), answer(tiny_engine, **loops))
    assert got.accepted > 50


@pytest.mark.slow
def test_streamed_granite(tiny_granite, tiny_engine, oracle):
    streamed = ds4jax.load(tiny_granite, context=128, prefill_chunk=32, dtype="float32", expert_cache=3)
    oracle(streamed, plain := answer(tiny_engine))
    assert_same(answer(streamed, spec=8), plain)


@pytest.mark.slow
@pytest.mark.parametrize("length", [1, 120, 123, 126, 368])
def test_deepseek_across_the_window_its_groups_and_the_context(pro, oracle, length):
    """The window and the long groups end at 128, and the context at 384."""
    oracle(pro, plain := answer(pro, length, max_tokens=24), right=(0, 7, 3, 1, 6, 2, 5, 4))
    assert_same(got := answer(pro, length, max_tokens=24, spec=8), plain)
    assert 0 < got.accepted < got.drafted


def test_logits_that_are_not_finite_fail_the_answer_at_their_token(tiny_engine, oracle, spoil_logits):
    oracle(tiny_engine, answer(tiny_engine), right=[99])
    spoil_logits(tiny_engine, 23)
    with pytest.raises(Ds4jaxError, match="token 5 of the answer are not finite"):
        answer(tiny_engine, spec=8)


def test_a_drafter_that_is_never_right_has_no_draft_checked(tiny_engine, oracle):
    oracle(tiny_engine, plain := answer(tiny_engine, max_tokens=100), right=[99])
    text = tiny_engine.loaded.head.text
    text ^= 1
    assert_same(got := answer(tiny_engine, max_tokens=100, spec=8), plain)
    assert got.drafted == 0


@pytest.mark.parametrize("options", [{"spec": 9}, {"spec": -1}, {"spec": 2.0}, {"spec_min_p": 1.5}], ids=str)
def test_bad_options_are_refused_at_the_call(tiny_engine, options):
    with pytest.raises(Ds4jaxError, match=f"{next(iter(options))} must be"):
        tiny_engine.generate("Hi", **options)
