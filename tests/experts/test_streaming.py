"""Results never depend on where the experts are."""

import errno
import os
import re

import jax
import numpy as np
import pytest

import ds4jax
from converters.source import SourceModel
from ds4jax import Ds4jaxError
from tests.memory.answers import await_full_ram

TOKENS = np.random.default_rng(0).integers(1, 320, 50)


def assert_close(got, want):
    np.testing.assert_allclose(got, want, atol=1e-4, rtol=0)


def load(model, **options):
    return ds4jax.load(model, context=128, prefill_chunk=32, dtype="float32", **options)


@pytest.fixture(scope="module")
def logits(tiny_engine):
    return tiny_engine.logits(TOKENS)


@pytest.fixture(scope="module")
def narrow(tiny_granite):
    """One slot, so each of a token's experts is read from disk."""
    return load(tiny_granite, expert_cache=1, host_cache=0)


@pytest.fixture
def reads(monkeypatch):
    keys, read_expert = [], SourceModel.read_expert

    def noted(self, layer, expert, out, **options):
        keys.append((layer, expert))
        read_expert(self, layer, expert, out, **options)

    monkeypatch.setattr(SourceModel, "read_expert", noted)
    return keys


def check(engine, logits):
    session = engine.session()
    assert_close(session.prefill(TOKENS[:40]), logits[39])
    assert_close(np.stack([session.decode(token) for token in TOKENS[40:]]), logits[40:])


def test_one_slot_is_enough(narrow, logits):
    check(narrow, logits)
    assert [len(pool.words) for pool in narrow.pools] == [1]


@pytest.mark.parametrize(("slots", "host_slots", "read_once"), [(5, 3, False), (16, 0, True)])
def test_logits_do_not_depend_on_the_caches(tiny_granite, logits, reads, slots, host_slots, read_once):
    engine = load(tiny_granite, expert_cache=slots, host_cache=host_slots, streaming=True)
    await_full_ram(engine)
    assert sorted(reads) == [(0, 0), *[(0, 0), (0, 1), (1, 0)][:host_slots]]  # for the digest, and to fill RAM
    reads.clear()
    check(engine, logits)
    assert [len(pool.words) for pool in engine.pools] == [slots]
    assert (len(reads) == len(set(reads))) == read_once
    traffic = engine.traffic
    assert traffic.from_disk == len(reads)
    records = traffic.from_ram + traffic.from_disk + traffic.guessed - traffic.guessed_right
    assert traffic.moved_bytes == records * engine.pools[0].slot_bytes
    engine.session().decode(TOKENS[0])
    added = engine.traffic - traffic
    assert added.from_pool + added.from_ram + added.from_disk == 4  # two experts in each of two layers


def test_a_short_prefill_moves_only_its_own_experts(narrow, reads):
    narrow.session().prefill(TOKENS[:1])
    assert sorted(layer for layer, _ in reads) == [0, 0, 1, 1]


@pytest.mark.parametrize("count", [1, 40], ids=["decode", "prefill"])
def test_a_read_error_reaches_the_caller_and_the_session_goes_on(narrow, tiny_granite, logits, monkeypatch, count):
    session, read_expert = narrow.session(), SourceModel.read_expert
    session.prefill(TOKENS[:5])

    def append():
        return session.decode(TOKENS[5]) if count == 1 else session.prefill(TOKENS[5 : 5 + count])

    def fail(*_):
        raise OSError(errno.EIO, "Input/output error")

    def failing_in_the_last_layer(self, layer, expert, out, **options):
        if layer == 1:
            out[:] = -1
            patch.setattr(os, "preadv", fail)
        read_expert(self, layer, expert, out, **options)

    message = re.escape(str(tiny_granite / "model.safetensors")) + r".*Input/output error \(layer 1, expert \d\)"
    with monkeypatch.context() as patch, pytest.raises(Ds4jaxError, match=message):
        patch.setattr(SourceModel, "read_expert", failing_in_the_last_layer)
        append()
    assert session.position == 5
    assert_close(append(), logits[4 + count])


def test_a_read_error_fails_a_resident_load(tiny_granite, monkeypatch):
    def fail(*_, **__):
        raise Ds4jaxError("read failed")

    monkeypatch.setattr(SourceModel, "read_expert", fail)
    with pytest.raises(Ds4jaxError, match="read failed"):
        load(tiny_granite)


def test_step_streams_under_a_callers_jit(tiny_granite, logits):
    engine, step = load(tiny_granite, expert_cache=3), jax.jit(ds4jax.step, donate_argnums=(1, 2))
    pools, state = engine.pools, engine.new_state()
    for position, token in enumerate(TOKENS[:6]):
        got, pools, state = step(engine.model, pools, state, np.array([[token]], np.int32), np.ones(1, np.int32))
        assert_close(got[0], logits[position])


@pytest.mark.slow
def test_step_streams_under_vmap_and_fetches_an_expert_once(tiny_granite, tiny_engine):
    engine, texts, lengths = load(tiny_granite, streaming=True), TOKENS[:48].reshape(3, 2, 8), np.int32([7, 3])
    step = jax.jit(jax.vmap(ds4jax.step, (None, None, 0, 0, None), (0, None, 0)))
    pools, state = engine.pools, jax.tree.map(lambda x: np.stack([x] * 3), engine.new_state(2))

    _, pools, state = step(engine.model, pools, state, np.int32(texts), lengths)
    got, (pool,), _ = step(engine.model, pools, state, np.int32(texts[:, [0, 1], lengths, None]), np.int32([1, 1]))

    assert_close(got, [[tiny_engine.logits(text)[n] for text, n in zip(pair, lengths, strict=True)] for pair in texts])
    assert 0 < pool.count_traffic().moved_bytes <= pool.words.nbytes
    with pytest.raises(Ds4jaxError, match="in_axes=None"):
        stacked = jax.tree.map(lambda x: np.stack([x] * 3), (pool,))
        jax.vmap(ds4jax.step, (None, 0, 0, 0, None))(engine.model, stacked, state, np.int32(texts), lengths)


def test_step_with_an_outdated_pool_or_a_failed_read_is_never_quietly_wrong(tiny_granite, logits, monkeypatch):
    engine, step = load(tiny_granite, streaming=True, host_cache=0), jax.jit(ds4jax.step)

    def first_logits():
        return step(engine.model, engine.pools, engine.new_state(), TOKENS[None, :1], np.ones(1, np.int32))[0][0]

    for _ in range(2):
        assert_close(first_logits(), logits[0])
    monkeypatch.setattr(SourceModel, "read_expert", lambda *_, **__: 1 / 0)
    assert np.isnan(first_logits()).all()
    with pytest.raises(ZeroDivisionError):
        engine.logits(TOKENS[:1])
