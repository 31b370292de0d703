"""The messages between front and worker, and the socket that carries them."""

import contextlib
import json
import os
import queue
import socket
import threading
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

import msgspec

from converters import Vocabulary
from ds4jax.messages import CacheOptions, ImageRules, Message, Report, Request, Status


class Load(Message, frozen=True):
    """The first to the worker."""

    model: str
    options: dict[str, Any]  # of `LoadOptions`
    drafts: dict[str, Any] = {}  # of `DraftOptions`
    cluster: dict[str, Any] = {}  # of `ClusterOptions`
    cache: CacheOptions = CacheOptions()


class Submit(Message, frozen=True):
    requests: dict[int, Request]  # a number comes again when its request is resumed


class Withdraw(Message, frozen=True):
    number: int


class Look(Message, frozen=True):
    """Somebody is watching the status."""


class Close(Message, frozen=True):
    """From a worker, it says that the process which it followed has closed."""


class Planned(Message, frozen=True):
    """The first to the front, before the weights are loaded. The front never opens the model."""

    context: int
    slots: int
    vocab: int  # the rows of the model's head
    vocabulary: Vocabulary
    architecture: str
    images: ImageRules | None = None


class Ready(Message, frozen=True):
    weights: str  # `Identity.files`
    engine: str  # its description
    warm: bool = True  # or else it still compiles, and a request waits for the programs that it needs


class Failed(Message, frozen=True):
    """In loading or closing; or the device cannot be used any more."""

    error: str


class Shown(Message, frozen=True):
    status: Status
    computing: bool = False  # use of the CPU is now a sign of progress
    experts: list[bytes] | None = None  # each one's tier, if that has changed


class Reported(Message, frozen=True):
    number: int
    report: Report


type Letter = Load | Submit | Withdraw | Look | Close | Planned | Ready | Failed | Shown | Reported


class Channel:
    """With a thread for each direction, so that neither side ever waits for the other."""

    def __init__(self, connection: socket.socket, receive: Callable[[Letter | None], None]) -> None:
        """`receive` is given None when the other side has gone."""
        self._socket, self._receive = connection, receive
        self._outbox: queue.SimpleQueue[Letter | None] = queue.SimpleQueue()
        self.send: Callable[[Letter], None] = self._outbox.put
        writing, reading = ([Connection(os.dup(connection.fileno()))] for _ in range(2))
        self._writer = threading.Thread(target=self._write, name="ds4jax-send", args=writing, daemon=True)
        self._writer.start()
        threading.Thread(target=self._read, name="ds4jax-receive", args=reading, daemon=True).start()

    def flush(self) -> None:
        """Nothing can be sent after this."""
        self._outbox.put(None)
        self._writer.join()

    def close(self) -> None:
        """Drops what is unsent."""
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self.flush()
        self._socket.close()

    def _write(self, connection: Connection) -> None:
        batch: list[Letter | None] = []
        with contextlib.suppress(OSError), connection, contextlib.ExitStack() as on_failure:
            on_failure.callback(self._socket.shutdown, socket.SHUT_RDWR)  # so that both readers see it
            while None not in batch:
                batch = [self._outbox.get(), *(self._outbox.get() for _ in range(self._outbox.qsize()))]
                # msgspec's own encoders refuse a path that is not UTF-8.
                connection.send_bytes(json.dumps(msgspec.to_builtins([*filter(None, batch)])).encode())
            on_failure.pop_all()

    def _read(self, connection: Connection) -> None:
        try:
            with contextlib.suppress(OSError, EOFError), connection:
                while True:
                    for letter in msgspec.convert(json.loads(connection.recv_bytes()), list[Letter], str_keys=True):
                        self._receive(letter)
        finally:
            self._receive(None)
