"""`ds4jax.step` under a caller's own `jit`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import ds4jax

WIDTH = 48
step = jax.jit(ds4jax.step)


@pytest.fixture(params=[pytest.param("pro", marks=pytest.mark.slow), "tiny_engine"])
def engine(request):
    return request.getfixturevalue(request.param)


def feed(engine, state, sequences, padding=0):
    rows = [np.pad(np.asarray(ids, np.int32), (0, WIDTH - len(ids)), constant_values=padding) for ids in sequences]
    lengths = np.array([len(ids) for ids in sequences], np.int32)
    logits, _, state = step(engine.model, engine.pools, state, np.stack(rows), lengths)
    return np.asarray(logits), state


def test_sequences_of_a_batch_advance_apart(engine, tokens):
    one, other = tokens[:100], tokens[100:]
    want_one, want_other = engine.logits(one), engine.logits(other)

    first, state = feed(engine, engine.new_state(2), [one[:48], []])
    second, state = feed(engine, state, [one[48:53], other[:37]])
    third, state = feed(engine, state, [[], other[37:]])
    fourth, state = feed(engine, state, [one[53:], []])

    assert state.positions.tolist() == [100, 50]
    got = [first[0], second[0], second[1], third[1], fourth[0]]
    want = [want_one[47], want_one[52], want_other[36], want_other[49], want_one[99]]
    np.testing.assert_allclose(got, want, atol=1e-3, rtol=0)
    assert np.isfinite([first, third, fourth]).all()


def test_padding_and_unused_cache_rows_change_nothing(engine, tokens):
    def run(filler, padding):
        state = engine.new_state(2)
        layers = [x._replace(kv=jax.tree.map(lambda y: jnp.full_like(y, filler), x.kv)) for x in state.layers]
        first, state = feed(engine, state._replace(layers=tuple(layers)), [tokens[:7], tokens[7:50]], padding)
        second, _ = feed(engine, state, [tokens[50:51], tokens[51:80]], padding)
        return np.stack([first, second])

    clean = run(0, padding=0)
    assert np.isfinite(clean).all()
    np.testing.assert_array_equal(run(np.nan, padding=200), clean)
