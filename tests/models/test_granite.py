"""Granite's real weights, against what `transformers` computes in float32."""

import contextlib
import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import ds4jax
from ds4jax.text import read_text
from tests.serving import Server, until

pytestmark = pytest.mark.usefixtures("optimised")
FOLDER = Path(__file__).parents[1] / "reference"
REFERENCE = json.loads((FOLDER / "granite.json").read_text("utf-8"))
QUESTIONS = json.loads((FOLDER / "questions.json").read_text("utf-8"))["pairs"]
OPTIONS = {"context": 1280, "prefill_chunk": 512, "dtype": "float32"}


@pytest.fixture(scope="module")
def engine():
    return ds4jax.load(REFERENCE["model"], **OPTIONS)


def perplexity(engine):
    value = engine.perplexity(engine.tokenizer.encode(read_text(FOLDER / REFERENCE["perplexity"]["file"])))
    print(f"perplexity {value:.5f}")
    return value


@pytest.mark.slow
@pytest.mark.parametrize("chat", REFERENCE["chats"], ids=lambda chat: chat["name"])
def test_greedy_tokens(engine, chat):
    answer = engine.generate(chat["messages"], max_tokens=len(chat["greedy_ids"]), temperature=0)

    assert "".join(answer) == chat["text"]
    assert (answer.prompt_tokens, answer.tokens) == (chat["prompt_ids"], chat["greedy_ids"])


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    flags = "--ctx", 512, "--prefill-chunk", 32, "--parallel", 2, "--spec", 4
    folder = tmp_path_factory.mktemp("server")
    with contextlib.closing(Server(REFERENCE["model"], folder, *flags, optimised=True)) as server:
        server.wait()
        yield server


@pytest.mark.slow
def test_drafts_and_a_schema_in_one_served_batch(server):
    def ask(text, **fields):
        body = {"messages": [{"role": "user", "content": text}], "temperature": 0, "max_tokens": 48} | fields
        with server.ask("/v1/chat/completions", body) as response:
            reply = json.load(response)
        assert reply["usage"]["completion_tokens_details"]["accepted_prediction_tokens"] >= 5
        return reply["choices"][0]["message"]["content"]

    line = "The quick brown fox jumps over the lazy dog, and then runs far away into the dark green forest."
    schema = {"type": "object", "properties": {"sentence": {"type": "string"}}, "required": ["sentence"]}
    form = {"type": "json_schema", "json_schema": {"name": "s", "schema": schema | {"additionalProperties": False}}}
    with ThreadPoolExecutor(2) as pool:
        free = pool.submit(ask, f"Correct the spelling, and change nothing else: {line.replace('quick', 'qiuck')}")
        held = pool.submit(ask, f"Put this sentence into JSON, unchanged: {line}", response_format=form)
        until(lambda: server.get("/status")[1]["running"] == 2 or free.done() or held.done())
        assert not (free.done() or held.done())
    assert line in free.result() and json.loads(held.result()) == {"sentence": line}


@pytest.mark.slow
def test_a_tool_round_trip_through_the_server(server):
    def ask():
        with server.ask("/v1/chat/completions", {"messages": messages, "tools": tools, "temperature": 0}) as response:
            reply = json.load(response)
        messages.append(reply["choices"][0]["message"])
        return reply["usage"]

    schema = {"type": "object", "properties": {"city": {"type": "string"}}}
    tools = [{"type": "function", "function": {"name": "get_weather", "parameters": schema}}]
    messages = [{"role": "system", "content": "Use tools."}, {"role": "user", "content": "Weather in Oslo?"}]
    first, (call,) = ask(), messages[-1]["tool_calls"]
    messages.append({"role": "tool", "tool_call_id": call["id"], "content": '{"temperature": "17 C"}'})
    second = ask()

    assert (call["function"]["name"], json.loads(call["function"]["arguments"])) == ("get_weather", {"city": "Oslo"})
    assert "17" in messages[-1]["content"]
    assert second["prompt_tokens_details"]["cached_tokens"] == first["total_tokens"]


@pytest.mark.slow
def test_the_requests_of_lm_evaluation_harness_get_the_scores_of_transformers(server):
    """`make_questions.py` runs the harness itself."""
    pairs = QUESTIONS[:8]
    body = {"prompt": [pair["ids"] for pair in pairs], "temperature": 0, "max_tokens": 1, "logprobs": 1, "echo": True}
    with server.ask("/v1/completions", body) as response:
        choices = json.load(response)["choices"]
    for pair, choice in zip(pairs, choices, strict=True):
        own, tops = (
            choice["logprobs"][name][pair["context_tokens"] : -1] for name in ("token_logprobs", "top_logprobs")
        )
        assert sum(own) == pytest.approx(pair["logprob"], abs=1e-3)
        assert (own == [max(top.values()) for top in tops]) == pair["greedy"]
    assert server.get("/status")[1]["late_compiles"] == 0


@pytest.mark.slow
def test_scores(engine):
    pairs = QUESTIONS[-4:]
    got = engine.score((pair["context"], pair["continuation"]) for pair in pairs)
    assert got == [(pytest.approx(pair["logprob"], abs=1e-3), pair["greedy"]) for pair in pairs]


@pytest.mark.slow
def test_first_logits(engine):
    chat = REFERENCE["chats"][0]
    logits = np.asarray(engine.session().prefill(chat["prompt_ids"]))
    np.testing.assert_allclose(logits[chat["top_ids"]], chat["top_logits"], atol=1e-3)


@pytest.mark.slow
def test_perplexity(engine):
    assert perplexity(engine) == pytest.approx(REFERENCE["perplexity"]["value"], rel=1e-4)


@pytest.mark.slow
def test_q8_0_moves_perplexity_by_under_one_percent(tmp_path):
    try:
        ds4jax.convert(REFERENCE["model"], tmp_path / "q8", quantize="q8_0")
        value = perplexity(ds4jax.load(tmp_path / "q8", **OPTIONS))
    finally:
        shutil.rmtree(tmp_path / "q8", ignore_errors=True)  # pytest would keep its 1.4 GiB
    assert value == pytest.approx(REFERENCE["perplexity"]["value"], rel=0.01)


@pytest.mark.parametrize("expert_cache", ["auto", 2])
def test_bfloat16_on_this_machines_kernels_follows_float32(tiny_granite, tiny_engine, expert_cache):
    tokens = np.random.default_rng(0).integers(1, 320, 50)
    session = ds4jax.load(tiny_granite, context=128, dtype="bfloat16", expert_cache=expert_cache).session()
    got = np.vstack([*session.all_logits(tokens[:40]), *(session.decode(token) for token in tokens[40:])])
    want = tiny_engine.logits(tokens)
    # Bfloat16 rounds by 0.2% at each of some ten products. The median leaves out tokens whose experts flip.
    error = np.linalg.norm(got - want, axis=1) / np.linalg.norm(want, axis=1)
    assert np.median(error[:40]) < 0.02 and np.median(error[40:]) < 0.02
