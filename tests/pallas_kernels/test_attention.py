import numpy as np
import pytest

from pallas_kernels.attention import windowed_attention
from pallas_kernels.attention.gpu import ENOUGH_BLOCKS, TILE_HEADS, TILE_KEYS
from tests.kernel_cases import assert_near, normal, on_kernels

WINDOW, CAPACITY = TILE_KEYS + 8, 2 * TILE_KEYS + 3
# Shares and results are each rounded to bfloat16, by at most 0.4%; the largest results are 5 times the RMS.
TOLERANCE = 0.04
EDGES = [0, 1, TILE_KEYS - 1, TILE_KEYS, TILE_KEYS + 1]


def check(recent_counts, row_counts, *, heads, width, top=None):
    rng = np.random.default_rng(0)
    recent_counts, row_counts = np.array(recent_counts, np.int32), np.array(row_counts, np.int32)
    batch, tokens = row_counts.shape
    queries, sinks = normal(rng, batch, tokens, heads, width), normal(rng, heads)
    recent, rows = normal(rng, batch, WINDOW + tokens, width), normal(rng, batch, CAPACITY, width)
    selected = None if top is None else rng.random((batch, tokens, CAPACITY)).argsort()[..., :top].astype(np.int32)
    unseen_recent, unseen_rows = np.ones(recent.shape[:2], bool), np.ones(rows.shape[:2], bool)
    for b, t in np.ndindex(batch, tokens):
        unseen_recent[b, WINDOW + t + 1 - recent_counts[b, t] : WINDOW + t + 1] = False
        unseen_rows[b, (np.arange(CAPACITY) if top is None else selected[b, t])[: row_counts[b, t]]] = False
        if top:
            selected[b, t, row_counts[b, t] :] = 2**30
    recent[unseen_recent] = rows[unseen_rows] = np.nan
    args = (queries, sinks, recent, recent_counts, rows, row_counts, selected)
    assert_near(on_kernels(windowed_attention, *args), windowed_attention(*args, backend="reference"), TOLERANCE)


@pytest.mark.parametrize("top", [None, TILE_KEYS + 1])
@pytest.mark.parametrize("count", EDGES[1:])
def test_decode_splits_the_keys(count, top):
    check([[count]], [[count]], heads=TILE_HEADS + 1, width=512, top=top)


@pytest.mark.parametrize("top", [None, CAPACITY])
def test_prefill_of_two_sequences_with_tokens_that_see_nothing(top):
    shape, rng = (2, ENOUGH_BLOCKS // 4 + 1), np.random.default_rng(1)
    check(rng.choice([*EDGES, WINDOW], shape), rng.choice([*EDGES, CAPACITY], shape), heads=8, width=128, top=top)
