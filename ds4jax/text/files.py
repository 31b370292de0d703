"""Reading a text file, however an editor or a shell saved it."""

import codecs
import json
import os
import re
import sys
from typing import BinaryIO

from converters import Ds4jaxError
from converters.arguments import file_path

# No legacy code page: a guess among those would turn damaged UTF-8 into other letters, in silence.
ENCODINGS = "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be"
CONTROL = re.compile(r"[\x01-\x07\x0e-\x1a\x1c-\x1f]")  # not white space, nor the backspace and escape of logs
SAMPLE_BYTES = 65536  # enough to tell an encoding by


def read_text(path: str | os.PathLike[str]) -> str:
    """Returns a UTF-8, UTF-16 or UTF-32 file's text, with `\\n` line ends and no byte order mark. `-` is stdin."""
    name = "standard input" if path == "-" else repr(os.fspath(path))
    if path == "-" and sys.stdin is None:
        raise Ds4jaxError("standard input is closed")
    try:
        if path == "-":
            return _read(sys.stdin.buffer, name)
        with file_path("the text file", path).open("rb") as file:
            return _read(file, name)
    except IsADirectoryError:
        raise Ds4jaxError(f"{name} is a folder, not a text file") from None
    except OSError as error:
        raise Ds4jaxError(f"cannot read {name}: {error.strerror or error}") from None


def _read(file: BinaryIO, name: str) -> str:
    import chardet

    sample = file.read(SAMPLE_BYTES)
    # chardet names none for a text of a few characters, or of digits alone.
    encoding = chardet.detect(sample, include_encodings=ENCODINGS, no_match_encoding=None)["encoding"]
    encoding = encoding or json.detect_encoding(sample)
    text = _decode(sample, encoding, name, final=False)  # refuses a model's file before it fills the memory
    if len(CONTROL.findall(text)) > max(1, len(sample) // 20):
        raise _binary(name)
    text = _decode(sample + file.read() if len(sample) == SAMPLE_BYTES else sample, encoding, name, final=True)
    return text.lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def _decode(data: bytes, encoding: str, name: str, *, final: bool) -> str:
    try:
        text = codecs.getincrementaldecoder(encoding)().decode(data, final)
    except UnicodeDecodeError as error:
        line = len((error.object[: error.start].decode(error.encoding) + ".").splitlines())
        raise Ds4jaxError(
            f"{name} is not {encoding.upper()} (byte 0x{error.object[error.start]:02X} on line {line}): it is binary, "
            "cut short or in a legacy code page; save it as UTF-8"
        ) from None
    if "\0" in text:
        raise _binary(name)
    return text


def _binary(name: str) -> Ds4jaxError:
    return Ds4jaxError(f"{name} holds binary data, or text in an encoding that it does not mark: save it as UTF-8")
