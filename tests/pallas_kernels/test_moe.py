import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels import simt
from pallas_kernels.matmul.decoders import DECODERS
from pallas_kernels.matmul.matvec import MAX_TOKENS
from pallas_kernels.matmul.tiled import SHORT_TILE_TOKENS, TILE_TOKENS
from pallas_kernels.moe import run_experts
from pallas_kernels.quant import FORMATS, ExpertLayout
from tests.kernel_cases import (
    BATCHES,
    LARGE,
    ON_GPU,
    WEIGHT_FORMATS,
    assert_near,
    normal,
    on_kernels,
    random_matrix,
    slow,
)

EMBED, HIDDEN, LIMIT, SLOTS = 256, 512, 1.5, 4
Q2 = ("IQ2_XXS", "IQ2_XXS", "Q2_K")
NOT_A_NUMBER = 0x7FFF7FFF  # in every float type
# Bfloat16 rounds the weights of three matrices and the hidden vector: about 0.5% RMS in all, and 5 deviations.
TOLERANCE = 0.03


def case(names, slots, sizes=1.0, limit=LIMIT, hidden=HIDDEN, scaled=False):
    """A pool whose unnamed slots are poisoned, an input whose skipped tokens are, and the outputs in float64."""
    rng = np.random.default_rng(0)
    layout = ExpertLayout.of(*(FORMATS[name] for name in names), embed=EMBED, hidden=hidden, scaled=scaled)
    pool, x = np.full((SLOTS, layout.record_words), NOT_A_NUMBER, np.int32), sizes * normal(rng, len(slots), EMBED)
    expected = np.zeros((*slots.shape, EMBED))
    for slot in np.unique(slots[slots >= 0]):
        matrices = [random_matrix(rng, part.format.name, part.rows, part.columns) for part in layout.parts]
        pool[slot, : layout.down.end_words] = np.concatenate([np.ravel(matrix.words) for matrix in matrices])
        scales = np.float32([0.3 + slot / 2, 2 - slot / 3, 1e-4 * (4 + slot)] if scaled else [1, 1, 1])
        if scaled:
            pool[slot, layout.scales][:3] = scales.view(np.int32)
        gate, up, down = (s * np.asarray(m.decode(), np.float64).T for s, m in zip(scales, matrices, strict=True))
        opened = np.minimum(x @ gate, limit)
        out = (opened * (1 + np.tanh(opened / 2)) / 2 * np.clip(x @ up, -limit, limit)) @ down[:hidden]
        expected += (slots == slot)[..., None] * out[:, None]
    x[(slots < 0).all(1)] = np.nan
    return (x, pool, slots.astype(np.int32)), {"layout": layout, "limit": limit, "experts": SLOTS}, expected


def check(names, slots, **layout):
    args, options, expected = case(names, slots, **layout)
    used = slots >= 0
    assert_near(run_experts(*args, **options, backend="reference")[used], expected[used], 1e-4)
    assert_near(on_kernels(run_experts, *args, **options)[used], expected[used], TOLERANCE)


@pytest.mark.parametrize(
    "names", [Q2, ("BF16", "Q8_0", "F16"), *slow(("Q4_K",) * 3, ("F32", "F32", "BF16"))], ids="-".join
)
@pytest.mark.parametrize("tokens", [1, MAX_TOKENS + 1])
def test_formats(names, tokens):
    check(names, np.tile([3, 1], (tokens, 1)))


@pytest.mark.slow
@pytest.mark.parametrize(
    "names",
    [("IQ3_S", "IQ3_S", "Q2_0"), ("IQ2_S", "IQ2_S", "MXFP4"), ("IQ1_M", "IQ1_M", "Q5_1"), ("IQ1_S", "IQ1_S", "NVFP4")],
    ids="-".join,
)
@pytest.mark.parametrize("tokens", [1, MAX_TOKENS + 1])
def test_rows_of_640_in_an_odd_number_of_steps(names, tokens):
    check(names, np.full((tokens, 1), SLOTS - 1), hidden=640)


@pytest.mark.parametrize("tokens", [1, *slow(MAX_TOKENS + 1)])
def test_down_rows_padded_from_640_to_768_with_any_values(tokens):
    check(Q2, np.full((tokens, 1), 1), hidden=640)


@pytest.mark.parametrize("tokens", [1, *slow(MAX_TOKENS + 1)])
def test_each_expert_has_scales_of_its_own(tokens):
    check(("NVFP4",) * 3, np.tile([3, -1, 1], (tokens, 1)), hidden=128, scaled=True)


@pytest.mark.slow
@pytest.mark.parametrize("hidden", [768, 2560])
def test_one_token_in_bytes_with_odd_steps_and_in_two_passes(hidden):
    check(Q2, np.array([[2]]), hidden=hidden)


@pytest.mark.slow
def test_bytes_keep_small_large_and_zero_inputs_and_pass_on_what_is_not_finite():
    sizes = np.float32([[2**-20], [LARGE], [0], [1], [1]])
    (x, *rest), options, expected = case(Q2, np.full((5, 1), 2), sizes, limit=np.inf)
    x[3, 77], x[4, 200] = np.nan, np.inf
    out = np.asarray(on_kernels(run_experts, x, *rest, **options))
    for row in (0, 1):
        assert_near(out[row] / sizes[row] ** 2, expected[row] / sizes[row] ** 2, TOLERANCE)
    assert (out[2] == 0).all() and not np.isfinite(out[3:]).any()


def test_every_format_has_a_decoder():
    assert set(DECODERS) == set(WEIGHT_FORMATS)


@pytest.mark.slow
@pytest.mark.parametrize(
    "tokens", [TILE_TOKENS[-1] * 2 + extra for extra in (0, 1, SHORT_TILE_TOKENS, SHORT_TILE_TOKENS + 1)]
)
@pytest.mark.parametrize("portable", [False, True])
def test_every_token_on_one_expert(tokens, portable):
    """The cases share a shape, and so a program: the pairs past `tokens` are skipped."""
    with simt.portable(portable):
        check(Q2, np.where(np.arange(TILE_TOKENS[-1] * 2 + SHORT_TILE_TOKENS + 1) < tokens, 2, -1)[:, None])


@pytest.mark.parametrize("tokens", [2, MAX_TOKENS + 1])
def test_slots_may_count_from_a_later_row(tokens):
    (x, pool, slots), options, expected = case(Q2, np.tile([3, -1, 1], (tokens, 1)))
    args, used = (x, pool, np.maximum(slots - 1, -1), np.int32(1)), slots >= 0
    assert_near(run_experts(*args, **options, backend="reference")[used], expected[used], 1e-4)
    assert_near(on_kernels(run_experts, *args, **options)[used], expected[used], TOLERANCE)


@pytest.mark.parametrize("tokens", [2, 23])
def test_skipped_pairs_repeated_choices_and_an_empty_expert(tokens):
    slots = np.random.default_rng(1).choice([-1, 0, 1, 3], (tokens, 3))
    slots[:2] = (1, 1, -1), (3, -1, 0)
    check(Q2, slots)


@pytest.mark.slow
def test_pairs_that_need_the_most_tiles():
    """Every expert's last tile is all but empty."""
    check(Q2, np.repeat(np.arange(SLOTS), [TILE_TOKENS[1] + 1, TILE_TOKENS[1] + 1, 2, 1]).reshape(23, 3))


@pytest.mark.slow
@pytest.mark.parametrize("batch", BATCHES)
def test_a_batch_on_one_expert_with_empty_rows_and_activations_past_float16(batch):
    """With no clamp, as in Granite, the hidden vector and the output are as large as the input squared."""
    slots, sizes = np.resize([-1, 2, 2, 2, 2, 2, 2], (batch, 1)), np.resize(np.float32([1, LARGE]), (batch, 1))
    args, options, expected = case(("Q8_0",) * 3, slots, sizes, limit=np.inf)
    used, units = slots >= 0, sizes[..., None] ** 2
    assert_near((on_kernels(run_experts, *args, **options) / units)[used], (expected / units)[used], TOLERANCE)


@pytest.mark.skipif(not ON_GPU, reason="needs an 18 GiB pool on a GPU")
@pytest.mark.parametrize("tokens", [1, MAX_TOKENS + 1])
def test_last_slot_lies_past_word_2_to_the_32(tokens):
    (x, pool, slots), options, expected = case(Q2, np.zeros((tokens, 1)).astype(int))
    last = 2**32 // pool.shape[1] + 1
    large = jax.jit(lambda record: jnp.pad(record, ((last, 0), (0, 0))))(pool[:1])
    assert_near(on_kernels(run_experts, x, large, slots + last, **options), expected, TOLERANCE)
