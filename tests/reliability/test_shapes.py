"""However a prompt is cut and padded, it gives the logits of token-by-token decoding, and leaves the same state."""

import contextlib
import functools
import itertools
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import ds4jax
from ds4jax.memory.pages import PAGE_TOKENS
from ds4jax.messages import Request, Token
from ds4jax.models.base import MAX_ROLLBACK, LayerCache
from ds4jax.options import SamplingParams
from ds4jax.runtime.chunks import CHUNK_SIZES
from ds4jax.runtime.runner import ModelRunner
from ds4jax.runtime.work import Prefill
from ds4jax.scheduler.prefix_cache import PrefixCache
from ds4jax.scheduler.scheduler import Scheduler
from pallas_kernels.attention.causal import SPAN
from tests.model_files import in_float32, write_deepseek
from tests.models.running import answers
from tests.qwen_files import load_unoptimised, qwen_weights, write_qwen

pytestmark = pytest.mark.usefixtures("optimised")
CONTEXT, CHUNK, WINDOW, TOP = 384, 128, 128, 32
SHAPE = {"layers": 3, "hash_layers": 2, "lead_ratio": 128, "heads": 2, "head_dim": 128, "index_heads": 8}
TOKENS = np.random.default_rng(0).integers(3, 320, CONTEXT)
# Where a group ends, a ring wraps, the indexer begins to select, and a chunk, a span or a page is full.
EDGES = {4, 8, 16, WINDOW, WINDOW + MAX_ROLLBACK + 1, 4 * (TOP + 1), *CHUNK_SIZES[:2], SPAN, PAGE_TOKENS}
SIDES = sorted({edge + step for edge in EDGES for step in (-1, 0, 1)})
# Qwen's rings are short, its indexer selects from 16 tokens on, and the delta rule has spans of 64.
QWEN_SIDES = [3, 4, 5, 15, 16, 17, 63, 64, 65, PAGE_TOKENS]
LENGTHS = {"deepseek_file": range(1, 301), "tiny_granite": SIDES, "qwen_file": {*range(1, 21), *QWEN_SIDES, *SIDES}}


def assert_close(got, want, where):
    """Logits are about 1, and sums in another order move them by 1e-5. A wrong key or position moves them by 0.1."""
    np.testing.assert_allclose(got, want, atol=1e-3, rtol=0, equal_nan=False, err_msg=str(where))


@pytest.fixture(scope="module")
def deepseek_file(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shapes")
    plain = write_deepseek(folder / "plain.gguf", **SHAPE, experts=4, experts_used=2, expert_dim=256)
    return in_float32(plain, folder / "wide.gguf")


@pytest.fixture(scope="module")
def qwen_file(tmp_path_factory):
    """Padding is token 0, whose embedding is NaN. The commonest token ends n-grams."""
    weights = qwen_weights()
    weights |= {name: np.resize(weights[name], (320, 32)) for name in ("token_embd", "output")}
    weights["token_embd"][0] = np.nan
    keys = {"ple.eos_token_id": int(np.bincount(TOKENS).argmax())}
    return write_qwen(tmp_path_factory.mktemp("shapes"), weights, keys)[0]


def slow(name):
    return pytest.param(name, marks=pytest.mark.slow)


@pytest.fixture(scope="module", params=[slow("deepseek_file"), "tiny_granite", slow("qwen_file")])
def model(request):
    """Every cache row is NaN until it is written."""
    qwen = request.param == "qwen_file"
    load = load_unoptimised if qwen else functools.partial(ds4jax.load, dtype="float32")
    engine = load(request.getfixturevalue(request.param), context=CONTEXT, prefill_chunk=CHUNK, parallel=2)
    blank = engine.loaded.blank_caches

    def poisoned(batch):
        return [
            cache._replace(kv=jax.tree.map(lambda x: jnp.full_like(x, jnp.nan), cache.kv)) for cache in blank(batch)
        ]

    engine.loaded.blank_caches = poisoned
    session = engine.session()
    logits = np.stack([session.decode(token) for token in TOKENS])
    return SimpleNamespace(
        engine=engine, logits=logits, lengths=LENGTHS[request.param], sides=QWEN_SIDES if qwen else SIDES
    )


def test_every_length_from_an_empty_state(model):
    for length in [*model.lengths, CONTEXT - 1]:
        got = (session := model.engine.session()).prefill(TOKENS[:length]), session.decode(TOKENS[length])
        assert_close(got, model.logits[length - 1 : length + 1], length)


def test_from_each_side_of_every_edge(model, monkeypatch):
    """After each try, the recurrent state is put back, and the rows that it wrote are left past the position."""
    monkeypatch.setattr(model.engine.loaded.pipeline.stages[0], "whole", True)  # as on a GPU

    def feed(start, length):
        work = Prefill(0, start, TOKENS[start : start + length].tolist(), list(runner.chunks.cut(length)))
        outputs = zip(runner.prefill(work), work.cuts, strict=True)
        return [np.asarray(runner.model.pipeline.logits(carry, count - 1, 1))[0, 0] for carry, (count, _) in outputs][
            -1
        ]

    runner, copy = ModelRunner(model.engine.loaded), jax.jit(lambda tree: jax.tree.map(jnp.copy, tree))
    for index, (before, start) in enumerate(itertools.pairwise([0, *model.sides])):
        feed(before, start - before)
        recurrent = copy([cache.recurrent for cache in runner.caches])
        to_next_edges = [side - start for side in model.sides[index + 1 :][:4]]
        for length in {1, 2, 3, 4, 5, 32, 33, CHUNK + 1, *to_next_edges}:
            if (end := start + length) < CONTEXT:
                got = feed(start, length), runner.feed(end, TOKENS[end])
                assert_close(got, model.logits[end - 1 : end + 1], (start, length))
                runner.settle()  # or the loop would still hold the caches
                runner.caches[:] = map(LayerCache, copy(recurrent), [cache.kv for cache in runner.caches])


@pytest.mark.parametrize("seed", range(3))
def test_a_prompt_cut_at_random_places(model, seed):
    rng, session = np.random.default_rng(seed), model.engine.session()
    parts = np.split(TOKENS, np.unique(rng.integers(1, CONTEXT, 3 ** (seed + 1))))
    got = np.concatenate([logits for part in parts for logits in session.all_logits(part)])
    assert_close(got, model.logits, [len(part) for part in parts])


@pytest.mark.parametrize("model", [slow("deepseek_file")], indirect=True)
def test_conversations_that_take_over_and_share_states_get_the_logits_of_a_fresh_start(model):
    def ask(*prompts):
        requests = [
            Request(prompt.tolist(), 9, [130], SamplingParams(temperature=0), top_logprobs=5) for prompt in prompts
        ]
        for prompt, (_, reports) in zip(prompts, answers(scheduler, *requests), strict=True):
            drawn = [report for report in reports if isinstance(report, Token)]
            fresh = model.engine.logits([*prompt, *(report.token for report in drawn)])[len(prompt) - 1 : -1]
            for step, (row, report) in enumerate(zip(np.asarray(jax.nn.log_softmax(fresh)), drawn, strict=True)):
                assert_close(list(dict(report.top).values()), row[list(dict(report.top))], (len(prompt), step))

    runner = ModelRunner(model.engine.loaded, 2)
    with contextlib.closing(PrefixCache(runner.size_bytes, ram_bytes=1 << 30, folder=None, disk_bytes=0)) as cache:
        scheduler = Scheduler(runner, (), cache)
        ask(TOKENS[:300])
        ask(TOKENS[:-7:-1])
        ask(TOKENS[:252], TOKENS[100:225], TOKENS[:320])
        assert scheduler.counts.cached_tokens == 130 + 299
