import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from pallas_kernels.delta.operands import FEW_TOKENS, UNIT_EPSILON, Inputs, Parameters, Recurrence
from pallas_kernels.delta.rule import delta_rule, one_token
from pallas_kernels.matmul import Partial
from pallas_kernels.norm import inverse_rms


def _real(x: Array, lengths: Array) -> Array:
    """Zero in place of padding."""
    return jnp.where(lax.broadcasted_iota(jnp.int32, x.shape, 1) < lengths.reshape(-1, *[1] * (x.ndim - 1)), x, 0)


def settle(state: Recurrence, starts: Array, lengths: Array) -> Array:
    """The memory with the pending tokens before `starts`. A sequence that takes no step keeps them pending."""
    width, counts = state.memory.shape[-1], jnp.where(lengths[:, None] > 0, starts[:, None] - state.settled, 0)
    kept = jnp.where(jnp.arange(FEW_TOKENS - 1)[:, None] < counts[..., None, None], state.pending, 0)
    k, updates, g, _ = jnp.split(kept, [width, 2 * width, 2 * width + 1], axis=-1)
    memory = state.memory
    for i in range(FEW_TOKENS - 1):
        memory = jnp.exp(g[:, :, i, None]) * memory + k[:, :, i, :, None] * updates[:, :, i, None]
    return memory


def recall(history: Array, starts: Array) -> Array:
    """The rows before `starts` that the convolution reaches."""
    size = history.shape[1]
    return history[jnp.arange(len(starts))[:, None], (starts[:, None] + jnp.arange(FEW_TOKENS - size, 0)) % size]


def moved_on(state: Recurrence, memory: Array, mixed: Partial, starts: Array, lengths: Array) -> Recurrence:
    """The state after a step, but for its pending tokens."""
    (batch, tokens, _), size = mixed.shape, state.history.shape[1]
    latest = lengths[:, None] - 1 - ((starts + lengths)[:, None] - 1 - jnp.arange(size)) % size  # for each row
    # Rows before columns, or XLA may copy the whole chunk.
    parts = mixed.parts.reshape(mixed.splits, batch, tokens, -1)[:, jnp.arange(batch)[:, None], jnp.maximum(latest, 0)]
    rows = Partial(parts.reshape(-1, parts.shape[-1]), state.history.shape, mixed.start).total()
    ends = starts + (1 if tokens <= FEW_TOKENS else lengths)
    settled = jnp.where(lengths[:, None] > 0, ends[:, None], state.settled)
    return Recurrence(memory, state.pending, settled, jnp.where(latest[..., None] >= 0, rows, state.history))


def finish(out: Array, gate: Partial, gain: Array, lengths: Array, epsilon: float, dtype: DTypeLike) -> Array:
    gated = gain * (out * inverse_rms(out, epsilon)) * jax.nn.sigmoid(gate.total().reshape(out.shape))
    return _real(gated, lengths).astype(dtype).reshape(gate.shape)


def _undoably(memory: Array, pending: Array, lengths: Array, *operands: Array) -> tuple[Array, Array, Array]:
    """Returns the outputs, the memory after the first token, and the others as pending."""
    memory, (first, _) = one_token(memory, *(x[:, 0] for x in operands))
    if not (later := operands[0].shape[1] - 1):
        return first[:, None], memory, pending
    _, k, _, g, _ = rest = [x[:, 1:].swapaxes(0, 1) for x in operands]
    out, updates = lax.scan(lambda memory, token: one_token(memory, *token), memory, rest)[1]
    new = jnp.concatenate([k, updates, jnp.repeat(g[..., None], 4, axis=-1)], axis=-1).transpose(1, 2, 0, 3)
    new = jnp.where(jnp.arange(1, 1 + later)[:, None] < lengths[:, None, None, None], new, pending[:, :, :later])
    return jnp.concatenate([first[None], out]).swapaxes(0, 1), memory, pending.at[:, :, :later].set(new)


def gated_delta(
    inputs: Inputs, p: Parameters, state: Recurrence, starts: Array, lengths: Array, epsilon: float, dtype: DTypeLike
) -> tuple[Array, Recurrence]:
    (batch, tokens, heads), width = inputs.beta.shape, len(p.gain)
    joined = jnp.concatenate([recall(state.history, starts), inputs.mixed.total()], axis=1)
    mixed = jax.nn.silu(sum(p.taps[:, i] * joined[:, i : i + tokens] for i in range(p.taps.shape[1])))
    q, k, v = jnp.split(_real(mixed, lengths).reshape(batch, tokens, -1, width), [p.key_heads, 2 * p.key_heads], axis=2)

    def unit(x: Array) -> Array:
        x *= lax.rsqrt(jnp.square(x).sum(-1, keepdims=True) + UNIT_EPSILON)
        return jnp.tile(x, (1, 1, heads // p.key_heads, 1))

    g, beta = p.rates * jax.nn.softplus(inputs.alpha.total() + p.bias), jax.nn.sigmoid(inputs.beta.total())
    operands = unit(q) * width**-0.5, unit(k), v, _real(g, lengths), _real(beta, lengths)
    memory, pending = settle(state, starts, lengths), state.pending
    if tokens <= FEW_TOKENS:
        out, memory, pending = _undoably(memory, pending, lengths, *operands)
    else:
        out, memory = delta_rule(memory, *operands)
    state = moved_on(state._replace(pending=pending), memory, inputs.mixed, starts, lengths)
    return finish(out, inputs.gate, p.gain, lengths, epsilon, dtype), state
