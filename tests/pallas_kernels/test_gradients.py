"""Gradients through the GPU's kernels, against JAX's own of the plain formulas."""

import contextlib
import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import ds4jax
from benchmarks.lowering import _Blanks, _pools
from benchmarks.synthetic import SHAPES
from benchmarks.synthetic.layouts import Layout, write_hollow
from converters import open_model
from ds4jax.models import ARCHITECTURES
from ds4jax.models.base import Blueprint, Compute
from pallas_kernels import attention
from pallas_kernels.binaries import launching
from pallas_kernels.binaries.tasks import TARGET
from pallas_kernels.matmul import Partial, Projection, gradient, matmul, project, swiglu
from pallas_kernels.moe import run_experts
from pallas_kernels.quant import FORMATS, ExpertLayout
from pallas_kernels.router import route_by_score
from tests.kernel_cases import FREQUENCIES, assert_near, normal, on_kernels, random_matrix

# Bfloat16 rounds the weights and the cotangent of each product: under 1% RMS in all, and 5 deviations.
TOLERANCE = 0.05


def check(function, plain, x):
    cotangent = normal(np.random.default_rng(1), *jax.eval_shape(plain, x).shape)

    @jax.jit(static_argnames=("function", "backend"))
    def pulled(function, **options):
        return jax.vjp(functools.partial(function, **options), x)[1](cotangent)[0]

    assert_near(on_kernels(pulled, function), pulled(plain), TOLERANCE)


def test_a_grouped_product_in_overlapping_bands_under_vmap(monkeypatch):
    rng = np.random.default_rng(0)
    matrix, x = random_matrix(rng, "Q4_K", 2 * 40, 256), normal(rng, 2, 3, 2 * 256)
    monkeypatch.setattr(gradient, "BAND_VALUES", 2 * 16 * 256)

    def plain(x):
        return jnp.einsum("btgc,grc->btgr", x.reshape(2, 3, 2, -1), matrix.decode().reshape(2, 40, -1)).reshape(
            2, 3, -1
        )

    check(lambda x, backend: jax.vmap(lambda x: matmul(x, matrix, groups=2, backend=backend))(x), plain, x)


def test_split_products_that_share_a_launch_with_a_swiglu():
    rng = np.random.default_rng(0)
    narrow, both, x = random_matrix(rng, "BF16", 24, 2048), random_matrix(rng, "Q8_0", 64, 2048), normal(rng, 2, 2048)

    def launched(x, backend):
        first, second = project(x, [Projection(narrow), Projection(both, limit=20.0)], backend=backend)
        assert first.splits > 1
        return jnp.hstack([first.cut([4, 20])[1].total(), second.total()])

    def plain(x):
        return jnp.hstack([x @ narrow.decode()[4:].T, swiglu(*jnp.split(x @ both.decode().T, 2, axis=1), 20.0)])

    check(launched, plain, x)


def test_scaled_and_padded_experts_with_skipped_pairs():
    rng, kinds = np.random.default_rng(0), (FORMATS[name] for name in ("Q8_0", "Q4_0", "Q2_K"))
    layout, scales = ExpertLayout.of(*kinds, embed=128, hidden=128, scaled=True), np.float32([0.5, 2, 3, 0])
    experts = [[random_matrix(rng, p.format.name, p.rows, p.columns) for p in layout.parts] for _ in range(2)]
    pool = np.stack([np.hstack([*(np.ravel(m.words) for m in own), scales.view(np.int32)]) for own in experts])
    slots, x = np.int32([[0, 1], [1, -1], [1, 1], [-1, -1]]), normal(rng, 4, 128)

    def launched(x, backend):
        out = run_experts(x, pool, slots, layout=layout, limit=20.0, experts=2, backend=backend)
        return jnp.where(slots[..., None] >= 0, out, 0)

    def plain(x):
        matrices = ([scale * m.decode().T for scale, m in zip(scales, own, strict=False)] for own in experts)
        outputs = [swiglu(x @ gate, x @ up, 20.0) @ down[:128] for gate, up, down in matrices]
        return sum((slots == slot)[..., None] * out[:, None] for slot, out in enumerate(outputs))

    check(launched, plain, x)


@pytest.mark.parametrize("top", [None, 3])
def test_windowed_attention_in_overlapping_turns_with_unseen_rows_of_nan(top, monkeypatch):
    rng, positions = np.random.default_rng(0), jnp.int32([[0, 1, 2, 3, 4], [6, 7, 8, 9, -1]])
    counts, slots = jnp.int32([[0, 1, 1, 2, 2], [3, 3, 3, 3, 0]]), jnp.int32([2, 0])
    selected = top and jnp.int32(rng.random((2, 5, 4)).argsort()[..., :top])
    operands = [normal(rng, *shape) for shape in [(2, 5, 2, 128), (2,), (2, 12, 128), (3, 6, 128)]]
    operands[2][:, 10:] = operands[3][1] = operands[3][:, 4:] = np.nan
    monkeypatch.setattr(attention.gradient, "VALUES_AT_ONCE", 2 * 2 * 800)

    def pulled(function):
        def attend(queries, sinks, recent, rows):
            arrays = queries, sinks, recent, positions, rows, counts, selected, None, slots, positions
            return function(*arrays, window=4, frequencies=FREQUENCIES, epsilon=1e-6)

        return jax.jit(lambda *x: jax.vjp(attend, *x)[1](normal(np.random.default_rng(1), 2, 5, 2, 128)))(*operands)

    got = pulled(functools.partial(attention.windowed_attention, backend="reference"))
    for own, want in zip(got, pulled(attention.reference.windowed_attention), strict=True):
        assert_near(own, want, 1e-4)


def test_a_score_that_underflows_spoils_no_routes_gradient():
    logits = np.float32([[3, -200, 1, 2, 0, 0, 0, 0]])

    def launched(logits, backend):
        return route_by_score(Partial.of(logits), np.zeros(8, np.float32), active=2, scale=1.5, backend=backend)[1]

    def plain(logits):
        scores = jnp.sqrt(jax.nn.softplus(logits[:, [0, 3]]))
        return 1.5 * scores / scores.sum()

    check(launched, plain, logits)


@pytest.mark.slow
def test_a_flash_layers_gradient_lowers_for_cuda_and_keeps_its_kernels(tmp_path):
    shape = dataclasses.replace(SHAPES["full"], layers=1, hash_layers=0, lead_ratio=4)
    with contextlib.closing(open_model(write_hollow(tmp_path / "hollow.gguf", Layout(shape, {})))) as files:
        compute, weights = Compute("gpu", jnp.dtype("bfloat16")), _Blanks(files, jax.devices()[0], lambda _: None)
        model = jax.eval_shape(lambda: ARCHITECTURES["deepseek4"](files.config, weights, compute))
    model.blueprint = Blueprint("deepseek4", files.config, compute)

    def loss(embeddings, model, pools):
        return ds4jax.forward(model, pools, np.zeros((1, 4096), int), embeddings=embeddings).logits.sum()

    operands = jax.ShapeDtypeStruct((1, 4096, 4096), jnp.float32), model, _pools(files)
    text = jax.jit(jax.grad(loss)).trace(*operands).lower(lowering_platforms=("cuda",)).as_text()

    assert (TARGET if launching.works() else "mosaic_gpu") in text and "callback" not in text
