import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels.contracts import CONTRACTS
from pallas_kernels.contracts.errors import LEAST_RUN
from pallas_kernels.delta import FEW_TOKENS, Inputs, Parameters, gated_delta, recurrence_shapes
from pallas_kernels.delta.spans_gpu import SPAN
from tests.kernel_cases import in_parts, in_slots, normal, on_kernels, out_of_slots

FLOAT32 = 1e-4  # with the card's approximate exp and reciprocal, which a head's norm can magnify
BFLOAT16 = 0.02  # a value is rounded five times on its way, by up to 0.4% each
LONG = 2 * SPAN + 1
OPTIONS = {"epsilon": 1e-6, "dtype": jnp.float32}
on_reference = functools.partial(gated_delta, **OPTIONS, backend="reference")


def on_gpu(inputs, parameters, state, starts, lengths):
    state, slots = in_slots(state)
    out, state = on_kernels(gated_delta, inputs, parameters, state, starts, lengths, slots, **OPTIONS)
    return out, out_of_slots(state)


class Layer:
    """For four sequences. Its heads range from remembering everything to forgetting at once."""

    def __init__(self, heads=4, key_heads=2, width=128, taps=4):
        self.rng = rng = np.random.default_rng(0)
        self.shapes = recurrence_shapes(4, heads=heads, key_heads=key_heads, width=width, taps=taps)
        self.widths = self.shapes.history.shape[-1], heads * width, heads, heads
        rates = -np.geomspace(1e-3, 30, heads, dtype=np.float32)
        self.parameters = Parameters(
            normal(rng, self.widths[0], taps) / 2, rates, normal(rng, heads), normal(rng, width)
        )

    def fresh(self):
        return jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), self.shapes)

    def used(self, settled):
        state = jax.tree.map(lambda x: normal(self.rng, *x.shape), self.shapes)
        state.pending[...] *= 0.1
        state.pending[..., -4:] = -np.abs(state.pending[..., -1:])
        return state._replace(settled=np.int32(settled)[:, None].repeat(self.widths[-1], 1))

    def tokens(self, count):
        return [normal(self.rng, 4, count, width) for width in self.widths]

    def step(self, run, tokens, state, starts, lengths):
        """Padding is NaN."""
        real = np.arange(tokens[0].shape[1])[:, None] < np.reshape(lengths, (-1, 1, 1))
        inputs = Inputs(*(in_parts(np.where(real, x, np.nan)) for x in tokens))
        return jax.tree.map(np.asarray, run(inputs, self.parameters, state, np.int32(starts), np.int32(lengths)))


def assert_heads_near(actual, expected, tolerance, axes=-1):
    """As a share of each head's largest value."""
    assert (np.abs(actual - expected).max(axes) <= tolerance * np.abs(expected).max(axes)).all()


def by_head(out):
    return out.reshape(*out.shape[:2], -1, 128)


def compare(layer, tokens, lengths, tolerance):
    starts, kept = [0, 10, 9, 2**20 + 3], [0, 1, 3, FEW_TOKENS - 1]
    operands = layer.tokens(tokens), layer.used(np.subtract(starts, kept)), starts, lengths
    (out, state), (due_out, due) = (layer.step(run, *operands) for run in (on_gpu, on_reference))
    assert_heads_near(by_head(out), by_head(due_out), tolerance)
    assert_heads_near(state.memory, due.memory, tolerance, (2, 3))
    assert_heads_near(state.pending, due.pending, FLOAT32)
    np.testing.assert_array_equal(state.settled, due.settled)
    np.testing.assert_array_equal(state.history, due.history)
    idle = np.equal(lengths, 0)
    for after, before in zip(state, operands[1], strict=True):
        np.testing.assert_array_equal(after[idle], before[idle])
    assert not out[idle].any()


@pytest.mark.parametrize(("tokens", "lengths"), [(1, [1, 1, 0, 1]), (FEW_TOKENS, [8, 5, 0, 1])])
def test_decode_matches_reference(tokens, lengths):
    compare(Layer(), tokens, lengths, FLOAT32)


@pytest.mark.slow
def test_prefill_matches_reference():
    compare(Layer(), LONG, [LONG, SPAN, 0, 2], BFLOAT16)


@pytest.mark.parametrize(("run", "tolerance"), [(on_reference, FLOAT32), (on_gpu, BFLOAT16)], ids=["reference", "gpu"])
def test_lowering_the_position_undoes_drafts(run, tolerance):
    """Sequence 0 never sees a draft, the next two see different ones, and the last is empty."""
    layer, position = Layer(), 0
    text, state = [x[:1].repeat(4, 0) for x in layer.tokens(LONG)], layer.fresh()
    whole = by_head(layer.step(on_reference, text, state, [0] * 4, [LONG] * 4)[0])[0]
    for tokens, kept in [(8, 1), (8, 3), (1, 1), (8, 7), (LONG, 9), (1, 1)]:
        given, drafted = layer.tokens(tokens), tokens if tokens <= FEW_TOKENS else kept
        for x, true in zip(given, text, strict=True):
            x[:, :kept] = true[:, position : position + kept]
        out, state = layer.step(run, given, state, [position] * 3 + [0], [kept, drafted, drafted, 0])
        assert_heads_near(by_head(out)[0, :kept], whole[position : position + kept], tolerance)
        np.testing.assert_array_equal(out[1:3, :kept], out[[0, 0], :kept])
        position += kept
    assert not any(x[3].any() for x in state)


@pytest.mark.parametrize("shape", [{"width": 8}, {"heads": 5, "key_heads": 1}])
def test_other_shapes_run_on_the_reference(shape):
    def has_kernel(*operands):
        return "mosaic" in jax.jit(on_card).trace(*operands).lower(lowering_platforms=("cuda",)).as_text()

    layer, on_card = Layer(**shape), functools.partial(gated_delta, **OPTIONS, backend="gpu")
    assert not layer.step(has_kernel, layer.tokens(1), layer.fresh(), [0] * 4, [1] * 4)


@pytest.mark.slow
def test_the_contract_carries_state_between_runs_and_finds_a_wrong_token_or_memory():
    layer, tokens = Layer(width=8), 2 * LEAST_RUN

    def count(inputs, parameters, state, starts, lengths):
        """Stands for the reference, which is slow to compile."""
        out = state.memory[:, 0, :1, :1] + jnp.ones(inputs.gate.shape).cumsum(1)
        return out, state._replace(memory=state.memory + lengths[:, None, None, None])

    def errors(*operands):
        out, state = count(*operands)
        wrong = out.at[0, LEAST_RUN + 1].multiply(1.5), state._replace(memory=state.memory.at[3].multiply(1.5))
        return CONTRACTS["gated_delta"](count, wrong, *operands).reshape(4, tokens)

    lengths = [tokens, LEAST_RUN + 1, LEAST_RUN, tokens]
    due = np.zeros((4, tokens))
    due[0, LEAST_RUN + 1] = due[3] = 0.5
    np.testing.assert_allclose(
        layer.step(jax.jit(errors), layer.tokens(tokens), layer.fresh(), [0] * 4, lengths), due, rtol=1e-6
    )
