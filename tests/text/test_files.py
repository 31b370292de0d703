import gzip
import io
import random

import pytest

from converters.errors import Ds4jaxError
from ds4jax.text import read_text
from ds4jax.text.files import SAMPLE_BYTES

ENCODINGS = ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"]


@pytest.fixture
def read(tmp_path):
    def read(data):
        (tmp_path / "prompt.txt").write_bytes(data)
        return read_text(tmp_path / "prompt.txt")

    return read


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("mark", ["", "\ufeff"])
@pytest.mark.parametrize("encoding", ENCODINGS)
def test_every_form_gives_the_clean_text(read, encoding, mark, newline):
    for text in ["", "Hi", " A café 😀\n\n\tin 世界.\n", "Почему небо голубое?\n"]:
        assert read((mark + text.replace("\n", newline)).encode(encoding)) == text


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_character_across_the_end_of_the_sample(read, encoding):
    text = "a" * (SAMPLE_BYTES // len("a".encode(encoding)) - 1) + "😀."
    assert read(text.encode(encoding)) == text


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_text_that_looks_like_another_encoding_is_taken_as_it_is(read, encoding):
    declared = ['<?xml version="1.0" encoding="utf-16"?><a>b</a>', "# coding: latin-1\ncafé"]
    for text in ["Hi!\n", "1+1=?", "3141592653" * 10, "+/v8 hi", "~{<:Ky~} hz", "Ã©Ã¨ â€™", "%PDF-1.4 hi", *declared]:
        assert read(text.encode(encoding)) == text


def test_terminal_log_is_text(read):
    assert read(b"\x1b[1mok\x1b[0m\x07\f") == "\x1b[1mok\x1b[0m\x07\f"


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        ("one\ncafé au lait".encode("cp1252"), "0xE9 on line 2.*legacy code page"),
        ("こんにちは".encode("shift-jis"), "legacy code page"),
        ("café é".encode() + b"\xff", "0xFF on line 1"),
        ("a\nb\né".encode("utf-8-sig")[:-1], "0xC3 on line 3.*cut short"),
        ("hello".encode("utf-16")[:-1], "cut short"),
        ("Привет".encode("utf-16-le"), "encoding that it does not mark"),
        (gzip.compress(b"hello", mtime=0), "binary"),
        (random.Random(0).randbytes(4096), "binary"),
        (bytes(64), "binary"),
        (b"hello\0", "binary"),
        (b"a" * SAMPLE_BYTES + b"\0", "binary"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_other_bytes_get_one_line_with_the_cause(read, data, cause):
    with pytest.raises(Ds4jaxError, match=rf"\A.*prompt\.txt.*{cause}.*\Z"):
        read(data)


def test_missing_file_and_folder(tmp_path):
    with pytest.raises(Ds4jaxError, match=r"absent\.txt.*No such file"):
        read_text(tmp_path / "absent.txt")
    with pytest.raises(Ds4jaxError, match="is a folder"):
        read_text(str(tmp_path))


def test_dash_is_standard_input(monkeypatch):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO("café\r\n".encode("utf-16"))))
    assert read_text("-") == "café\n"
    monkeypatch.setattr("sys.stdin", None)
    with pytest.raises(Ds4jaxError, match="closed"):
        read_text("-")
