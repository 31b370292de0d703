from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array

from pallas_kernels.caches.operands import SLACK, Compression, Normed, Updated
from pallas_kernels.norm import inverse_rms
from pallas_kernels.rotary import Frequencies, rotate
from pallas_kernels.rows import Rows, Slots, put_slots, take_slots, write


def update_caches(
    latent: Normed,
    key: Normed,
    window: Array,
    compressions: Sequence[Compression],
    positions: Array,
    slots: Slots,
    rope_positions: Array | None,
    frequencies: Frequencies,
    epsilon: float,
) -> Updated:
    batch, tokens = positions.shape
    first, last = jnp.maximum(positions[:, :1], 0), positions.max(1, keepdims=True)
    at = positions if rope_positions is None else rope_positions

    def norm(x: Array, gain: Array) -> Array:
        return gain * (x * inverse_rms(x, epsilon))

    def recall(ring: Array, new: Array, wanted: Array) -> Array:
        """The rows for these positions, from before the step or in it."""
        ring = take_slots(ring, slots)
        earlier = jnp.take_along_axis(ring, (wanted % ring.shape[1])[..., None], axis=1, mode="clip")
        own = jnp.take_along_axis(new, jnp.maximum(wanted - first, 0)[..., None], axis=1, mode="clip")
        return jnp.where((wanted < first)[..., None], earlier, own)

    def latest(ring: Array, new: Array, size: int) -> Array:
        return recall(ring, new, last - (last - jnp.arange(size)) % size)

    def advance(ring: Array, new: Array) -> Array:
        return put_slots(ring, slots, latest(ring, new, ring.shape[1]))

    def compress(c: Compression) -> tuple[Array, Rows]:
        new = jnp.concatenate([c.values.total(), c.scores.total() + c.place_bias[positions % c.ratio]], axis=-1)
        groups = first // c.ratio + jnp.arange(-(-tokens // c.ratio))  # those that the step may complete
        members = (groups[..., None] + 1) * c.ratio + jnp.arange(-c.reach, 0)
        both = recall(c.tail, new, members.reshape(batch, -1)).reshape(*members.shape, 2, -1)
        both = jnp.where((jnp.arange(c.reach) < c.ratio)[:, None, None], both[..., : c.width], both[..., -c.width :])
        values, scores = both[..., 0, :], jnp.where(members[..., None] < 0, -jnp.inf, both[..., 1, :])
        rows_at = groups * c.ratio
        if rope_positions is not None:
            rows_at = jnp.take_along_axis(at, members[..., -1] - first, axis=1, mode="clip") + 1 - c.ratio
        rows = rotate(norm((jax.nn.softmax(scores, axis=2) * values).sum(2), c.gain), rows_at, frequencies)
        places = jnp.where(members[..., -1] <= last, groups, c.rows.shape[1])
        return advance(c.tail, new), write(c.rows, slots, places, rows)

    keys = rotate(norm(key.x.total(), key.gain), at, frequencies).astype(window.dtype)
    normed, after = norm(latent.x.total(), latent.gain).astype(window.dtype), advance(window, keys)
    seen = (after, slots) if tokens <= SLACK else (latest(window, keys, window.shape[1] + tokens - SLACK), None)
    return Updated(normed, after, *seen, [compress(c) for c in compressions])
