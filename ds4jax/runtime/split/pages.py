"""A split state in parts, whose bytes are those that one device would give."""

import collections
from collections.abc import Buffer, Sequence
from typing import Any

import numpy as np

from ds4jax.memory.machine import is_local
from ds4jax.memory.pages import Caches, Pages
from ds4jax.memory.plan import StagePlan
from ds4jax.runtime.split.peers import Peers


def _widths(pages: Pages) -> dict[Any, int]:
    """The leaves in each stack, by a key that is the same on every stage with leaves in it."""
    stacks = [*((True, group.like) for group in pages.kv), *((False, group.like) for group in pages.recurrent)]
    return {(is_kv, like.shape[0], like.shape[2:], like.dtype): like.shape[1] for is_kv, like in stacks}


class SplitPages(Pages):
    """Leaves are stacked in the order of their layers, so a row of the whole is the stages' rows, end to end."""

    def __init__(self, shapes: Caches, stages: Sequence[StagePlan], peers: Peers, kind: type[Pages]) -> None:
        """Each stage's share is moved by a `kind` of its own."""
        super().__init__(shapes, peers.home)
        spans = [slice(stage.layers.start, stage.layers.stop) for stage in stages]
        self._peers, self._each = peers, [kind(shapes[span], s.device) for span, s in zip(spans, stages, strict=True)]
        self._local = {index: span for index, span in enumerate(spans) if is_local(stages[index].device)}

    def copy(self, caches: Caches, source: int, slot: int, part: int, length: int) -> Caches:
        caches = list(caches)
        for index, span in self._local.items():
            caches[span] = self._each[index].copy(caches[span], source, slot, part, length)
        return caches

    def read(self, caches: Caches, slot: int, part: int, length: int) -> bytes | None:
        own = [self._each[index].read(caches[span], slot, part, length) for index, span in self._local.items()]
        if None in (shares := [share for process in self._peers.gather(own) for share in process]):
            return None
        columns = collections.defaultdict(list)
        for pages, data in zip(self._each, shares, strict=True):
            for key, stack in zip(_widths(pages), pages.unpacked(part, length, data), strict=False):
                columns[key].append(stack)
        return self.packed(part, length, [np.hstack(columns[key]) for key in _widths(self) if key in columns])

    def write(self, caches: Caches, slot: int, part: int, length: int, data: Buffer | None) -> Caches:
        left, caches = dict(zip(_widths(self), self.unpacked(part, length, data), strict=False)), list(caches)
        for index, pages in enumerate(self._each):
            cuts = {key: np.hsplit(left[key], [width]) for key, width in _widths(pages).items() if key in left}
            left |= {key: rest for key, (_, rest) in cuts.items()}
            if span := self._local.get(index):
                caches[span] = pages.scatter(caches[span], slot, part, [own for own, _ in cuts.values()])
        return caches
