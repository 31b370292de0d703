"""The benchmark's own controls. The model has 2 layers of 64 experts, of which a token uses 2."""

from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import ds4jax
from benchmarks import streaming, throttles
from benchmarks.forced_routes import allow_forcing, force
from ds4jax.experts import pool
from pallas_kernels import simt
from tests.memory.answers import await_full_ram
from tests.model_files import write_granite

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    model = write_granite(tmp_path_factory.mktemp("wide"), num_local_experts=64)
    budgets = {"expert_cache": 10, "host_cache": 80, "auto_profile": False, "prefetch": False}
    await_full_ram(loaded := ds4jax.load(model, context=512, prefill_chunk=32, dtype="float32", **budgets))
    allow_forcing(loaded)
    return loaded


def test_forced_routes_reach_the_hit_rate_and_can_keep_off_the_disk(engine, monkeypatch):
    for name, value in {"WARM_STEPS": 24, "STEPS": 64}.items():
        monkeypatch.setattr(streaming, name, value)
    args = streaming.parser().parse_args(["model", "--prompt", "32", "--turns", "16", "--from-disk", "0"])
    figures = streaming.measure(engine, args, [0.7])
    assert streaming.hit_rate(figures["decode"]) < 0.5 and figures["decode"]["from_disk"]
    assert streaming.hit_rate(figures["decode 70%"]) == pytest.approx(0.7, abs=0.1)
    assert not figures["decode 70%"]["from_disk"]


def test_hot_experts_are_never_missed_and_a_token_never_gets_one_twice(engine):
    force(engine, 1, groups=2)
    for _ in range(3):
        before, session = engine.traffic, engine.session()
        for token in range(40):
            session.decode(token)
    assert (engine.traffic - before).from_pool == 40 * 4


def test_a_slow_link_delays_a_fetch_by_what_crosses_it(monkeypatch):
    for name in ("upload", "wait"):
        monkeypatch.setattr(throttles.CudaLink, name, None)
    monkeypatch.setattr(pool, "fetch", lambda words, tally, moves, sources, landed: sources)
    monkeypatch.setattr(pool, "fetch_ahead", None)
    monkeypatch.setattr(throttles, "time", SimpleNamespace(sleep=(slept := []).append))
    throttles.slow_link(1e3, 2e3)
    moves, sources = (
        np.int32([[3, 0], [1, 0], [2, 1], [3, 2], [4, 3]]),
        np.int32([[9, 9], [1, 0], [0, 0], [0, 1], [1, 1]]),
    )
    with simt.interpret():
        got = pool.fetch(
            jnp.zeros((4, 25)), None, moves, sources, pool.Landed(np.int32([3]), np.zeros((1, 25), np.int32))
        )
    assert got.tolist() == sources.tolist() and slept == [pytest.approx(0.05)]


def test_the_delay_lowers_for_cuda():
    traced = jax.jit(throttles.delayed).trace(np.zeros((257, 2), np.int32), np.float32(1))
    assert "mosaic_gpu" in traced.lower(lowering_platforms=("cuda",)).as_text()
