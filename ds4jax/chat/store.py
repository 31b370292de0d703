"""Lists of tokens by key, in SQLite, within a size. Losing them costs only a prefill, so a fault is a warning."""

import os
import sqlite3
import time
import warnings
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from converters import Ds4jaxError

FILE_NAME, VERSION = "turns.sqlite", 1
MAX_BYTES = 64 * 2**20
SCHEMA = f"""
BEGIN IMMEDIATE;
CREATE TABLE IF NOT EXISTS turns (key BLOB PRIMARY KEY, used INTEGER, checksum INTEGER, tokens BLOB);
CREATE INDEX IF NOT EXISTS by_use ON turns (used);
PRAGMA user_version = {VERSION};
COMMIT;
"""
USED_BYTES = (
    "SELECT (page_count - freelist_count) * page_size FROM pragma_page_count, pragma_freelist_count, pragma_page_size"
)
PASSING = (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_LOCKED, sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR)


class TokenStore:
    """For one thread at a time. Without a folder it is in memory. The entries that were used longest ago go first."""

    def __init__(self, folder: Path | None, max_bytes: int = MAX_BYTES) -> None:
        self._path, self._max_bytes = None if folder is None else folder / FILE_NAME, max_bytes
        try:
            self._connect()
        except (OSError, sqlite3.Error) as error:
            raise Ds4jaxError(f"cannot write {self._path}: {getattr(error, 'strerror', None) or error}") from None
        with self._transaction():
            self._prepare()

    def get(self, keys: Sequence[bytes]) -> dict[bytes, list[int]]:
        found = {}
        with self._transaction():
            for key in keys:
                row = self._database.execute("SELECT checksum, tokens FROM turns WHERE key = ?", [key]).fetchone()
                if row is None:
                    continue
                if not isinstance(row[1], bytes) or row[0] != zlib.crc32(key + row[1]):
                    raise sqlite3.DatabaseError("an entry fails its checksum")
                found[key] = np.frombuffer(row[1], "<u4").tolist()
            self._database.executemany("UPDATE turns SET used = ? WHERE key = ?", [(time.time_ns(), k) for k in found])
        return found

    def put(self, key: bytes, tokens: Sequence[int]) -> None:
        """No tokens remove the entry."""
        data, execute = np.asarray(tokens, "<u4").tobytes(), self._database.execute
        with self._transaction():
            execute("DELETE FROM turns WHERE key = ?", [key])
            if 0 < len(data) <= self._max_bytes // 2:
                while execute(USED_BYTES).fetchone()[0] + len(data) > self._max_bytes:
                    if not execute("DELETE FROM turns WHERE used = (SELECT min(used) FROM turns)").rowcount:
                        break
                execute("INSERT INTO turns VALUES (?, ?, ?, ?)", [key, time.time_ns(), zlib.crc32(key + data), data])

    def close(self) -> None:
        self._database.close()

    def _connect(self) -> None:
        if self._path:
            self._path.parent.mkdir(0o700, parents=True, exist_ok=True)
            os.close(os.open(self._path, os.O_RDWR | os.O_CREAT, 0o600))
            self._path.chmod(0o600)  # SQLite gives its journal the same mode.
        self._database = sqlite3.connect(self._path or ":memory:", timeout=1, check_same_thread=False)

    def _prepare(self) -> None:
        # A power cut may then damage the file, which is replaced; but no request waits for the disk.
        self._database.execute("PRAGMA synchronous = OFF")
        if (version := self._database.execute("PRAGMA user_version").fetchone()[0]) not in (0, VERSION):
            raise sqlite3.DatabaseError(f"its version is {version}, not {VERSION}")
        self._database.executescript(SCHEMA)

    @contextmanager
    def _transaction(self) -> Iterator[None]:
        try:
            with self._database:
                yield
        except sqlite3.Error as error:
            if getattr(error, "sqlite_errorcode", 0) & 0xFF in PASSING:
                warnings.warn(f"cannot use {self._path} just now: {error}", stacklevel=1)
            else:
                warnings.warn(f"replacing {self._path}, which cannot be used: {error}", stacklevel=1)
                self._replace()

    def _replace(self) -> None:
        self._database.close()
        try:
            if self._path:
                self._path.unlink(missing_ok=True)
            self._connect()
            self._prepare()
        except (OSError, sqlite3.Error):
            self._path = None
            self._connect()
            self._prepare()
