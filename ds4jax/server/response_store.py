"""The latest responses, in memory, for `previous_response_id` and for references to their items."""

import json
import threading

from ds4jax.server.errors import Json

MAX_BYTES, OVERHEAD_BYTES = 128 << 20, 512  # in all, and for each


class ResponseStore:
    """Each is kept as JSON: the items that led to it, and its own. Those used longest ago go first."""

    def __init__(self, max_bytes: int = MAX_BYTES) -> None:
        self._entries: dict[str, tuple[str, str]] = {}
        self._max_bytes, self._used_bytes, self._lock = max_bytes, 0, threading.Lock()

    def put(self, key: str, earlier: str, output: list[Json]) -> bool:
        """`earlier` is in ASCII. Returns whether it fits."""
        entry = earlier, json.dumps(output)
        if _size_bytes(entry) > self._max_bytes // 2:
            return False
        with self._lock:
            self._entries[key], self._used_bytes = entry, self._used_bytes + _size_bytes(entry)
            while self._used_bytes > self._max_bytes:
                self._used_bytes -= _size_bytes(self._entries.pop(next(iter(self._entries))))
        return True

    def items(self, key: str, *, earlier: bool) -> list[Json] | None:
        with self._lock:
            if (entry := self._entries.pop(key, None)) is None:
                return None
            self._entries[key] = entry
        return [item for text in entry[not earlier :] for item in json.loads(text)]


def _size_bytes(entry: tuple[str, str]) -> int:
    return sum(map(len, entry)) + OVERHEAD_BYTES
