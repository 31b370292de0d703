from unittest import mock

import jax
import numpy as np
import pytest

import ds4jax
from benchmarks.slots import prefill
from converters import Ds4jaxError
from ds4jax.cli.plan import memory_lines
from ds4jax.experts.link import CudaLink, Link
from ds4jax.memory.kv_ram import shrunk
from ds4jax.memory.plan import GIB
from ds4jax.models.base import Compute, LayerCache
from ds4jax.models.qwen.model import Block, QwenFlashNext
from ds4jax.options import DraftOptions
from ds4jax.runtime.runner import ModelRunner
from ds4jax.runtime.work import Copy, Read, Write
from pallas_kernels.sparse.records import views
from tests.memory.answers import answers, assert_greedy, scheduler_for
from tests.memory.test_plan import FLASH, plan_for
from tests.qwen_files import KEYS, load_unoptimised, qwen_weights, write_qwen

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


def feed(runner, position, tokens):
    return [runner.feed(position + index, token) for index, token in enumerate(tokens)]


def test_states_keep_apart_and_go_back(plain, engine):
    first, second, want = (ModelRunner(one.loaded) for one in (engine, engine, plain))
    for runner, tokens in ((first, TOKENS[:30]), (second, TOKENS[50:90]), (want, TOKENS[:30])):
        prefill(runner, tokens)
    tail = first.execute(Read(0, 0, 30))
    for runner, position in ((first, 30), (second, 40)):  # so that the device holds blocks which the tail replaces
        feed(runner, position, TOKENS[100:120])
        runner.execute(Write(0, 0, 30, tail))
    due, *got = (feed(runner, 30, TOKENS[30:50]) for runner in (want, first, second))
    np.testing.assert_array_equal(got, [due, due])


def test_ram_is_used_again_and_is_checked_before_it_is_saved(engine):
    def address(runner):
        prefill(runner, TOKENS[:9])
        return np.array(runner.caches[0].kv[0].address[0])

    first, runner = address(ModelRunner(engine.loaded)), ModelRunner(engine.loaded)
    assert np.array_equal(address(runner), first)
    scales = views(first, runner.caches[0].kv[0].slots, 4, 3)[-1]
    scales[2, 1] = np.nan  # past the end
    assert runner.execute(Read(0, 0, 9))
    scales[2, 0] = np.nan
    assert runner.execute(Read(0, 0, 9)) is None


def test_a_slot_takes_a_copy_of_another_and_writes_nothing_past_its_context(engine):
    """The context ends in the middle of the second page, where the next slot's RAM begins."""
    runner = ModelRunner(engine.loaded, 2)
    prefill(runner, TOKENS[:270], slot=1)
    prefill(runner, TOKENS[50:90], slot=0)
    want = [runner.execute(Read(1, part, 270)) for part in (0, 1)]
    for part in (0, 1):
        runner.execute(Copy(0, part, 270, 1))
    assert [[runner.execute(Read(slot, part, 270)) for part in (0, 1)] for slot in (0, 1)] == [want, want]


@pytest.mark.slow
def test_two_are_served_together_and_a_prefix_is_reused(plain, engine):
    scheduler, prompts = scheduler_for(engine, 2), [TOKENS[:281], TOKENS[100:150]]
    for prompt, answer in zip(prompts, answers(scheduler, prompts, 40), strict=True):
        assert_greedy(plain, prompt, answer.tokens)
    for prompts, cached in (([TOKENS[100:160]], 49), ([TOKENS[:290]] * 2, 280)):
        later = answers(scheduler, prompts, 12)
        assert later[0].sequence.cached == cached
        for answer in later:
            assert_greedy(plain, prompts[0], answer.tokens)


@pytest.mark.slow
def test_drafts_that_are_kept_or_rolled_back_change_no_bit(plain, engine):
    def run(one):
        scheduler, prompts = scheduler_for(one, 2, DraftOptions(4, 0)), [TOKENS[:250], TOKENS[100:110] * 3]
        found = answers(scheduler, prompts, 60, forced_acceptance=0.7)
        assert all(0 < answer.sequence.accepted < answer.sequence.drafted for answer in found)
        return [answer.drawn for answer in found]

    assert run(engine) == run(plain)


def test_the_plan_counts_what_is_allocated(engine):
    plan, runner = engine.loaded.plan, ModelRunner(engine.loaded, 2)
    assert plan.state_bytes == sum(leaf.nbytes for leaf in jax.tree.leaves(runner.caches))
    assert plan.kv_ram_bytes == engine.loaded.kv_rams[0].lend(runner, 2).nbytes == 2 * 384 * 4 * 10
    text = "\n".join(memory_lines(plan, gpu=True))
    assert "context of 384 tokens (20 here), 2 at once" in text and "keys and values" in text.partition("RAM")[2]


def test_the_plan_gives_experts_the_gpu_memory_and_takes_their_ram():
    keys = KEYS | {"attention.recurrent_layers": [False] * 12, "attention.compress_ratios": [4] * 12}
    keys |= {"attention.key_length": 256, "ple.layers": []}
    whole = QwenFlashNext.footprint(keys, Compute("reference", "bfloat16", "int8"), 1, 2**18)
    options = {"context": 2**18, "prefill_chunk": 512, "device_bytes": 16 * GIB}
    before, after = (plan_for(FLASH, lambda _, x=x: x, **options) for x in (whole, shrunk(whole, 2**15)))
    layer_bytes = 2**18 * 1088
    assert after.kv_ram_bytes == 12 * layer_bytes and after.scratch_bytes - before.scratch_bytes == layer_bytes
    assert whole.state_bytes - after.state_bytes == 12 * (layer_bytes * 7 // 8 - 4 * (2**13 + 2))
    assert after.pool_bytes - before.pool_bytes == pytest.approx(9.5 * layer_bytes, 0.01)
    assert before.host_bytes - after.host_bytes == pytest.approx(0.75 * after.kv_ram_bytes, 0.01)
    with pytest.raises(Ds4jaxError, match=r"keeps 28.7 GiB of keys and values in RAM, but only 25.4 GiB .* parallel$"):
        plan_for(FLASH, lambda _: shrunk(whole, 2**15), **options, parallel=9)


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
    monkeypatch.undo()
    assert not ds4jax.load(model, kv_resident=64, context=64, dtype="float32").loaded.kv_rams
