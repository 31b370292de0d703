"""What is shared or copied works, or raises `Ds4jaxError`."""

import contextlib
import copy
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from ds4jax import Ds4jaxError
from ds4jax.runtime.stage import Stage


def assert_close(got, want):
    np.testing.assert_allclose(got, want, atol=1e-3, rtol=0)


@pytest.fixture
def held_in_prefill(monkeypatch):
    """Runs a function on another thread, which waits in its first prefill until the block ends."""
    entered, released, prefill = threading.Event(), threading.Event(), Stage.prefill

    def waiting(*arguments):
        entered.set()
        assert released.wait(60)
        return prefill(*arguments)

    @contextlib.contextmanager
    def hold(function, *arguments):
        monkeypatch.setattr(Stage, "prefill", waiting)
        with ThreadPoolExecutor(1) as pool:
            future = pool.submit(function, *arguments)
            try:
                assert entered.wait(60)
                yield future
            finally:
                released.set()

    return hold


def assert_in_use(session, path):
    calls = session.decode, lambda x: session.prefill([x]), lambda x: next(session.all_logits([x]))
    for call in (*calls, lambda _: session.save(path)):
        with pytest.raises(Ds4jaxError, match="the session is in use"):
            call(5)
    assert not path.exists()


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, pickle.dumps])
def test_nothing_that_holds_a_state_is_copied(tiny_engine, duplicate):
    for thing in (tiny_engine, tiny_engine.session(), tiny_engine.generate("Hi")):
        with pytest.raises(Ds4jaxError, match=f"{type(thing).__name__} cannot be copied or pickled"):
            duplicate(thing)


def test_a_second_thread_is_refused_and_harms_nothing(tiny_engine, tokens, held_in_prefill, tmp_path):
    want, session = tiny_engine.logits(tokens[:41]), tiny_engine.session()
    with held_in_prefill(session.prefill, tokens[:40]) as first:
        assert_in_use(session, tmp_path / "talk")
    assert_close(first.result(), want[39])
    assert_close(session.decode(tokens[40]), want[40])


@pytest.mark.parametrize("finished", [True, False])
def test_an_open_iterator_holds_its_session(tiny_engine, tokens, tmp_path, finished):
    want, session = tiny_engine.logits(tokens[:71]), tiny_engine.session()
    first = next(rows := session.all_logits(tokens[:70]))
    assert_in_use(session, tmp_path / "talk")
    if finished:
        assert_close(np.concatenate([first, *rows]), want[:70])
    del rows
    position = 70 * finished
    assert session.position == position
    assert_close(session.decode(tokens[position]), want[position])


def test_an_answer_has_one_reader_at_a_time(tiny_engine, held_in_prefill):
    whole, shared = (tiny_engine.generate("Hi", max_tokens=8, seed=1) for _ in range(2))
    want = "".join(whole)
    with held_in_prefill(next, shared) as first, pytest.raises(Ds4jaxError, match="read by another thread"):
        next(shared)
    assert (first.result() + "".join(shared), shared.tokens) == (want, whole.tokens)


def test_threads_with_sessions_and_answers_of_their_own_share_an_engine(tiny_engine, any_loop, tokens):
    def work(start):
        (session := engine.session()).prefill(tokens[start : start + 35])
        logits = [session.decode(token) for token in tokens[start + 35 : start + 40]]
        return np.stack(logits), "".join(engine.generate("Hi", max_tokens=8, seed=start))

    engine = any_loop(tiny_engine)
    alone = list(map(work, range(3)))
    with ThreadPoolExecutor(3) as pool:
        for (logits, text), (want_logits, want_text) in zip(pool.map(work, range(3)), alone, strict=True):
            assert_close(logits, want_logits)
            assert text == want_text
