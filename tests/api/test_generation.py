import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from ds4jax import Ds4jaxError, Session
from ds4jax.api.decoding import Decoding
from ds4jax.cli.sweep import Scripted, Sweep
from ds4jax.runtime.sampler import Sampler, SamplingParams

VOCAB = 323


@pytest.fixture
def script(tiny_engine, monkeypatch):
    """Makes the model answer with these tokens. None stands for logits that are not finite."""

    def install(tokens):
        rows = (jnp.full(VOCAB, jnp.nan) if t is None else jnp.zeros(VOCAB).at[t].set(50) for t in tokens)
        monkeypatch.setattr(tiny_engine._runner, "replays", False)
        for method in ("prefill", "decode"):
            monkeypatch.setattr(Session, method, lambda *_: next(rows))

    return install


@pytest.fixture(params=["step by step", "in bursts", "in queued bursts"])
def any_loop(request, tiny_engine, monkeypatch):
    monkeypatch.setattr(tiny_engine._runner, "replays", "bursts" in request.param)
    monkeypatch.setattr(tiny_engine._runner, "queues", "queued" in request.param)


@pytest.mark.usefixtures("any_loop")
def test_greedy_tokens_are_the_best_of_the_logits(tiny_engine):
    answer, count = tiny_engine.generate("Hello", temperature=0, max_tokens=40), 40
    assert "".join(answer) == tiny_engine.tokenizer.decode(answer.tokens)
    assert (len(answer.tokens), answer.finish_reason) == (count, "length")
    assert tiny_engine.logits(answer.prompt_tokens + answer.tokens[:-1])[-count:].argmax(1).tolist() == answer.tokens


def test_compiling_bursts_runs_two_steps_that_change_nothing(tiny_engine, tokens, monkeypatch):
    runner, left = tiny_engine._runner, []

    def watched(*args, real=runner.burst):
        state, burst = real(*args)
        left.append(int(burst.chooser.place))
        return state, burst

    monkeypatch.setattr(runner, "replays", True)
    monkeypatch.setattr(runner, "burst", watched)
    (session := tiny_engine.session()).prefill(tokens[:9])
    before = jax.device_get(jax.tree.map(jnp.copy, session._state))
    Decoding(session, Scripted.of(tiny_engine, [], 19)).compile([1], decode=True)
    assert left == [1, 1]
    jax.tree.map(np.testing.assert_array_equal, session._state, before)


@pytest.mark.usefixtures("any_loop")
def test_every_loop_draws_what_the_sampler_does(tiny_engine):
    options = {"temperature": 3, "frequency_penalty": 0.5}
    list(answer := tiny_engine.generate("Hi", seed=7, max_tokens=40, **options))
    sampler = Sampler(SamplingParams(**options), 7, answer.prompt_tokens, VOCAB, jax.devices()[0])
    logits = tiny_engine.logits(answer.prompt_tokens + answer.tokens[:-1])[len(answer.prompt_tokens) - 1 :]
    assert [int(sampler(row)[1]) for row in logits] == answer.tokens


@pytest.mark.usefixtures("any_loop")
@pytest.mark.parametrize("forced", [False, True])
def test_a_sweep_goes_back_after_decoding(tiny_engine, tokens, forced):
    logits = tiny_engine.logits(tokens[:60])
    for row in Sweep(tiny_engine, tokens, [20, 40], decode=19, teacher_forced=forced):
        np.testing.assert_allclose(row.logits, logits[row.context - 1], atol=1e-4)
        assert len(row.decoded) == len(row.step_seconds) == 19
        assert (row.decoded == tokens[row.context :][:19].tolist()) == forced


@pytest.mark.usefixtures("any_loop")
@pytest.mark.parametrize("decode", [0, 2])
def test_a_sweep_prefills_no_token_twice(tiny_engine, tokens, monkeypatch, decode):
    sweep = Sweep(tiny_engine, tokens, [20, 40], decode=decode, teacher_forced=False)
    monkeypatch.setattr(sweep._session, "_new_state", None)
    assert [row.prefill_tokens for row in sweep] == [20, 20]


def test_nothing_compiles_once_the_clock_runs(tiny_engine, monkeypatch, caplog):
    prefill = Session.prefill
    monkeypatch.setattr(Session, "prefill", lambda *arguments: caplog.clear() or prefill(*arguments))
    with jax.log_compiles():
        jax.jit(lambda: 0)()
        assert "Compiling" in caplog.text
        list(tiny_engine.generate("Hi", max_tokens=4, temperature=0, top_k=2))  # a sampler that is new here
    assert "Compiling" not in caplog.text


def test_a_seed_repeats_an_answer(tiny_engine):
    first, again, other = ("".join(tiny_engine.generate("Hi", max_tokens=12, temperature=5, seed=s)) for s in (1, 1, 2))
    assert first == again != other


def test_the_end_of_a_turn_is_not_shown_and_an_emoji_arrives_whole(tiny_engine, script):
    tokens = [*tiny_engine.tokenizer.encode("a😀"), 0]
    script([*tokens, 5])
    answer = tiny_engine.generate("Hi")
    assert list(answer) == ["a", "😀"]
    assert (answer.tokens, answer.finish_reason) == (tokens, "stop")


@pytest.mark.parametrize(
    ("stop", "text", "reason"),
    [("2 3", "1 ", "stop"), (["4", "3"], "1 2 ", "stop"), ("1", "", "stop"), ("4 5", "1 2 3 4", "length")],
)
def test_stop_strings(tiny_engine, script, stop, text, reason):
    script(tokens := tiny_engine.tokenizer.encode("1 2 3 4"))
    answer = tiny_engine.generate("Hi", stop=stop, max_tokens=len(tokens))
    assert ("".join(answer), answer.finish_reason) == (text, reason)


@pytest.mark.parametrize("count", [0, 1])
def test_the_shortest_answers(tiny_engine, count):
    answer = tiny_engine.generate("Hi", max_tokens=count, temperature=0)
    list(answer)
    assert (len(answer.tokens), answer.finish_reason) == (count, "length")


@pytest.mark.parametrize("max_tokens", [None, 384_000])
def test_a_full_context_ends_the_answer(tiny_engine, max_tokens):
    answer = tiny_engine.generate("7" * 125, raw=True, max_tokens=max_tokens, temperature=0)
    list(answer)
    assert (len(answer.prompt_tokens), len(answer.tokens), answer.finish_reason) == (125, 3, "length")


def test_logits_that_are_not_finite_fail_the_answer(tiny_engine, script):
    script([40, None, 40])
    with pytest.raises(Ds4jaxError, match="token 2 of the answer are not finite"):
        list(tiny_engine.generate("Hi"))


def test_messages_and_a_system_prompt_render_alike(tiny_engine):
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]
    assert tiny_engine.prompt_tokens(messages) == tiny_engine.prompt_tokens("Hi", system="Be brief.")
    assert "system" not in tiny_engine.tokenizer.decode(tiny_engine.prompt_tokens("Hi"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"temperature": -1}, "temperature"),
        ({"temperature": math.nan}, "temperature"),
        ({"temperature": "hot"}, "temperature"),
        ({"top_k": 1.5}, "top_k"),
        ({"top_p": 1.1}, "top_p"),
        ({"min_p": -0.1}, "min_p"),
        ({"repetition_penalty": 0}, "repetition_penalty"),
        ({"presence_penalty": math.inf}, "presence_penalty"),
        ({"frequency_penalty": None}, "frequency_penalty"),
        ({"seed": 2**64}, "seed"),
        ({"max_tokens": -1}, "max_tokens"),
        ({"max_tokens": True}, "max_tokens"),
        ({"stop": ""}, "stop string"),
        ({"stop": [5]}, "stop string"),
        ({"stop": 5}, "stop must be"),
        ({"prompt": None}, "prompt must be"),
        ({"prompt": [1, 2]}, "message"),
        ({"prompt": "", "raw": True}, "no tokens"),
        ({"system": "x", "raw": True}, "raw prompt"),
        ({"prompt": "7" * 128, "raw": True}, "no room in the context of 128"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_bad_arguments_are_refused_at_the_call(tiny_engine, options, message):
    with pytest.raises(Ds4jaxError, match=message):
        tiny_engine.generate(**{"prompt": "Hi"} | options)
