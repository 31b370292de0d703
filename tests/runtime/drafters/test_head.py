"""DeepSeek's draft head, against its equations in NumPy."""

import dataclasses

import gguf
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import ds4jax
from benchmarks.synthetic import SHAPES, write_draft
from converters import open_model
from converters.draft import open_draft
from ds4jax import Session
from ds4jax.models.base import Batch, read_config
from ds4jax.models.deepseek.config import Config
from ds4jax.models.deepseek.model import Block
from ds4jax.runtime.drafters.head import HeadDrafter, head_bytes
from ds4jax.runtime.sampler import Sampler, SamplingParams
from ds4jax.runtime.weights import FileWeights
from tests.model_files import write_deepseek

SHAPE = {"layers": 1, "lead_ratio": 4, "window": 16, "experts": 7, "expert_dim": 256}
PROMPT = "The quick brown fox jumps over the lazy dog."  # the last window of it spans two chunks
ROWS = 64  # of the reference's layer
EPSILON = 1e-6


@pytest.fixture(scope="module")
def model_file(tmp_path_factory):
    return write_deepseek(tmp_path_factory.mktemp("model") / "model.gguf", **SHAPE)


@pytest.fixture(scope="module")
def draft_file(model_file):
    write_draft(path := model_file.with_stem("draft"), dataclasses.replace(SHAPES["tiny"], **SHAPE), seed=2, threads=2)
    return path


@pytest.fixture(scope="module")
def engine(model_file, draft_file):
    """With the model's own experts streamed."""
    return ds4jax.load(model_file, mtp=draft_file, context=ROWS, prefill_chunk=32, dtype="float32", streaming=True)


@pytest.fixture(scope="module")
def reference(engine, model_file, draft_file):
    """From a text to the logits of three drafts. Only the layer's attention, router and mixing are the engine's."""
    tensors = [*gguf.GGUFReader(model_file).tensors, *gguf.GGUFReader(draft_file).tensors]
    w = {
        t.name.removesuffix(".weight"): gguf.dequantize(t.data, t.tensor_type)
        for t in tensors
        if not t.name.startswith("blk.")
    }
    main = open_model(model_file)
    files = open_draft(draft_file, main)
    block = Block(
        FileWeights(files, jax.devices()[0], lambda _: None), read_config(Config, files.config), 0, engine._compute
    )
    shapes = engine.model.footprint(files.config, batch=1, context=ROWS, dtype="float32").state[0]
    files.close(), main.close()

    def experts(x, routes, limit):
        gate, up = (jnp.einsum("btd,efd->btef", x, w[f"mtp.0.ffn_{part}_exps"]) for part in ("gate", "up"))
        hidden = jax.nn.silu(jnp.minimum(gate, limit)) * jnp.clip(up, -limit, limit)
        shares = (routes.weights[..., None] * jax.nn.one_hot(routes.experts, 7)).sum(2)
        return jnp.einsum("btef,edf->btd", hidden * shares[..., None], w["mtp.0.ffn_down_exps"])

    @jax.jit
    @jax.default_matmul_precision("highest")
    def layer(block, y):
        chunk = Batch(jnp.zeros((1, ROWS), jnp.int32), jnp.array([0]), jnp.array([ROWS]))
        return block(y[None], jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), shapes), chunk, experts)[0][0]

    def rms(x):
        return x / np.sqrt(np.square(x).mean(-1, keepdims=True) + EPSILON)

    def drafts(text):
        x = np.concatenate([np.asarray(hidden)[0, :length] for hidden, length in engine.session()._chunks(text[:-1])])
        following = list(text[1:])
        for _ in range(3):
            token = (w["mtp.0.enorm"] * rms(w["token_embd"][following])) @ w["mtp.0.e_proj"].T
            y = token[:, None] + (w["mtp.0.hnorm"] * rms(x)) @ w["mtp.0.h_proj"].T
            y = np.asarray(layer(block, np.pad(y, [(0, ROWS - len(y)), (0, 0), (0, 0)])))[len(y) - 1]
            mixes = w["mtp.0.hc_head_scale"] * (w["mtp.0.hc_head_fn"] @ rms(y.ravel())) + w["mtp.0.hc_head_base"]
            logits = w["output"] @ (w["mtp.0.norm"] * rms((1 / (1 + np.exp(-mixes)) + EPSILON) @ y))
            yield logits
            x, following = np.concatenate([x, y[None]]), [*following, logits.argmax()]

    return drafts


def run(engine, **options):
    answer = engine.generate(PROMPT, raw=True, **{"max_tokens": 12, "temperature": 0} | options)
    list(answer)
    return answer


def test_drafts_follow_the_equations_after_a_prompt_and_after_rollbacks(engine, reference, oracle, monkeypatch):
    plain, real, seen = run(engine, spec=0), HeadDrafter.propose, {}
    oracle(plain, 4, HeadDrafter, right=(3, 0, None, 2))
    scripted = HeadDrafter.propose

    def watched(self, history, sampler, limit):
        logits = []
        draft = real(self, history, lambda row: logits.append(row) or sampler(row), 3)
        seen[tuple(history)] = draft, logits
        return scripted(self, history, sampler, limit)

    monkeypatch.setattr(HeadDrafter, "propose", watched)
    answer = run(engine, spec_min_p=0)

    assert answer.tokens == plain.tokens and answer.accepted >= 5 and len(plain.prompt_tokens) in range(34, 48)
    del seen[(0,)]  # from compiling
    assert len(seen) >= 4
    for text, (draft, logits) in seen.items():
        want = np.stack(list(reference(np.array(text))))
        np.testing.assert_allclose(logits, want, atol=1e-3, rtol=0, equal_nan=False)
        assert (draft.tokens.tolist(), draft.length.tolist()) == ([[text[-1], *want.argmax(1)]], [4])


def test_the_head_changes_no_answer_and_compiles_nothing_once_the_clock_runs(engine, monkeypatch, caplog):
    options = {"temperature": 1.5, "seed": 3, "max_tokens": 20}
    plain, chunks = run(engine, spec=0, **options), Session._chunks
    monkeypatch.setattr(Session, "_chunks", lambda *arguments: caplog.clear() or chunks(*arguments))
    with jax.log_compiles():
        answer = run(engine, spec_min_p=0, **options)
    assert "Compiling" not in caplog.text
    assert answer.tokens == plain.tokens and answer.drafted > 0


@pytest.mark.parametrize(("min_p", "length"), [(0.1, 4), (0.5, 2), (0.95, 1)])
def test_drafts_end_at_the_first_doubt_and_share_the_models_noise(engine, monkeypatch, min_p, length):
    rows = [jnp.full(384, np.log((1 - p) / 383), jnp.float32).at[9].set(np.log(p)) for p in (0.9, 0.2, 0.9)]
    given = iter(rows)
    monkeypatch.setattr(engine._draft_head, "logits", lambda _: next(given))
    mine, models = (Sampler(SamplingParams(temperature=3), 1, [0], 384, jax.devices()[0]) for _ in range(2))
    draft = HeadDrafter(engine._draft_head, 4, min_p).propose(np.array([7], np.int32), mine, 3)
    assert (draft.tokens.tolist(), int(draft.length[0])) == ([[7, *(int(models(row)[1]) for row in rows)]], length)


def test_a_draft_file_that_is_no_head_fails_the_load(model_file):
    with pytest.raises(ds4jax.Ds4jaxError, match="not a whole MTP draft head"):
        ds4jax.load(model_file, mtp=model_file)


def test_the_plan_is_told_the_heads_bytes(model_file, draft_file):
    files = open_draft(draft_file, main := open_model(model_file))
    assert head_bytes(files) == pytest.approx(draft_file.stat().st_size, rel=0.01)
    files.close(), main.close()
