"""A split state in parts, whose bytes are those that one device would give."""

import collections
import functools
import io
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ds4jax.memory.pages import Pages
from ds4jax.memory.plan import Card
from ds4jax.models.base import LayerCache
from ds4jax.runtime.split.peers import Peers, is_local
from ds4jax.runtime.split.pipeline import cut_state, join_states
from ds4jax.runtime.steps import State


def _stacks(pages: Pages, part: int, length: int) -> dict[Any, tuple[int, int]]:
    """The rows of each stack, and the bytes in a row. A stack's key is the same on every card that has leaves in it."""
    return {
        (index < len(pages._log), like.shape[0], like.shape[2:], like.dtype): (
            rows,
            like.size // like.shape[0] * like.dtype.itemsize,
        )
        for index, (like, rows) in enumerate(pages._shapes(part, length))
    }


def _next_stack(data: io.BytesIO, rows: int, row_bytes: int) -> np.ndarray:
    return np.frombuffer(data.read(rows * row_bytes), np.uint8).reshape(rows, row_bytes)


class SplitPages(Pages):
    """Leaves are stacked in the order of their layers, so a row of the whole is the cards' rows, end to end."""

    def __init__(
        self, shapes_for: Callable[[int], Sequence[LayerCache]], cards: Sequence[Card], peers: Peers, kind: type[Pages]
    ) -> None:
        """Each card's share is moved by a `kind` of its own."""

        def own_shapes(layers: range, context: int) -> Sequence[LayerCache]:
            return shapes_for(context)[layers.start : layers.stop]

        super().__init__(shapes_for, peers.home)
        self._cards, self._peers = cards, peers
        self._each = [kind(functools.partial(own_shapes, card.layers), card.device) for card in cards]
        self._local = {index: card for index, card in enumerate(cards) if is_local(card.device)}

    def _change(self, state: State, change: Callable[[int, State], State]) -> State:
        parts = {index: cut_state(state, card) for index, card in self._local.items()}
        return join_states(state, self._cards, {index: change(index, part) for index, part in parts.items()})

    def copy(self, source: State, source_row: int, state: State, row: int, part: int, length: int) -> State:
        def copy(index: int, own: State) -> State:
            return self._each[index].copy(cut_state(source, self._cards[index]), source_row, own, row, part, length)

        return self._change(state, copy)

    def read(self, state: State, row: int, part: int, length: int) -> bytes:
        own = [self._each[i].read(cut_state(state, card), row, part, length) for i, card in self._local.items()]
        data, columns = io.BytesIO(b"".join(self._peers.gather_bytes(b"".join(own)))), collections.defaultdict(list)
        for pages in self._each:
            for key, shape in _stacks(pages, part, length).items():
                columns[key].append(_next_stack(data, *shape))
        return b"".join(np.hstack(columns[key]).tobytes() for key in _stacks(self, part, length))

    def write(self, state: State, row: int, part: int, length: int, data: bytes | bytearray | None) -> State:
        shares = [None] * len(self._each) if data is None else self._shares(io.BytesIO(data), part, length)
        return self._change(state, lambda index, own: self._each[index].write(own, row, part, length, shares[index]))

    def _shares(self, data: io.BytesIO, part: int, length: int) -> list[bytes]:
        left, shares = {key: _next_stack(data, *shape) for key, shape in _stacks(self, part, length).items()}, []
        for pages in self._each:
            own = []
            for key, (_, row_bytes) in _stacks(pages, part, length).items():
                columns, left[key] = np.hsplit(left[key], [row_bytes])
                own.append(columns.tobytes())
            shares.append(b"".join(own))
        return shares
