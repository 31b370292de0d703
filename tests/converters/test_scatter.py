import os
import sys

import numpy as np
import pytest

from converters import Ds4jaxError, scatter
from converters.files import FEW_READS, File
from converters.stored import SCATTERED_ROWS, StoredTensor
from tests.model_files import overwrite

ROWS, START = 500, 37
RAW = np.random.default_rng(0).integers(0, 256, (ROWS, 90), np.uint8)


@pytest.fixture(params=["in bulk", "on another system"])
def table(request, tmp_path, monkeypatch):
    if request.param != "in bulk":
        monkeypatch.setattr(scatter, "_syscall", None)
    (tmp_path / "table").write_bytes(bytes(START) + RAW.tobytes())
    with File(tmp_path / "table") as file:
        yield StoredTensor("table", file, START, "IQ4_NL", (ROWS, 160))


@pytest.mark.parametrize("count", [0, FEW_READS, FEW_READS + 1, SCATTERED_ROWS + scatter.AT_ONCE + 1])
def test_rows_come_in_the_order_asked(table, count):
    rows = np.random.default_rng(count).integers(0, ROWS, count)
    np.testing.assert_array_equal(table.read_scattered(rows), table.format.pack(RAW)[rows])


@pytest.mark.parametrize("count", [1, SCATTERED_ROWS + 1])
def test_a_row_that_is_cut_short_is_named(table, count):
    os.truncate(table.file.path, table.end_bytes - 1)
    with pytest.raises(Ds4jaxError, match=f"table: the file is cut short: it has no byte {table.end_bytes - 1:,}"):
        table.read_scattered(np.arange(-count, 0) % ROWS)


@pytest.mark.parametrize("count", [1, FEW_READS + 1])
def test_no_row_comes_from_a_file_that_changed(table, count):
    overwrite(table.file.path)
    with pytest.raises(Ds4jaxError, match="table: the file changed"):
        table.read_scattered(np.arange(count))


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")
def test_only_the_missing_rows_are_read_in_bulk(tmp_path):
    (tmp_path / "table").write_bytes(RAW.tobytes())
    out, missing = np.zeros((3, 90), np.uint8), np.array([True, False, True])
    with (tmp_path / "table").open("rb") as file:
        scatter.try_reads(file.fileno(), out, np.array([90, 0, RAW.size]), missing, wait=True)
    assert missing.tolist() == [False, False, True]
    assert np.array_equal(out[0], RAW[1]) and not out[1:].any()
