"""Gradients, against those that tests/reference/make_gradients.py took from `transformers`."""

import dataclasses
from pathlib import Path

import jax
import numpy as np
import optax
import pytest
from flax import nnx

import ds4jax
from benchmarks.synthetic import QWEN_SHAPES, SHAPES, V41_SHAPES, write_model
from ds4jax.models.lora import Lora, lora_of, matrix_shapes, with_lora
from tests.kernel_cases import ON_GPU

REFERENCE = Path(__file__).parents[1] / "reference"


def error(got, want):
    return np.linalg.norm(got - want) / max(np.linalg.norm(want), 1e-30)


def gradients(engine, tokens):
    """With `a` as the script's cosines and `b` as 0, the gradient of `b` is what the script kept of the matrix's."""
    shapes = matrix_shapes(engine.model)
    factors = {n: (np.cos(np.arange(c, dtype="f"))[:, None], np.zeros((1, r), "f")) for n, (r, c) in shapes.items()}

    @jax.jit
    def differentiate(model, pools, nudge):
        graph, parameters, rest = nnx.split(with_lora(model, Lora(factors, 1.0)), nnx.Param, ...)

        def loss(parameters, nudge):
            model = nnx.merge(graph, parameters, rest)
            logits = ds4jax.forward(model, pools, tokens, embeddings=model.embed.table.rows(tokens) + nudge).logits
            return optax.softmax_cross_entropy_with_integer_labels(logits[:, :-1], tokens[:, 1:]).mean()

        value, (gradients, of_embeddings) = jax.value_and_grad(loss, (0, 1))(parameters, nudge)
        got = {name: b[0] for name, (_, b) in lora_of(nnx.merge(graph, gradients, rest)).factors.items()}
        others = jax.tree.leaves(nnx.filter_state(gradients, nnx.Not(nnx.LoRAParam)))
        return got | {"loss": value, "embeddings": of_embeddings[0, ::10]}, others

    nudge = np.zeros((*tokens.shape, shapes["token_embd"][1]), np.float32)
    return jax.device_get(differentiate(engine.model, engine.pools, nudge))


def compare(engine, want):
    got, others = gradients(engine, want["tokens"])
    assert got.keys() == want.keys() - {"transformers", "tokens", "norms"}
    norms = zip(sorted(map(np.linalg.norm, others)), want["norms"], strict=True)
    return {name: error(got[name], want[name]) for name in got} | {"norms": max(error(*pair) for pair in norms)}


@pytest.mark.slow
@pytest.mark.parametrize("name", ["deepseek", "qwen"])
def test_the_gradient_of_every_dense_tensor_matches_transformers(request, name):
    errors = compare(request.getfixturevalue(name), dict(np.load(REFERENCE / f"{name}_gradients.npz")))

    print(f"the largest error is {max(errors.values()):.2g}, for {max(errors, key=errors.get)}")
    # Both are float32, and their logits differ by about 1e-5. What only selects has a gradient of exactly 0.
    assert {name: value for name, value in errors.items() if not value < 2e-4} == {}


# Every token takes every expert and sees every row. Otherwise rounding changes choices, and so the function itself.
ALL = {"experts": 4, "experts_used": 4, "index_top_k": 128}
ON_KERNELS = {
    "deepseek": dataclasses.replace(SHAPES["tiny"], layers=2, hash_layers=0, lead_ratio=4, window=16, **ALL),
    "v4.1": dataclasses.replace(V41_SHAPES["tiny"], heads=8, layers=3, selectors=(1, 2), candidate_blocks=64, **ALL),
    "qwen": dataclasses.replace(QWEN_SHAPES["tiny"], layers=2, interval=2, **ALL),
}


@pytest.mark.skipif(not ON_GPU, reason="a whole model is too slow to interpret")
@pytest.mark.parametrize("name", ON_KERNELS)
def test_the_kernels_gradients_are_near_the_references_and_streaming_keeps_them(tmp_path, name):
    path = write_model(tmp_path / "model.gguf", ON_KERNELS[name], 1, None, 2)[0]
    tokens = np.random.default_rng(0).integers(3, 320, (1, 96))
    ways = {"dtype": "float32", "device": "cpu"}, {}, {"expert_cache": 3}
    want, got, streamed = (gradients(ds4jax.load(path, context=128, **way), tokens)[0] for way in ways)
    errors, moved = ([error(one[name], other[name]) for name in want] for one, other in [(got, want), (streamed, got)])

    print(f"{name}: median {np.median(errors):.3f}, worst {max(errors):.3f}; streaming moves them by {max(moved):.2g}")
    assert np.median(errors) < 0.1 and max(errors) < 0.3 and max(moved) < 0.02
