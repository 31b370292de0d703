"""The pool with RAM behind it, long chunks, profiles, and faults on the way. The model has 4 layers of 8 experts."""

import atexit
import ctypes
import errno
import gc
import json
import os
import re
import shutil
import warnings
import weakref

import jax
import numpy as np
import pytest

import ds4jax
from converters.checkpoint import manifest
from converters.source import SourceModel
from ds4jax import Ds4jaxError
from ds4jax.experts import cuda, host, link, loading, pool
from ds4jax.experts.pager import Pager
from ds4jax.memory import plan
from ds4jax.options import DraftOptions
from pallas_kernels.simt import remote
from tests.experts.spoiling import spoilt
from tests.kernel_cases import ON_GPU
from tests.memory.answers import answers, assert_greedy, await_full_ram, scheduler_for
from tests.model_files import write_granite

TOKENS = np.random.default_rng(0).integers(1, 320, 140)
LONG = 128  # a chunk for which whole layers are loaded ahead


def load(model, **options):
    return ds4jax.load(model, context=160, prefill_chunk=LONG, dtype="float32", **options)


def assert_close(got, want):
    np.testing.assert_allclose(got, want, atol=1e-4, rtol=0)


def spent(engine, run):
    before = engine.traffic
    run()
    return engine.traffic - before


def held(engine):
    return set(np.flatnonzero(np.asarray(engine.pools[0].directory.slots) >= 0).tolist())


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_granite(tmp_path_factory.mktemp("deep"), num_hidden_layers=4)


@pytest.fixture(scope="module")
def logits(model):
    return load(model).logits(TOKENS)


@pytest.fixture(scope="module")
def in_ram(model):
    """Two layers' worth of slots, and a token's."""
    return load(model, expert_cache=24, host_cache=32)


@pytest.fixture(scope="module")
def checkpoint(model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("checkpoint") / "model"
    ds4jax.convert(model, folder)
    return folder


@pytest.fixture(scope="module")
def on_disk(checkpoint):
    """Room for only half of the next layer."""
    return load(checkpoint, expert_cache=12, host_cache=0)


@pytest.fixture(scope="module")
def partly_in_ram(checkpoint):
    engine = load(checkpoint, expert_cache=12, host_cache=9)
    await_full_ram(engine)
    return engine


def check(engine, logits):
    session = engine.session()
    assert_close(session.prefill(TOKENS[:LONG]), logits[LONG - 1])
    assert_close(np.stack([session.decode(token) for token in TOKENS[LONG:]]), logits[LONG:])


def test_with_every_expert_in_ram_steps_neither_read_nor_call_back(in_ram, logits, monkeypatch):
    monkeypatch.setattr(SourceModel, "read_expert", None)
    monkeypatch.setattr(Pager, "fetch", None)
    traffic = spent(in_ram, lambda: check(in_ram, logits))
    assert traffic.from_pool + traffic.from_ram == 32 + 12 * 8 and not traffic.from_disk
    assert 0 < traffic.guessed_right < traffic.guessed
    records = traffic.from_ram + traffic.guessed - traffic.guessed_right
    assert traffic.moved_bytes == records * in_ram.pools[0].slot_bytes


@pytest.mark.slow
def test_a_streamed_answer_from_the_device_loop_is_the_best_of_the_logits(in_ram):
    answer = in_ram.generate("Hi", temperature=0, max_tokens=20)
    assert spent(in_ram, lambda: list(answer)).guessed
    assert in_ram.logits(answer.prompt_tokens + answer.tokens[:-1])[-20:].argmax(1).tolist() == answer.tokens


@pytest.mark.slow
@pytest.mark.parametrize("tier", ["in_ram", "partly_in_ram", "on_disk"])
def test_several_sequences_with_drafts_stream_the_same_tokens(request, tier):
    engine, prompts = request.getfixturevalue(tier), [TOKENS[:6].tolist() * 3, TOKENS[6:11].tolist() * 2]
    found = answers(scheduler_for(engine, 2, DraftOptions(3, 0)), prompts, 24, forced_acceptance=0.0)  # always drafts
    assert sum(answer.sequence.drafted for answer in found)
    for prompt, answer in zip(prompts, found, strict=True):
        assert_greedy(engine, prompt, answer.tokens)


def test_without_prefetching_and_in_waves_the_logits_are_the_same(model, logits):
    engine = load(model, expert_cache=3, host_cache=32, prefetch=False)
    check(engine, logits)
    assert engine.traffic.guessed == 0


def test_a_long_chunk_moves_each_expert_once_at_most(on_disk, logits, monkeypatch):
    moved, copy = [], Pager.copy
    monkeypatch.setattr(Pager, "copy", lambda *args, **options: moved.extend(args[2]) or copy(*args, **options))
    assert_close(on_disk.session().prefill(TOKENS[:LONG]), logits[LONG - 1])
    assert len(moved) == len(set(moved)) >= 20
    check(on_disk, logits)


def test_sub_chunks_share_their_layers_experts(on_disk, logits, monkeypatch):
    monkeypatch.setattr(plan, "SUB_CHUNK", 96)
    found = []
    traffic = spent(on_disk, lambda: found.append(on_disk.logits(TOKENS[:LONG])))
    assert_close(found[0], logits[:LONG])
    assert traffic.from_ram + traffic.from_disk <= 32


def test_a_long_prompt_leaves_the_experts_that_decode_uses(in_ram):
    def decode():
        in_ram.session().decode(TOKENS[0])

    for _ in range(30):
        decode()
    in_ram.session().prefill(TOKENS[:LONG])
    assert spent(in_ram, decode).from_pool == 8


def test_a_short_turn_in_a_long_conversation_moves_only_its_own_experts(in_ram, logits):
    session = in_ram.session()
    session.prefill(TOKENS[:LONG])
    before, found = held(in_ram), []
    traffic = spent(in_ram, lambda: found.append(session.prefill(TOKENS[LONG : LONG + 1])))
    assert_close(found[0], logits[LONG])
    assert traffic.from_pool + traffic.from_ram == 8
    assert traffic.moved_bytes == traffic.from_ram * in_ram.pools[0].slot_bytes
    assert len(held(in_ram) - before) <= traffic.from_ram


def test_twice_the_budget_hits_more_and_a_new_topic_stays_within_it(in_ram, on_disk):
    def misses(engine, topic):
        def decode():
            for token in np.resize(topic, 12):
                engine.session().decode(token)

        for _ in range(4):
            decode()
        traffic = spent(engine, decode)
        assert len(held(engine)) <= len(engine.pools[0].words)
        return traffic.from_ram + traffic.from_disk

    for topic in (TOKENS[:3], TOKENS[3:6]):
        assert misses(in_ram, topic) < misses(on_disk, topic)
    assert [len(engine.pools[0].words) for engine in (in_ram, on_disk)] == [24, 12]


def test_with_some_experts_in_ram_steps_read_the_others_without_calling_back(partly_in_ram, logits, monkeypatch):
    monkeypatch.setattr(Pager, "fetch", None)
    in_ram = set(partly_in_ram.pools[0].pager.host.held())
    traffic = spent(partly_in_ram, lambda: check(partly_in_ram, logits))
    assert traffic.from_pool + traffic.from_ram + traffic.from_disk == 32 + 12 * 8
    assert traffic.from_ram > 0 and traffic.from_disk > 0 and traffic.guessed > 0
    assert in_ram != set(partly_in_ram.pools[0].pager.host.held())  # decode's misses took some slots


def test_decode_has_the_disk_start_on_the_next_layers_guess(partly_in_ram, logits, monkeypatch):
    def noting(cache, key, *args, **options):
        early.append(key in cache._guessed)  # noqa: SLF001
        return start(cache, key, *args, **options)

    early, start = [], host.HostCache._start  # noqa: SLF001
    monkeypatch.setattr(host.HostCache, "_start", noting)
    for _ in range(3):
        check(partly_in_ram, logits)
    assert any(early)


def test_a_layers_misses_come_in_several_rounds(model, logits, monkeypatch):
    monkeypatch.setattr(pool, "ROUND", 3)
    engine = ds4jax.load(model, context=160, prefill_chunk=16, dtype="float32", expert_cache=8, host_cache=2)
    assert_close(engine.logits(TOKENS[:48]), logits[:48])


def test_ram_fills_by_itself_with_the_most_used_experts_that_the_pool_lacks(model, tmp_path):
    (path := tmp_path / "profile.json").write_text(profile(np.diag([4, 3, 2, 1, 0, 0, 0, 0])[:4].tolist()))
    await_full_ram(engine := load(model, expert_cache=2, host_cache=5, expert_profile=path))
    assert held(engine) == {0, 9} and not engine.traffic.from_disk
    assert set(engine.pools[0].pager.host.held()) == {(2, 2), (3, 3), (1, 0), (2, 0), (3, 0)}


class WindowsDriver:
    """As under WSL2: the device has addresses of its own for pinned memory, and only so much can be pinned."""

    def __init__(self, allowed):
        self.allowed, self.pins = allowed, 0

    def call(self, name, *args):
        if name == "cuMemHostRegister_v2":
            self.pins += 1
            if self.pins > self.allowed:
                raise Ds4jaxError("out of memory")
        elif name == "cuMemHostGetDevicePointer_v2":
            answer = ctypes.cast(args[0], ctypes.POINTER(ctypes.c_uint64))
            answer[0] = args[1] + (self.pins << 50)  # the host would fault there


class WindowsLink(link.CudaLink):
    """Only pinning goes to the driver."""

    upload, wait, address, download, reply = (
        getattr(link.Link, name) for name in ("upload", "wait", "address", "download", "reply")
    )
    overlaps = False


@pytest.mark.skipif(ON_GPU, reason="a real GPU cannot follow the stand-in's addresses")
@pytest.mark.parametrize(("allowed", "pinned"), [(11, 32), (7, 16), (0, 0)], ids=["all", "half", "none"])
def test_pinned_ram_may_have_other_addresses_and_run_short(model, logits, monkeypatch, allowed, pinned):
    """The two staging areas and the board come first, and then the slots, four at a time."""
    driver = WindowsDriver(allowed)
    monkeypatch.setenv("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.5")  # or the driver would be asked for a card's size
    monkeypatch.setattr(cuda, "call", driver.call)
    monkeypatch.setattr(link, "_release", lambda *_: None)
    monkeypatch.setattr(remote, "moved", {})
    monkeypatch.setattr(loading, "link_to", lambda _: WindowsLink(0))
    monkeypatch.setattr(host, "PIN_STEP", 4)
    monkeypatch.setattr(host, "READERS", 1)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        engine = load(model, expert_cache=12, host_cache=32)
        check(engine, logits)
    assert ["no more RAM can be pinned" in str(x.message) for x in caught] == [True] * (pinned < 32)
    (own,) = engine.pools
    assert (driver.pins, own.pager.host.pinned, engine.traffic.from_disk) == (allowed + (pinned < 32), pinned, 0)
    assert (own.calls_back, own.needs_host, len(remote.moved)) == (not pinned, pinned < 32, allowed)


def test_a_fault_behind_the_board_names_its_expert_and_the_next_request_works(partly_in_ram, logits, monkeypatch):
    def fail(layer, expert, out, **_):
        out[...] = -1
        raise Ds4jaxError(f"cannot read (layer {layer}, expert {expert})")

    session = partly_in_ram.session()
    with monkeypatch.context() as patch, pytest.raises(Ds4jaxError, match=r"cannot read \(layer"):
        patch.setattr(partly_in_ram.loaded.files, "read_expert", fail)
        for token in TOKENS:
            session.decode(token)
    assert_close(session.decode(TOKENS[session.position]), logits[session.position - 1])
    check(partly_in_ram, logits)


@pytest.mark.parametrize("count", [1, LONG], ids=["decode", "long chunk"])
@pytest.mark.parametrize("fault", ["cut short", "Input/output error", "checksum is wrong"])
def test_a_fault_names_its_expert_and_the_next_request_works(on_disk, checkpoint, logits, monkeypatch, fault, count):
    file, preadv = checkpoint / manifest.expert_file(2), os.preadv
    good = file.read_bytes()

    def failing(descriptor, *args):
        if os.path.samestat(os.fstat(descriptor), file.stat()):
            raise OSError(errno.EIO, os.strerror(errno.EIO))
        return preadv(descriptor, *args)

    def append():
        return session.decode(TOKENS[0]) if count == 1 else session.prefill(TOKENS[:count])

    session = on_disk.session()
    on_disk.loaded.pipeline.stages[0].pools[0] = loading.emptied(on_disk.pools[0], on_disk.loaded.device)
    message = re.escape(str(file)) + rf".*{fault}.*\(layer 2, expert \d\)"
    with monkeypatch.context() as patch, pytest.raises(Ds4jaxError, match=message):
        if fault == "Input/output error":
            patch.setattr(os, "preadv", failing)
        else:
            file.write_bytes(good[:100] if fault == "cut short" else good[::-1])
        try:
            append()
        finally:
            file.write_bytes(good)
    assert not held(on_disk) & set(range(16, 24))
    assert np.asarray(on_disk.pools[0].directory.owners).min() >= -1
    assert_close(append(), logits[count - 1])


def test_a_pool_lost_to_an_interrupt_is_replaced(in_ram, logits, monkeypatch):
    call = jax.stages.Compiled.__call__

    def interrupted(*args):
        call(*args)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(jax.stages.Compiled, "__call__", interrupted)
        in_ram.session().prefill(TOKENS[:LONG])
    check(in_ram, logits)


@pytest.mark.skipif(ON_GPU, reason="only a CPU is sure to fail this allocation after the call")
def test_a_pool_whose_step_failed_after_it_returned_is_replaced(in_ram, logits):
    (stage,) = in_ram.loaded.pipeline.stages.values()
    assert in_ram.traffic  # which ends any loop that has the pool
    stage.pools[0] = spoilt(stage.pools[0])
    check(in_ram, logits)


def test_a_profile_warms_the_next_start_and_its_ram_goes_with_the_engine(model, in_ram, logits, tmp_path):
    path = tmp_path / "profile.json"
    for _ in range(60):
        in_ram.session().decode(TOKENS[0])
    in_ram.save_expert_profile(path)
    assert os.listdir(tmp_path) == [path.name]
    path.write_text(path.read_text().replace("\n", "\r\n"), encoding="utf-16")

    calls = []
    engine = load(model, expert_cache=24, host_cache=32, expert_profile=path, progress=lambda *call: calls.append(call))
    assert calls[-1][0] == calls[-1][1] and engine.traffic.moved_bytes == 0
    assert_close(engine.session().prefill(TOKENS[:1]), logits[0])
    assert (engine.traffic.from_pool, engine.traffic.from_ram) == (8, 0)
    engine.save_expert_profile(tmp_path / "next.json")
    totals = [np.sum(json.loads(file.read_bytes())["uses"]) for file in (path, tmp_path / "next.json")]
    assert totals[1] == pytest.approx(totals[0] + 8, abs=0.2)

    cache = weakref.ref(engine.pools[0].pager.host)
    del engine
    gc.collect()
    assert cache() is None


def test_a_profile_is_kept_for_each_model_without_being_asked_for(model, checkpoint, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(atexit, "register", lambda *call: at_exit.append(call))
    at_exit = []
    (engine := load(model, expert_cache=12, host_cache=0)).session().decode(TOKENS[0])
    for function, *arguments in at_exit:
        function(*arguments)
    assert held(load(model, expert_cache=12)) == held(engine) and len(held(engine)) == 8
    assert not held(load(checkpoint, expert_cache=12)) and not held(load(model, expert_cache=12, auto_profile=False))
    (kept,) = (tmp_path / "ds4jax" / "profiles").iterdir()
    kept.write_text("{")
    assert not held(load(model, expert_cache=12))


def profile(uses=((1,) * 8,) * 4, **changes):
    return json.dumps({"format": "ds4jax-expert-profile", "version": 1, "uses": uses} | changes)


def test_a_version_1_profile_fills_the_pool_with_its_best(model, tmp_path):
    (path := tmp_path / "profile.json").write_text(profile(np.eye(4, 8).cumsum(0)[::-1].tolist()))
    assert held(load(model, expert_cache=5, expert_profile=path)) == {0, 1, 2, 3, 8}
    assert not held(load(model, expert_cache=5, expert_profile=tmp_path / "absent.json"))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("layer,expert\n0,1\n", "not valid JSON"),
        ("{}", "not a ds4jax expert profile"),
        (profile(version=2), "has version 2"),
        (profile([[1, 2]]), "for 1 layers of 2 experts, and this model has 4 of 8"),
        (profile([[1], [1, 2]]), "damaged"),
        (profile([[float("nan")] * 8] * 4), "damaged"),
        (profile([[-1] * 8] * 4), "damaged"),
        (None, "cannot be written"),
    ],
)
def test_a_bad_profile_is_refused_and_left_as_it_is(model, tmp_path, text, message):
    path = tmp_path / "profile.json"
    if text:
        path.write_text(text)
    else:
        shutil.rmtree(tmp_path)
    with pytest.raises(Ds4jaxError, match=f"{re.escape(str(path))}.*{message}"):
        load(model, expert_profile=path)
    assert not text or path.read_text() == text
