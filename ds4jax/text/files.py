"""Reading a text file, however an editor or a shell saved it."""

import codecs
import json
import os
import re
import sys
from pathlib import Path

from converters import Ds4jaxError

CONTROL = re.compile(r"[\x00-\x07\x0e-\x1a\x1c-\x1f]")  # not white space, nor the backspace and escape of logs
ASCII = re.compile(r"[\t\n\r -~]")
ASCII_PAIR = re.compile(rb"[\t\n\r -~]{2}")
SAMPLE_BYTES = 65536  # enough to tell an encoding by


def read_text(path: str | os.PathLike[str]) -> str:
    """Returns a UTF-8, UTF-16 or UTF-32 file's text, with `\\n` line ends and no byte order mark. `-` is stdin."""
    is_stdin = os.fspath(path) == "-"
    name = "standard input" if is_stdin else repr(os.fspath(path))
    if is_stdin and sys.stdin is None:
        raise Ds4jaxError("standard input is closed")
    try:
        data = sys.stdin.buffer.read() if is_stdin else _read_file(Path(path), name)
    except OSError as error:
        raise Ds4jaxError(f"cannot read {name}: {error.strerror or error}") from None
    return _decode(data, name).lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def _read_file(path: Path, name: str) -> bytes:
    if path.is_dir():
        raise Ds4jaxError(f"{name} is a folder, not a text file")
    with path.open("rb") as file:
        sample = file.read(SAMPLE_BYTES)
        _encoding(sample, name)  # Refuses a model file given by mistake before it fills the memory.
        return sample + file.read()


def _decode(data: bytes, name: str) -> str:
    encoding = _encoding(data[:SAMPLE_BYTES], name)
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = len((data[: error.start].decode(encoding) + ".").splitlines())
        where = f"byte 0x{data[error.start]:02X} on line {line}"
        if encoding == "UTF-8":
            raise Ds4jaxError(
                f"{name} is not UTF-8 ({where}): if it is in a legacy code page, save it as UTF-8"
            ) from None
        raise Ds4jaxError(f"{name} is {encoding} but damaged or cut short ({where})") from None
    if "\0" in text:
        raise _binary(name)
    return text


def _encoding(sample: bytes, name: str) -> str:
    if (marked := json.detect_encoding(sample)) in ("utf-8-sig", "utf-16", "utf-32"):  # by a byte order mark
        return marked.removesuffix("-sig").upper()
    if b"\0" not in sample and len(CONTROL.findall(sample.decode("latin-1"))) <= max(1, len(sample) // 20):
        return "UTF-8"
    for encoding in ("UTF-32-LE", "UTF-32-BE", "UTF-16-LE", "UTF-16-BE"):
        if _is_evident(sample, encoding):
            return encoding
    raise _binary(name)


def _is_evident(sample: bytes, encoding: str) -> bool:
    """Almost any bytes decode as UTF-16, so ask for what text in most scripts has: ASCII spaces and line ends."""
    try:
        text = codecs.getincrementaldecoder(encoding)().decode(sample)
    except UnicodeDecodeError:
        return False
    # Runs of ASCII bytes mean narrow text with some stray zeros, which would turn into Chinese characters.
    ascii_count, pair_count = len(ASCII.findall(text)), len(ASCII_PAIR.findall(sample))
    return not CONTROL.search(text) and ascii_count > max(len(text) // 20, pair_count)


def _binary(name: str) -> Ds4jaxError:
    return Ds4jaxError(f"{name} holds binary data, or text in an encoding that it does not mark: save it as UTF-8")
