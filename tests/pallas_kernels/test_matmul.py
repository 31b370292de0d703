import numpy as np
import pytest

from pallas_kernels.matmul import Projection, gpu, matmul, matvec, project, swiglu
from pallas_kernels.matmul.byte_decoders import BYTE_DECODERS
from pallas_kernels.matmul.expand import BLOCK_ROWS, expand
from pallas_kernels.matmul.few_tokens import BAND_VALUES, PLANES
from pallas_kernels.matmul.matvec import MAX_TOKENS
from pallas_kernels.matmul.product import Product
from pallas_kernels.quant import FORMATS, Part
from tests.kernel_cases import LARGE, ROW_EDGES, WEIGHT_FORMATS, assert_near, normal, on_kernels, random_matrix

# A weight is rounded to bfloat16 at most twice, by 0.17% RMS each time; the worst of 10⁵ outputs is 5 deviations off.
TOLERANCE = 0.015


def check(name, tokens, rows, columns, groups=1):
    rng = np.random.default_rng(0)
    matrix, x = random_matrix(rng, name, rows, columns), normal(rng, tokens, groups * columns)
    expected = matmul(x, matrix, groups=groups, backend="reference")
    assert_near(on_kernels(matmul, x, matrix, groups=groups), expected, TOLERANCE)


@pytest.mark.parametrize("name", WEIGHT_FORMATS)
@pytest.mark.parametrize("tokens", [1, MAX_TOKENS + 1])
def test_every_format_with_rows_that_fill_no_tile(name, tokens):
    check(name, tokens, rows=17, columns=768)


@pytest.mark.slow
@pytest.mark.parametrize("name", BYTE_DECODERS)
def test_a_tall_matrix_in_bytes(monkeypatch, name):
    """No weight is rounded, and an input only to 16 bits: bfloat16 weights would be ten times too far off."""
    monkeypatch.setattr(gpu, "MIN_ROWS_IN_BYTES", 67)
    rng = np.random.default_rng(0)
    matrix, x = random_matrix(rng, name, 67, 512), normal(rng, 1, 512)
    assert_near(on_kernels(matmul, x, matrix, groups=1), x @ np.asarray(matrix.decode(), np.float64).T, 2e-4)


@pytest.mark.parametrize("tokens", [*ROW_EDGES, gpu.DENSE_TILE_TOKENS, gpu.DENSE_TILE_TOKENS + 1])
def test_token_tile_edges(tokens):
    check("Q8_0", tokens, rows=129, columns=128)


@pytest.mark.parametrize("name", [name for name in WEIGHT_FORMATS if FORMATS[name].block_values > 1])
def test_a_matrix_expanded(name):
    """The scale, the offset and the weight each lose up to 2⁻⁸, of at most 2, 1 and 1 times a block's largest."""
    matrix = random_matrix(np.random.default_rng(0), name, BLOCK_ROWS + 1, 512)
    got, want = np.float32(on_kernels(lambda backend: expand(matrix))), np.asarray(matrix.decode())
    errors, largest = (np.abs(x).reshape(-1, 32).max(1) for x in (got - want, want))
    assert (errors <= 2**-6 * largest).all()


def test_a_long_prefill_in_groups_and_with_swiglu():
    """Against the expanded weights, so only the order of sums differs."""
    rng = np.random.default_rng(0)
    matrix, x = random_matrix(rng, "Q4_K", 3 * 24, 256), normal(rng, gpu.EXPANDING_TOKENS, 3, 256)
    weights = np.float64(on_kernels(lambda backend: expand(matrix)))
    want = np.einsum("tgc,grc->tgr", x, weights.reshape(3, 24, -1)).reshape(len(x), -1)
    assert_near(on_kernels(matmul, x.reshape(len(x), -1), matrix, groups=3), want, 1e-4)
    (got,) = on_kernels(project, x[:, 0], [Projection(matrix, limit=1.0)])
    assert_near(got.total(), swiglu(*np.split(x[:, 0] @ weights.T, 2, axis=1), 1.0), 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["F16", "Q8_0"])
@pytest.mark.parametrize("tokens", [1, MAX_TOKENS + 1])
def test_activations_past_float16(name, tokens):
    rng = np.random.default_rng(0)
    matrix, x = random_matrix(rng, name, 17, 768), LARGE * normal(rng, tokens, 768)
    assert_near(on_kernels(matmul, x, matrix, groups=1), x @ np.asarray(matrix.decode(), np.float64).T, TOLERANCE)


@pytest.mark.parametrize("tokens", [8, 17, MAX_TOKENS + 1])
def test_padding_of_nan_changes_no_other_token(tokens):
    rng, real = np.random.default_rng(0), np.arange(tokens) % (tokens - 1) > 0
    matrix, x = random_matrix(rng, "Q8_0", 129, 128), normal(rng, tokens, 128)
    clean, padded = (on_kernels(matmul, y, matrix, groups=1) for y in (x, np.where(real[:, None], x, np.nan)))
    assert_near(padded[real], clean[real], 0)


@pytest.mark.parametrize(("name", "columns"), [("Q8_0", 3072), ("F16", 4096), ("IQ2_XXS", 7168)])
@pytest.mark.parametrize("tokens", [2, 17])
def test_long_rows_in_several_rounds_or_splits(name, columns, tokens):
    check(name, tokens, rows=24, columns=columns)


@pytest.mark.parametrize(("enough", "team"), [(3, 1), (6, 2)])
@pytest.mark.parametrize("tokens", [3, 17])
def test_many_rows_leave_a_warp_more_of_the_columns(monkeypatch, enough, team, tokens):
    monkeypatch.setattr(matvec, "ENOUGH_WARPS", enough)
    columns = 1152 + 256 * team  # a shape for each, since programs are kept
    assert matvec.cut(Product(Part(FORMATS["Q8_0"], 41, columns)), 1).team == team
    check("Q8_0", tokens, rows=41, columns=columns)


def test_inputs_too_many_for_shared_memory():
    columns = 4 * 17 * 64  # 17 turns cannot be split
    assert MAX_TOKENS * columns > matvec.MAX_STAGED
    check("Q8_0", MAX_TOKENS, rows=17, columns=columns)


def test_rows_that_no_kernel_reads_go_to_the_reference():
    rng = np.random.default_rng(0)
    matrix, x = random_matrix(rng, "IQ4_NL", 8, 160), normal(rng, 1, 160)
    expected = x @ np.asarray(matrix.decode()).T
    assert_near(on_kernels(matmul, x, matrix), expected, TOLERANCE)
    assert_near(on_kernels(project, x, [Projection(matrix)])[0].total(), expected, TOLERANCE)


@pytest.mark.parametrize("tokens", [3, 17, 70])
def test_groups(tokens):
    check("Q8_0", tokens, rows=3 * 24, columns=256, groups=3)


@pytest.mark.slow
@pytest.mark.parametrize("tokens", [2, MAX_TOKENS, MAX_TOKENS + 1])
def test_projections_of_several_formats_with_splits_and_swiglu(tokens):
    rng = np.random.default_rng(0)
    plain, gated, x = (
        random_matrix(rng, "F16", 20, 2048),
        random_matrix(rng, "Q8_0", 18, 2048),
        normal(rng, tokens, 2048),
    )
    gate, up = np.split(matmul(x, gated, backend="reference"), 2, axis=1)
    args = x, [Projection(plain), Projection(gated, limit=1.0)]
    for first, second in (on_kernels(project, *args), project(*args, backend="reference")):
        assert_near(first.total(), matmul(x, plain, backend="reference"), TOLERANCE)
        assert_near(first.cut([8, 12])[1].total(), first.total()[:, 8:], 0)
        assert_near(second.total(), swiglu(gate, up, 1.0), 2 * TOLERANCE)  # two products


@pytest.mark.slow
@pytest.mark.parametrize("name", ["F32", "F16", "BF16", "Q8_0", "Q2_K", "Q4_K", "IQ2_XXS"])
@pytest.mark.parametrize("tokens", [1, 5])
def test_reference_is_the_product_with_the_decoded_matrix(name, tokens):
    rng = np.random.default_rng(0)
    matrix, x = random_matrix(rng, name, 2 * 19, 512), normal(rng, tokens, 2, 512)
    expected = np.einsum("tgc,grc->tgr", x, np.asarray(matrix.decode(), np.float64).reshape(2, 19, 512))
    actual = matmul(x.reshape(tokens, -1), matrix, groups=2, backend="reference")
    assert_near(actual, expected.reshape(tokens, -1), 1e-5)


@pytest.mark.parametrize("name", PLANES)
@pytest.mark.parametrize(("rows", "columns"), [(19, 96), (BAND_VALUES // 4096 + 3, 4096)])
def test_reference_for_a_few_tokens_with_padded_rows_and_in_bands(name, rows, columns):
    rng = np.random.default_rng(0)
    matrix, x = random_matrix(rng, name, rows, columns), normal(rng, 3, columns).astype(np.float32)
    expected = np.asarray(x) @ np.asarray(matrix.decode(), np.float64).T
    assert_near(matmul(x, matrix, backend="reference"), expected, 1e-5)
