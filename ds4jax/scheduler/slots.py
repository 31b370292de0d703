"""Where the answers' states are on the device."""

import functools
from collections.abc import Callable, Sequence

from ds4jax.memory.pages import Pages
from ds4jax.runtime.steps import State
from ds4jax.scheduler.block_hashes import BlockHashes, Name
from ds4jax.scheduler.prefix_cache import PrefixCache
from ds4jax.scheduler.sequence import Answer


class Rows:
    """A state of some sequences. It knows what each row last held, so that no page is written to it twice."""

    def __init__(self, new_state: Callable[[int], State], count: int) -> None:
        self._new_state, self.count = new_state, count
        self.held: dict[int, tuple[BlockHashes, int]] = {}

    @functools.cached_property
    def state(self) -> State:
        return self._new_state(self.count)

    def reset(self) -> None:
        """After a step that consumed the state, and did not return."""
        self.held.clear()
        vars(self).pop("state", None)

    def prefix_of(self, row: int, hashes: BlockHashes) -> int:
        """The row's position, if the hashes goes on from there; or else 0."""
        held, length = self.held.get(row, (hashes, 0))
        return length if length < len(hashes.tokens) and held.tip(length) == hashes.tip(length) else 0

    def fill(self, row: int, hashes: BlockHashes, length: int, write: Callable[[int, Name], State | None]) -> bool:
        """`write` takes each part that the row lacks, and returns the new state; or None, if the part is lost."""
        held, held_length = self.held.pop(row, (hashes, 0))
        present = set(held.parts(held_length) if held_length else ())
        for part, name in enumerate(hashes.parts(length)):
            if name not in present:
                if (state := write(part, name)) is None:
                    return False
                self.state = state
        self.held[row] = hashes, length
        return True


class Places:
    """An answer is on the *bench*, a state of one sequence, to prefill, or to decode when it is the only one.

    Otherwise it is in its seat, which is a row of the batch.
    """

    def __init__(
        self, maker: Callable[[], Callable[[int], State]], seats: int, pages: Pages, cache: PrefixCache
    ) -> None:
        self.bench, self.batch = Rows(maker(), 1), Rows(maker(), seats)
        self._pages, self._cache = pages, cache
        self._benched: Answer | None = None

    def reset(self) -> None:
        self._benched = None
        self.bench.reset()
        self.batch.reset()

    def of(self, answer: Answer) -> tuple[Rows, int]:
        return (self.bench, 0) if answer is self._benched else (self.batch, answer.seat)

    def note(self, answer: Answer) -> None:
        """After its state has moved on."""
        rows, row = self.of(answer)
        rows.held[row] = answer.hashes, answer.position or 0

    def leave(self, answer: Answer) -> None:
        if answer is self._benched:
            self._benched = None

    def distrust(self, answer: Answer) -> None:
        """Nothing that its state was built from is used again, but for snapshots that have given it a good token."""
        if not answer.fresh:
            self._cache.discard(answer.hashes)
        self.leave(answer)
        self.bench.held.clear()
        self.batch.held.clear()
        answer.position, answer.saved = None, 0

    def reach(self, answer: Answer) -> int:
        """The furthest position that it can have with no prefill."""
        return max(answer.position or 0, self.bench.prefix_of(0, answer.hashes), self._cache.longest(answer.hashes))

    def _move(self, answer: Answer, source: Rows, source_row: int, target: Rows, row: int) -> None:
        def copy(part: int, _: Name) -> State:
            return self._pages.copy(source.state, source_row, target.state, row, part, length)

        target.fill(row, answer.hashes, length := answer.position or 0, copy)

    def clear_bench(self) -> None:
        if answer := self._benched:
            self._move(answer, self.bench, 0, self.batch, answer.seat)
            self._benched = None

    def _load(self, hashes: BlockHashes, length: int) -> bool:
        def write(part: int, name: Name) -> State | None:
            data = self._cache.get(name, part, length) if length else None
            return None if length and data is None else self._pages.write(self.bench.state, 0, part, length, data)

        return self.bench.fill(0, hashes, length, write)

    def bring(self, answer: Answer) -> None:
        """To the bench, and to its `reach`."""
        if answer is not self._benched:
            self.clear_bench()
        in_place = answer is self._benched
        while (length := self.reach(answer)) != answer.position:
            if (length and length == self.bench.prefix_of(0, answer.hashes)) or self._load(answer.hashes, length):
                answer.cached += 0 if answer.fresh else length - (answer.position or 0)
                answer.position, answer.saved, in_place = length, length, True
                break
            if in_place:  # a part was lost after others had overwritten its state
                answer.position, answer.saved, in_place = None, 0, False
                answer.cached *= bool(answer.fresh)
        if not in_place:
            self._move(answer, self.batch, answer.seat, self.bench, 0)
        self._benched = answer
        self.note(answer)

    def snapshot(self, answer: Answer, awaited: Sequence[Answer]) -> None:
        (rows, row), length = self.of(answer), answer.position or 0
        self._cache.put(
            answer.hashes,
            length,
            lambda part: self._pages.read(rows.state, row, part, length),
            shared=next(iter(answer.job.boundaries), 0),
            awaited=[other.hashes for other in awaited if other is not answer],
        )
        answer.saved = length
