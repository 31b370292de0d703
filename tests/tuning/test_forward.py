import json
import os
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from flax import nnx

import ds4jax
from ds4jax import Ds4jaxError
from ds4jax.tuning import forward

TOKENS, LENGTHS = np.random.default_rng(0).integers(1, 300, (2, 32)), np.array([32, 9])
VALID = LENGTHS[:, None] > np.arange(32)


def close(got, want, share=1e-5):
    """Float32, summed in another order."""
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        np.testing.assert_allclose(a, b, rtol=0, atol=share * np.abs(b).max(), equal_nan=False)


def loss(model, pools, tokens=TOKENS):
    return (ds4jax.forward(model, pools, tokens, LENGTHS).logits ** 2 * VALID[..., None]).mean()


@pytest.fixture(scope="module")
def out(tiny_engine):
    return ds4jax.forward(tiny_engine.model, tiny_engine.pools, TOKENS, LENGTHS, capture=("hidden", "routes"))


@pytest.fixture(scope="module")
def used(out):
    return {(layer, e) for layer, routes in enumerate(out.routes) for e in routes.experts[VALID].ravel().tolist()}


@pytest.fixture(scope="module")
def resident(tiny_engine):
    """Its gradients."""
    return nnx.grad(loss)(tiny_engine.model, tiny_engine.pools)


@pytest.fixture(scope="module")
def streamed(tiny_granite):
    """On the CPU's kernels, with room for three of its sixteen experts."""
    return ds4jax.load(tiny_granite, context=128, expert_cache=3, auto_profile=False)


def test_each_sequence_has_the_engines_logits_whatever_its_padding_holds(tiny_engine, out):
    for tokens, length, logits in zip(TOKENS, LENGTHS, out.logits, strict=True):
        close(logits[:length], tiny_engine.logits(tokens[:length]))
    again = ds4jax.forward(tiny_engine.model, tiny_engine.pools, np.where(VALID, TOKENS, 10**6), LENGTHS)
    np.testing.assert_array_equal(again.logits, out.logits)
    assert again.hidden is None and again.routes is None


def test_captures_are_each_layers_output_and_routes(tiny_engine, out):
    model, run = tiny_engine.model, nnx.capture(ds4jax.forward, nnx.Intermediate)
    sown = run(model, tiny_engine.pools, TOKENS, LENGTHS)[1]["blocks"][1]

    close(out.hidden[1], out.hidden[0] + 0.22 * (sown["attention_out"][0] + sown["ffn_out"][0]))
    block = model.blocks[1]
    routes = jax.jit(lambda h: block.route(block.moe_norm(h), TOKENS))(out.hidden[0] + 0.22 * sown["attention_out"][0])
    np.testing.assert_array_equal(out.routes[1].experts, np.where(VALID[..., None], routes.experts, -1))
    close(out.routes[1].weights, routes.weights)


def test_embeddings_stand_in_for_the_tokens(tiny_engine, out):
    model = tiny_engine.model
    got = ds4jax.forward(model, tiny_engine.pools, 0 * TOKENS, LENGTHS, embeddings=model.embed.table.rows(TOKENS))
    close(got.logits, out.logits)


@pytest.mark.slow
def test_streamed_gradients_are_the_resident_ones_and_read_each_expert_once_more(streamed, resident, used, monkeypatch):
    monkeypatch.setattr(forward, "group_size", lambda *_: 2)  # so that blocks run three times
    before = streamed.traffic.from_disk

    got = jax.block_until_ready(nnx.grad(loss)(streamed.model, streamed.pools))

    close(got, resident, 1e-4)
    assert streamed.traffic.from_disk - before == 2 * len(used) and all(map(np.any, jax.tree.leaves(resident)))


@pytest.mark.slow
def test_vmap_fetches_only_what_the_cache_lacks_and_once_for_all_sequences(streamed, out, used):
    stale = streamed.pools
    streamed.logits(TOKENS[1, :9])
    with pytest.raises(Ds4jaxError, match="has replaced these pools"):
        ds4jax.forward(streamed.model, stale, TOKENS)
    held, before = {*map(tuple, streamed.pools[0].holdings()[1].tolist())}, streamed.traffic.from_disk

    mapped = jax.jit(jax.vmap(ds4jax.forward, (None, None, 0, 0)))
    close(mapped(streamed.model, streamed.pools, TOKENS[:, None], LENGTHS[:, None]).logits[:, 0], out.logits)
    assert used & held and streamed.traffic.from_disk - before == len(used - held)


@pytest.mark.slow
def test_a_mesh_over_the_batch_gives_the_same_gradients(tiny_granite, resident, used):
    flags = f"{os.environ.get('XLA_FLAGS', '')} --xla_force_host_platform_device_count=2"
    environment = os.environ | {"XLA_FLAGS": flags, "JAX_PLATFORMS": "cpu"}
    words = [sys.executable, "-m", "tests.tuning.on_a_mesh", str(tiny_granite)]
    result = subprocess.run(words, env=environment, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert not result.returncode, result.stderr
    gradients, reads = json.loads(result.stdout)
    close([*np.array(gradients)], resident, 1e-4)
    assert reads == 2 * len(used)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"tokens": [1, 2]}, r"tokens must be whole numbers of the shape \[batch, tokens\]"),
        ({"tokens": [[1, 2], [3]]}, "tokens must be"),
        ({"tokens": [[0.5]]}, "not an array of float64"),
        ({"tokens": [[323]]}, "outside the vocabulary"),
        ({"tokens": np.ones((1, 4097), int)}, "longer than the model's 4,096"),
        ({"lengths": [1]}, "lengths must be 2 whole numbers"),
        ({"lengths": [1, 33]}, "lengths must be from 0 to 32"),
        ({"embeddings": np.zeros((2, 32, 3))}, r"floats of the shape \(2, 32, 256\)"),
        ({"capture": ["keys"]}, "capture must be 'hidden' or 'routes'"),
        ({"pools": ()}, "pools must be"),
        ({"model": "granite"}, "model must be"),
    ],
)
def test_bad_arguments_are_named(tiny_engine, changes, cause):
    with pytest.raises(Ds4jaxError, match=cause):
        ds4jax.forward(**{"model": tiny_engine.model, "pools": tiny_engine.pools, "tokens": TOKENS} | changes)
