import jax
import jax.numpy as jnp
import numpy as np
import pytest

from ds4jax.runtime.sampler import NOT_FINITE, Sampler, SamplingParams, penalise, truncate

LOGITS = np.random.default_rng(0).normal(0, 2, 50).astype(np.float32)


def expected_shares(filters):
    shares = np.exp(LOGITS.astype(np.float64) / filters.temperature)
    order = np.argsort(-shares)[: filters.top_k or None]
    reached = np.cumsum(shares[order]) / shares[order].sum()
    order = order[: np.searchsorted(reached, filters.top_p) + 1]
    order = order[shares[order] >= filters.min_p * shares.max()]
    kept = np.where(np.isin(np.arange(len(shares)), order), shares, 0)
    return kept / kept.sum()


def draw(count, seed=0, prompt=(0,), logits=LOGITS, **filters):
    sampler = Sampler(SamplingParams(**filters), seed, list(prompt), len(logits), jax.devices()[0])
    logits = jnp.asarray(logits, jnp.float32)
    return [int(sampler(logits)[1]) for _ in range(count)]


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
    options = {"min_p": 0.0} | options
    want = expected_shares(SamplingParams(**options))
    kept = np.exp(truncate(jnp.asarray(LOGITS), SamplingParams(**options), ranked=True))
    np.testing.assert_allclose(kept / kept.sum(), want, rtol=1e-4)

    counts = np.bincount(draw(1000, **options), minlength=len(LOGITS))
    assert not counts[want == 0].any()
    assert (np.abs(counts - 1000 * want) <= 4 * np.sqrt(1000 * want * (1 - want)) + 1).all()


def test_penalties():
    filters = SamplingParams(repetition_penalty=2.0, presence_penalty=0.5, frequency_penalty=0.25)
    logits, in_prompt = jnp.array([4.0, -4, 4, -4, 4]), jnp.array([True, True, False, False, False])
    assert penalise(logits, in_prompt, jnp.array([0, 0, 1, 3, 0]), filters).tolist() == [2, -8, 1.25, -9.25, 4]


def test_penalties_follow_the_prompt_and_the_answer():
    greedy = {"logits": [3.0, 2.2, 1.0], "temperature": 0}
    assert draw(3, **greedy) == [0, 0, 0]
    assert draw(2, repetition_penalty=2, **greedy) == [1, 0]
    assert draw(4, presence_penalty=5, **greedy) == [0, 1, 2, 0]
    assert draw(4, frequency_penalty=0.5, **greedy) == [0, 0, 1, 0]


def test_a_seed_repeats_and_all_its_bits_count():
    assert draw(40, seed=7) == draw(40, seed=7)
    assert len({tuple(draw(40, seed=seed)) for seed in (7, 8, 7 + 2**32, -7, None, None)}) == 6


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("temperature", [0, 1])
def test_logits_that_are_not_finite_give_no_token(value, temperature):
    assert draw(1, logits=np.append(LOGITS[1:], value), temperature=temperature) == [NOT_FINITE]


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 0, "frequency_penalty": 0.7},
        {"temperature": 2.0, "min_p": 0.2, "repetition_penalty": 1.5, "presence_penalty": 1.0},
        {"temperature": 3.0, "top_k": 20, "top_p": 0.6, "min_p": 0.0, "frequency_penalty": 0.3},
    ],
    ids=str,
)
def test_verifying_drafts_draws_the_very_tokens_of_plain_sampling(options):
    """So their distribution is the one tested above, whatever the drafts are."""
    want, got, rng = draw(300, seed=3, **options), [], np.random.default_rng(0)
    sampler, logits = Sampler(SamplingParams(**options), 3, [0], 50, jax.devices()[0]), np.tile(LOGITS, (1, 8, 1))
    while len(got) < 290:
        wrong, length = rng.random(7) < 0.2, rng.integers(0, 9)
        inputs = np.array([[0, *(want[len(got) :][:7] + wrong) % 50]], np.int32)
        tokens, verdicts, kept = sampler.verify(logits, inputs, np.array([length], np.int32))
        assert kept[0] == min(length, 1 + np.append(wrong, True).argmax())
        assert tokens[0].tolist() == verdicts.tolist()
        got += verdicts.tolist()[: kept[0]]
    assert got == want[: len(got)]
