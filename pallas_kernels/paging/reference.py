import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pallas_kernels.paging.directory import EMPTY, NEVER, RESERVED, WAITED, Directory, Landed, slot_bits, stride_words
from pallas_kernels.simt.remote import words_at


def _put(array: Array, index: Array, values: Array | int, mask: Array) -> Array:
    return array.at[jnp.where(mask, index, len(array))].set(values, mode="drop")


def place(directory: Directory, row: Array, chosen: Array, decays: tuple[float, ...]) -> tuple[Directory, Array, Array]:
    slots, owners, uses = directory
    experts, bits = slots.shape[1], slot_bits(owners.size)
    counts = jnp.bincount(chosen.ravel() + 1, length=experts + 1)[1:]
    found, missing = (counts > 0) & (slots[row] >= 0), (counts > 0) & (slots[row] < 0)

    worth = jnp.where(owners == EMPTY, 0, (lax.bitcast_convert_type(uses[0].ravel()[owners], jnp.int32) >> bits) + 1)
    ranks = jnp.where(owners == RESERVED, NEVER, worth << bits | jnp.arange(owners.size))
    most = min(experts, chosen.size, owners.size)
    ranks = jnp.sort(_put(ranks, slots[row], NEVER, found))[:most]
    keys, victims = row * experts + jnp.flatnonzero(missing, size=most), ranks & (2**bits - 1)
    moved = (jnp.arange(most) < missing.sum()) & (ranks < NEVER)

    flat = _put(slots.ravel(), owners[victims], -1, moved & (owners[victims] >= 0))
    slots, owners = _put(flat, keys, victims, moved).reshape(slots.shape), _put(owners, victims, keys, moved)
    gain = counts * (chosen.shape[1] / jnp.maximum(counts.sum(), 1))
    uses = uses.at[:, row].set(uses[:, row] * jnp.array(decays)[:, None] + gain)
    moves = jnp.vstack([jnp.stack([moved.sum(), found.sum()]), jnp.stack([keys, victims], axis=1)])
    return Directory(slots, owners, uses), jnp.where(chosen >= 0, slots[row, chosen], -1), moves


def read(key: Array, address: Array, record_words: int) -> Array:
    def on_host(key: np.ndarray, address: np.ndarray) -> np.ndarray:
        return words_at(address, max(0, key.item()) * stride_words(record_words), record_words)[None].copy()

    return jax.pure_callback(on_host, jax.ShapeDtypeStruct((1, record_words), jnp.int32), key, address)


def fetch(pool: Array, tally: Array, moves: Array, address: Array, landed: Landed | None) -> tuple[Array, Array]:
    (count, found), keys, slots = moves[0], moves[1:, 0], moves[1:, 1]
    guess = landed.key[0] if landed else jnp.array(-1)

    def move(index: Array, pool: Array) -> Array:
        record = read(keys[index], address, pool.shape[1])
        record = jnp.where(keys[index] == guess, landed.words, record) if landed else record
        return pool.at[slots[index]].set(record[0])

    right = ((keys == guess) & (jnp.arange(keys.size) < count)).sum()
    return lax.fori_loop(0, count, move, pool), tally.at[:WAITED].add(jnp.stack([found, count, guess >= 0, right]))
