import jax
import jax.numpy as jnp
import numpy as np
import pytest

from ds4jax.models.base import MAX_ROLLBACK
from pallas_kernels.caches import SLACK, Normed
from pallas_kernels.rows import decode
from pallas_kernels.sparse import Caches, Inputs, attend_blocks, gather_gpu, masked_gpu, score_blocks, update_blocks
from pallas_kernels.sparse.scores_gpu import WARP_ROWS
from tests.kernel_cases import FREQUENCIES, assert_near, in_8_bits, in_parts, in_slots, normal, on_kernels, out_of_slots

OPTIONS = {"frequencies": FREQUENCIES, "epsilon": 1e-6}


def update_in_slots(inputs, caches, starts, lengths, **options):
    caches, slots = in_slots(caches)
    updated = on_kernels(update_blocks, inputs, caches, starts, lengths, slots=slots, **options)
    return updated._replace(caches=out_of_slots(updated.caches))


def update_on_reference(*args, **options):
    return update_blocks(*args, **options, backend="reference")


def halves(rng, *shape):
    return normal(rng, *shape).astype(jnp.bfloat16)


def inputs_of(x, gains):
    """Three heads on one key head, and three heads in the indexer, all cut from `x`."""
    width = len(gains[0])
    q, k, v, index_q, raw = map(in_parts, np.split(x, np.cumsum([6 * width, width, width, 3 * 128]), axis=-1))
    return Inputs(Normed(q, gains[0]), Normed(k, gains[1]), v, Normed(index_q, gains[2]), Normed(raw, gains[3]))


def random_update(rng, batch, tokens, width, blocks, int8=False):
    x, gains = normal(rng, batch, tokens, 8 * width + 4 * 128), [normal(rng, n) for n in (width, width, 128, 128)]
    rows = [normal(rng, batch, 4 * blocks, 1, width) for _ in range(2)]
    rows = [in_8_bits(rng, y) for y in rows] if int8 else rows
    return x, gains, Caches(normal(rng, batch, 4 + SLACK, 128), *rows, normal(rng, batch, blocks, 128))


# With float32 caches nothing is rounded. An 8-bit value may fall to the next step, which is 1/127 of its block's peak.
@pytest.mark.parametrize(
    ("tokens", "width", "int8", "starts", "lengths"),
    [(1, 256, True, [0, 3, 7, 22, 39, 43], [1, 1, 0, 1, 1, 1]), (21, 128, False, [0, 3, 30], [3, 21, 15])],
)
def test_update(tokens, width, int8, starts, lengths):
    """The last sequence runs past the end of its caches."""
    rng, starts, lengths = np.random.default_rng(0), np.int32(starts), np.int32(lengths)
    x, gains, caches = random_update(rng, len(starts), tokens, width, 10, int8)
    x[~(real := np.arange(tokens) < lengths[:, None])] = np.nan
    args = inputs_of(x, gains), caches, starts, lengths
    got, want = update_in_slots(*args, **OPTIONS), update_on_reference(*args, **OPTIONS)
    for actual, expected in zip(got[:2], want[:2], strict=True):
        assert_near(np.asarray(actual)[real], np.asarray(expected)[real], 1e-4)
    for name, actual, expected in zip(Caches._fields, got.caches, want.caches, strict=True):
        tolerance = 0.06 if int8 and name in ("keys", "values") else 1e-4
        assert_near(decode(actual, jnp.float32), decode(expected, jnp.float32), tolerance)


def test_update_can_write_a_chunk_to_rows_of_its_own():
    rng, starts, lengths = np.random.default_rng(0), np.int32([0, 3, 7, 22, 39, 5]), np.int32([1, 1, 0, 1, 1, 1])
    x, gains, caches = random_update(rng, 6, 1, 256, 10, int8=True)

    def own_rows(caches):
        keys, values = jax.tree.map(lambda y: np.asarray(y)[np.arange(6), starts][:, None], caches[1:3])
        return caches._replace(keys=keys, values=values)

    want = update_in_slots(inputs_of(x, gains), caches, starts, lengths, **OPTIONS).caches
    got = on_kernels(update_blocks, inputs_of(x, gains), own_rows(caches), starts, lengths, starts, **OPTIONS).caches
    jax.tree.map(np.testing.assert_array_equal, got, own_rows(want))


@pytest.mark.slow
@pytest.mark.parametrize("run", [update_in_slots, update_on_reference])
def test_lowering_the_position_undoes_tokens_exactly(run):
    """The first sequence never sees a draft. The second's steps are filled with them, from every place in a block.

    The shapes are those of `test_update`, which has compiled them.
    """
    rng, start = np.random.default_rng(0), 0
    x, gains, caches = random_update(rng, 1, 21, 128, 10)
    caches = jax.tree.map(lambda y: np.repeat(y, 3, axis=0), caches)
    for kept in [1, 1, 1, 1, 3, 8, 2, 1, 6]:
        args = inputs_of(np.tile(normal(rng, *x.shape), (3, 1, 1)), gains), caches
        args += np.int32([start, start, 0]), np.int32([kept, MAX_ROLLBACK + 1, 0])
        caches, start = jax.tree.map(np.asarray, run(*args, **OPTIONS).caches), start + kept
        for rows, count in zip(caches[1:], (start, start, start // 4), strict=True):
            np.testing.assert_array_equal(rows[1, :count], rows[0, :count])


@pytest.mark.parametrize(("tokens", "heads", "capacity"), [(3, 4, 4 * WARP_ROWS + 4), (33, 3, 2 * WARP_ROWS + 1)])
def test_scores(tokens, heads, capacity):
    rng = np.random.default_rng(0)
    counts = np.stack([np.resize([WARP_ROWS + 1, 0, 1], tokens), capacity - np.arange(tokens)]).astype(np.int32)
    queries, rows = halves(rng, 2, tokens, heads, 128), halves(rng, 2, capacity, 128)
    queries[counts == 0] = rows[0, WARP_ROWS + 1 :] = np.nan
    got, visible = on_kernels(score_blocks, queries, counts, *in_slots(rows)), np.arange(capacity) < counts[..., None]
    want = score_blocks(queries, counts, rows, backend="reference")
    assert_near(np.asarray(got)[visible], np.asarray(want)[visible], 1e-5)  # only the order of sums differs


@pytest.mark.parametrize(
    ("heads", "width", "int8", "ratio", "blocks", "reach", "positions"),
    [
        pytest.param(24, 256, True, 4, 264, 0, [[32], [-1], [98]], id="split"),
        pytest.param(34, 128, False, 2, 1, 0, [[0, 31, -1], [32, 97, 99]], id="whole"),
        pytest.param(
            24, 256, False, 4, 264, 72, [[0, 1, 3, 31, 32, 33, -1], [63, 64, 70, 71, 72, 73, 74]], id="masked"
        ),
        pytest.param(4, 128, True, 4, 264, 8192, [[2, 95, 96, 97, 98, 99]], id="masked 8-bit"),
    ],
)
def test_attention(monkeypatch, heads, width, int8, ratio, blocks, reach, positions):
    monkeypatch.setattr(gather_gpu, "ENOUGH_BLOCKS", blocks)
    monkeypatch.setattr(masked_gpu, "MIN_TOKENS", 1)
    monkeypatch.setattr(masked_gpu, "REACH", reach)
    rng, positions, top = np.random.default_rng(0), np.int32(positions), 9 * 4 // ratio
    shape, selected = positions.shape, np.full((*positions.shape, top), 1 << 20, np.int32)
    for index, position in np.ndenumerate(positions):
        chosen = rng.permutation((position + 1) // ratio)[:top]
        selected[index][: len(chosen)] = np.sort(chosen)
    rows = normal(rng, 2, len(positions), 100, 2, width)
    rows[:, np.arange(100) > positions.max(1, keepdims=True)] = np.nan
    rows = [in_8_bits(rng, x) if int8 else x.astype(jnp.bfloat16) for x in rows]
    queries, gates = halves(rng, *shape, heads, width), normal(rng, *shape, 2 * heads * width)
    queries[positions < 0] = gates[positions < 0] = np.nan
    args, (spread, slots) = (queries, in_parts(gates), positions, selected), in_slots(rows)
    got = on_kernels(attend_blocks, *args, *spread, slots, ratio=ratio)
    want = attend_blocks(*args, *rows, ratio=ratio, backend="reference")
    # Both round to bfloat16, by up to 0.4% of values that reach 8 times a token's RMS.
    for actual, expected in zip(np.asarray(got)[positions >= 0], np.asarray(want)[positions >= 0], strict=True):
        assert_near(actual, expected, 0.065)
