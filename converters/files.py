"""Reading bytes and JSON, with every failure turned into a line that names the file; and replacing a file whole."""

import contextlib
import hashlib
import io
import json
import math
import os
import secrets
import stat
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from converters.direct import DirectReader
from converters.errors import Ds4jaxError
from converters.limits import BYTES_PER_JSON_VALUE, MAX_JSON_DIGITS, TEXT_BYTES

PARTIAL_SUFFIX = ".partial"


class File(contextlib.AbstractContextManager["File"]):
    """A file that threads read at once. It is not mapped: a failing disk would then kill the process with SIGBUS.

    Once it has been written to, every read fails; unless the caller compares all that it reads with `checksums`.
    """

    def __init__(self, path: Path, *, checksums: bool = False) -> None:
        self.path, self._checksums = path, checksums
        try:
            if not stat.S_ISREG(path.stat().st_mode):
                raise Ds4jaxError(f"{path}: not a regular file")
            self._file = io.FileIO(path)
            self.status = os.fstat(self._file.fileno())
        except (FileNotFoundError, ValueError):  # a name with a NUL or a lone surrogate is the latter
            raise Ds4jaxError(f"{path}: no such file") from None
        except OSError as error:
            raise Ds4jaxError(f"{path}: {error.strerror}") from error
        self.size_bytes, self.modified_ns = self.status.st_size, self.status.st_mtime_ns
        self._direct = DirectReader(path, self._file)

    def _check_unchanged(self) -> None:
        """A write moves the time before it moves any byte. A rename, a link or a change of mode moves neither."""
        try:
            now = os.fstat(self._file.fileno())
        except OSError as error:
            raise Ds4jaxError(f"{self.path}: read failed: {error.strerror}") from error
        cut = f"the file is cut short: it has no byte {now.st_size:,}; " * (now.st_size < self.size_bytes)
        if cut or (not self._checksums and (now.st_size, now.st_mtime_ns) != (self.size_bytes, self.modified_ns)):
            raise Ds4jaxError(f"{self.path}: {cut}the file changed while it was in use, so start again")

    def read_into(self, out: np.ndarray | bytearray, offset_bytes: int, *, direct: bool = False) -> None:
        """Fills `out`, which must be contiguous. With `direct`, whole pages may go round the file cache."""
        rest = memoryview(out).cast("B")  # type: ignore[arg-type]
        if direct:
            count = self._direct.read(rest, offset_bytes)
            rest, offset_bytes = rest[count:], offset_bytes + count
        while rest:
            try:
                count = os.preadv(self._file.fileno(), [rest], offset_bytes)
            except OSError as error:
                raise Ds4jaxError(f"{self.path}: read failed at byte {offset_bytes:,}: {error.strerror}") from error
            if not count:
                self._check_unchanged()
                raise Ds4jaxError(f"{self.path}: the file is cut short: it has no byte {offset_bytes:,}")
            rest, offset_bytes = rest[count:], offset_bytes + count
        self._check_unchanged()

    def read_by(self, read: Callable[[int], int], direct: tuple[int, int] | None = None) -> int:
        """For a `read` as `DirectReader.attempt` takes. If it gets nothing, ordinary reads will say what is wrong.

        It may go round the file cache, if `direct` has the offset and size of some bytes that it reads.
        """
        count = (direct and self._direct.attempt(read, *direct)) or read(self._file.fileno())
        self._check_unchanged()
        return count

    def read(self, offset_bytes: int, size_bytes: int) -> bytearray:
        data = bytearray(size_bytes)
        if data:
            self.read_into(data, offset_bytes)
        return data

    def require(self, size_bytes: int, what: str) -> None:
        """Checks that the file reaches the end of `what`."""
        if size_bytes > self.size_bytes:
            raise Ds4jaxError(
                f"{self.path}: the file is cut short: it has {self.size_bytes:,} bytes, and {what} needs {size_bytes:,}"
            )

    def __exit__(self, *_: object) -> None:
        self._direct.close()
        self._file.close()


def stamp(files: Iterable[File], *, strict: bool = True) -> str:
    """Stands for all their bytes, as they were at opening, with none read. A copy has another stamp.

    A `strict` one also shows a write whose time was set back, but does not outlast a rename or a change of mode.
    Devices are left out, since their numbers may change at a reboot.
    """
    marks = {(f.status.st_ino, f.size_bytes, f.modified_ns, f.status.st_ctime_ns * strict) for f in files}
    return hashlib.sha256(json.dumps(sorted(marks)).encode()).hexdigest()


def read_text(path: Path, max_bytes: int = TEXT_BYTES) -> str:
    """Reads UTF-8 or UTF-16, with or without a byte order mark, and with either line ending."""
    with File(path) as file:
        if file.size_bytes > max_bytes:
            raise Ds4jaxError(f"{path}: the file has {file.size_bytes:,} bytes, and the limit is {max_bytes >> 20} MiB")
        data = file.read(0, file.size_bytes)
    try:
        return data.decode(json.detect_encoding(data)).replace("\r\n", "\n")
    except UnicodeError as error:
        raise Ds4jaxError(f"{path}: not a text file: {error}") from error


def _integer(digits: str) -> float:
    return int(digits) if len(digits) <= MAX_JSON_DIGITS else math.inf


def parse_json(text: str | bytearray, path: Path, max_bytes: int = TEXT_BYTES) -> dict[str, Any]:
    marks: Any = ",[{" if isinstance(text, str) else b",[{"  # one comes before each value
    if sum(map(text.count, marks)) > (most := max_bytes // BYTES_PER_JSON_VALUE):
        raise Ds4jaxError(f"{path}: the JSON has more than {most:,} commas and opening brackets, which is the limit")
    try:
        value = json.loads(text, parse_int=_integer)
    except (ValueError, RecursionError) as error:
        raise Ds4jaxError(f"{path}: not valid JSON: {error}") from error
    if not isinstance(value, dict):
        raise Ds4jaxError(f"{path}: not a JSON object")
    return value


def read_json(path: Path, max_bytes: int = TEXT_BYTES) -> dict[str, Any]:
    return parse_json(read_text(path, max_bytes), path, max_bytes)


@contextlib.contextmanager
def replacing(path: Path, *, private: bool = False) -> Iterator[BinaryIO]:
    """What is written takes the path's place in one move, once it is all on disk. Raises `OSError`."""
    target = Path(os.path.realpath(path))  # `resolve` raises a `RuntimeError` at a loop of links
    if target.exists() and not target.is_file():
        raise OSError(None, "it is not a regular file")
    partial = target.with_name(f".{target.name[:100]}.{secrets.token_hex(4)}{PARTIAL_SUFFIX}")
    descriptor = os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600 if private else 0o666)
    try:
        with open(descriptor, "wb") as file:
            yield file
            file.flush()
            os.fsync(descriptor)
        partial.replace(target)
    except BaseException:
        partial.unlink(missing_ok=True)
        raise
