from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np

from ds4jax.models.base import MAX_ROLLBACK, Batch, Compute
from ds4jax.models.qwen import ngrams
from tests.kernel_cases import normal, random_matrix

STEP, TOKENS = MAX_ROLLBACK + 1, 40
CONFIG = SimpleNamespace(embed=6, streams=2, epsilon=1e-6, ngram_size=3, ngram_taps=4, ngram_end=5, hash_sizes=(1,))


class Weights:
    """The table's rows tell every n-gram apart."""

    def __init__(self):
        self.rng = np.random.default_rng(0)

    def array(self, name):
        return normal(self.rng, 12, 4) if name.endswith("conv1d") else normal(self.rng, 12)

    def matrices(self, *_):
        return (random_matrix(self.rng, "F32", 18, 3),), (12, 6)

    def table(self, _):
        return SimpleNamespace(look_up=lambda keys, *_, **__: jnp.sin(keys[..., None, :]))


def test_lowering_the_position_undoes_tokens_exactly():
    """The first sequence keeps 1 to 8 tokens of each step, and the others are wrong. The second has NaN for padding."""
    rng, layer = np.random.default_rng(1), ngrams.Ngrams(Weights(), "blk.0", CONFIG, Compute("reference", jnp.float32))
    run = jax.jit(lambda *args: layer(*args))
    tokens, streams = rng.integers(0, 9, (2, TOKENS), np.int32), normal(rng, 2, TOKENS, 2, 6)
    history = tuple(np.zeros(like.shape, like.dtype) for like in ngrams.cache_shapes(CONFIG, 2))
    want = np.asarray(run(streams, history, Batch(tokens, np.int32([0, 0]), np.int32([TOKENS, TOKENS])))[0])

    def check(history, start, kept, width):
        real, span = np.arange(width) < kept, slice(start, start + width)
        given = np.where(real[:, None, None], streams[:, span], np.float32([9, np.nan])[:, None, None, None])
        lengths = np.int32([min(width, STEP) if 0 < kept <= STEP else kept, kept])
        got, after = run(given, history, Batch(np.where(real, tokens[:, span], 11), np.int32([start] * 2), lengths))
        np.testing.assert_allclose(np.asarray(got)[:, real], want[:, span][:, real], atol=1e-5, equal_nan=False)
        return after

    fresh, start = history, 0
    for kept in (1, 1, 3, 0, 8, 1, 7, 1, 1, 2, 1):
        history, start = check(history, start, kept, STEP), start + kept
    check(check(fresh, 0, 27, TOKENS), 27, STEP, STEP)  # after a chunk that is longer than the rings
