"""Where a tier's bytes lie."""

import contextlib
import fcntl
import os
import re
import warnings
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from converters import Ds4jaxError
from converters.files import PARTIAL_SUFFIX, File
from ds4jax.memory.records import Records, write_records
from ds4jax.scheduler.block_hashes import PAGE, TAIL, Name

MAX_UNWRITTEN_BYTES = 512 << 20
FILE_NAME = re.compile(rf"([0-9a-f]{{32}})-([0-9a-f]{{32}})-([1-9][0-9]{{0,8}})\.({TAIL}|{PAGE})")


class Store:
    """This one keeps them in RAM."""

    overhead_bytes = 1024  # for each part

    def __init__(self) -> None:
        self._parts: dict[Name, bytes] = {}

    def found(self) -> list[tuple[Name, int]]:
        """What was there at the start, with its size, the least recently used first."""
        return []

    def put(self, name: Name, data: bytes) -> None:
        self._parts[name] = data

    def get(self, name: Name, size_bytes: int) -> bytes | bytearray:
        """Raises `Ds4jaxError` if the part is gone or damaged."""
        return self._parts[name]

    def touch(self, name: Name) -> None:
        """Notes a use, for `found`."""

    def remove(self, name: Name) -> None:
        del self._parts[name]

    def close(self) -> None:
        self._parts.clear()


class Folder(Store):
    """A file for each part. One thread makes every change, in order, so that steps seldom wait for the disk."""

    overhead_bytes = 4096

    def __init__(self, path: Path) -> None:
        try:
            path.mkdir(0o700, parents=True, exist_ok=True)
            self._lock = os.open(path / ".lock", os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
        except OSError as error:
            raise Ds4jaxError(f"{path}: the prefix cache cannot be kept here: {error.strerror}") from error
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            os.close(self._lock)
            cause = "another process is using it" if isinstance(error, BlockingIOError) else error.strerror
            raise Ds4jaxError(f"{path}: the prefix cache cannot be kept here: {cause}") from error
        self._path, self._writer = path, ThreadPoolExecutor(1, "ds4jax-cache")
        self._unwritten: dict[Name, tuple[Future[None], int]] = {}
        self._warned = False

    def _file(self, name: Name) -> Path:
        return self._path / f"{name.key}-{name.parent}-{name.length}.{name.kind}"

    def found(self) -> list[tuple[Name, int]]:
        """Other files are left alone."""
        parts = []
        for file in self._path.iterdir():
            with contextlib.suppress(OSError):
                if match := FILE_NAME.fullmatch(file.name):
                    status, name = file.stat(), Name(match[1], match[2], int(match[3]), match[4])
                    parts.append((status.st_mtime_ns, name, status.st_size))
                elif FILE_NAME.match(file.name, 1) and file.name.endswith(PARTIAL_SUFFIX):
                    file.unlink()
        return [(name, size_bytes) for _, name, size_bytes in sorted(parts)]

    def _write(self, name: Name, data: bytes) -> None:
        try:
            write_records(self._file(name), [name.key.encode(), data])
        except OSError as error:
            if not self._warned:
                self._warned = True
                warnings.warn(f"{self._path}: the prefix cache cannot be written: {error.strerror}", stacklevel=1)

    def put(self, name: Name, data: bytes) -> None:
        self._unwritten = {other: write for other, write in self._unwritten.items() if not write[0].done()}
        while sum(size for _, size in self._unwritten.values()) > MAX_UNWRITTEN_BYTES:
            self._unwritten.pop(next(iter(self._unwritten)))[0].result()
        self._unwritten[name] = self._writer.submit(self._write, name, data), len(data)

    def get(self, name: Name, size_bytes: int) -> bytearray:
        if name in self._unwritten:
            self._unwritten[name][0].result()
        with File(self._file(name)) as file:
            if (records := Records(file)).next(len(name.key)) != name.key.encode():
                raise records.damaged("it belongs under another name")
            return records.next(size_bytes)

    def touch(self, name: Name) -> None:
        self._writer.submit(os.utime, self._file(name))

    def remove(self, name: Name) -> None:
        self._writer.submit(self._file(name).unlink)

    def close(self) -> None:
        self._writer.shutdown()
        os.close(self._lock)
