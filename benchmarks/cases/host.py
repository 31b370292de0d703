"""Kernels that reach the host's memory. They are only lowered and compiled: these operands name none."""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from benchmarks.cases.deepseek import ACTIVE, EMBED, EXPERTS
from benchmarks.cases.operands import Case, Step, floats
from pallas_kernels.mailbox import post, receive
from pallas_kernels.mailbox.layout import MAX_MASKS, row_words
from pallas_kernels.matmul.matvec import MAX_TOKENS
from pallas_kernels.paging import (
    await_answers,
    collect_job,
    fetch,
    fetch_ahead,
    locate,
    pick_guesses,
    place,
    submit_job,
)
from pallas_kernels.paging.directory import TALLY_SIZE, Directory, Guess, Landed, Split
from pallas_kernels.rows import row_shapes
from pallas_kernels.sparse import stage_blocks, store_rows


def paging_cases(tokens: int) -> Iterator[Case]:
    layers, slots, words = 43, 1024, 7_077_888 // 4

    def ints(*shape: int) -> Array:
        return jnp.zeros(shape, jnp.int32)

    def placed() -> tuple[Any, ...]:
        return Directory(ints(layers, EXPERTS), ints(slots), floats(2, layers, EXPERTS)), ints(), ints(tokens, ACTIVE)

    def moves() -> Array:
        return ints(1 + ACTIVE, 2)

    def fetched() -> tuple[Any, ...]:
        return ints(slots, words), ints(TALLY_SIZE), moves(), moves(), Landed(ints(4), ints(4, words))

    def guessed() -> tuple[Any, ...]:
        return ints(layers, EXPERTS), ints(), Guess(ints(1, ACTIVE), ints(1) > 0, ints()), ints(2), ints(TALLY_SIZE)

    def submitted() -> tuple[Any, ...]:
        return floats(tokens, EMBED), ints(tokens, ACTIVE), ints(tokens, ACTIVE), ints(), ints(), ints(2)

    def collected() -> tuple[Any, ...]:
        return jnp.zeros((tokens, ACTIVE, EMBED), jnp.bfloat16), ints(tokens, ACTIVE), ints(2)

    yield Case("place", functools.partial(place, decays=(0.99, 0.999)), placed, 0, 0, in_place=3)
    if tokens <= MAX_TOKENS:
        split = functools.partial(place, decays=(0.99, 0.999))
        yield Case("place, split", split, lambda: (*placed(), Split(ints(EXPERTS), floats(2))), 0, 0, in_place=3)
        yield Case("job submit", functools.partial(submit_job, limit=10.0), submitted, 0, 0)
        yield Case("job collect", collect_job, collected, 0, 0, in_place=1)
    if tokens == 1:
        yield Case("fetch", fetch, fetched, 0, 0, in_place=2)
        ahead = functools.partial(fetch_ahead, record_words=words)
        yield Case("fetch ahead", ahead, lambda: (ints(4), ints(4, 2), ints(TALLY_SIZE)), 0, 0)
        logging = functools.partial(locate, keys=layers * EXPERTS, logs=True)
        yield Case("locate the rest", await_answers, lambda: (moves(), moves(), ints(2), ints(TALLY_SIZE)), 0, 0)
        picking = functools.partial(pick_guesses, size=4, hints=True)
        yield Case("pick guesses", picking, guessed, 0, 0, in_place=1)
        in_ram = functools.partial(locate, keys=layers * EXPERTS, in_ram=True)
        yield Case("locate, in RAM", in_ram, lambda: (moves(), ints(2), ints(TALLY_SIZE)), 0, 0)
        yield Case("locate", logging, lambda: (moves(), ints(2), ints(TALLY_SIZE)), 0, 0)


def mailbox_cases(tokens: int) -> Iterator[Case]:
    """For Qwen's vocabulary, and a report with 20 log-probabilities for each token."""
    ints, vocab = functools.partial(jnp.zeros, dtype=jnp.int32), 248_320
    width = row_words(vocab // 32)
    if tokens <= MAX_MASKS:
        yield Case(
            "mailbox post", functools.partial(post, width=width), lambda: (ints(2), ints(()), ints(48 * tokens)), 0, 0
        )
        receiving = functools.partial(receive, count=tokens, width=width)
        yield Case("mailbox receive", receiving, lambda: (ints(2), ints(()), True, floats(tokens, vocab)), 0, 0)


def record_cases(step: Step) -> Iterator[Case]:
    batch, tokens = step
    ints, entries = functools.partial(jnp.zeros, dtype=jnp.int32), min(513 * tokens, 65536)

    def pair(rows: int) -> Any:
        return jax.tree.map(jnp.zeros_like, (row_shapes(batch, rows, 2, 256, dtype="int8"),) * 2)

    def stored() -> tuple[Any, ...]:
        return ints((batch, 2)), pair(tokens), ints(batch), ints(batch), step.slots

    def staged() -> tuple[Any, ...]:
        return ints((batch, 2)), pair(32768), ints((batch, entries)), ints((batch, entries)), step.slots

    yield Case("store rows", functools.partial(store_rows, ratio=4), stored, 0, 0)
    yield Case("stage blocks", functools.partial(stage_blocks, ratio=4), staged, 0, 0, in_place=4)
