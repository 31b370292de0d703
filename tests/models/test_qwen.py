import contextlib
import os
import threading

import jax
import numpy as np
import pytest

import ds4jax
from converters import Ds4jaxError, open_model
from ds4jax.runtime.drafters.head import HeadDrafter
from ds4jax.runtime.drafters.lookup import LookupDrafter
from ds4jax.options import SamplingParams
from ds4jax.scheduler.scheduler import Scheduler
from pallas_kernels.delta.rule import SPAN, delta_rule
from tests.qwen_files import (
    END,
    load_unoptimised,
    qwen_draft_logits,
    qwen_draft_weights,
    qwen_logits,
    qwen_weights,
    write_qwen,
    write_weights,
)
from tests.reliability.subjects import quick_convert
from tests.runtime.drafters.conftest import oracle  # noqa: F401
from tests.scheduler.test_scheduler import Client

TOKENS = np.random.default_rng(0).integers(0, 256, 300).tolist()
TOKENS[5] = TOKENS[31] = TOKENS[32] = TOKENS[269] = END
PROMPT = "The quick brown fox jumps over the lazy dog."


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    """The table's shard is moved away, so that it is found only if it is named."""
    first, second = write_qwen(tmp_path_factory.mktemp("qwen"))
    return first, second.rename(tmp_path_factory.mktemp("elsewhere") / "table.gguf")


@pytest.fixture(scope="module")
def engine(shards):
    """With the context of the shape sweep, which can then reuse the attention layer's programs."""
    draft = write_weights(shards[0].with_name("draft.gguf"), qwen_draft_weights())
    return load_unoptimised(shards[0], ple_gguf=shards[1], mtp=draft, context=384, prefill_chunk=32, parallel=2)


@pytest.fixture(scope="module")
def want():
    return qwen_logits(TOKENS)


def close(got, want):
    """Float32 against float64, on logits of about 0.5."""
    np.testing.assert_allclose(got, want, atol=1e-4, rtol=0, equal_nan=False)


@pytest.fixture
def reads(engine, monkeypatch):
    """The number of tokens in each read of the table, and whether it was made ahead."""
    table, seen = engine._runner._tables[0], []

    def read(keys, rows_of, real=table._read):
        seen.append((len(keys), threading.current_thread().name.startswith("ds4jax-table")))
        return real(keys, rows_of)

    monkeypatch.setattr(table, "_read", read)
    return seen


def test_prefill_gives_the_plain_logits_with_later_chunks_read_ahead(engine, want, reads):
    close(engine.logits(TOKENS), want)
    assert reads == [(32, False), *[(32, True)] * 8, (12, True)]


def test_a_wrong_forecast_changes_nothing(engine, want):
    engine._runner.prefetch(TOKENS[:9], TOKENS[10:19])
    (session := engine.session()).prefill(TOKENS[:9])
    close(session.prefill(TOKENS[9:18]), want[17])


def test_a_saved_session_goes_on(engine, want, tmp_path):
    """It has a whole page, an unfinished block, and an n-gram that is about to be cut."""
    (session := engine.session()).prefill(TOKENS[:270])
    session.save(tmp_path / "saved")
    session = engine.restore(tmp_path / "saved")
    close([session.decode(token) for token in TOKENS[270:]], want[270:])


def test_a_batch_ignores_padding_and_unwritten_rows(engine, want):
    state, ends, runner = engine.new_state(2), np.zeros(2, int), engine._runner
    poisoned = (layer._replace(kv=jax.tree.map(lambda x: x * np.nan, layer.kv)) for layer in state.layers)
    state = state._replace(layers=tuple(poisoned))
    for lengths in np.array([[1, 0]] * 3 + [[1, 1]] * 20 + [[0, 1], [0, 0], [1, 1]], np.int32):
        tokens = np.where(lengths, np.take(TOKENS, ends), 7).astype(np.int32)[:, None]
        logits, state = runner.decode(state, tokens, lengths)
        close(np.asarray(logits)[lengths > 0], want[ends[lengths > 0]])
        ends += lengths


def test_two_are_served_together_and_a_prefix_is_reused(engine, reads):
    def check(client, prompt):
        assert client.tokens == qwen_logits(prompt + client.tokens[:-1])[len(prompt) - 1 :].argmax(1).tolist()

    greedy, prompts = SamplingParams(temperature=0), [TOKENS[:41], TOKENS[100:110]]
    with contextlib.closing(Scheduler(engine, queue=2, ram_bytes=1 << 24, folder=None, disk_bytes=0)) as scheduler:
        clients = [Client(scheduler, prompt, 12, greedy) for prompt in prompts]
        for client, prompt in zip(clients, prompts, strict=True):
            check(client, prompt)
        check(later := Client(scheduler, prompt := TOKENS[:50], 4, greedy), prompt)
        assert later.cached == 40
    assert [count for count, ahead in reads if ahead] == [8] and (8, False) not in reads


def test_spans_give_the_recurrence_and_padding_leaves_the_memory():
    rng, tokens = np.random.default_rng(0), 2 * SPAN + 3
    q, k, v = rng.normal(0, 0.35, (3, 2, tokens, 2, 8)).astype(np.float32)
    g, beta = rng.random((2, 2, tokens, 2), np.float32) * np.float32([1, 0])[:, None, None]
    g, start = g * np.float32([-0.01, -30]), rng.normal(size=(2, 2, 8, 8)).astype(np.float32)
    rule, memory = jax.jit(delta_rule), start
    out, end = map(np.asarray, rule(start, q, k, v, g, beta))
    for t in range(tokens):
        one, memory = rule(memory, *(x[:, t : t + 1] for x in (q, k, v, g, beta)))
        close(out[:, t : t + 1], one)
    close(end, memory)
    assert np.array_equal(end[1], start[1])


@pytest.mark.parametrize("kind", [LookupDrafter, HeadDrafter])
def test_speculation_changes_no_answer_and_the_head_follows_its_equations(engine, oracle, monkeypatch, kind):  # noqa: F811
    """The prompt takes two chunks. The drafter makes its own guesses, and then scripted ones are rolled back."""

    def answer(spec):
        list(generation := engine.generate(PROMPT, raw=True, max_tokens=16, temperature=0, spec=spec, spec_min_p=0))
        return generation

    def watched(self, history, sampler, limit):
        logits = seen[tuple(history.tolist())] = []
        real(self, history, lambda row: logits.append(row) or sampler(row), 3)
        return scripted(self, history, sampler, limit)

    if kind is LookupDrafter:
        monkeypatch.setattr(engine, "_draft_head", None)
    plain, real, seen = answer(0), kind.propose, {}
    oracle(plain, 4, kind, right=(3, 0, 2, None, 1))
    scripted = kind.propose
    monkeypatch.setattr(kind, "propose", watched)
    drafted = answer(4)

    assert drafted.tokens == plain.tokens and 5 <= drafted.accepted < drafted.drafted
    del seen[(0,)]  # from compiling
    assert len(seen) >= 4
    for text, logits in seen.items() if kind is HeadDrafter else ():
        close(logits, qwen_draft_logits(text, 3))


def test_a_failed_read_is_one_line_and_the_session_goes_on(engine, shards, want):
    (session := engine.session()).prefill(TOKENS[:9])
    data = shards[1].read_bytes()
    try:
        os.truncate(shards[1], 0)
        with pytest.raises(Ds4jaxError, match=r"^\S*table.gguf: the file is cut short"):
            session.decode(TOKENS[9])
    finally:
        shards[1].write_bytes(data)
    close(session.decode(TOKENS[9]), want[9])


def test_8_bit_caches_with_experts_of_two_sizes_streamed_from_a_checkpoint(want, tmp_path):
    """A row is off by under 1%, and the indexer's keys stay exact."""
    weights = qwen_weights()
    weights["blk.1.ffn_up_exps"] = weights["blk.1.ffn_up_exps"].astype(np.float16)
    quick_convert(write_qwen(tmp_path, weights)[0], tmp_path / "out")
    engine = load_unoptimised(tmp_path / "out", context=32, kv="int8", expert_cache=3)
    assert [len(pool.words) for pool in engine.pools] == [1, 1]
    error = np.linalg.norm(engine.logits(TOKENS[:32]) - want[:32], axis=1) / np.linalg.norm(want[:32], axis=1)
    assert 1e-4 < np.median(error) < 0.01


def test_the_table_is_not_planned_for(tmp_path):
    """Its last rows lie past 2³² bytes, in a hole."""
    first, second = write_qwen(tmp_path)
    rows, dims = 1 << 28, np.array([8, 256], "<u8").tobytes()
    second.write_bytes(second.read_bytes().replace(dims, np.array([8, rows], "<u8").tobytes()))
    start_bytes = second.stat().st_size - 256 * 32
    with second.open("r+b") as file:
        file.seek(start_bytes + (rows - 1) * 32)
        file.write(np.arange(8, dtype=np.float32).tobytes())
    engine = ds4jax.load(first, context=32, dtype="float32")
    assert engine._plan.dense_bytes < 1 << 20
    last = engine._runner._tables[0].look_up(jax.numpy.zeros((1, 1), int), lambda _: np.array([[rows - 1]]), count=1)
    assert last.ravel().tolist() == list(range(8))


def test_what_does_not_work_is_refused(shards, tiny_granite, tmp_path):
    whole = write_qwen(tmp_path)[0]
    for call, message in [
        (lambda: ds4jax.load(whole, mtp=whole), "not a whole MTP draft head"),
        (lambda: ds4jax.load(shards[0]), "no such file; it is shard 2 of 2"),
        (lambda: ds4jax.load(whole, ple_gguf=whole), "it holds no n-gram table"),
        (lambda: ds4jax.load(whole, ple_gguf=tmp_path / "absent"), "absent: no such file"),
        (lambda: ds4jax.load(tiny_granite, ple_gguf=shards[1]), "a granitemoe model has no use for an n-gram table"),
    ]:
        with pytest.raises(Ds4jaxError, match=message):
            call()


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("nextn_predict_layers", 2, "0 to 1"),
        ("attention.compress_ratios", [0, 3], "a power of two"),
        ("attention.compress_ratios", [4, 0], "a power of two"),
        ("attention.indexer.top_k", 3, "4 to"),
        ("attention.head_count_kv", 3, "a divisor"),
        ("ssm.group_count", 3, "a divisor"),
        ("ssm.conv_kernel", 5, r"'blk.0.ssm_conv1d.weight' has shape \[64, 4\]"),
        ("full_attention_interval", 3, "'blk.1.attn_qkv.weight' is missing"),
        ("rope.dimension_count", 10, "1 to 8"),
        ("rope.scaling.type", "yarn", "'none'"),
        ("ple.layers", [2], "0 to 1"),
        ("ple.heads_per_ngram", 3, "evenly"),
        ("ple.eos_token_id", 1000, "0 to 267"),
        ("ple.layer_multipliers", [1, 1, 1 << 60], "a list of 3"),
        ("ple.head_vocab_sizes", [53, 59, 61, 0], "a list of 4"),
        ("ple.head_offsets", [0, 53, 112, 190], r"call for \[257, 8\]"),
    ],
)
def test_a_bad_key_is_named(tmp_path, key, value, message):
    with pytest.raises(Ds4jaxError, match=message):
        open_model(write_qwen(tmp_path, keys={key: value})[0])


def test_stacked_matrices_and_a_draft_block_change_nothing(tmp_path):
    def content(weights, keys):
        with contextlib.closing(open_model(write_qwen(tmp_path, weights, keys)[0])) as files:
            files.read_expert(0, 3, record := np.empty(files.expert_layouts[0].record_words, np.int32))
            return {name: files.read(name).tobytes() for name in files.tensors}, record.tobytes()

    weights = qwen_weights()
    for name, parts in {
        "hc_attn_down_inject": ("hc_attn_down", "hc_attn_inject"),
        "attn_qkv_gate": ("attn_qkv", "attn_gate"),
        "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
        "ffn_gate_up_exps": ("ffn_gate_exps", "ffn_up_exps"),
    }.items():
        weights[f"blk.0.{name}"] = np.concatenate([weights.pop(f"blk.0.{part}") for part in parts], axis=-2)
    assert content(weights, {"block_count": 3, "nextn_predict_layers": 1}) == content(None, None)
