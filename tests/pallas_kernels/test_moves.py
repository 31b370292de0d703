import contextlib
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from converters import Ds4jaxError, open_model
from converters.stored import StoredTensor
from ds4jax.experts.link import allocate
from pallas_kernels import cpu
from pallas_kernels.cpu import moves
from pallas_kernels.paging import board
from pallas_kernels.quant import FORMATS
from tests.model_files import write_deepseek

PIECE_BYTES = 256 << 10
DATA = np.random.default_rng(0).integers(0, 256, 4 * PIECE_BYTES, np.uint8)


@pytest.fixture(scope="module", autouse=True)
def threads():
    assert moves.pays(DATA.size)


@pytest.fixture(scope="module")
def descriptor(tmp_path_factory):
    DATA.tofile(path := tmp_path_factory.mktemp("moves") / "data")
    with path.open("rb") as file:
        yield file.fileno()


def stored(format, columns, rows, offset_bytes):
    return moves.Stored(format, columns, offset_bytes, np.full((rows, format.row_words(columns)), -1, np.int32))


def assert_packed(format, columns, offset_bytes, out):
    raw = DATA[offset_bytes:][: len(out) * format.raw_bytes(columns)]
    np.testing.assert_array_equal(out, format.pack(raw.reshape(len(out), -1)))


@pytest.mark.parametrize("format", FORMATS.values(), ids=FORMATS)
def test_pieces_are_packed_as_the_format_packs_them(descriptor, format):
    columns = 3 * format.block_values
    rows = PIECE_BYTES // (row_bytes := format.raw_bytes(columns))
    places = (1, 0), (rows, 4095), (rows + 1, 33), (2 * rows + 1, DATA.size - (2 * rows + 1) * row_bytes)
    matrices = [stored(format, columns, *place) for place in places]
    assert moves.read_packed(matrices, descriptor) == sum(matrix.out.nbytes for matrix in matrices)
    for matrix in matrices:
        assert_packed(*matrix)


def test_a_short_file_a_failed_read_or_a_row_longer_than_a_piece_gives_nothing(descriptor):
    assert not moves.read_packed([stored(FORMATS["F32"], 4, 2, DATA.size - 31)], descriptor)
    assert not moves.read_packed([stored(FORMATS["F32"], 4, 2, 0)], -1)
    assert not moves.read_packed([stored(FORMATS["F32"], PIECE_BYTES // 4 + 1, 1, 0)], descriptor)


def test_callers_that_meet_each_get_their_own_bytes(descriptor):
    def read(offset_bytes):
        matrix = stored(FORMATS["Q2_K"], 512, 5000, offset_bytes)
        assert moves.read_packed([matrix], descriptor)
        assert_packed(*matrix)

    with ThreadPoolExecutor(6) as callers:
        list(callers.map(read, range(60)))


@pytest.mark.parametrize("size_bytes", [4, 2 * PIECE_BYTES, 3 * PIECE_BYTES + 4])
def test_a_copy_ends_where_it_should(size_bytes):
    out, words = np.zeros(size_bytes // 4 + 1, np.int32), DATA[:size_bytes].view(np.int32)
    moves.copy(out[:-1], words)
    np.testing.assert_array_equal(out, np.pad(words, (0, 1)))


@pytest.mark.parametrize("sign", ["entry", "hint"])
def test_a_wait_lasts_until_the_board_has_news(sign, monkeypatch):
    own = board.Board.of(allocate(1, board.words(1))[0])
    own.flags[[board.POSTED, board.ANSWERED]] = 7
    monkeypatch.setattr(moves, "YIELDS", 2**31 - 1)
    (waiting := threading.Thread(target=moves.await_difference, args=[own.signs()], daemon=True)).start()
    waiting.join(0.02)
    assert waiting.is_alive()
    (own.flags[board.POSTED :] if sign == "entry" else own.hints[-1, 1:])[0] += 1
    waiting.join(30)
    assert not waiting.is_alive()


@pytest.fixture
def files(tmp_path):
    with contextlib.closing(open_model(write_deepseek(tmp_path / "model.gguf"))) as files:
        yield files


def read(files, **options):
    files.read_expert(1, 2, out := np.zeros(files.expert_layouts[1].record_words, np.int32), **options)
    return out


@pytest.mark.parametrize("direct", [False, True])
def test_an_expert_read_in_pieces_is_the_same_and_a_fault_names_it(files, monkeypatch, direct):
    whole = read(files)
    with files.path.open("rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    monkeypatch.setattr(moves, "LEAST_BYTES", 0)
    monkeypatch.setattr(StoredTensor, "read_expert", None)
    assert whole.any() and all(np.array_equal(whole, read(files, direct=direct)) for _ in range(3))
    os.truncate(files.path, 100)
    with pytest.raises(Ds4jaxError, match=r"cut short.*layer 1, expert 2"):
        read(files, direct=direct)


@pytest.mark.parametrize("least_bytes", [0, moves.LEAST_BYTES << 10], ids=["in C", "in turn"])
def test_a_run_of_experts_is_each_of_them_and_a_fault_names_the_first_it_hits(files, monkeypatch, least_bytes):
    want = np.zeros((3, files.expert_layouts[1].record_words + 4), np.int32)
    for expert, record in enumerate(want, 2):
        files.read_expert(1, expert, record)
    monkeypatch.setattr(moves, "LEAST_BYTES", least_bytes)
    files.read_experts(1, 2, got := np.zeros_like(want))
    assert want.any() and np.array_equal(got, want)
    with pytest.raises(IndexError, match="no expert"):
        files.read_experts(1, files.config["expert_count"] - 2, got)
    os.truncate(files.path, 100)
    with pytest.raises(Ds4jaxError, match=r"cut short.*layer 1, expert 2"):
        files.read_experts(1, 2, got)


def test_without_the_library_there_is_one_warning_and_the_same_expert(files, monkeypatch):
    def fail():
        raise OSError("no compiler")

    whole = read(files)
    monkeypatch.setattr(moves, "LEAST_BYTES", 0)
    monkeypatch.setattr(cpu, "library", fail)
    moves._library.cache_clear()  # noqa: SLF001
    try:
        with pytest.warns(UserWarning, match="read more slowly") as caught:
            assert np.array_equal(whole, read(files)) and np.array_equal(whole, read(files))
    finally:
        moves._library.cache_clear()  # noqa: SLF001
    assert len(caught) == 1
