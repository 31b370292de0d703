"""A long context costs nothing until it is used, and does no harm when it is."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import ds4jax
from pallas_kernels import simt
from pallas_kernels.attention import windowed_attention
from pallas_kernels.indexer import select_rows
from pallas_kernels.matmul import Partial
from pallas_kernels.simt.races import Memory
from tests.kernel_cases import FREQUENCIES, normal
from tests.model_files import in_float32, write_deepseek


def test_a_step_reads_as_many_rows_with_30k_allocated_as_with_150k(monkeypatch):
    def step(context):
        reads.clear()
        rows = np.pad(used, ((0, 0), (0, context // 4 - used.shape[1]), (0, 0)), constant_values=np.nan)
        options = {"frequencies": FREQUENCIES, "backend": "gpu"}
        with simt.interpret():
            chosen = select_rows(queries, position, Partial.of(queries[..., 0]), rows, count, top=64, **options)
            keys = window, position, rows, np.full((1, 1), 64), chosen
            out = windowed_attention(queries, jnp.zeros(16), *keys, window=128, epsilon=1e-6, **options)
            return jax.block_until_ready(out), sum(size for values, size in reads if values >= rows.size)

    def note_read(memory, index, *threads):
        reads.append((memory.values.size, index.size))
        note(memory, index, *threads)

    rng, reads, note = np.random.default_rng(0), [], Memory.note_read
    monkeypatch.setattr(Memory, "note_read", note_read)
    queries, window, used = normal(rng, 1, 1, 16, 128), normal(rng, 1, 136, 128), normal(rng, 1, 100, 128)
    position, count = np.full((1, 1), 400), np.full((1, 1), 100)
    (short, short_reads), (long, long_reads) = step(30_000), step(150_000)
    assert used.size < short_reads == long_reads < 4 * used.size
    np.testing.assert_array_equal(np.asarray(short, np.float32), np.asarray(long, np.float32))


@pytest.mark.slow
def test_perplexity_does_not_jump_from_4k_to_16k(tmp_path):
    """On one passage, four times over. With random weights, this finds only faults that change the logits' scale."""
    shape = {"layers": 3, "hash_layers": 2, "lead_ratio": 128, "heads": 2, "head_dim": 128, "index_heads": 2}
    plain = write_deepseek(tmp_path / "plain.gguf", **shape, experts=2, experts_used=1, expert_dim=256)
    path = in_float32(plain, tmp_path / "wide.gguf")
    engine = ds4jax.load(path, context=16_384, prefill_chunk=512, dtype="float32")
    tokens = np.random.default_rng(0).integers(3, 320, 4096)
    assert engine.perplexity(np.tile(tokens, 4)) == pytest.approx(engine.perplexity(tokens), rel=0.03)
