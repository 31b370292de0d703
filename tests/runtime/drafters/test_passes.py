"""Whatever is drafted, the answer is the one that plain decoding gives."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import ds4jax
from benchmarks.speculation import verification_cost
from ds4jax import Ds4jaxError, Session
from ds4jax.runtime.drafters import settings
from ds4jax.runtime.drafters.pacing import assumed_costs
from ds4jax.runtime.drafters.passes import Speculation
from ds4jax.runtime.stage import Runner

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


@pytest.fixture(params=[False, True], ids=["in_turn", "run_ahead"])
def either_order(request, monkeypatch):
    tokens = Speculation.tokens
    monkeypatch.setattr(Speculation, "tokens", lambda self, count, _: tokens(self, count, request.param))


def test_nothing_compiles_once_the_clock_runs(tiny_engine, monkeypatch, caplog):
    """First in the file, where the programs for drafts are still to be compiled."""
    chunks = Session._chunks
    monkeypatch.setattr(Session, "_chunks", lambda *arguments: caplog.clear() or chunks(*arguments))
    with jax.log_compiles():
        assert answer(tiny_engine, spec=8, frequency_penalty=-3).drafted
    assert "Compiling" not in caplog.text


@pytest.mark.usefixtures("either_order")
@pytest.mark.parametrize("options", [{}, PENALISED, SAMPLED | PENALISED], ids=["greedy", "penalised", "sampled"])
def test_every_number_of_accepted_drafts(tiny_engine, oracle, options):
    plain = answer(tiny_engine, max_tokens=60, **options)
    oracle(plain, 8, right=(7, 7, 0, 3, None, None, 1, 1, 6, 2, None, 5, 5, 4))
    assert_same(got := answer(tiny_engine, max_tokens=60, spec=8, **options), plain)
    assert 20 < got.accepted < got.drafted


@pytest.mark.usefixtures("either_order")
@pytest.mark.parametrize("count", [0, 1, 2, 3, 9, 10])
def test_max_tokens(tiny_engine, oracle, count):
    oracle(plain := answer(tiny_engine, max_tokens=count), 8, right=[7])
    assert_same(got := answer(tiny_engine, max_tokens=count, spec=8), plain)
    assert got.accepted == got.drafted


@pytest.mark.parametrize("length", [110, 126, 127])
def test_the_end_of_the_context(tiny_engine, oracle, length):
    oracle(plain := answer(tiny_engine, length, max_tokens=None), 8)
    assert_same(answer(tiny_engine, length, max_tokens=None, spec=8), plain)
    assert length + len(plain.tokens) == tiny_engine.context


def test_a_stop_string_or_the_end_of_a_turn_among_accepted_drafts(tiny_engine, oracle, monkeypatch):
    whole = answer(tiny_engine, **PENALISED)
    oracle(whole, 8, right=[7])
    stop = next(text for token in whole.tokens[2:7] if (text := tiny_engine.tokenizer.decode([token])).isascii())
    assert_same(
        answer(tiny_engine, stop=stop, spec=8, **PENALISED), plain := answer(tiny_engine, stop=stop, **PENALISED)
    )
    assert plain.finish_reason == "stop"

    monkeypatch.setattr(tiny_engine.tokenizer, "stops", {whole.tokens[4]})
    assert_same(answer(tiny_engine, spec=8, **PENALISED), plain := answer(tiny_engine, **PENALISED))
    assert plain.finish_reason == "stop"


def test_lookup_drafts_an_answer_that_repeats(tiny_engine):
    loops = {"max_tokens": 100, "frequency_penalty": -3}
    assert_same(got := answer(tiny_engine, spec=8, **loops), answer(tiny_engine, **loops))
    assert got.accepted > 50


@pytest.fixture
def paced_as_on_a_cpu(tiny_engine, monkeypatch):
    monkeypatch.setattr(tiny_engine._runner, "queues", False)
    monkeypatch.setattr(settings, "assumed_costs", lambda *_, **__: assumed_costs("cpu", streaming=False))


@pytest.mark.usefixtures("paced_as_on_a_cpu")
def test_drafts_that_fail_are_given_up(tiny_engine, oracle):
    oracle(plain := answer(tiny_engine, max_tokens=100), 8, right=[0], paced=True)
    assert_same(got := answer(tiny_engine, max_tokens=100, spec=8), plain)
    assert got.accepted == 0 < got.drafted < 15


def test_streamed_granite(tiny_granite, tiny_engine, oracle):
    streamed = ds4jax.load(tiny_granite, context=128, prefill_chunk=32, dtype="float32", expert_cache=3)
    oracle(plain := answer(tiny_engine), 8)
    assert_same(answer(streamed, spec=8), plain)


@pytest.mark.parametrize("length", [1, 120, 123, 126, 368])
def test_deepseek_across_the_window_its_groups_and_the_context(pro, oracle, length):
    """The window and the long groups end at 128, and the context at 384."""
    oracle(plain := answer(pro, length, max_tokens=24), 8, right=(0, 7, 3, 1, 6, 2, 5, 4))
    assert_same(got := answer(pro, length, max_tokens=24, spec=8), plain)
    assert 0 < got.accepted < got.drafted


@pytest.mark.usefixtures("paced_as_on_a_cpu")
def test_logits_that_are_not_finite_fail_the_answer_at_their_token(tiny_engine, oracle, monkeypatch):
    oracle(answer(tiny_engine), 8, right=[7])
    verify = Runner.verify

    def spoilt(*arguments):
        logits, hidden, state = verify(*arguments)
        return logits.at[:, 3].set(jnp.nan, mode="drop"), hidden, state

    monkeypatch.setattr(Runner, "verify", spoilt)
    with pytest.raises(Ds4jaxError, match="token 5 of the answer are not finite"):
        answer(tiny_engine, spec=8)


def test_the_benchmark_runs(tiny_engine):
    assert verification_cost(tiny_engine, drafts=7) > 0


@pytest.mark.parametrize("options", [{"spec": 9}, {"spec": -1}, {"spec": 2.0}, {"spec_min_p": 1.5}], ids=str)
def test_bad_options_are_refused_at_the_call(tiny_engine, options):
    with pytest.raises(Ds4jaxError, match=f"{next(iter(options))} must be"):
        tiny_engine.generate("Hi", **options)
