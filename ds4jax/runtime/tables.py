"""A matrix that stays on disk, of which a step reads a few rows."""

import contextlib
import functools
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.buffer_callback import buffer_callback
from jaxtyping import Array, Float32, Int32

from converters.stored import StoredTensor
from ds4jax.experts.link import Link
from ds4jax.models.base import Keys, RowsOf, TableLine
from ds4jax.runtime.mailbox import BOX_ROWS, new_box
from pallas_kernels import Backend, mailbox
from pallas_kernels.cpu import moves
from pallas_kernels.mailbox import layout
from pallas_kernels.quant import decode

MAILBOX_WORDS = 8192  # a token with more rows takes a callback

_reader = ThreadPoolExecutor(1, "ds4jax-table")


class DiskTable:
    """An exception in a callback would cost the step its donated buffers. So it is kept for `take_error`, and the rows
    are NaN: whoever does not ask gets no logits that look right.
    """

    _asks: tuple[RowsOf, int, np.ndarray]  # as the loop was traced: see `_by_mailbox`

    def __init__(self, tensor: StoredTensor, link: Link, number: int, backend: Backend) -> None:
        self._tensor, self._link, self._number, self._backend = tensor, link, number, backend
        self._error: BaseException | None = None
        self._expected: tuple[Keys, RowsOf, int] | None = None
        self._ahead: tuple[Keys, Future[Int32[np.ndarray, "keys count words"]]] | None = None
        self._taken = 0  # of those

    def prefetch(self, keys: Keys, rows_of: RowsOf, after: int) -> None:
        if after:
            self._expected = keys, rows_of, after
        elif not self._ahead:
            self._read_ahead(keys, rows_of)

    def _read_ahead(self, keys: Keys, rows_of: RowsOf) -> None:
        self._ahead, self._taken = (keys, _reader.submit(self._read, keys, rows_of)), 0

    def _read(self, keys: Keys, rows_of: RowsOf) -> Int32[np.ndarray, "keys count words"]:
        words = self._tensor.read_scattered((rows := rows_of(keys)).ravel())
        return words.reshape(*rows.shape, words.shape[1])

    def _find(self, keys: Keys, rows_of: RowsOf) -> Int32[np.ndarray, "keys count words"]:
        """Then starts on the expected rows, if they are next. They are kept while other sequences take their turns."""
        own = slice(self._taken, self._taken + len(keys))
        unsure = min(keys.shape) - 1  # the first keys reach back to tokens that a forecast may lack
        if (ahead := self._ahead) and len(keys) and np.array_equal(ahead[0][own][unsure:], keys[unsure:]):
            (known, read), self._taken = ahead, own.stop
            self._ahead = ahead if own.stop < len(known) else None
            words, wrong = read.result()[own], (known[own] != keys).any(1)
            if wrong.any():
                words[wrong] = self._read(keys[wrong], rows_of)
        else:
            words = self._read(keys, rows_of)
        expected, self._expected = self._expected, None  # read once: another thread may be setting it
        if expected and expected[2] > len(keys):
            self._expected = *expected[:2], expected[2] - len(keys)
        elif expected:
            self._read_ahead(*expected[:2])
        return words

    def _words(self, asked: Keys, rows_of: RowsOf) -> Int32[np.ndarray, "keys count words"]:
        """With zeros for padding."""
        words = found = self._find(asked[real := asked[:, 0] >= 0], rows_of)
        if len(found) < len(asked):
            words = np.zeros((len(asked), *found.shape[1:]), np.int32)
            words[real] = found
        return words

    def _by_callback(self, keys: Int32[Array, "keys key"], rows_of: RowsOf, like: Any) -> tuple[Array, Array]:
        def serve(context: Any, outputs: tuple[Any, Any], request: Any) -> None:
            try:
                self._link.reply(outputs[0], self._words(self._link.download(request, context), rows_of), context)
            except BaseException as error:
                self._error = error
            self._link.reply(outputs[1], np.array([self._error is None], np.int32), context)

        call = buffer_callback(serve, (like, jax.ShapeDtypeStruct((1,), jnp.int32)), vmap_method="sequential")
        words, read = call(keys)
        return words, read[0] > 0

    def _by_mailbox(
        self, keys: Int32[Array, "keys key"], rows_of: RowsOf, like: Any, line: TableLine, after: Array
    ) -> tuple[Array, Array]:
        """A report is the number of keys, and the keys. Each is answered by a row, whose last word tells of success."""
        _, count, size = like.shape
        width, (memory, backend) = layout.row_words(count * size + 1), self.mailbox
        self._asks = rows_of, keys.shape[1], memory[: BOX_ROWS * width].reshape(-1, width)
        address = line.addresses[self._number]
        manner: Any = {"width": width, "backend": backend}
        step = mailbox.post(address, line.step, jnp.append(len(keys), keys), **manner) - 1

        def receive(earlier: Array) -> tuple[Array, Array]:
            return mailbox.receive(address, step, step >= 0, earlier, count=len(keys), **manner)[:2]

        # A kernel soon gives up, and the disk may take longer. Each try reads the last, or XLA would make only one.
        rows, _ = lax.while_loop(lambda got: ~got[1] & (step >= 0), lambda got: receive(got[0]), receive(after))
        return jnp.where(step >= 0, rows[:, : count * size], 0), (rows[0, -1] > 0) | (step < 0)

    def look_up(
        self, keys: Int32[Array, "*tokens key"], rows_of: RowsOf, *, count: int,
        line: TableLine | None = None, after: Array | None = None,
    ) -> Float32[Array, "*tokens count width"]:  # fmt: skip
        format, width, flat = self._tensor.format, self._tensor.shape[1], keys.reshape(-1, keys.shape[-1])
        like = jax.ShapeDtypeStruct((len(flat), count, format.row_words(width)), jnp.int32)
        if line and count * like.shape[2] < MAILBOX_WORDS:
            words, read = self._by_mailbox(flat, rows_of, like, line, flat if after is None else after)
        else:
            words, read = self._by_callback(flat, rows_of, like)
        rows = decode(words.reshape(-1, like.shape[-1]), format, width).astype(jnp.float32)
        return jnp.where(read, rows, jnp.nan).reshape(*keys.shape[:-1], count, width)

    @functools.cached_property
    def mailbox(self) -> tuple[Int32[np.ndarray, " words"], Backend]:
        memory, backend = new_box(MAILBOX_WORDS, self._link, self._backend)
        return memory.ravel(), backend

    def answer(self) -> None:
        """The request in its mailbox, if there is one."""
        flags = self.mailbox[0]
        if (step := int(flags[layout.READY])) != flags[layout.POSTED]:
            rows_of, key_size, box = self._asks
            report = box[layout.FIRST_REPORT + step % layout.RING]
            asked = report[1:][: report[0] * key_size].reshape(-1, key_size)
            rows = box[layout.FIRST_MASK :][: len(asked)]
            try:
                words = self._words(asked, rows_of).reshape(len(rows), -1)
                rows[:, : words.shape[1]] = words
            except BaseException as error:
                self._error = error
            rows[:, -1] = self._error is None
            flags[layout.READY] = step + 1

    def take_error(self) -> BaseException | None:
        """What went wrong in the steps that have finished."""
        error, self._error = self._error, None
        return error


@contextlib.contextmanager
def answering(tables: Sequence[DiskTable], *, spins: bool) -> Iterator[None]:
    """Around one run of a decode loop that has these tables' line."""
    stop, flags = np.zeros(2, np.int32), [table.mailbox[0] for table in tables]
    pairs = [(own[layout.POSTED :], own[layout.READY :]) for own in flags] + [(stop, stop[1:])]
    signs = np.array([[word.ctypes.data for word in pair] for pair in pairs])

    def serve() -> None:
        while not stop[0]:
            moves.await_difference(signs) if spins else time.sleep(moves.NAP_SECONDS)
            for table in tables:
                table.answer()

    for own in flags:
        own[[layout.POSTED, layout.READY]] = 0
    (thread := threading.Thread(target=serve, name="ds4jax-table", daemon=True)).start()
    try:
        yield
    finally:
        stop[0] = 1
        thread.join()
