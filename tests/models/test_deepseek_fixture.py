"""The whole model against what `transformers` computes for a tiny DeepSeek V4, when that reference data is there."""

from pathlib import Path

import numpy as np
import pytest

import ds4jax
from tests.kernel_cases import ON_GPU

FIXTURE = Path(__file__).parents[3] / "shared" / "fixtures" / "deepseek-v4"
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not FIXTURE.is_dir(), reason="the reference data is absent"),
    pytest.mark.usefixtures("optimised"),
]


DTYPES = ("float32", "bfloat16") if ON_GPU else ("float32",)  # bfloat16 is a GPU's default, and runs its kernels


@pytest.fixture(scope="module", params=[(dtype, cache) for dtype in DTYPES for cache in ("auto", 1)], ids=str)
def setup(request):
    return prepare(*request.param)


def prepare(dtype, expert_cache):
    engine = ds4jax.load(FIXTURE / "tiny.gguf", context=512, dtype=dtype, expert_cache=expert_cache)
    assert ("Pallas" in str(engine)) == (ON_GPU and dtype == "bfloat16")
    assert ("resident" if expert_cache == "auto" else "through 1 slots") in str(engine)
    expected = np.load(FIXTURE / "expected.npz")

    def check(got):
        want = expected["logits"]
        error = np.linalg.norm(got - want, axis=1) / np.linalg.norm(want, axis=1)
        figures = np.abs(got - want).max(), np.median(error), np.quantile(error, 0.9), error.max()
        print(
            dtype, expert_cache, "largest difference {:.2g}; median {:.2g}, 90% {:.2g}, worst {:.2g}".format(*figures)
        )
        if dtype == "float32":
            assert figures[0] <= 1e-3
        else:
            assert figures[1] <= 0.045 and figures[2] <= 0.12 and figures[3] <= 0.5

    return engine, expected["tokens"], check


def test_one_prefill(setup):
    engine, tokens, check = setup
    list(engine.session().all_logits(tokens[::-1]))  # what an earlier sequence leaves behind must not matter
    check(engine.logits(tokens))


def test_one_prefill_in_bfloat16():
    engine, tokens, check = prepare("bfloat16", "auto")
    check(engine.logits(tokens))


def test_8_bit_caches():
    """A row is off by 0.6% of its size, and is one of many that a token sees. The limits are two or three times what
    that gives, and a tenth of what bfloat16 is allowed. Before position 131 the indexer has no choice that could flip.
    """
    expected = np.load(FIXTURE / "expected.npz")
    got = ds4jax.load(FIXTURE / "tiny.gguf", context=512, dtype="float32", kv="int8").logits(expected["tokens"])
    error = np.linalg.norm(got - expected["logits"], axis=1) / np.linalg.norm(expected["logits"], axis=1)
    print(f"int8 median {np.median(error):.2g}, 90% {np.quantile(error, 0.9):.2g}, worst {error.max():.2g}")
    assert 1e-4 < np.median(error) <= 0.004 and np.quantile(error, 0.9) <= 0.012
    assert error[:131].max() <= 0.012 and error.max() <= 0.5


def test_chunks(setup, monkeypatch):
    if not ON_GPU:  # each size would take 35 s to compile; the shape sweeps try them
        monkeypatch.setattr("ds4jax.runtime.chunks.CHUNK_SIZES", ())
    engine, tokens, check = setup
    session, parts = engine.session(), np.split(tokens, [1, 3, 4, 35, 127, 128, 130, 258, 383])
    check(np.concatenate([logits for part in parts for logits in session.all_logits(part)]))


def test_token_by_token(setup):
    engine, tokens, check = setup
    session = engine.session()
    check(np.stack([session.decode(token) for token in tokens]))
