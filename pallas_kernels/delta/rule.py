"""The gated delta rule, in float32: `S ← exp(g)·S`, `S ← S + k ⊗ β·(v − kᵀS)`, `o = qᵀS`."""

import functools

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float32

SPAN = 64  # tokens that prefill takes in one step

Heads = Float32[Array, "batch tokens heads width"]
Gates = Float32[Array, "batch tokens heads"]
Memory = Float32[Array, "batch heads width width"]  # from keys to values

_product = functools.partial(jnp.matmul, precision="highest")


def one_token(
    memory: Memory, q: Array, k: Array, v: Array, g: Array, beta: Array
) -> tuple[Memory, tuple[Array, Array]]:
    """The operands have no axis of tokens. Also returns the output, and the update `β·(v − kᵀS)`."""
    memory *= jnp.exp(g)[..., None, None]
    update = beta[..., None] * (v - (k[..., None] * memory).sum(2))
    memory += k[..., None] * update[:, :, None]
    return memory, ((q[..., None] * memory).sum(2), update)


def delta_rule(memory: Memory, q: Heads, k: Heads, v: Heads, g: Gates, beta: Gates) -> tuple[Heads, Memory]:
    """Within a span, the tokens' updates solve a triangular system. Only the memory goes from one span to the next.

    A token whose `g` and `beta` are 0 leaves the memory alone.
    """
    batch, tokens, heads, width = q.shape
    span = min(SPAN, tokens)

    def cut(x: Array) -> Array:
        x = jnp.pad(x, [(0, 0), (0, -tokens % span), (0, 0), (0, 0)])
        return x.reshape(batch, -1, span, heads, x.shape[-1]).transpose(1, 0, 3, 2, 4)  # [spans, batch, heads, span, _]

    q, k, v, beta = cut(q), cut(k), cut(v), cut(beta[..., None])
    faded = jnp.cumsum(cut(g[..., None]), axis=3)  # the logarithm of the decay since the span began
    between = jnp.exp(jnp.where(jnp.tri(span, dtype=bool), faded - faded.mT, -jnp.inf))
    system = beta * _product(k, k.mT) * between
    identity = jnp.broadcast_to(jnp.eye(span), system.shape)
    inverse = lax.linalg.triangular_solve(system, identity, left_side=True, lower=True, unit_diagonal=True)

    def step(memory: Array, inputs: tuple[Array, ...]) -> tuple[Array, Array]:
        q, k, v, beta, faded, inverse, matches = inputs
        updates = _product(inverse, beta * (v - jnp.exp(faded) * _product(k, memory)))
        out = jnp.exp(faded) * _product(q, memory) + _product(matches, updates)
        last = faded[:, :, -1:]
        return jnp.exp(last) * memory + _product((jnp.exp(last - faded) * k).mT, updates), out

    memory, out = lax.scan(step, memory, (q, k, v, beta, faded, inverse, _product(q, k.mT) * between))
    return out.transpose(1, 0, 3, 2, 4).reshape(batch, -1, heads, width)[:, :tokens], memory
