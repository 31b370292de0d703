import math
import time

import jax
import numpy as np
import psutil
import pytest

import ds4jax
from ds4jax import Ds4jaxError
from ds4jax.runtime import feeder
from ds4jax.runtime.chunks import CHUNK_SIZES, Chunks
from ds4jax.runtime.stage import Stage
from tests.model_files import write_granite


def assert_close(got, want):
    np.testing.assert_allclose(got, want, atol=1e-3, rtol=0)


@pytest.mark.parametrize("streaming", [False, True])
@pytest.mark.parametrize("chunk", [1, 32, 100, 4096])
def test_cut_covers_any_prompt_with_few_sizes(chunk, streaming):
    for count in (0, 1, 31, 32, 33, 127, 128, 129, 2049, 4096, 4097, 19968):
        pieces = list(Chunks(chunk, streaming=streaming).cut(count))
        assert sum(length for length, _ in pieces) == count
        assert all(0 < length <= size <= chunk and size in (*CHUNK_SIZES, chunk) for length, size in pieces)


def test_cut_avoids_padding_unless_experts_would_stream_again():
    assert list(Chunks(4096, streaming=False).cut(129)) == [(128, 128), (1, 32)]
    assert list(Chunks(4096, streaming=False).cut(300)) == [(300, 512)]
    assert list(Chunks(4096, streaming=True).cut(129)) == [(129, 512)]
    assert list(Chunks(4096, streaming=True).cut(4097)) == [(4096, 4096), (1, 32)]


def test_decode_goes_on_whatever_comes_between_its_calls(tiny_engine, any_loop, tokens, tmp_path):
    want, (one, other) = tiny_engine.logits(tokens[:30]), (any_loop(tiny_engine).session() for _ in range(2))
    between = {
        3: lambda: other.decode(5),
        6: lambda: time.sleep(2 * feeder.PATIENCE_SECONDS),
        9: lambda: one.save(tmp_path / "talk"),
        12: lambda: one.prefill(tokens[13:17]),
        19: lambda: list(tiny_engine.generate("Hi", max_tokens=2)),
        22: lambda: tiny_engine.pools,
    }
    while (position := one.position) < 30:
        logits = one.decode(tokens[position])
        assert_close(logits + 0, want[position])
        between.get(position, lambda: None)()
    assert_close(tiny_engine.restore(tmp_path / "talk").decode(tokens[10]), want[10])


def test_sessions_do_not_disturb_each_other(tiny_engine, tokens):
    one, other = tiny_engine.session(), tiny_engine.session()
    one.prefill(tokens[:20])
    other.prefill(tokens[50:90])
    assert_close(one.decode(tokens[20]), tiny_engine.logits(tokens[:21])[20])


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ([], "no tokens"),
        ("text", "flat sequence"),
        ([1.5], "flat sequence"),
        ([[1], [2, 3]], "flat sequence"),
        ([5, -1], "token -1 is outside"),
        ([323], "token 323 is outside the vocabulary of 323"),
        ([2**32 + 1], "is outside"),
        ([1] * 126, "129 tokens do not fit the context of 128"),
    ],
)
def test_bad_tokens_leave_the_session_as_it_was(tiny_engine, tokens, bad, message):
    session = tiny_engine.session()
    session.prefill(tokens[:3])
    with pytest.raises(Ds4jaxError, match=message):
        session.prefill(bad)
    assert_close(session.decode(tokens[3]), tiny_engine.logits(tokens[:4])[3])


def test_the_context_fills_to_its_last_place(tiny_engine, any_loop, tokens):
    session = any_loop(tiny_engine).session()
    session.prefill(tokens[:126])
    session.decode(tokens[126])
    assert_close(session.decode(tokens[127]), tiny_engine.logits(tokens[:128])[127])
    with pytest.raises(Ds4jaxError, match="do not fit"):
        session.decode(1)


def test_an_interrupt_between_chunks_leaves_the_session_as_it_was(tiny_engine, tokens, monkeypatch):
    session, prefill = tiny_engine.session(), Stage.prefill
    session.prefill(tokens[:5])

    def interrupted(*arguments):
        prefill(*arguments)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Stage, "prefill", interrupted)
        session.prefill(tokens[50:120])
    assert session.position == 5
    assert_close(session.decode(tokens[5]), tiny_engine.logits(tokens[:6])[5])


def test_a_prefill_that_runs_out_of_memory_goes_on_in_smaller_chunks(tiny_engine, tokens, monkeypatch):
    prefill, want = Stage.prefill, tiny_engine.logits(tokens[:120])[-1]
    answer = "".join(tiny_engine.generate("1" * 100, raw=True, max_tokens=4, temperature=0))

    def cramped(stage, caches, batch, *rest):
        if batch.tokens.size > 32:
            jax.tree.map(lambda leaf: leaf.delete(), caches)
            raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: out of memory")
        return prefill(stage, caches, batch, *rest)

    monkeypatch.setattr(Stage, "prefill", cramped)
    monkeypatch.setattr(Stage, "prepare", lambda *_, **__: None)
    (session := tiny_engine.session()).prefill(tokens[:9])
    monkeypatch.setattr(tiny_engine.loaded.chunks, "largest", 128)
    with pytest.warns(UserWarning, match="a chunk of 128 tokens ran out of memory: going on with 32"):
        assert_close(session.prefill(tokens[9:120]), want)
    tiny_engine.loaded.chunks.largest = 128
    with pytest.warns(UserWarning, match="going on with 32"):
        assert "".join(tiny_engine.generate("1" * 100, raw=True, max_tokens=4, temperature=0)) == answer


def test_perplexity_scores_a_long_text_in_stretches(tiny_engine, tokens):
    logits = np.concatenate([tiny_engine.logits(tokens[:128]), tiny_engine.logits(tokens[128:-1])]).astype(np.float64)
    losses = np.log(np.exp(logits).sum(1)) - logits[np.arange(len(logits)), tokens[1:]]
    assert tiny_engine.perplexity(tokens) == pytest.approx(math.exp(losses.mean()), rel=1e-5)
    with pytest.raises(Ds4jaxError, match="at least two"):
        tiny_engine.perplexity([1])


def test_an_unused_context_takes_no_ram(tmp_path):
    model = write_granite(tmp_path, max_position_embeddings=2**19)
    session = ds4jax.load(model, context=2**19, device="cpu").session()  # 1 GiB of keys and values
    before = psutil.Process().memory_info().rss
    session.prefill([1, 2, 3]).block_until_ready()
    assert psutil.Process().memory_info().rss - before < 2**28


@pytest.mark.slow
def test_a_restored_deepseek_session_goes_on_bit_for_bit(pro, tokens, tmp_path):
    """From inside a group, from the end of a page, and from the next page."""
    session, ids = pro.session(), np.tile(tokens, 2)
    for length in (131, 256, 290):
        session.prefill(ids[session.position : length])
        session.save(tmp_path / "talk")
        restored = pro.restore(tmp_path / "talk")
        assert restored.tokens == ids[:length].tolist()
        np.testing.assert_array_equal(restored.prefill(ids[length:][:9]), session.prefill(ids[length:][:9]))
