import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels import simt
from pallas_kernels.indexer import MIN_TOKENS_AT_ONCE, SCORES_PER_TOKEN, score_rows, select_rows, top_rows
from pallas_kernels.indexer.candidates import select_among, select_with_candidates
from pallas_kernels.indexer.gpu import MANY_TOKENS, SPAN_TILES, TILE_ROWS
from pallas_kernels.indexer.top_gpu import LAP, SPAN
from pallas_kernels.simt import THREADS
from tests.kernel_cases import BATCHES, FREQUENCIES, assert_near, in_8_bits, in_parts, in_slots, normal, on_kernels


def on_cpu(operation, *args, **options):
    """Racecheck would take many minutes over XLA's kernels for these references."""
    return operation(*jax.device_put(args, jax.devices("cpu")[0]), **options, backend="reference")


# At position 0 the products are exact: only the order of float32 sums differs. Elsewhere the kernel rounds half of each
# turned query to bfloat16, by 0.17% RMS, and the worst score is 5 deviations off.
@pytest.mark.parametrize(
    ("heads", "last_position", "tolerance", "int8"),
    [(8, 0, 1e-5, False), (64, 0, 1e-5, False), (17, 10**6, 0.006, False), (8, 0, 1e-5, True)],
)
def test_scores(heads, last_position, tolerance, int8):
    rng, capacity = np.random.default_rng(0), 2 * TILE_ROWS + 1
    counts = np.array([[0, 1, TILE_ROWS - 1], [TILE_ROWS, TILE_ROWS + 1, capacity]], np.int32)
    rows = normal(rng, 2, capacity, 128)
    rows[0, TILE_ROWS - 1 :] = np.nan
    positions = np.linspace(0, last_position, 6).astype(np.int32).reshape(2, 3)
    queries, weights = normal(rng, 2, 3, heads, 128), in_parts(normal(rng, 2, 3, heads))
    if int8:  # the reference decodes rows to the queries' type
        queries, rows = queries.astype(jnp.bfloat16), in_8_bits(rng, rows)
    args = queries, positions, weights, rows, counts
    visible = np.arange(capacity) < counts[..., None]
    expected = score_rows(*args, frequencies=FREQUENCIES, backend="reference")
    rows, slots = in_slots(rows)
    args = queries, positions, weights, rows, counts, slots
    assert_near(on_kernels(score_rows, *args, frequencies=FREQUENCIES)[visible], expected[visible], tolerance)


@pytest.mark.parametrize(
    ("portable", "heads", "width", "int8"), [(False, 64, 128, False), (True, 64, 128, True), (False, 17, 256, False)]
)
def test_scores_of_tokens_that_share_a_block(portable, heads, width, int8):
    """Each sequence ends with a block of one token, and a block's tokens see different numbers of rows."""
    rng, span, shape = np.random.default_rng(0), SPAN_TILES * TILE_ROWS, (2, MANY_TOKENS + 1)
    counts = np.zeros(shape, np.int32)
    counts[0, -5:], counts[1, :4] = (1, TILE_ROWS + 1, 0, TILE_ROWS, TILE_ROWS - 1), (span - 1, span + 1, 2, span)
    queries, rows = normal(rng, *shape, heads, width).astype(jnp.bfloat16), normal(rng, 2, span + 1, width)
    queries[counts == 0] = rows[0, TILE_ROWS + 1 :] = np.nan
    rows, slots = in_slots(in_8_bits(rng, rows) if int8 else rows)
    args = queries, 0 * counts, in_parts(normal(rng, *shape, heads)), rows, counts, slots
    visible = np.arange(span + 1) < counts[..., None]
    expected = on_cpu(score_rows, *args, frequencies=FREQUENCIES)
    with simt.portable(portable):
        assert_near(on_kernels(score_rows, *args, frequencies=FREQUENCIES)[visible], expected[visible], 1e-5)


@pytest.mark.parametrize(
    ("top", "ties", "capacity", "counts"),
    [
        (THREADS + 1, False, 2 * LAP + 1, [0, 1, THREADS, THREADS + 1, THREADS + 2, LAP, LAP + 1, 2 * LAP + 1]),
        (SPAN // 2, True, 3 * SPAN, [SPAN, SPAN + 1, 2 * SPAN + 9, 3 * SPAN]),  # in three rounds
    ],
)
def test_top_rows_are_the_best_with_ties_to_the_lower(top, ties, capacity, counts):
    rng, counts = np.random.default_rng(0), np.array(counts, np.int32).reshape(2, -1)
    scores = rng.standard_normal((*counts.shape, capacity), np.float32)
    if ties:
        scores = np.round(scores)  # both zeros occur
        scores[-1, -1, :SPAN] = 0  # in this span, no better row follows the last tie that is taken
    scores[np.arange(capacity) >= counts[..., None]] = np.nan
    for result in (
        on_kernels(top_rows, scores, counts, top=top),
        top_rows(scores, counts, top=top, backend="reference"),
    ):
        for index in np.ndindex(counts.shape):
            expected = np.sort(np.argsort(-scores[index][: counts[index]], kind="stable")[:top])
            np.testing.assert_array_equal(result[index][: len(expected)], expected)


@pytest.mark.parametrize(("size", "int8"), [(8, False), pytest.param(3, True, marks=pytest.mark.slow)])
def test_candidates_are_the_best_blocks_and_the_newest_and_later_layers_search_only_those(size, int8):
    rng, top, blocks = np.random.default_rng(0), 5, TILE_ROWS // size + 1
    most, capacity = blocks * size, 3 * TILE_ROWS + 1
    counts = np.array([[0, 1, top + 1, most - 1], [most, most + 1, 2 * most, capacity]], np.int32)
    rows = normal(rng, 2, capacity, 128)
    rows[0, most - 1 :] = np.nan
    rows, slots = in_slots(in_8_bits(rng, rows) if int8 else rows)
    first, later = (
        (
            normal(rng, 2, 4, 16, 128).astype(jnp.bfloat16),
            0 * counts,
            in_parts(normal(rng, 2, 4, 16)),
            rows,
            counts,
            slots,
        )
        for _ in range(2)
    )

    scores = [np.asarray(on_cpu(score_rows, *x, frequencies=FREQUENCIES)) for x in (first, later)]

    def best(scores, among, count):
        return sorted(sorted(among, key=lambda row: -scores[row])[:count])

    options = {"top": top, "block_rows": size, "frequencies": FREQUENCIES}
    for run in on_kernels, on_cpu:
        selected, candidates = run(select_with_candidates, *first, blocks=blocks, **options)
        found = run(select_among, *later, candidates, **options)
        for index in np.ndindex(counts.shape):
            seen = range(counts[index])
            peaks = [scores[0][index][row : row + size].max() for row in seen[::size][:-1]] + [np.inf] * bool(seen)
            kept = best(peaks, range(len(peaks)), blocks)
            inside = [row for row in seen if row // size in kept]
            wanted = best(scores[0][index], seen, top), kept, best(scores[1][index], inside, top)
            for got, want in zip((selected, candidates, found), wanted, strict=True):
                assert got[index][: len(want)].tolist() == want


@pytest.mark.slow
@pytest.mark.parametrize("batch", BATCHES)
def test_a_batch_with_empty_rows(batch):
    rng, top = np.random.default_rng(0), 4
    counts = np.resize(np.array([top + 1, 0, 1, TILE_ROWS, top], np.int32), (batch, 1))
    queries, rows = normal(rng, batch, 1, 16, 128), normal(rng, batch, TILE_ROWS, 128)
    queries[counts == 0] = rows[np.arange(TILE_ROWS) >= counts] = np.nan
    args = queries, np.minimum(counts - 1, 0), in_parts(normal(rng, batch, 1, 16)), rows, counts
    options, defined = {"top": top, "frequencies": FREQUENCIES}, np.arange(top) < counts[..., None]
    expected = select_rows(*args, **options, backend="reference")
    np.testing.assert_array_equal(on_kernels(select_rows, *args, **options)[defined], expected[defined])


@pytest.mark.slow
def test_tokens_that_take_turns_select_the_same_rows():
    """And so do the spans in which the reference reads a slot, of which the last overlaps the one before."""
    rng, shape, capacity = np.random.default_rng(0), (2, MIN_TOKENS_AT_ONCE + 1), 2 * SCORES_PER_TOKEN + 5
    counts, options = (
        rng.integers(4, capacity + 1, shape, np.int32),
        {"frequencies": FREQUENCIES[:4], "backend": "reference"},
    )
    args = (
        normal(rng, *shape, 2, 8),
        counts % 400,
        in_parts(normal(rng, *shape, 2)),
        normal(rng, 2, capacity, 8),
        counts,
    )
    expected = top_rows(score_rows(*args, **options), counts, top=4, backend="reference")
    rows, slots = in_slots(args[3])
    np.testing.assert_array_equal(select_rows(*args[:3], rows, counts, slots, top=4, **options), expected)
