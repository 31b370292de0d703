import jax
import jax.numpy as jnp
import numpy as np
import pytest

from ds4jax.checks import checked_seed
from ds4jax.options import SamplingParams
from ds4jax.runtime.sampler import FEW, GROUP, logprobs_of, penalise, sample, skip_draws, start_sampling
from tests.sampling import shares

pytestmark = pytest.mark.usefixtures("optimised")
LOGITS = np.random.default_rng(0).normal(0, 2, 50).astype(np.float32)


@jax.jit
def draws(state, logits, keys, assumed):
    """From the same logits, once for each key."""
    state, logits = jax.tree.map(lambda x: x[None], state), jnp.tile(logits, (1, len(keys), 1))
    return sample(state, logits, assumed[None], keys[None], jnp.array([True]))[0]


def best(logits, answer=(), assumed=(), bias=None, **options):
    state = start_sampling(SamplingParams(temperature=0, **options), 0, [0], answer, bias or {}, len(logits))
    return int(draws(state, np.float32(logits), np.zeros((1, 2), np.uint32), np.int32([[*assumed, -1, -1][:2]]))[0])


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"temperature": 0.5},
        {"top_k": 1},
        {"top_k": 7},
        {"top_k": 1000},
        {"top_p": 0.0},
        {"top_p": 0.7},
        {"min_p": 0.2},
        {"min_p": 1.0},
        {"temperature": 3.0, "top_k": 20, "top_p": 0.6},
        {"temperature": 2.0, "top_k": 30, "top_p": 0.95, "min_p": 0.3},
    ],
    ids=str,
)
def test_filters_keep_what_numpy_keeps_and_draws_follow(options):
    params, count = SamplingParams(**{"min_p": 0.0} | options), 20_000
    keys = np.random.default_rng(0).integers(0, 2**32, (count, 2), np.uint32)
    tokens = draws(start_sampling(params, 0, [0], [], {}, 50), LOGITS, keys, np.full((count, 1), -1))
    counts, want = np.bincount(tokens, minlength=len(LOGITS)), shares(LOGITS, params)
    assert not counts[want == 0].any() and counts[want > 1e-3].all()
    assert (np.abs(counts - count * want) <= 4 * np.sqrt(count * want * (1 - want)) + 1).all()


@pytest.mark.parametrize(("top_k", "top_p"), [(1, 0.9), (20, 0.3), (FEW, 1.0), (FEW + 1, 0.9)])
@pytest.mark.parametrize(
    "arrange", [np.sort, np.asarray, lambda x: np.round(x, 1), np.sign], ids=["together", "scattered", "ties", "two"]
)
def test_a_batch_draws_the_same_beside_a_sequence_with_top_p_alone(arrange, top_k, top_p):
    """That sequence makes the whole batch search the whole vocabulary."""
    rng, vocab = np.random.default_rng(0), (FEW + 9) * GROUP - 1
    logits, keys = arrange(rng.normal(0, 1, vocab).astype(np.float32)), rng.integers(0, 2**32, (2, 8, 2), np.uint32)
    both = SamplingParams(top_k=top_k, top_p=top_p, min_p=0.0), SamplingParams(top_p=0.5)
    state = jax.tree.map(lambda *x: np.stack(x), *(start_sampling(params, 0, [0], [], {}, vocab) for params in both))
    operands = state, np.tile(logits, (2, 8, 1)), np.full((2, 8, 1), -1), keys
    alone, beside = (jax.jit(sample)(*operands, np.array([True, other]))[0] for other in (False, True))
    assert alone.tolist() == beside.tolist() and (logits[np.asarray(alone)] >= np.sort(logits)[-top_k]).all()


def test_penalties():
    params = SamplingParams(repetition_penalty=2.0, presence_penalty=0.5, frequency_penalty=0.25)
    state = start_sampling(params, 0, [0, 1], [2, 3, 3, 3], {4: 0.5}, 5)
    assert penalise(jnp.array([4.0, -4, 4, -4, 4]), state).tolist() == [2, -8, 1.25, -9.25, 4.5]


def test_penalties_follow_the_prompt_the_answer_and_the_drafts_before_a_place():
    logits = [3.0, 2.2, 1.0]
    assert (best(logits), best(logits, bias={2: 2.5}), best(logits, repetition_penalty=2)) == (0, 2, 1)
    assert best(logits, [0], presence_penalty=5) == best(logits, [], [0], presence_penalty=5) == 1
    assert [best(logits, [0], drafts, frequency_penalty=0.5) for drafts in ([], [0], [0, 1])] == [0, 1, 0]


def test_all_the_bits_of_a_seed_count():
    seeds = map(checked_seed, (7, 8, 7 + 2**32, -7, None, None))
    keys = [skip_draws(start_sampling(SamplingParams(), seed, [0], [], {}, 1).key, 1) for seed in seeds]
    assert len({tuple(key.tolist()) for key in keys}) == 6


@pytest.mark.parametrize("vocab", [20, GROUP + 1, 20 * GROUP, 40 * GROUP - 1])
@pytest.mark.parametrize("order", [np.sort, np.asarray], ids=["the best together", "scattered"])
def test_logprobs_are_those_of_a_sort(vocab, order):
    logits = order(np.random.default_rng(vocab).normal(0, 3, vocab).astype(np.float32))
    (chosen, tokens, top), want = jax.jit(logprobs_of)(logits, 3), np.asarray(jax.nn.log_softmax(logits))
    assert tokens.tolist() == np.argsort(-want)[:20].tolist()
    np.testing.assert_allclose([chosen, *top], want[[3, *tokens]], atol=1e-5)
