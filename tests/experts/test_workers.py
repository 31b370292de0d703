"""Misses computed on the CPU. The model has 4 layers of 8 experts, of which a token uses 2."""

import gc
import threading

import numpy as np
import pytest

import ds4jax
from ds4jax import Ds4jaxError
from ds4jax.experts import host, loading
from ds4jax.experts.link import Link
from ds4jax.options import DraftOptions
from pallas_kernels.paging import jobs
from tests.memory.answers import answers, assert_greedy, await_full_ram, scheduler_for
from tests.model_files import rewrite_gguf, write_deepseek, write_granite

TOKENS = np.random.default_rng(0).integers(1, 320, 60)
TURN = 16


def load(model, *, link=4.0, **options):
    """The link takes so many times as long for an expert as the CPU does."""
    with pytest.MonkeyPatch.context() as patch:
        if link:
            patch.setattr(loading, "_link_seconds", lambda *_: link)
            patch.setattr(loading, "expert_seconds", lambda *_: 1.0)
        options |= {"pool_workers": 2, "auto_profile": False}
        return ds4jax.load(model, context=128, prefill_chunk=32, dtype="float32", **options)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_granite(tmp_path_factory.mktemp("deep"), num_hidden_layers=4)


@pytest.fixture(scope="module")
def logits(model):
    return ds4jax.load(model, context=128, prefill_chunk=32, dtype="float32").logits(TOKENS)


@pytest.fixture(scope="module")
def slow_link(model):
    return load(model, expert_cache=10, host_cache=32)


def check(engine, logits):
    """Returns the traffic of a short turn, and of decode."""
    session, before = engine.session(), engine.traffic
    got, between = [session.prefill(TOKENS[:TURN])], engine.traffic
    got += [session.decode(token) for token in TOKENS[TURN:]]
    np.testing.assert_allclose(np.stack(got), logits[TURN - 1 :], atol=1e-4, rtol=0)
    decode = engine.traffic - between
    assert decode.from_pool + decode.from_ram + decode.from_disk == 8 * len(TOKENS[TURN:])
    return between - before, decode


def test_on_a_slow_link_the_cpu_computes_most_misses_and_they_are_not_moved(slow_link, logits):
    turn, decode = check(slow_link, logits)
    assert turn.on_cpu and decode.on_cpu > decode.from_ram / 2 and not decode.guessed
    assert decode.moved_bytes == (decode.from_ram - decode.on_cpu) * slow_link.pools[0].slot_bytes
    assert "on the CPU" in str(decode)


def test_experts_that_keep_being_missed_still_enter_the_pool(slow_link):
    for _ in range(40):
        before = slow_link.traffic
        slow_link.session().decode(TOKENS[1])
    assert (slow_link.traffic - before).from_pool == 8


def test_on_a_fast_link_the_cpu_takes_less_and_guesses_are_fetched(model, logits):
    decode = check(load(model, expert_cache=10, host_cache=32, link=1.0), logits)[1]
    assert 0 < decode.on_cpu < decode.from_ram / 2 and decode.guessed_right


def test_a_cpu_that_is_far_slower_than_the_link_is_given_nothing(model, logits):
    engine = load(model, expert_cache=10, host_cache=32, link=0.55)
    assert not check(engine, logits)[1].on_cpu and not engine.pools[0].needs_host


def test_a_pool_too_small_for_a_layer_leaves_the_rest_to_the_cpu_at_measured_rates(model, logits):
    assert all(traffic.on_cpu for traffic in check(load(model, expert_cache=1, host_cache=32, link=None), logits))


def test_layers_of_two_layouts_share_a_pool_and_its_workers(tmp_path):
    plain = write_deepseek(tmp_path / "plain.gguf", layers=2, hash_layers=2, experts=4, experts_used=2, expert_dim=256)
    mixed = rewrite_gguf(plain, tmp_path / "mixed.gguf", retype={"blk.0.*_exps.*": "Q4_0", "blk.1.*_exps.*": "Q4_1"})[0]
    engine = load(mixed, expert_cache=3, host_cache=8)
    (pool,), session = engine.pools, engine.session()
    assert len(set(pool.layouts)) == 2
    want = ds4jax.load(mixed, context=128, prefill_chunk=32, dtype="float32").logits(TOKENS[:48])
    got = [session.prefill(TOKENS[:32]), session.prefill(TOKENS[32:48])]
    np.testing.assert_allclose(got, want[31::16], atol=1e-4, rtol=0)
    assert engine.traffic.on_cpu and engine.traffic.moved_bytes


def test_with_ram_short_and_partly_pageable_what_the_cpu_reads_is_not_evicted(model, logits, monkeypatch):
    pins = iter([True] * 6)  # the two staging areas, the board, and half of the slots
    monkeypatch.setattr(Link, "pin", lambda *_: next(pins, False))
    monkeypatch.setattr(host, "PIN_STEP", 2)
    await_full_ram(engine := load(model, expert_cache=8, host_cache=12))
    assert engine.pools[0].pager.host.pinned == 6
    decode = check(engine, logits)[1]
    assert decode.on_cpu and decode.from_disk


@pytest.mark.slow
def test_several_sequences_with_drafts_give_the_same_tokens(slow_link):
    prompts, before = [TOKENS[:6].tolist() * 3, TOKENS[6:11].tolist() * 2], slow_link.traffic
    found = answers(scheduler_for(slow_link, 2, DraftOptions(3, 0)), prompts, 24, forced_acceptance=0.0)
    assert sum(answer.sequence.drafted for answer in found) and (slow_link.traffic - before).on_cpu
    for prompt, answer in zip(prompts, found, strict=True):
        assert_greedy(slow_link, prompt, answer.tokens)


@pytest.mark.slow
def test_the_checker_takes_the_jobs(model, logits):
    assert check(load(model, expert_cache=10, host_cache=32, check=True), logits)[1].on_cpu


def test_stalled_workers_are_an_error_and_the_next_request_works(slow_link, logits, monkeypatch):
    workers, session = slow_link.pools[0].pager.workers, slow_link.session()
    workers.stop()
    with monkeypatch.context() as patch, pytest.raises(Ds4jaxError, match="workers did not finish"):
        patch.setattr(jobs, "PATIENCE_SECONDS", 0.05)
        session.prefill(TOKENS[:32])
    workers.start()
    check(slow_link, logits)


def test_the_workers_go_with_the_engine(model):
    def running():
        gc.collect()
        return sum(thread.name == "ds4jax-workers" for thread in threading.enumerate())

    before, engine = running(), load(model, expert_cache=10, host_cache=32)
    assert running() == before + 1
    del engine
    assert running() == before


def test_with_no_ram_for_experts_there_is_a_warning(model):
    with pytest.warns(UserWarning, match="pool_workers does nothing"):
        assert not load(model, expert_cache=10, host_cache=0).pools[0].pager.workers
