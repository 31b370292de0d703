"""The socket between front and worker. Each message is a line of JSON: an array of a name and its arguments.

To the worker:
    load options            the first message
    submit id job           an id comes again when its job is resumed
    cancel id
    leeway id mask tokens until
    look                    somebody is watching the status
    close

To the front:
    ready facts             or `failed`
    failed text             a one-line error in loading or closing
    fatal text              the device cannot be used any more
    status fields computing `computing`: use of the CPU is now a sign of progress
    experts rows            a digit for each expert's tier
    chunk id position length size
    progress id done cached
    drawn id token logprob top
    ended id reason timings error
    ask id                  for leeway after the tokens drawn so far
"""

import contextlib
import json
import queue
import socket
import threading
from collections.abc import Callable
from typing import Any

type Message = list[Any]


class Channel:
    """With a thread for each direction, so that neither side ever waits for the other."""

    def __init__(self, connection: socket.socket, receive: Callable[[Message | None], None]) -> None:
        """`receive` is given None when the other side has gone."""
        self._connection, self._receive = connection, receive
        self._outbox: queue.SimpleQueue[tuple[Any, ...]] = queue.SimpleQueue()
        self._writer = threading.Thread(target=self._write, name="ds4jax-send", daemon=True)
        self._writer.start()
        threading.Thread(
            target=self._read, args=[connection.makefile("rb")], name="ds4jax-receive", daemon=True
        ).start()

    def send(self, *message: Any) -> None:
        """It is encoded later, so nothing in it may change."""
        self._outbox.put(message)

    def flush(self) -> None:
        """Nothing can be sent after this."""
        self._outbox.put(())
        self._writer.join()

    def close(self) -> None:
        """Drops what is unsent."""
        with contextlib.suppress(OSError):
            self._connection.shutdown(socket.SHUT_RDWR)
        self.flush()
        self._connection.close()

    def _write(self) -> None:
        with contextlib.suppress(OSError):  # the reader will see it too
            while True:
                batch = [self._outbox.get(), *(self._outbox.get() for _ in range(self._outbox.qsize()))]
                self._connection.sendall("".join(f"{json.dumps(message)}\n" for message in batch if message).encode())
                if () in batch:
                    return

    def _read(self, lines: Any) -> None:
        with contextlib.suppress(OSError, ValueError), lines:  # a kill can cut the last line short
            for line in lines:
                self._receive(json.loads(line))
        self._receive(None)
