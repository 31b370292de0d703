"""The forms that a published DeepSeek file takes all give the same logits."""

import collections
import threading

import numpy as np
import pytest

import ds4jax
from converters import open_model
from converters.source import SourceModel
from ds4jax.experts import loading
from tests.model_files import rewrite_gguf

pytestmark = pytest.mark.slow


def assert_close(got, want):
    np.testing.assert_allclose(got, want, atol=1e-3, rtol=0)


def assert_prefills_and_decodes(engine, tokens, logits):
    session = engine.session()
    assert_close(session.prefill(tokens[:33]), logits[32])
    assert_close(np.stack([session.decode(token) for token in tokens[33:37]]), logits[33:37])


def test_the_shape_comes_from_the_file(pro, pro_file, pro_logits):
    assert open_model(pro_file).config["attention.compress_ratios"] == [128, 128, 4]
    assert "21 experts resident" in str(pro)
    assert [(pool.layers, len(pool.words)) for pool in pro.pools] == [((0, 1), 14), ((2,), 7)]
    assert np.isfinite(pro_logits).all() and len(set(pro_logits.argmax(1))) > 20


def test_pros_ratios_decode_as_they_prefill(pro, tokens, pro_logits):
    session = pro.session()
    assert_close(session.prefill(tokens[:123]), pro_logits[122])
    assert_close(np.stack([session.decode(token) for token in tokens[123:]]), pro_logits[123:])


def test_another_dialect_by_a_later_shard_with_each_experts_parts_apart(
    pro_file, load_pro, tokens, pro_logits, tmp_path
):
    absent = ["vocab_size", "expert_count", "hash_layer_count", "attention.compress_ratios", "attention.q_lora_rank"]
    shards = rewrite_gguf(
        pro_file,
        tmp_path / "other.gguf",
        drop_keys=[f"deepseek4.{key}" for key in absent],
        set_keys={"deepseek4.block_count": 4, "deepseek4.nextn_predict_layers": 1},
        add={"blk.3.nextn.eh_proj.weight": np.zeros((256, 512), np.float16)},
        shards=3,
    )
    later = next(shard for shard in shards[1:] if b"token_embd" not in shard.read_bytes())
    assert_close(load_pro(later).logits(tokens), pro_logits)


def test_a_checkpoint_gives_the_logits_of_its_gguf(pro_file, load_pro, tokens, pro_logits, tmp_path):
    ds4jax.convert(pro_file, tmp_path / "checkpoint")
    assert_close(load_pro(tmp_path / "checkpoint").logits(tokens), pro_logits)


def test_the_same_routers_and_experts_in_float32(pro_file, load_pro, tokens, pro_logits, tmp_path):
    """The `gguf` package decodes them, so this also checks BF16, Q4_K and the 2-bit types against it."""
    retype = {"*.ffn_gate_inp.weight": "F32", "*_exps.weight": "F32"}
    engine = load_pro(rewrite_gguf(pro_file, tmp_path / "wide.gguf", retype=retype)[0])
    assert len(engine.pools) == 1
    assert_prefills_and_decodes(engine, tokens, pro_logits)


def test_resident_experts_are_the_same_in_runs_that_do_not_divide_a_layer(pro, pro_file, load_pro, monkeypatch):
    monkeypatch.setattr(loading, "RUN_BYTES", 3 * max(pool.slot_bytes for pool in pro.pools))
    for got, want in zip(load_pro(pro_file).pools, pro.pools, strict=True):
        np.testing.assert_array_equal(got.words, want.words)


@pytest.mark.parametrize("failing", ["read", "read_experts"])
def test_a_failure_of_either_reader_ends_the_load_and_its_thread(pro_file, load_pro, monkeypatch, failing):
    def fail(*_):
        raise ds4jax.Ds4jaxError("the disk failed")

    monkeypatch.setattr(SourceModel, failing, fail)
    with pytest.raises(ds4jax.Ds4jaxError, match="the disk failed"):
        load_pro(pro_file)
    assert not any(thread.name.startswith("ds4jax-load") for thread in threading.enumerate())


def test_progress_comes_on_the_callers_thread_and_reaches_its_total(pro_file):
    calls = []
    ds4jax.load(pro_file, context=64, progress=lambda *own: calls.append((threading.get_ident(), *own)))
    threads, done, totals = zip(*calls, strict=True)
    assert {*threads} == {threading.get_ident()}
    assert list(done) == sorted(done) and {*totals} == {done[-1]}


@pytest.fixture
def reads(monkeypatch):
    counts, read_expert = collections.Counter(), SourceModel.read_expert

    def counted(self, layer, expert, out, **options):
        counts[layer, expert] += 1
        read_expert(self, layer, expert, out, **options)

    monkeypatch.setattr(SourceModel, "read_expert", counted)
    return counts


def test_slots_of_two_sizes_share_a_budget_and_flush_nothing(pro, pro_file, load_pro, tokens, pro_logits, reads):
    budget = sum(pool.words.nbytes for pool in pro.pools) - 1
    engine = load_pro(pro_file, expert_cache=f"{budget}B", host_cache=0)
    small, large = engine.pools
    assert small.words.shape[1] < large.words.shape[1]
    assert budget - large.words[0].nbytes - small.words[0].nbytes <= small.words.nbytes + large.words.nbytes <= budget
    assert_prefills_and_decodes(engine, tokens, pro_logits)

    assert_close(engine.session().decode(tokens[0]), pro_logits[0])
    assert reads
    reads.clear()
    assert_close(engine.session().decode(tokens[0]), pro_logits[0])
    assert not reads
