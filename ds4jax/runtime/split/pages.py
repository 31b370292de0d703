"""A split state in parts, whose bytes are those that one device would give."""

import collections
import io
from collections.abc import Buffer, Callable, Sequence
from typing import Any

import numpy as np

from ds4jax.memory.machine import is_local
from ds4jax.memory.pages import Caches, Pages
from ds4jax.memory.plan import StagePlan
from ds4jax.runtime.split.peers import Peers


def _stacks(pages: Pages, part: int, length: int) -> dict[Any, tuple[int, int]]:
    """The rows of each stack, and the bytes in a row. A stack's key is the same on every stage with leaves in it."""
    return {
        (index < len(pages.kv), like.shape[0], like.shape[2:], like.dtype): (
            rows,
            like.size // like.shape[0] * like.dtype.itemsize,
        )
        for index, (like, rows) in enumerate(pages.shapes(part, length))
    }


def _next_stack(data: io.BytesIO, rows: int, row_bytes: int) -> np.ndarray:
    return np.frombuffer(data.read(rows * row_bytes), np.uint8).reshape(rows, row_bytes)


class SplitPages(Pages):
    """Leaves are stacked in the order of their layers, so a row of the whole is the stages' rows, end to end."""

    def __init__(self, shapes: Caches, stages: Sequence[StagePlan], peers: Peers, kind: type[Pages]) -> None:
        """Each stage's share is moved by a `kind` of its own."""
        super().__init__(shapes, peers.home)
        spans = [slice(stage.layers.start, stage.layers.stop) for stage in stages]
        self._peers, self._each = peers, [kind(shapes[span], s.device) for span, s in zip(spans, stages, strict=True)]
        self._local = {index: span for index, span in enumerate(spans) if is_local(stages[index].device)}

    def _change(self, caches: Caches, change: Callable[[int, Caches], Caches]) -> Caches:
        changed = list(caches)
        for index, span in self._local.items():
            changed[span] = change(index, caches[span])
        return changed

    def copy(self, caches: Caches, source: int, slot: int, part: int, length: int) -> Caches:
        return self._change(caches, lambda index, own: self._each[index].copy(own, source, slot, part, length))

    def read(self, caches: Caches, slot: int, part: int, length: int) -> bytes | None:
        own = [self._each[index].read(caches[span], slot, part, length) for index, span in self._local.items()]
        if None in (shares := [share for process in self._peers.gather(own) for share in process]):
            return None
        data, columns = io.BytesIO(b"".join(shares)), collections.defaultdict(list)
        for pages in self._each:
            for key, shape in _stacks(pages, part, length).items():
                columns[key].append(_next_stack(data, *shape))
        return b"".join(np.hstack(columns[key]).tobytes() for key in _stacks(self, part, length))

    def write(self, caches: Caches, slot: int, part: int, length: int, data: Buffer | None) -> Caches:
        shares = [None] * len(self._each) if data is None else self._shares(io.BytesIO(data), part, length)
        return self._change(caches, lambda index, own: self._each[index].write(own, slot, part, length, shares[index]))

    def _shares(self, data: io.BytesIO, part: int, length: int) -> list[bytes]:
        left, shares = {key: _next_stack(data, *shape) for key, shape in _stacks(self, part, length).items()}, []
        for pages in self._each:
            own = []
            for key, (_, row_bytes) in _stacks(pages, part, length).items():
                columns, left[key] = np.hsplit(left[key], [row_bytes])
                own.append(columns.tobytes())
            shares.append(b"".join(own))
        return shares
