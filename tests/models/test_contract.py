"""What `Batch` and `DraftModel` promise, for each architecture's blocks alone."""

import contextlib
import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from benchmarks.synthetic import SHAPES, write_draft
from converters import open_model
from converters.draft import open_draft
from ds4jax.models import ARCHITECTURES, DRAFT_HEADS
from ds4jax.models.base import Batch, Compute, Embeddings
from ds4jax.runtime.weights import FileWeights, footprint_of
from tests.kernel_cases import in_slots, out_of_slots
from tests.model_files import in_float32, write_deepseek, write_granite
from tests.qwen_files import qwen_draft_weights, write_qwen, write_weights

DEEPSEEK = {"layers": 1, "hash_layers": 0, "lead_ratio": 4, "window": 8, "index_top_k": 2, "experts": 6}
COMPUTE = Compute("reference", jnp.float32)
WIDTH, VOCAB = 9, 100  # a step that is longer than the rings' slack; and the ids that a head scores
SLOW = [pytest.param(name, marks=pytest.mark.slow) for name in ("deepseek", "qwen")]
unoptimised = jax.jit(compiler_options={"xla_backend_optimization_level": 0})


def write_files(name, folder):
    if name == "granite":
        return write_granite(folder, num_hidden_layers=1), None
    if name == "qwen":
        return write_qwen(folder)[0], write_weights(folder / "draft.gguf", qwen_draft_weights())
    (draft,) = write_draft(folder / "draft.gguf", dataclasses.replace(SHAPES["tiny"], **DEEPSEEK), seed=2, threads=2)
    return in_float32(write_deepseek(folder / "plain.gguf", **DEEPSEEK), folder / "model.gguf"), draft


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    """Gives a model or its draft head, and empty caches for three sequences."""
    with contextlib.ExitStack() as stack:

        def build(kind, files, *more):
            stack.callback(files.close)
            module = kind(files.config, FileWeights(files, jax.devices()[0], lambda _: None), COMPUTE, *more)
            return module, files

        def load(name, kv="int8"):
            if name not in loaded:
                path, draft = write_files(name, tmp_path_factory.mktemp(name))
                files = open_model(path)
                loaded[name] = model, _ = build(ARCHITECTURES[files.architecture], files)
                if draft:
                    kind = DRAFT_HEADS[files.architecture]
                    loaded[f"{name} head"] = build(kind, open_draft(draft, files), model, VOCAB)
            module, files = loaded[name]
            shapes = footprint_of(files, dataclasses.replace(COMPUTE, kv=kv), 3, 32).state
            return module, jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), shapes)

        loaded = {}
        yield load


def no_experts(x, routes, limit):
    return jnp.zeros(x.shape)


@unoptimised
def run(model, caches, batch):
    carry, after = model.embed(batch), []
    for block, cache in zip(model.blocks, caches, strict=True):
        carry, cache = block(carry, cache, batch, no_experts)
        after.append(cache)
    return carry, tuple(after)


def batches():
    """Sequences of different lengths, and some of none."""
    rng, starts = np.random.default_rng(0), np.zeros(3, np.int32)
    for lengths in np.int32([[WIDTH, 2, 0], [WIDTH, 0, 5], [3, WIDTH, 1]]):
        yield Batch(rng.integers(3, 256, (3, WIDTH), np.int32), starts, lengths)
        starts = starts + lengths


def assert_same(got, want):
    """Two programs may order their float32 sums differently."""
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        np.testing.assert_allclose(np.asarray(a, np.float64), np.asarray(b, np.float64), atol=1e-5, equal_nan=False)


@pytest.mark.parametrize("name", [*SLOW, "granite"])
def test_sequences_keep_to_their_slots(load, name):
    model, caches = load(name)
    spread, slots = in_slots(caches)
    for batch in batches():
        want, caches = run(model, caches, batch)
        got, spread = run(model, spread, batch._replace(slots=slots))
        assert_same((got[batch.valid], out_of_slots(spread)), (want[batch.valid], caches))


@pytest.mark.parametrize("name", ["deepseek", "qwen", "granite"])
def test_given_embeddings_stand_in_for_the_tables_rows(load, name):
    (model, _), (batch, other, _) = load(name), batches()
    given, rows = batch.tokens % 2 == 0, model.embed.table.matrices[0].take(other.tokens)
    got = model.embed(batch._replace(embeddings=Embeddings(np.where(given[..., None], rows, np.nan), given)))
    assert_same(got, model.embed(batch._replace(tokens=np.where(given, other.tokens, batch.tokens))))


@pytest.mark.parametrize("name", ["deepseek", "qwen", "granite"])
def test_only_the_distances_between_rope_positions_count(load, name):
    """So each use of a position must take it from the batch. A model with one axis reads only the first."""

    def outputs(place):
        caches, carries = load(name, kv=None)[1], []
        for batch in batches():
            positions = place(np.asarray(batch.positions))[..., None] * ([1, 1, 1] if name == "qwen" else [1, 3, 0])
            carry, caches = run(load(name)[0], caches, batch._replace(rope_positions=positions.astype(np.int32)))
            carries.append(carry[batch.valid])
        return np.concatenate(carries)

    plain = outputs(lambda positions: positions)
    # Angles of up to 60 are rounded by 4e-6, and scores of about 10 are then off by ten times that.
    np.testing.assert_allclose(outputs(lambda p: p + np.c_[[7, 30, 41]]), plain, atol=1e-4 * plain.std(), rtol=0)
    assert np.abs(outputs(lambda positions: 2 * positions) - plain).max() > 0.01 * plain.std()


@pytest.mark.parametrize("name", SLOW)
def test_a_head_remembers_what_a_call_writes_and_scores_the_first_ids(load, name):
    @unoptimised
    def both(head, carry, cache, batch):
        return head.remember(carry, cache, batch), head(carry, cache, batch, no_experts)[1]

    (model, caches), (head, (cache,)) = load(name), load(f"{name} head")
    cache, slots = in_slots(cache)
    for batch in batches():
        carry, caches = run(model, caches, batch)
        cache, want = both(head, carry, cache, batch._replace(slots=slots))
        assert jax.tree.structure(cache) == jax.tree.structure(want)
        assert_same(out_of_slots(cache), out_of_slots(want))
    x = np.random.default_rng(0).standard_normal((1, carry.shape[-1]), np.float32)
    assert_same(head.head.output(x), model.head.output(x)[:, :VOCAB])
    assert jax.eval_shape(head.head, carry).shape == (3, WIDTH, VOCAB)
