import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pallas_kernels.paging import board as layout
from pallas_kernels.paging.board import EITHER, FAILED, NOBODY, POSTED, RING, ROUND, Board
from pallas_kernels.paging.directory import (
    CANDIDATES,
    EMPTY,
    NEVER,
    RESERVED,
    WAITED,
    Directory,
    Guess,
    Landed,
    Split,
    slot_bits,
)
from pallas_kernels.simt.remote import call_host, lead, poll, words_at


def _put(array: Array, index: Array, values: Array | int, mask: Array) -> Array:
    return array.at[jnp.where(mask, index, len(array))].set(values, mode="drop")


def _by_link(split: Split, missing: Array, uses: Array, experts: Array, worth: Array, bits: int) -> Array:
    """For each of these experts, which would replace one of that worth."""
    either = missing & (split.readers == EITHER)
    in_share = either & (jnp.cumsum(either) <= (either.sum() + 1) * split.terms[0])
    leads = uses[experts] - split.terms[1] > lax.bitcast_convert_type((worth - 1) << bits, jnp.float32)
    return (in_share | (split.readers == NOBODY))[experts] | (worth == 0) | leads


def place(
    directory: Directory, row: Array, chosen: Array, split: Split | None, decays: tuple[float, ...]
) -> tuple[Directory, Array, Array]:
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
    if split:
        moved &= _by_link(split, missing, uses[0, row], keys - row * experts, ranks >> bits, bits)
        keys, victims, moved = (x[jnp.argsort(~moved)] for x in (keys, victims, moved))

    flat = _put(slots.ravel(), owners[victims], -1, moved & (owners[victims] >= 0))
    slots, owners = _put(flat, keys, victims, moved).reshape(slots.shape), _put(owners, victims, keys, moved)
    gain = counts * (chosen.shape[1] / jnp.maximum(counts.sum(), 1))
    uses = uses.at[:, row].set(uses[:, row] * jnp.array(decays)[:, None] + gain)
    moves = jnp.vstack([jnp.stack([moved.sum(), found.sum()]), jnp.stack([keys, victims], axis=1)])
    return Directory(slots, owners, uses), jnp.where(chosen >= 0, slots[row, chosen], -1), moves


def read(addresses: Array, record_words: int) -> Array:
    """A record from each; zeros, from an address of zero."""

    def on_host(addresses: np.ndarray) -> np.ndarray:
        zeros = np.zeros(record_words, np.int32)
        return np.array([words_at(own, 0, record_words) if own.any() else zeros for own in addresses.reshape(-1, 2)])

    return call_host(on_host, jax.ShapeDtypeStruct((addresses.size // 2, record_words), jnp.int32), addresses)


def locate(moves: Array, address: Array, after: Array, keys: int, logs: bool, passing: bool, in_ram: bool) -> Array:
    def on_host(moves: np.ndarray, address: np.ndarray, _: np.ndarray) -> np.ndarray:
        board = Board.at(address, keys)
        wanted, sources = moves[1 : 1 + moves[0, 0], 0], np.zeros_like(moves)
        cells = board.addresses[wanted]
        sources[1 : 1 + len(wanted)] = cells[:, 2:] if in_ram else cells[:, :2]
        if logs and len(wanted):
            entry = board.log[board.flags[POSTED] % RING]
            entry[...] = -1, 0, passing, passing
            entry[: len(wanted), 0], entry[: len(wanted), 1] = wanted, ~cells[:, :2].any(1)
            board.flags[POSTED] = sources[0] = lead(board.flags[POSTED], -1)
        return sources

    return call_host(on_host, jax.ShapeDtypeStruct(moves.shape, jnp.int32), moves, address, after.ravel()[0])


def pick_guesses(
    slots: Array, row: Array, guess: Guess, address: Array, after: Array, size: int, hints: bool
) -> tuple[Array, Array, Array]:
    def on_host(absent: np.ndarray, most: np.ndarray, address: np.ndarray, _: np.ndarray) -> tuple:
        board, keys = Board.at(address, slots.size), np.full(size, -1, np.int32)
        reachable = board.addresses[absent, :2].any(1)
        if hints:
            board.hints[:, :2] = np.stack([absent, (absent >= 0) & ~reachable], axis=1)[:ROUND]
        taken = list(dict.fromkeys(absent[(absent >= 0) & reachable]))[: min(size, int(most))]
        keys[: len(taken)] = taken
        return keys, board.addresses[keys, :2] * (keys[:, None] >= 0)

    likely = jnp.where(guess.valid[:, None], guess.experts, -1).T.ravel()
    likely = jnp.pad(likely, (0, CANDIDATES), constant_values=-1)[:CANDIDATES]
    absent = jnp.where((likely >= 0) & (slots[row, likely] < 0), row * slots.shape[1] + likely, -1)
    shapes = jax.ShapeDtypeStruct((size,), jnp.int32), jax.ShapeDtypeStruct((size, 2), jnp.int32)
    keys, sources = call_host(on_host, shapes, absent, guess.most, address, after.ravel()[0])
    return slots, keys, sources


def await_answers(moves: Array, sources: Array, address: Array, after: Array) -> tuple[Array, Array]:
    def on_host(count: np.ndarray, sources: np.ndarray, address: np.ndarray, _: np.ndarray) -> tuple:
        answers, board = np.zeros(sources.shape, np.int32), Board.at(address)
        absent, number = np.flatnonzero(~sources[1 : 1 + int(count)].any(1)), sources[0, 0]
        waited = poll(board.flags, number, layout.PATIENCE_SECONDS) if absent.size else number
        made = not absent.size or (lead(waited, number) >= 0 and not board.flags[FAILED])
        answers[1 + absent] = made * board.answers[absent, :2]
        return answers, np.bool_(made)

    shapes = jax.ShapeDtypeStruct(sources.shape, jnp.int32), jax.ShapeDtypeStruct((), bool)
    return call_host(on_host, shapes, moves[0, 0], sources, address, after.ravel()[0])


def fetch(pool: Array, tally: Array, moves: Array, sources: Array, landed: Landed | None) -> tuple[Array, Array]:
    (count, found), keys, slots = moves[0], moves[1:, 0], moves[1:, 1]
    guesses, known = landed.keys if landed else jnp.array([-1]), sources[1:].any(1) & (jnp.arange(keys.size) < count)

    def move(turn: Array, pool: Array) -> Array:
        index = jnp.flatnonzero(known, size=keys.size)[turn]
        record = read(sources[1 + index], pool.shape[1])
        guessed = guesses == keys[index]
        record = jnp.where(guessed.any(), landed.words[guessed.argmax()], record) if landed else record
        return pool.at[slots[index]].set(record[0])

    counts = jnp.stack([found, known.sum(), (guesses >= 0).sum(), (known & jnp.isin(keys, guesses)).sum()])
    return lax.fori_loop(0, known.sum(), move, pool), tally.at[:WAITED].add(counts)
