import numpy as np
import pytest

from pallas_kernels.router import route_by_score, route_by_softmax, route_by_token
from pallas_kernels.router.gpu import LANES
from pallas_kernels.simt import WARPS
from tests.kernel_cases import BATCHES, in_parts, normal, on_kernels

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


@pytest.mark.parametrize("experts", [LANES + 1, 512])
def test_softmax_with_ties_and_logits_of_any_size(experts):
    logits = np.round(3 * normal(np.random.default_rng(0), TOKENS, experts)) / 2 + 0.25
    logits = in_parts(logits + np.float32([[0], [-200], [200], [-3], [np.nan]]))
    chosen, weights = map(np.asarray, on_kernels(route_by_softmax, logits, active=10))
    expected = route_by_softmax(logits, active=10, backend="reference")
    np.testing.assert_array_equal(chosen[:-1], expected[0][:-1])
    np.testing.assert_allclose(weights[:-1], expected[1][:-1], rtol=2e-5, equal_nan=False)
    assert len(set(chosen[-1]) & set(range(experts))) == 10
