import jax
import numpy as np
import pytest

import ds4jax
from ds4jax.models.base import MAX_ROLLBACK
from tests.model_files import write_deepseek

pytestmark = pytest.mark.usefixtures("optimised")
WIDTH = MAX_ROLLBACK + 1


@pytest.mark.slow
def test_lowering_the_position_undoes_the_last_tokens_exactly(tmp_path):
    """Before each token, drafts are run and taken back: over every place in a group, and past the end of each ring."""
    path = write_deepseek(tmp_path / "model.gguf", layers=3, hash_layers=2, lead_ratio=128, experts=6, expert_dim=256)
    engine, step = ds4jax.load(path, context=384, dtype="float32"), jax.jit(ds4jax.step)
    rng = np.random.default_rng(0)

    def feed(state, tokens, lengths):
        logits, _, state = step(engine.model, engine.pools, state, tokens, np.array(lengths, np.int32))
        return np.asarray(logits), state

    state = engine.new_state(2)
    state = state._replace(layers=tuple(x._replace(kv=jax.tree.map(lambda y: y * np.nan, x.kv)) for x in state.layers))
    # The first sequence never sees a draft, and the second sees the most that it may.
    for kept in [1, 1, 1, 1, 4, *[8] * 14, 1, 5, 1, 1, 1, 1, 3, 2, 1, 1, 1, *[8] * 13, 6, 1, 6, 1, 1, 7]:
        tokens = np.tile(rng.integers(3, 320, WIDTH, np.int32), (2, 1))
        _, state = feed(state, tokens, [kept, WIDTH])
        state = state._replace(positions=state.positions - np.array([0, WIDTH - kept], np.int32))
        logits, _ = feed(state, np.full((2, WIDTH), 5, np.int32), [1, 1])
        assert np.isfinite(logits).all()
        np.testing.assert_array_equal(logits[1], logits[0])
    assert state.positions[0] > 256
