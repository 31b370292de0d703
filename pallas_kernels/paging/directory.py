"""The arrays that paging works on. An expert's *key* is `row · experts + expert`; a pool has a row for each layer."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float32, Int32

EMPTY, RESERVED = -1, -2  # in place of a key; a reserved slot is being filled by someone else
NEVER = 2**31 - 1  # the rank of a slot that may not be taken
CANDIDATES = 128  # for a guess: one for each of a block's threads
FETCH_BLOCKS = 128
PAGE_WORDS = 1024

# A tally counts the experts found, fetched, guessed and guessed right; then each block's microseconds of copying.
WAITED = 4
TALLY_SIZE = WAITED + FETCH_BLOCKS


class Directory(NamedTuple):
    slots: Int32[Array, "rows experts"]  # −1 for an absent expert
    owners: Int32[Array, " slots"]
    uses: Float32[Array, "horizons rows experts"]  # decayed counts, of absent experts too; the first decides who stays

    @classmethod
    def of(
        cls, owners: Int32[np.ndarray, " slots"], uses: Float32[Array | np.ndarray, "horizons rows experts"]
    ) -> "Directory":
        """On the host."""
        slots, held = np.full(uses.shape[1:], -1, np.int32), np.flatnonzero(owners >= 0)
        slots.flat[owners[held]] = held
        return cls(slots, owners, uses)  # type: ignore[arg-type]

    def emptied(self) -> "Directory":
        return Directory(jnp.full_like(self.slots, -1), jnp.full_like(self.owners, EMPTY), self.uses)


class Guess(NamedTuple):
    """At a layer's choices. XLA would fuse the masking of its padding with theirs, and it would then wait for them."""

    experts: Int32[Array, "tokens active"]  # each token's likeliest first
    valid: Bool[Array, " tokens"]
    most: Int32[Array, ""]  # that are worth fetching


class Landed(NamedTuple):
    """Records that were fetched on a guess."""

    keys: Int32[Array, " guesses"]  # all different, or −1 where there is none
    words: Int32[Array, "guesses record"]


class Split(NamedTuple):
    """How a layer's misses are divided between the link and the host's CPU."""

    readers: Int32[Array, " experts"]  # as on the board. The CPU is never given a record that `NOBODY` can read
    terms: Float32[Array, "2"]  # the link's share; and the lead in uses for which an expert is cached regardless


def slot_bits(slots: int) -> int:
    """Slots give way in order of *rank*: the upper bits of the owner's use count, then these bits for the slot."""
    return slots.bit_length()


def stride_words(record_words: int) -> int:
    """From one record to the next in the host's memory: whole pages, so that a disk can write to them directly."""
    return -(-record_words // PAGE_WORDS) * PAGE_WORDS
