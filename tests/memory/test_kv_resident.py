import contextlib
from unittest import mock

import jax
import numpy as np
import pytest

import ds4jax
from converters import Ds4jaxError
from ds4jax.cli.plan import memory_lines
from ds4jax.experts.link import CudaLink, Link
from ds4jax.memory.kv_ram import shrunk
from ds4jax.memory.pages import NotFinite
from ds4jax.memory.plan import GIB, make_plan, state_size
from ds4jax.models.base import LayerCache
from ds4jax.models.qwen.model import Block, QwenFlashNext
from ds4jax.options import SamplingParams
from ds4jax.scheduler.scheduler import Scheduler
from pallas_kernels.sparse.records import views
from tests.memory.test_plan import FLASH
from tests.qwen_files import KEYS, load_unoptimised, qwen_weights, write_qwen
from tests.scheduler.test_scheduler import Client

TOKENS = np.random.default_rng(0).integers(0, 256, 300).tolist()


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """The attention layer alone."""
    weights = {name.replace("blk.1.", "blk.0."): x for name, x in qwen_weights().items() if "blk.0." not in name}
    weights |= {name: x for name, x in qwen_weights().items() if "ple_" in name}
    keys = {"block_count": 1, "full_attention_interval": 1, "attention.compress_ratios": [4]}
    return write_qwen(tmp_path_factory.mktemp("qwen"), weights, keys)[0]


class Bare(Block):
    """Only attention reaches the logits, so XLA drops the rest: that halves the time to compile."""

    def __call__(self, streams, state, chunk, experts):
        experts(x := streams[:, :, 0], self.moe.route(x), 0.0)
        y, (ring, log) = self.mixer(x, state._replace(recurrent=state.recurrent[0]), chunk)
        return streams + y.total()[:, :, None] * 30, LayerCache((ring, state.recurrent[1]), log)


def load(model, **options):
    with mock.patch("ds4jax.models.qwen.model.Block", Bare):
        return load_unoptimised(model, context=384, prefill_chunk=32, parallel=2, kv="int8", **options)


@pytest.fixture(scope="module")
def plain(model):
    return load(model)


@pytest.fixture(scope="module")
def engine(model):
    """With five slots, of which a token reads four: hits, misses and clashes are all common."""
    return load(model, kv_resident=20)


def test_logits_and_saved_files_are_the_same_bit_for_bit(plain, engine, tmp_path):
    def run(one, name):
        logits = [(session := one.session()).prefill(TOKENS[:1]), *map(session.decode, TOKENS[1:22])]
        logits += [session.prefill(TOKENS[22:270]), *map(session.decode, TOKENS[270:279])]
        session.save(tmp_path / name)
        return logits

    np.testing.assert_array_equal(run(engine, "with"), run(plain, "without"))
    assert (tmp_path / "with").read_bytes() == (tmp_path / "without").read_bytes()
    engine.session().prefill(TOKENS[::-1])  # over what the RAM held
    sessions = engine.restore(tmp_path / "without"), plain.restore(tmp_path / "with")
    np.testing.assert_array_equal(*([session.decode(token) for token in TOKENS[279:]] for session in sessions))


def test_sessions_keep_apart_go_back_and_take_a_copy(plain, engine):
    first, second, want = engine.session(), engine.session(), plain.session()
    for session, tokens in ((first, TOKENS[:30]), (second, TOKENS[50:90]), (want, TOKENS[:30])):
        session.prefill(tokens)
    snapshot = first._snapshot()
    for token in TOKENS[100:120]:
        first.decode(token)
    first._restore(snapshot)
    for token in TOKENS[90:100]:  # so that its slots hold blocks which the copy replaces
        second.decode(token)
    second._state, second._tokens = engine._pages.copy(first._state, 0, second._state, 0, 0, 30), first.tokens
    due, *got = ([session.decode(token) for token in TOKENS[30:50]] for session in (want, first, second))
    np.testing.assert_array_equal(got, [due, due])


def test_ram_is_used_again_and_is_checked_before_it_is_saved(engine):
    def address(session):
        session.prefill(TOKENS[:9])
        return np.array(session._state.layers[0].kv[0].address[0])

    first, session = address(engine.session()), engine.session()
    assert np.array_equal(address(session), first)
    scales = views(first, session._state.layers[0].kv[0].slots, 4, 3)[-1]
    scales[2, 1] = np.nan  # past the end
    engine._pages.read(session._state, 0, 0, 9)
    scales[2, 0] = np.nan
    with pytest.raises(NotFinite):
        engine._pages.read(session._state, 0, 0, 9)


def test_two_are_served_together_and_a_prefix_is_reused(plain, engine):
    def check(client, prompt):
        assert client.tokens == plain.logits(prompt + client.tokens[:-1])[len(prompt) - 1 :].argmax(1).tolist()

    greedy, prompts = SamplingParams(temperature=0), [TOKENS[:281], TOKENS[100:150]]
    with contextlib.closing(Scheduler(engine, queue=2, ram_bytes=1 << 24, folder=None, disk_bytes=0)) as scheduler:
        clients = [Client(scheduler, prompt, 40, greedy) for prompt in prompts]
        for client, prompt in zip(clients, prompts, strict=True):
            check(client, prompt)
        for prompt, cached in ((TOKENS[100:160], 49), (TOKENS[:290], 280)):
            check(later := Client(scheduler, prompt, 12, greedy), prompt)
            assert later.cached == cached


def test_the_plan_counts_what_is_allocated(engine):
    plan, held = engine._plan, [engine._state_maker()(batch).layers for batch in (1, 2)]
    assert plan.state_bytes == sum(leaf.nbytes for leaf in jax.tree.leaves(held))
    assert plan.kv_ram_bytes == sum(spare[0].nbytes for spare in engine._kv_rams[0]._spare.values()) == 3 * 384 * 4 * 10
    text = "\n".join(memory_lines(plan, gpu=True))
    assert "context of 384 tokens (20 here), 2 at once" in text and "keys and values" in text.partition("RAM")[2]


def test_the_plan_gives_experts_the_gpu_memory_and_takes_their_ram():
    keys = KEYS | {"attention.recurrent_layers": [False] * 12, "attention.compress_ratios": [4] * 12}
    keys |= {"attention.key_length": 256, "ple.layers": []}
    whole = QwenFlashNext.footprint(keys, batch=1, context=2**18, dtype="bfloat16", kv="int8")
    options = dict.fromkeys(("expert_cache", "host_cache"), "auto") | {"context": 2**18, "prefill_chunk": 512}
    options |= {"streaming": False, "platform": "gpu", "device_bytes": 16 * GIB, "host_bytes": 32 * GIB}
    before, after = (make_plan(FLASH, lambda _, x=x: x, **options) for x in (whole, shrunk(whole, 2**15)))
    layer_bytes = 2**18 * 1088
    assert after.kv_ram_bytes == 12 * layer_bytes and after.scratch_bytes - before.scratch_bytes == layer_bytes
    assert state_size(whole) - after.state_bytes == 12 * (layer_bytes * 7 // 8 - 4 * (2**13 + 2))
    assert after.pool_bytes - before.pool_bytes == pytest.approx(9.5 * layer_bytes, 0.01)
    assert before.host_bytes - after.host_bytes == pytest.approx(0.75 * after.kv_ram_bytes, 0.01)
    with pytest.raises(Ds4jaxError, match=r"keeps 28.7 GiB of keys and values in RAM, but only 25.4 GiB .* parallel$"):
        make_plan(FLASH, lambda _: shrunk(whole, 2**15), **options, parallel=8)


def test_what_does_not_work_is_refused(model, engine, tiny_granite, monkeypatch):
    def refuse(self, memory):
        raise Ds4jaxError("CUDA_ERROR_OUT_OF_MEMORY")

    for link in (Link, CudaLink):
        monkeypatch.setattr(link, "register", refuse)
    for call, message in [
        (lambda: ds4jax.load(tiny_granite, kv_resident=8), "is for Qwen, not granitemoe"),
        (lambda: ds4jax.load(model, kv_resident=0), "a whole number of at least 1"),
        (lambda: ds4jax.load(model, kv_resident=8, context=64), "1 MiB of pinned RAM, which cannot be had: CUDA_ERROR"),
        (engine.new_state, "only a session can hold"),
    ]:
        with pytest.raises(Ds4jaxError, match=message):
            call()
    assert not ds4jax.load(model, kv_resident=64, context=64, dtype="float32")._kv_rams
