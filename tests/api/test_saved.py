import contextlib
import random
import stat
from pathlib import Path

import numpy as np
import pytest

import ds4jax
from converters import open_model
from ds4jax import Ds4jaxError, Session
from ds4jax.memory import pages
from ds4jax.runtime.runner import ModelRunner
from ds4jax.runtime.work import Write
from tests.converters.checks import edit_json, record
from tests.model_files import overwrite, write_granite
from tests.reliability.subjects import quick_convert

TOKENS = [5, 6, 7]
LOADING = {"context": 128, "prefill_chunk": 32, "dtype": "float32"}


@pytest.fixture
def saved(tiny_engine, tmp_path):
    (session := tiny_engine.session()).prefill(TOKENS)
    session.save(tmp_path / "talk")
    return tmp_path / "talk"


def assert_computed_again(engine, path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(pages.Pages, "write", None)
        session = engine.restore(path)
    assert session.tokens == TOKENS
    np.testing.assert_allclose(session.decode(8), engine.logits([*TOKENS, 8])[-1], atol=1e-4)


def test_a_later_load_of_the_same_files_needs_no_prefill(tiny_granite, tiny_engine, saved, monkeypatch):
    want, engine = tiny_engine.logits([*TOKENS, 8])[-1], ds4jax.load(tiny_granite, **LOADING)
    monkeypatch.setattr(ModelRunner, "prefill", None)
    np.testing.assert_allclose(engine.restore(saved).decode(8), want, atol=1e-4)


def test_a_file_of_the_first_release_is_computed_again(tiny_engine, monkeypatch):
    assert_computed_again(tiny_engine, Path(__file__).with_name("session_v1"), monkeypatch)


@pytest.mark.parametrize("change", ["rope_theta", "later experts", "later rows", "moved and converted"])
def test_state_is_bound_to_every_setting_and_byte(tmp_path, monkeypatch, change):
    model = write_granite(tmp_path / "model")
    (session := ds4jax.load(model, **LOADING).session()).prefill(TOKENS)
    session.save(tmp_path / "talk")
    if change == "rope_theta":
        edit_json(model / "config.json", rope_theta=10.0)
    elif change == "moved and converted":
        quick_convert(model.rename(tmp_path / "moved"), model)
    else:
        with contextlib.closing(open_model(model)) as files:
            words = record(files, 1, 7) if change == "later experts" else files.read("blk.0.attn_v")
        overwrite(model / "model.safetensors", words.tobytes()[-512:], keep_times=True)
    assert_computed_again(ds4jax.load(model, **LOADING), tmp_path / "talk", monkeypatch)


def test_8_bit_state_is_bound_to_the_type_that_computed_it(tiny_granite, tmp_path, monkeypatch):
    wide, narrow = (ds4jax.load(tiny_granite, **LOADING | {"dtype": d, "kv": "int8"}) for d in ("float32", "bfloat16"))
    wide.session().save(tmp_path / "talk")
    monkeypatch.setattr(pages.Pages, "write", None)
    assert narrow.restore(tmp_path / "talk").position == 0


def test_a_file_is_private_and_an_empty_session_can_be_saved(tiny_engine, saved):
    assert stat.S_IMODE(saved.stat().st_mode) == 0o600
    tiny_engine.session().save(saved)
    assert tiny_engine.restore(saved).position == 0


def test_another_layout_is_computed_again_from_the_tokens(tiny_engine, saved, monkeypatch):
    monkeypatch.setattr(pages, "REVISION", pages.REVISION + 1)
    assert_computed_again(tiny_engine, saved, monkeypatch)


def test_a_file_is_bound_to_the_weights_and_must_fit(tiny_granite, saved, tmp_path):
    with pytest.raises(Ds4jaxError, match="saved with another model"):
        ds4jax.load(write_granite(tmp_path / "other", seed=2), context=128).restore(saved)
    with pytest.raises(Ds4jaxError, match="3 tokens do not fit the context of 2"):
        ds4jax.load(write_granite(tmp_path / "same", shards=2), context=2).restore(saved)


def test_any_damage_is_refused_by_name(tiny_engine, saved):
    rng, whole = random.Random(0), saved.read_bytes()
    for place in [*range(0, 260, 2), *rng.sample(range(260, len(whole)), 20)]:
        for damaged in (whole[:place], whole[:place] + bytes([whole[place] ^ 1 << place % 8]) + whole[place + 1 :]):
            saved.write_bytes(damaged)
            with pytest.raises(Ds4jaxError, match=r"talk: (.*damaged|.*cut short|not a state|.*has version)"):
                tiny_engine.restore(saved)


def test_a_save_that_fails_leaves_the_old_file_and_the_session(tiny_engine, saved):
    session, before = Session(runner := ModelRunner(tiny_engine.loaded), saved), saved.read_bytes()
    for place, cause in ((saved.parent, "not a regular file"), (saved.parent / "no/such", "No such file")):
        with pytest.raises(Ds4jaxError, match=cause):
            session.save(place)
    session.decode(8)
    runner.execute(Write(0, 0, 4, b"\xff" * runner.size_bytes(0, 4)))
    with pytest.raises(Ds4jaxError, match="not finite"):
        session.save(saved)
    assert saved.read_bytes() == before and list(saved.parent.iterdir()) == [saved]
