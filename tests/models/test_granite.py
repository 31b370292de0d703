"""Granite's real weights, against what `transformers` computes in float32."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import ds4jax
from ds4jax.text import read_text

FOLDER = Path(__file__).parents[1] / "reference"
REFERENCE = json.loads((FOLDER / "granite.json").read_text("utf-8"))
OPTIONS = {"context": 1280, "prefill_chunk": 512, "dtype": "float32"}


@pytest.fixture(scope="module")
def engine():
    return ds4jax.load(REFERENCE["model"], **OPTIONS)


def perplexity(engine):
    value = engine.perplexity(engine.tokenizer.encode(read_text(FOLDER / REFERENCE["perplexity"]["file"])))
    print(f"perplexity {value:.5f}")
    return value


@pytest.mark.parametrize("chat", REFERENCE["chats"], ids=lambda chat: chat["name"])
def test_greedy_tokens(engine, chat):
    answer = engine.generate(chat["messages"], max_tokens=len(chat["greedy_ids"]), temperature=0)

    assert "".join(answer) == chat["text"]
    assert (answer.prompt_tokens, answer.tokens) == (chat["prompt_ids"], chat["greedy_ids"])


def test_first_logits(engine):
    chat = REFERENCE["chats"][0]
    logits = np.asarray(engine.session().prefill(chat["prompt_ids"]))
    np.testing.assert_allclose(logits[chat["top_ids"]], chat["top_logits"], atol=1e-3)


def test_perplexity(engine):
    assert perplexity(engine) == pytest.approx(REFERENCE["perplexity"]["value"], rel=1e-4)


def test_q8_0_moves_perplexity_by_under_one_percent(tmp_path):
    try:
        ds4jax.convert(REFERENCE["model"], tmp_path / "q8", quantize="q8_0")
        value = perplexity(ds4jax.load(tmp_path / "q8", **OPTIONS))
    finally:
        shutil.rmtree(tmp_path / "q8", ignore_errors=True)  # pytest would keep its 1.4 GiB
    assert value == pytest.approx(REFERENCE["perplexity"]["value"], rel=0.01)
