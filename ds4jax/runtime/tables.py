"""A matrix that stays on disk, of which a step reads a few rows."""

from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.buffer_callback import buffer_callback
from jaxtyping import Array, Float32, Int32

from converters.stored import StoredTensor
from ds4jax.experts.link import Link
from ds4jax.models.base import Keys, RowsOf
from pallas_kernels.quant import decode

_reader = ThreadPoolExecutor(1, "ds4jax-table")


class DiskTable:
    """An exception in a callback would cost the step its donated buffers. So it is kept for `take_error`, and the rows
    are NaN: whoever does not ask gets no logits that look right.
    """

    def __init__(self, tensor: StoredTensor, link: Link) -> None:
        self._tensor, self._link = tensor, link
        self._error: BaseException | None = None
        self._expected: tuple[Keys, RowsOf, int] | None = None
        self._ahead: tuple[Keys, Future[Int32[np.ndarray, "keys count words"]]] | None = None
        self._taken = 0  # of those

    def prefetch(self, keys: Keys, rows_of: RowsOf, after: int) -> None:
        self._expected = keys, rows_of, after

    def _read(self, keys: Keys, rows_of: RowsOf) -> Int32[np.ndarray, "keys count words"]:
        words = self._tensor.read_scattered((rows := rows_of(keys)).ravel())
        return words.reshape(*rows.shape, words.shape[1])

    def _find(self, keys: Keys, rows_of: RowsOf) -> Int32[np.ndarray, "keys count words"]:
        """Then starts on the expected rows, if they are next. They are kept while other sequences take their turns."""
        own = slice(self._taken, self._taken + len(keys))
        if self._ahead and len(keys) and np.array_equal(self._ahead[0][own], keys):
            (known, read), self._taken = self._ahead, own.stop
            self._ahead = self._ahead if own.stop < len(known) else None
            words = read.result()[own]
        else:
            words = self._read(keys, rows_of)
        expected, self._expected = self._expected, None  # read once: another thread may be setting it
        if expected and expected[2] > len(keys):
            self._expected = *expected[:2], expected[2] - len(keys)
        elif expected:
            self._ahead, self._taken = (expected[0], _reader.submit(self._read, *expected[:2])), 0
        return words

    def look_up(
        self, keys: Int32[Array, "*tokens key"], rows_of: RowsOf, *, count: int
    ) -> Float32[Array, "*tokens count width"]:
        format, width, flat = self._tensor.format, self._tensor.shape[1], keys.reshape(-1, keys.shape[-1])
        like = jax.ShapeDtypeStruct((len(flat), count, format.row_words(width)), jnp.int32)

        def serve(context: Any, outputs: tuple[Any, Any], request: Any) -> None:
            try:
                asked = self._link.download(request, context)
                real = asked[:, 0] >= 0
                words = found = self._find(asked[real], rows_of)
                if len(found) < len(asked):
                    words = np.zeros(like.shape, np.int32)
                    words[real] = found
                self._link.reply(outputs[0], words, context)
            except BaseException as error:
                self._error = error
            self._link.reply(outputs[1], np.array([self._error is None], np.int32), context)

        call = buffer_callback(serve, (like, jax.ShapeDtypeStruct((1,), jnp.int32)), vmap_method="sequential")
        words, read = call(flat)
        rows = decode(words.reshape(-1, like.shape[-1]), format, width).astype(jnp.float32)
        return jnp.where(read[0] > 0, rows, jnp.nan).reshape(*keys.shape[:-1], count, width)

    def take_error(self) -> BaseException | None:
        """What went wrong in the steps that have finished."""
        error, self._error = self._error, None
        return error
