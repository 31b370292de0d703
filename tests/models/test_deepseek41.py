"""A synthetic V4.1 with DSpark: every way of running it gives the logits of token-by-token decoding."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import ds4jax
from benchmarks.synthetic import V41_SHAPES, dspark
from ds4jax.experts import loading
from ds4jax.memory import plan
from ds4jax.options import DraftOptions
from tests.memory.answers import Answer, answers, scheduler_for
from tests.model_files import write_floats, write_v41
from tests.qwen_files import load_unoptimised

pytestmark = pytest.mark.slow
SHAPE, CONTEXT, CHUNK, REACH = V41_SHAPES["tiny"], 320, 32, 15
TOKENS = np.random.default_rng(0).integers(3, 320, 300).tolist()


def close(got, want):
    """Logits are about 3, and sums in another order move them by 1e-4. A wrong row or position moves them by 0.1."""
    np.testing.assert_allclose(got, want, atol=1e-3, rtol=0, equal_nan=False)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return write_v41(tmp_path_factory.mktemp("v41") / "v41.gguf")


@pytest.fixture(scope="module")
def engine(path):
    """Every row of a cache is NaN until it is written."""
    drafter = write_floats(path.with_name("dspark.gguf"), SHAPE, dspark.metadata(SHAPE), dspark.tensors(SHAPE))
    engine = load_unoptimised(path, mtp=drafter, context=CONTEXT, prefill_chunk=CHUNK, parallel=2)
    blank = engine.loaded.blank_caches
    engine.loaded.blank_caches = lambda batch: [
        cache._replace(kv=jax.tree.map(lambda x: jnp.full_like(x, jnp.nan), cache.kv)) for cache in blank(batch)
    ]
    return engine


@pytest.fixture(scope="module")
def logits(engine):
    session = engine.session()
    return np.stack([session.decode(token) for token in TOKENS])


def assert_follows(answer, logits):
    """Its first token, after a start of `TOKENS`."""
    close(answer.drawn[0].logprob, jax.nn.log_softmax(logits[len(answer.sequence.request.prompt) - 1]).max())


def test_every_length_from_an_empty_state(engine, logits):
    """Past the window, the selection, the candidates and the upper layers' reach."""
    for length in [*range(1, 2 * CHUNK + REACH), 255, 256, 257]:
        got = (session := engine.session()).prefill(TOKENS[:length]), session.decode(TOKENS[length])
        close(got, logits[length - 1 : length + 1])


@pytest.mark.parametrize("seed", range(3))
def test_a_prompt_cut_at_random_places_then_rewound_and_saved(engine, logits, seed, tmp_path):
    rng, session = np.random.default_rng(seed), engine.session()
    parts = np.split(TOKENS, np.unique(rng.integers(1, len(TOKENS), 3 ** (seed + 1))))
    close(np.concatenate([own for part in parts for own in session.all_logits(part)]), logits)
    session.rewind(position := 97 + seed)
    session.save(tmp_path / "saved")
    close(engine.restore(tmp_path / "saved").decode(TOKENS[position]), logits[position])


def test_layers_that_share_a_cache_take_a_chunk_in_parts(engine, logits, monkeypatch):
    monkeypatch.setattr(plan, "SUB_CHUNK", CHUNK)
    monkeypatch.setattr(engine.loaded.chunks, "cut", lambda _: [(128, 128), (128, 128), (44, 128)])
    close(engine.logits(TOKENS), logits)


def test_a_state_that_lacks_the_upper_layers_serves_nobody_else(engine, logits):
    scheduler = scheduler_for(engine, 2)
    long = Answer(scheduler, TOKENS, 1)
    while (long.sequence.position or 0) < 2 * CHUNK:
        scheduler.step()
    windows = [np.any(cache.recurrent["window"]) for cache in scheduler.slots._runner.caches[:-1]]  # noqa: SLF001
    assert windows == [True, True, True, False, False]
    long.sequence.cancel()
    (short,) = answers(scheduler, [TOKENS[: long.sequence.position + 2]], 1)
    assert short.sequence.cached == 0
    assert_follows(short, logits)


def test_a_long_prompt_leaves_whole_snapshots_on_its_way(engine, logits):
    scheduler = scheduler_for(engine, 2)
    for length, cached in (300, 0), (131, 4 * CHUNK):
        (answer,) = answers(scheduler, [TOKENS[:length]], 1)
        assert answer.sequence.cached == cached
        assert_follows(answer, logits)


def test_dspark_changes_no_answer_and_its_drafts_are_rolled_back_in_a_batch(engine):
    """Forced drafts make texts of their own, in which each token must still have the model's log-probability."""
    prompts, scheduler = [TOKENS[:70], TOKENS[100:109]], scheduler_for(engine, 2, DraftOptions())
    for forced in None, 0.7:
        for prompt, answer in zip(prompts, answers(scheduler, prompts, 24, forced_acceptance=forced), strict=True):
            want = np.asarray(jax.nn.log_softmax(engine.logits(prompt + answer.tokens[:-1])[len(prompt) - 1 :]))
            close([token.logprob for token in answer.drawn], want[np.arange(24), answer.tokens])
            if forced:
                assert 5 < answer.sequence.accepted < answer.sequence.drafted
            else:
                assert answer.tokens == want.argmax(1).tolist()

    cold = answers(scheduler_for(engine, 2, DraftOptions()), prompts, 24, forced_acceptance=0.7)[0]
    warm = answers(scheduler, prompts, 24, forced_acceptance=0.7)[0]
    assert (warm.sequence.cached, warm.tokens) == (69, cold.tokens)  # so the snapshot holds the drafter's rings


def test_forward_gives_the_same_and_an_adapter_has_the_gradient_that_it_shows(engine, logits):
    """Through a source's rows to the layers that share them."""
    model, tokens = ds4jax.add_lora(engine.model, 1, targets="blk.2.attn_compressor_kv"), np.int32([TOKENS[:24]])
    graph, factors, rest = nnx.split(model, nnx.LoRAParam, ...)

    @jax.jit
    @jax.value_and_grad
    def total(size):
        moved = jax.tree.map(lambda x: x + size * jnp.cos(jnp.arange(x.size)).reshape(x.shape), factors)
        return ds4jax.forward(nnx.merge(graph, moved, rest), engine.pools, tokens).logits[0, -1, 7]

    value, slope = total(0.0)
    close(value, logits[23, 7])
    np.testing.assert_allclose(slope, (total(1e-3)[0] - total(-1e-3)[0]) / 2e-3, rtol=0.05)
    assert abs(slope) > 0.1


def test_misses_computed_on_the_cpu(path, logits, monkeypatch):
    monkeypatch.setattr(loading, "_link_seconds", lambda *_: 1.0)
    engine = load_unoptimised(path, context=CONTEXT, prefill_chunk=CHUNK, expert_cache=6, host_cache=40, pool_workers=1)
    session = engine.session()
    close([session.decode(token) for token in TOKENS[:20]], logits[:20])
    assert engine.traffic.on_cpu
