"""Which expert is in which slot of a fixed number."""

from collections import OrderedDict
from collections.abc import Iterable

Key = tuple[int, int]  # layer, expert


class Slots:
    """The least recently used expert gives way. A slot counts as holding an expert only after `commit`."""

    def __init__(self, count: int) -> None:
        self.count = count
        self.clear()

    def clear(self) -> None:
        self._held: OrderedDict[Key, int] = OrderedDict()
        self._free = list(reversed(range(self.count)))

    def find(self, keys: Iterable[Key]) -> dict[Key, int]:
        """The slots of those that are held. They become the last to give way."""
        found = {key: self._held[key] for key in keys if key in self._held}
        for key in found:
            self._held.move_to_end(key)
        return found

    def claim(self) -> int:
        """An empty slot, to be handed to `commit` or `release`."""
        return self._free.pop() if self._free else self._held.popitem(last=False)[1]

    def commit(self, key: Key, slot: int) -> None:
        self._held[key] = slot

    def release(self, slot: int) -> None:
        self._free.append(slot)
