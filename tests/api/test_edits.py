"""An edited or replaced `engine.model` is what everything uses."""

import copy
import gc
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import ds4jax
from ds4jax import Ds4jaxError
from ds4jax.messages import Request
from ds4jax.options import SamplingParams
from ds4jax.runtime.compiles import compiles
from ds4jax.runtime.runner import ModelRunner
from ds4jax.scheduler.prefix_cache import PrefixCache
from ds4jax.scheduler.scheduler import Scheduler
from tests.qwen_files import qwen_draft_weights, write_qwen, write_weights

TOKENS = np.random.default_rng(0).integers(3, 300, 40).tolist()
LOADING = {"context": 128, "prefill_chunk": 32, "dtype": "float32"}
step = jax.jit(ds4jax.step)


class Shifted(nnx.Module):
    def __init__(self, inner, shift):
        self.inner, self.shift = inner, nnx.Param(shift)

    def __call__(self, x):
        return self.inner(x) + self.shift[...]


@pytest.fixture(scope="module")
def loaded(tiny_granite):
    return ds4jax.load(tiny_granite, **LOADING)


@pytest.fixture
def engine(loaded):
    """Its module is a copy, which the test may spoil."""
    original = loaded.model
    loaded.model = nnx.clone(original)
    yield loaded
    loaded.model = original


def by_step(engine, tokens):
    """The logits after these tokens, from the module itself."""
    padded, lengths = np.pad(np.int32([tokens]), ((0, 0), (0, 64 - len(tokens)))), np.int32([len(tokens)])
    return np.asarray(step(engine.model, engine.pools, engine.new_state(), padded, lengths)[0][0])


def greedy(engine, tokens, count):
    tokens = list(tokens)
    for _ in range(count):
        tokens.append(int(by_step(engine, tokens).argmax()))
    return tokens[-count:]


def edit(engine):
    weight = engine.model.blocks[0].attention_norm.weight
    weight[...] = -8 * weight[...]


def assert_close(got, want):
    np.testing.assert_allclose(got, want, atol=1e-3, rtol=0, equal_nan=False)


def test_a_weight_edited_in_place_is_used_with_nothing_compiled(engine):
    session, before = engine.session(), engine.logits(TOKENS)[-1]
    session.prefill(TOKENS[:-2])
    session.decode(TOKENS[-2])
    edit(engine)
    want, programs = by_step(engine, TOKENS), compiles().programs
    assert np.abs(want - before).max() > 0.1
    assert_close(engine.logits(TOKENS)[-1], want)
    assert_close(session.decode(TOKENS[-1]), want)
    assert compiles().programs == programs


def test_an_answer_goes_on_with_the_edited_model(engine, any_loop):
    answer = any_loop(engine).generate("Hello there", raw=True, temperature=0, max_tokens=12)
    list(itertools.islice(answer, 2))
    begun = answer.prompt_tokens + answer.tokens
    unedited = greedy(engine, begun, left := 12 - len(answer.tokens))
    edit(engine)
    list(answer)
    assert answer.tokens[-left:] == greedy(engine, begun, left) != unedited


def test_a_session_that_is_being_fed_goes_on_with_the_edited_model(engine, any_loop):
    session = any_loop(engine).session()
    session.prefill(TOKENS[:-2])
    session.decode(TOKENS[-2])
    edit(engine)
    assert_close(session.decode(TOKENS[-1]), by_step(engine, TOKENS))


def test_another_graph_is_used_and_so_are_edits_to_it(engine):
    plain, before, other = engine.model, engine.logits(TOKENS)[-1], nnx.clone(engine.model)
    other.blocks[1].moe_norm = Shifted(other.blocks[1].moe_norm, shift := np.ones(256, np.float32))
    engine.model = other
    assert engine.model is other
    want = by_step(engine, TOKENS)
    assert np.abs(want - before).max() > 0.01
    shift[:] = 5  # the module has a copy, on the device
    assert_close(by_step(engine, TOKENS), want)
    assert_close(engine.logits(TOKENS)[-1], want)
    other.blocks[1].moe_norm.shift[...] = jnp.zeros(256)
    assert_close(engine.logits(TOKENS)[-1], before)
    other.head.divisor *= 2
    assert_close(engine.logits(TOKENS)[-1], before / 2)
    engine.model = plain
    assert_close(engine.logits(TOKENS)[-1], before)


def test_saved_state_does_not_cross_an_edit(engine, tiny_engine, tmp_path):
    (session := engine.session()).prefill(TOKENS[:-1])
    session.save(tmp_path / "before")
    edit(engine)
    session.save(tmp_path / "after")
    for name in ("before", "after"):
        assert_close(engine.restore(tmp_path / name).decode(TOKENS[-1]), by_step(engine, TOKENS))
    assert_close(tiny_engine.restore(tmp_path / "after").decode(TOKENS[-1]), tiny_engine.logits(TOKENS)[-1])


def test_prefix_snapshots_do_not_cross_an_edit(engine):
    runner = ModelRunner(engine.loaded)
    scheduler = Scheduler(runner, (), PrefixCache(runner.size_bytes, ram_bytes=1 << 24, folder=None, disk_bytes=0))

    def answer():
        scheduler.waiting.append(sequence := scheduler.sequence(Request(TOKENS, 4, sampling=SamplingParams(0)), id))
        while not scheduler.idle:
            scheduler.step()
        return sequence.cached, sequence.hashes.tokens[len(TOKENS) :]

    answer()
    engine.model = nnx.clone(engine.model)  # the same arrays
    assert answer() == (len(TOKENS) - 1, greedy(engine, TOKENS, 4))
    edit(engine)
    assert answer() == (0, greedy(engine, TOKENS, 4))
    assert answer()[0] == len(TOKENS) - 1


def test_a_module_that_does_not_fit_is_refused_and_changes_nothing(engine):
    before, (shorter, narrower, donated) = engine.logits(TOKENS), (nnx.clone(engine.model) for _ in range(3))
    del shorter.blocks[-1]
    narrower.head.output = narrower.head.output.first(100)
    donated.head.norm.weight = nnx.Param(gone := jnp.ones(256))
    gone.delete()
    causes = "not dict", "must have 2 blocks, not 1", "logits do not have the shapes", "head.norm.weight.* deleted"
    for model, cause in zip(({}, shorter, narrower, donated), causes, strict=True):
        with pytest.raises(Ds4jaxError, match=cause):
            engine.model = model
    good, engine.model.head.norm.weight = engine.model.head.norm.weight, nnx.Param(jnp.ones(3))
    for _ in range(2):
        with pytest.raises(Ds4jaxError, match="cannot take a step"):
            engine.logits(TOKENS)
    engine.model.head.norm.weight = good
    assert_close(engine.logits(TOKENS), before)


def test_a_replacement_keeps_streamed_experts_open(tiny_granite, tiny_engine):
    engine = ds4jax.load(tiny_granite, expert_cache=3, **LOADING)
    engine.model = copy.copy(engine.model)
    engine.model.head.divisor *= 2
    gc.collect()
    assert_close(engine.logits(TOKENS)[-1], want := tiny_engine.logits(TOKENS)[-1] / 2)
    model, pools, state = engine.model, engine.pools, engine.new_state()
    del engine
    gc.collect()
    assert_close(step(model, pools, state, np.int32([TOKENS]), np.int32([len(TOKENS)]))[0][0], want)


def test_a_draft_head_follows_weights_that_a_training_step_has_donated(tmp_path):
    head = write_weights(tmp_path / "head.gguf", qwen_draft_weights())
    engine = ds4jax.load(write_qwen(tmp_path)[0], mtp=head, context=64, dtype="float32")
    engine.model = jax.jit(lambda model: jax.tree.map(jnp.copy, model), donate_argnums=0)(engine.model)
    assert not any(leaf.is_deleted() for leaf in jax.tree.leaves(engine.loaded.head))
    assert {*map(id, engine.loaded.head.layer.leaves)} & {*map(id, jax.tree.leaves(engine.model.embed))}
