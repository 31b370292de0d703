"""A session in a file. Its records are a header, the tokens, and the parts of the state.

The state is only a short cut. An engine that might compute it or lay it out otherwise starts from the tokens.
"""

import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from converters import Ds4jaxError
from converters.files import File, parse_json
from ds4jax.memory.pages import PAGE_TOKENS, Pages
from ds4jax.memory.records import Records, write_records

MAX_HEADER_BYTES = 1 << 16


class Saving(NamedTuple):
    pages: Pages
    model: str  # a sample of the weights: with another, a session is refused
    stamp: str  # of all that the state depends on

    def save(self, path: Path, tokens: list[int], read: Callable[[int], bytes | None]) -> None:
        """`read` gives a part of the state by its number."""

        def records() -> Iterator[bytes]:
            header = {"model": self.model, "stamp": self.stamp, "layout": str(self.pages), "tokens": len(tokens)}
            yield json.dumps(header).encode()
            yield np.array(tokens, "<i4").tobytes()
            for data in map(read, range(len(tokens) // PAGE_TOKENS + 1)):
                if data is None:
                    raise Ds4jaxError(f"{path}: not written, since the session's state is not finite")
                yield data

        try:
            write_records(path, records())
        except OSError as error:
            raise Ds4jaxError(f"{path}: the session cannot be saved: {error.strerror}") from error

    def load(
        self, path: Path, write: Callable[[int, int, bytearray], object], *, context: int, vocab: int
    ) -> tuple[list[int], int]:
        """Returns the tokens, and for how many of them `write` was given each part of the state and its length."""
        with File(path) as file:
            header = parse_json((records := Records(file)).next(MAX_HEADER_BYTES, exact=False), path)
            if type(length := header.get("tokens")) is not int or length < 0:
                raise records.damaged("it has no count of tokens")
            if header.get("model") != self.model:
                raise Ds4jaxError(f"{path}: the session was saved with another model")
            if length > context:
                raise Ds4jaxError(f"{path}: its {length:,} tokens do not fit the context of {context:,}")
            tokens = np.frombuffer(records.next(4 * length), "<i4")
            if ((tokens < 0) | (tokens >= vocab)).any():
                raise records.damaged("a token is outside the vocabulary")
            if (header.get("stamp"), header.get("layout")) != (self.stamp, str(self.pages)):
                return tokens.tolist(), 0
            for part in range(length // PAGE_TOKENS + 1):
                write(part, length, records.next(self.pages.size_bytes(part, length)))
            return tokens.tolist(), length
