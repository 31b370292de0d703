"""A session in a file. Its records are a header, the tokens, any images, and the parts of the state.

The state is only a short cut. An engine that might compute it or lay it out otherwise starts from the tokens.
"""

import hashlib
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from converters import Ds4jaxError
from converters.files import File, parse_json
from ds4jax.console import Wait
from ds4jax.memory.pages import PAGE_TOKENS, Pages
from ds4jax.memory.records import VERSION, WITH_IMAGES, Records, write_records
from ds4jax.messages import Image, ImageRules

MAX_HEADER_BYTES = 1 << 16


def _read_images(records: Records, path: Path, length: int, rules: ImageRules | None) -> list[Image]:
    """A record of each one's start, rows, columns and bytes; and then each one's file."""
    if records.version < WITH_IMAGES:
        return []
    if not rules:
        raise Ds4jaxError(f"{path}: the session has images, so load the model with vision or mmproj")
    table, images = records.next(16 * length, exact=False), list[Image]()
    for start, rows, columns, size_bytes in np.frombuffer(table, "<u4", len(table) // 16 * 4).reshape(-1, 4).tolist():
        if not (images[-1].end if images else 0) <= start < start + rows * columns <= length:
            raise records.damaged("an image lies outside its tokens")
        if rows * columns * rules.token_pixels**2 > rules.max_pixels:
            raise Ds4jaxError(f"{path}: the session needs an image_max_tokens of at least {rows * columns}")
        data = bytes(records.next(size_bytes))
        images.append(Image(hashlib.sha256(data).digest(), rows, columns, data, start))
    return images


class Saving(NamedTuple):
    pages: Pages
    model: str  # a sample of the weights: with another, a session is refused
    stamp: str  # of all that the state depends on

    def save(self, path: Path, tokens: list[int], images: list[Image], read: Callable[[int], bytes | None]) -> None:
        """`read` gives a part of the state by its number."""

        def records() -> Iterator[bytes]:
            header = {"model": self.model, "stamp": self.stamp, "layout": str(self.pages), "tokens": len(tokens)}
            yield json.dumps(header).encode()
            yield np.array(tokens, "<i4").tobytes()
            if images:
                yield np.array([(x.start, x.rows, x.columns, len(x.data)) for x in images], "<u4").tobytes()
                yield from (image.data for image in images)
            for data in map(read, wait.each(range(len(tokens) // PAGE_TOKENS + 1))):
                if data is None:
                    raise Ds4jaxError(f"{path}: not written, since the session's state is not finite")
                yield data

        try:
            with Wait("saving") as wait:
                write_records(path, records(), WITH_IMAGES if images else VERSION)
        except OSError as error:
            raise Ds4jaxError(f"{path}: the session cannot be saved: {error.strerror}") from error

    def load(
        self,
        path: Path,
        write: Callable[[int, int, bytearray], object],
        *,
        context: int,
        vocab: int,
        rules: ImageRules | None,
    ) -> tuple[list[int], list[Image], int]:
        """Returns the tokens, the images, and the length of the state whose parts `write` was given."""
        with File(path) as file, Wait("restoring") as wait:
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
            images = _read_images(records, path, length, rules)
            if (header.get("stamp"), header.get("layout")) != (self.stamp, str(self.pages)):
                return tokens.tolist(), images, 0
            for part in wait.each(range(length // PAGE_TOKENS + 1)):
                write(part, length, records.next(self.pages.size_bytes(part, length)))
            return tokens.tolist(), images, length
