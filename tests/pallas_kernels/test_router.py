import numpy as np
import pytest

from pallas_kernels.router import fits_beside, route_beside_shared, route_by_score, route_by_softmax, route_by_token
from pallas_kernels.router.gpu import LANES
from pallas_kernels.simt import WARPS
from tests.kernel_cases import BATCHES, ROW_EDGES, assert_near, in_parts, normal, on_kernels, random_matrix

ACTIVE, SCALE, TOKENS = 6, 1.5, WARPS + 1


def check(operation, *args, **options):
    experts, weights = on_kernels(operation, *args, **options, scale=SCALE)
    expected = operation(*args, **options, scale=SCALE, backend="reference")
    np.testing.assert_array_equal(experts, expected[0])
    np.testing.assert_allclose(weights, expected[1], rtol=2e-5, equal_nan=False)  # the card's approximate exp and log


@pytest.mark.parametrize(
    ("experts", "shape"), [(LANES + 1, (1, TOKENS)), (256, (1, TOKENS)), *((LANES, (n, 1)) for n in BATCHES)], ids=str
)
def test_the_best_with_ties_to_the_lower(experts, shape):
    rng = np.random.default_rng(0)
    logits, bias = np.round(3 * normal(rng, *shape, experts)), np.round(normal(rng, experts)) - 3
    check(route_by_score, in_parts(logits), bias, active=ACTIVE)


def test_a_table_with_repeats_and_tiny_scores():
    rng = np.random.default_rng(0)
    logits = normal(rng, TOKENS, 40) + np.array([[-30], [-12], [-3.5], [0], [100]], np.float32)
    table, tokens = rng.integers(0, 40, (9, ACTIVE), np.int32), np.array([8, 0, 3, 3, 5], np.int32)
    table[3, :2] = 39
    check(route_by_token, in_parts(logits), table, tokens)


def test_logits_that_are_not_numbers_still_name_experts():
    logits = np.array([[np.nan], [-np.nan], [-np.inf]], np.float32).repeat(7, axis=1)
    experts, _ = on_kernels(route_by_score, in_parts(logits), np.zeros(7, np.float32), active=ACTIVE, scale=SCALE)
    assert all(len(set(row) & set(range(7))) == ACTIVE for row in experts.tolist())


def test_softmax_with_ties_and_logits_of_any_size():
    logits = np.round(3 * normal(np.random.default_rng(0), TOKENS, 513)) / 2 + 0.25
    logits = in_parts(logits + np.float32([[0], [-200], [200], [-3], [np.nan]]))
    chosen, weights = map(np.asarray, on_kernels(route_by_softmax, logits, active=10))
    expected = route_by_softmax(logits, active=10, backend="reference")
    np.testing.assert_array_equal(chosen[:-1], expected[0][:-1])
    np.testing.assert_allclose(weights[:-1], expected[1][:-1], rtol=2e-5, equal_nan=False)
    assert len(set(chosen[-1]) & set(range(513))) == 10


@pytest.mark.parametrize(
    ("name", "tokens", "rows", "columns"),
    [("IQ4_NL", 1, 65, 384), *(("Q2_0", n, 64, 128) for n in (5, *ROW_EDGES[:-1]))],
)
def test_a_shared_expert_beside_the_router(name, tokens, rows, columns):
    rng = np.random.default_rng(0)
    products = [in_parts(normal(rng, tokens, 1, width)) for width in (LANES, columns, columns)]
    down = random_matrix(rng, name, rows, columns)
    assert fits_beside(tokens, down)
    got = on_kernels(route_beside_shared, *products, down, active=2, dtype="bfloat16")
    expected = route_beside_shared(*products, down, active=2, dtype="float32", backend="reference")
    np.testing.assert_array_equal(got[0], expected[0])
    assert_near(got[2], expected[2], 0.02)  # the weights and the input are rounded to bfloat16


@pytest.mark.parametrize(("tokens", "columns"), [(ROW_EDGES[-1], 128), (32, 2048)])
def test_a_shared_expert_whose_inputs_would_not_fit_a_block(tokens, columns):
    assert not fits_beside(tokens, random_matrix(np.random.default_rng(0), "Q2_0", 64, columns))
