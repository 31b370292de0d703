import jax
import jax.numpy as jnp
import numpy as np
import pytest

import ds4jax
from converters import open_model
from ds4jax.models import ARCHITECTURES
from ds4jax.models.base import Compute
from tests.model_files import write_deepseek, write_granite


def size_bytes(tree):
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def test_granite_follows_float32_whatever_unused_rows_hold(tiny_granite, tiny_engine):
    engine = ds4jax.load(tiny_granite, context=128, dtype="float32", kv="int8")
    tokens, step, state = np.random.default_rng(0).integers(1, 320, 40), jax.jit(ds4jax.step), engine.new_state()
    assert size_bytes(state.layers) == engine.loaded.plan.state_bytes == tiny_engine.loaded.plan.state_bytes * 34 // 128
    poisoned = jax.tree.map(lambda x: jnp.full_like(x, -1 if x.dtype == jnp.int32 else np.nan), state.layers)
    state, got = state._replace(layers=poisoned), []
    for part in tokens.reshape(-1, 1, 4):
        logits, _, state = step(engine.model, engine.pools, state, np.pad(part, ((0, 0), (0, 1))), np.array([4]))
        got.append(logits[0])

    want = tiny_engine.logits(tokens)[3::4]
    error = np.linalg.norm(np.array(got) - want, axis=1) / np.linalg.norm(want, axis=1)
    # Keys and values are off by 0.5% of their size, and scores spread by 2: that is over 1% in each of two layers.
    # The median leaves out tokens whose experts flip.
    assert 1e-4 < np.median(error) < 0.03


def test_a_saved_session_keeps_its_8_bits_and_opens_without_them(tiny_granite, tiny_engine, tmp_path):
    engine = ds4jax.load(tiny_granite, context=128, dtype="float32", kv="int8")
    (session := engine.session()).prefill([5, 6, 7])
    session.save(tmp_path / "talk")
    np.testing.assert_array_equal(engine.restore(tmp_path / "talk").prefill([8]), session.prefill([8]))
    wide = tiny_engine.restore(tmp_path / "talk").prefill([8])
    np.testing.assert_allclose(wide, tiny_engine.logits([5, 6, 7, 8])[-1], atol=1e-4)


def test_deepseeks_growing_rows_take_34_bytes_for_32_values(tmp_path):
    files = open_model(write_deepseek(tmp_path / "model.gguf", layers=3, hash_layers=2, lead_ratio=128, experts=6))
    files.close()
    floats, int8 = (
        ARCHITECTURES["deepseek4"].footprint(files.config, Compute("reference", "bfloat16", kv), 2, 1000).state
        for kv in (None, "int8")
    )
    for before, after in zip(floats, int8, strict=True):
        assert before.recurrent == after.recurrent and 64 * size_bytes(after.kv) == 34 * size_bytes(before.kv) > 0
        assert {leaf.shape[:2] for leaf in jax.tree.leaves(after.kv)} == {x.shape[:2] for x in before.kv.values()}


def test_what_cannot_be_stored_is_refused(tmp_path):
    folder = write_granite(tmp_path, num_attention_heads=128)
    with pytest.raises(ds4jax.Ds4jaxError, match="kv must be 'auto' or 'int8', not 'int4'"):
        ds4jax.load(folder, kv="int4")
    with pytest.raises(ds4jax.Ds4jaxError, match=r"kv int8 does not suit this model: .* multiple of 4, not 2"):
        ds4jax.load(folder, kv="int8")
