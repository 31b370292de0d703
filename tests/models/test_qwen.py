import contextlib
import dataclasses
import os
import threading
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import ds4jax
from converters import Ds4jaxError, open_model
from converters.stored import StoredTensor
from ds4jax.memory import plan
from ds4jax.messages import Request, Token
from ds4jax.models.base import Batch
from ds4jax.options import DraftOptions, SamplingParams
from ds4jax.runtime.runner import ModelRunner
from ds4jax.runtime.tables import DiskTable
from ds4jax.scheduler.prefix_cache import PrefixCache
from ds4jax.scheduler.scheduler import Scheduler
from pallas_kernels.delta.rule import SPAN, delta_rule
from pallas_kernels.mailbox import layout
from tests.memory import answers as scheduled
from tests.models.running import answers, batch_of, read_prompt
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
from tests.runtime.drafters.watched import watched_head

GREEDY = {"temperature": 0, "max_tokens": 8}
TOKENS = np.random.default_rng(0).integers(0, 256, 300).tolist()
TOKENS[5] = TOKENS[31] = TOKENS[32] = TOKENS[269] = END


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
def reads(monkeypatch):
    """The number of tokens in each read of the table, of which each has four rows; and whether it was made ahead."""
    seen, real = [], StoredTensor.read_scattered

    def read(table, rows):
        seen.append((len(rows) // 4, threading.current_thread().name.startswith("ds4jax-table_")))
        return real(table, rows)

    monkeypatch.setattr(StoredTensor, "read_scattered", read)
    return seen


def greedy(scheduler, count, *prompts):
    """Checks each answer against the plain logits, and returns its sequence."""
    requests = [Request(prompt, count, sampling=SamplingParams(temperature=0)) for prompt in prompts]
    results = answers(scheduler, *requests)
    for prompt, (_, reports) in zip(prompts, results, strict=True):
        tokens = [report.token for report in reports if isinstance(report, Token)]
        assert tokens == qwen_logits(prompt + tokens[:-1])[len(prompt) - 1 :].argmax(1).tolist()
    return [sequence for sequence, _ in results]


def test_prefill_gives_the_plain_logits_with_every_chunk_read_ahead(engine, want, reads):
    """What came before the first two tokens is known only to the device."""
    close(engine.logits(TOKENS), want)
    assert reads == [(32, True), (2, False), *[(32, True)] * 8, (12, True)]


def test_a_layer_takes_a_long_chunk_in_parts_whose_rows_were_read_ahead(engine, want, reads, monkeypatch):
    monkeypatch.setattr(plan, "SUB_CHUNK", 32)
    monkeypatch.setattr(engine.loaded.chunks, "cut", lambda _: [(128, 128), (128, 128), (44, 128)])
    close(engine.logits(TOKENS), want)
    assert reads == [(128, True), (2, False), (128, True), (44, True)]
    reads.clear()
    engine.loaded.pipeline.stages[0].prefill(tuple(engine.loaded.blank_caches(1)), batch_of([], 0, 128), None, ())
    assert reads == [(0, False)]  # as in a warm-up


def test_a_wrong_forecast_changes_nothing(engine, want):
    engine.model.prefetch(TOKENS[:9], TOKENS[10:19])
    (session := engine.session()).prefill(TOKENS[:9])
    close(session.prefill(TOKENS[9:18]), want[17])


def test_a_saved_session_goes_on(engine, want, tmp_path):
    """It has a whole page, an unfinished block, and an n-gram that is about to be cut."""
    (session := engine.session()).prefill(TOKENS[:270])
    session.save(tmp_path / "saved")
    session = engine.restore(tmp_path / "saved")
    close([session.decode(token) for token in TOKENS[270:]], want[270:])


@pytest.mark.slow
def test_an_image_has_embeddings_and_positions_of_its_own(engine):
    """Its 5 × 4 tokens start and end inside blocks. So do the parts, of which one starts just after the image."""
    image, rng = range(9, 29), np.random.default_rng(0)
    grid = [(9, 9 + j // 4, 9 + j % 4) for j in range(20)]
    positions = np.array([*((p,) * 3 for p in range(9)), *grid, *((p,) * 3 for p in range(14, 45))])
    embeddings = np.full((60, 32), np.nan)
    embeddings[image] = rng.normal(size=(20, 32))
    want = qwen_logits(TOKENS[:60], positions=positions, embeddings={t: embeddings[t] for t in image})
    close(read_prompt(engine, TOKENS[:60], [14, 15, 23, 29, 30, 45], positions, embeddings, 16), want)


@pytest.mark.slow
def test_a_batch_ignores_padding_and_unwritten_rows(engine, want):
    caches = [cache._replace(kv=jax.tree.map(lambda x: x * np.nan, cache.kv)) for cache in engine.new_state(2).layers]
    ends = np.zeros(2, np.int32)
    for lengths in np.array([[1, 0]] * 3 + [[1, 1]] * 20 + [[0, 1], [0, 0], [1, 1]], np.int32):
        tokens = np.where(lengths, np.take(TOKENS, ends), 7).astype(np.int32)[:, None]
        logits, _ = engine.loaded.pipeline.decode(caches, Batch(tokens, ends, lengths), ())
        close(np.asarray(logits)[lengths > 0, 0], want[ends[lengths > 0]])
        ends = ends + lengths


@pytest.mark.slow
def test_two_are_served_together_and_a_prefix_is_reused(engine, reads):
    runner = ModelRunner(engine.loaded, 2)
    with contextlib.closing(PrefixCache(runner.size_bytes, ram_bytes=1 << 24, folder=None, disk_bytes=0)) as cache:
        greedy(scheduler := Scheduler(runner, (), cache), 12, TOKENS[:41], TOKENS[100:110])
        assert greedy(scheduler, 4, TOKENS[:50])[0].cached == 40
    assert [count for count, ahead in reads if ahead] == [9, 32, 8, 9]
    assert max(count for count, ahead in reads if not ahead) == 2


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


@pytest.mark.slow
def test_drafts_change_no_answer_and_the_head_follows_its_equations(engine):
    """The prompt takes two chunks. The head makes its own guesses, and then scripted ones are rolled back."""
    text, seen = TOKENS[:44], {}
    while len(text) < 64:
        text.append(int(qwen_logits(text)[-1].argmax()))
    script = jnp.array(text) ^ np.isin(np.arange(64), [49, 50, 53, 56])

    @jax.tree_util.register_dataclass
    @dataclasses.dataclass(frozen=True)
    class Scripted(watched_head(seen)):
        def propose(self, cache, batch, choose, min_p, most):
            proposal = super().propose(cache, batch, choose, min_p, most)
            return proposal._replace(drafts=script[batch.starts[:, None] + 1 + jnp.arange(most)])

    head = Scripted(**vars(engine.loaded.head) | {"cost": 0.0})
    runner = ModelRunner(dataclasses.replace(engine.loaded, head=head), 1, DraftOptions(4, 0))
    (sequence,) = greedy(Scheduler(runner, ()), 16, text[:44])

    jax.effects_barrier()
    assert 5 <= sequence.accepted < sequence.drafted and len(seen) >= 4 and max(map(len, seen.values())) > 1
    for start, logits in seen.items():
        close([logits[index] for index in sorted(logits)], qwen_draft_logits(text[: start + 1], len(logits)))


def test_a_failed_read_is_one_line_and_the_session_goes_on(engine, shards, want):
    (session := engine.session()).prefill(TOKENS[:9])
    data, before = shards[1].read_bytes(), shards[1].stat()
    try:
        os.truncate(shards[1], 0)
        with pytest.raises(Ds4jaxError, match=r"^\S*table.gguf: the file is cut short.*the file changed"):
            session.decode(TOKENS[9])
    finally:
        shards[1].write_bytes(data)
        os.utime(shards[1], ns=(before.st_atime_ns, before.st_mtime_ns))
    close(session.decode(TOKENS[9]), want[9])


@pytest.mark.slow
@pytest.mark.parametrize("spec", [0, 3])
def test_the_decode_loop_gets_its_rows_through_a_mailbox(shards, engine, monkeypatch, spec):
    """One read is slower than a kernel will wait, and one fails. With drafts it has a head, and streams its experts."""

    def answer(engine):
        list(generation := engine.generate("Why is the sky blue?", raw=True, spec=spec, **GREEDY))
        return generation.tokens

    want, words, faults = answer(engine), DiskTable._words, []  # noqa: SLF001

    def read(table, *request):
        if threading.current_thread().name == "ds4jax-table" and faults:
            faults.pop()()
        return words(table, *request)

    def fail():
        raise Ds4jaxError("the disk is gone")

    monkeypatch.setattr(DiskTable, "_words", read)
    monkeypatch.setattr(layout, "PATIENCE_SECONDS", 0.05)
    extras = {"mtp": shards[0].with_name("draft.gguf"), "expert_cache": 5, "auto_profile": False} if spec else {}
    looping = load_unoptimised(shards[0], ple_gguf=shards[1], context=64, prefill_chunk=32, **extras)
    looping.loaded.pipeline.stages[0].whole = True  # the loop that a GPU has
    faults.append(lambda: time.sleep(0.2))
    assert len(want) == 8 and answer(looping) == want and not faults
    faults += [fail] * 99
    with pytest.raises(Ds4jaxError, match="the disk is gone"):
        answer(looping)
    faults.clear()
    assert answer(looping) == want
    if spec:
        by_layers, looped = (
            scheduled.answers(scheduled.scheduler_for(own, 1, DraftOptions(3)), [[5] * 9], 20, forced_acceptance=0.7)[0]
            for own in (engine, looping)
        )
        assert looped.tokens == by_layers.tokens and 0 < looped.sequence.accepted < looped.sequence.drafted
        assert looping.loaded.plan.can_miss


@pytest.mark.slow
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
    assert engine.loaded.plan.dense_bytes < 1 << 20
    last = engine.model.blocks[0].ngrams.table.look_up(
        jnp.zeros((1, 1), int), lambda _: np.array([[rows - 1]]), count=1
    )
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
        ("rope.scaling.type", "linear", "'none' or 'yarn'"),
        ("rope.scaling.type", "yarn", "rope.scaling.factor is missing"),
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
