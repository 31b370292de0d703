import os

import numpy as np
import pytest

from converters import Ds4jaxError
from converters.files import File
from converters.stored import StoredTensor
from pallas_kernels.cpu import moves
from tests.model_files import overwrite

ROWS, START, TASK_ROWS = 500, 37, 256
RAW = np.random.default_rng(0).integers(0, 256, (ROWS, 90), np.uint8)


@pytest.fixture(params=[0, moves.LEAST_BYTES], ids=["in bulk", "in turn"])
def table(request, tmp_path, monkeypatch):
    monkeypatch.setattr(moves, "LEAST_BYTES", request.param)
    (tmp_path / "table").write_bytes(bytes(START) + RAW.tobytes())
    with File(tmp_path / "table") as file:
        yield StoredTensor("table", file, START, "IQ4_NL", (ROWS, 160))


@pytest.mark.parametrize("count", [0, 1, TASK_ROWS, 9 * TASK_ROWS + 1])
@pytest.mark.parametrize("cached", [True, False])
def test_rows_come_in_the_order_asked(table, count, cached, monkeypatch):
    if not moves.LEAST_BYTES:
        monkeypatch.setattr(File, "read_into", None)
    if not cached:
        with table.file.path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    rows = np.random.default_rng(count).integers(0, ROWS, count)
    np.testing.assert_array_equal(table.read_scattered(rows), table.format.pack(RAW)[rows])


@pytest.mark.parametrize("count", [1, TASK_ROWS + 1])
def test_a_row_that_is_cut_short_is_named(table, count):
    os.truncate(table.file.path, table.end_bytes - 1)
    with pytest.raises(Ds4jaxError, match=f"table: the file is cut short: it has no byte {table.end_bytes - 1:,}"):
        table.read_scattered(np.arange(-count, 0) % ROWS)


@pytest.mark.parametrize("count", [1, TASK_ROWS + 1])
def test_no_row_comes_from_a_file_that_changed(table, count):
    overwrite(table.file.path)
    with pytest.raises(Ds4jaxError, match="table: the file changed"):
        table.read_scattered(np.arange(count))
