import errno
import fcntl
import mmap
import os

import numpy as np
import pytest

from converters import direct
from converters.direct import ALIGNMENT_BYTES, TRIALS
from converters.files import File

DATA = np.random.default_rng(0).integers(0, 256, 3 * ALIGNMENT_BYTES + 100, np.uint8)


class Disk:
    """Stands for the system's reads, with a clock and a file cache of its own."""

    def __init__(self, path):
        self.path, self.now, self.cached, self.direct_seconds, self.direct_reads = path, 0.0, False, 1.0, 0

    def preadv(self, descriptor, buffers, offset, flags=0):
        (out,) = buffers
        if flags and not self.cached:
            raise BlockingIOError
        if is_direct := fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_NOFOLLOW:
            self.direct_reads += 1
            if self.direct_seconds is None or (offset | len(out) | np.asarray(out).ctypes.data) % ALIGNMENT_BYTES:
                raise OSError(errno.EINVAL, "Invalid argument")
        self.now += self.direct_seconds if is_direct else 1.0
        part = DATA[offset : offset + len(out)].tobytes()
        out[: len(part)] = part
        return len(part)

    def read(self, times, offset=0):
        with File(self.path) as file:
            for _ in range(times):
                out = np.frombuffer(mmap.mmap(-1, DATA.size - offset), np.uint8)
                file.read_into(out, offset, direct=True)
                np.testing.assert_array_equal(out, DATA[offset:])
        return self.direct_reads


@pytest.fixture
def disk(tmp_path, monkeypatch):
    DATA.tofile(path := tmp_path / "data")
    disk = Disk(path)
    monkeypatch.setattr(os, "O_DIRECT", os.O_NOFOLLOW)  # a flag that every file system takes
    monkeypatch.setattr(os, "preadv", disk.preadv)
    monkeypatch.setattr(direct.time, "perf_counter", lambda: disk.now)
    return disk


@pytest.mark.parametrize(("seconds", "reads"), [(1.0, 40 - TRIALS), (2.0, TRIALS)])
def test_reads_stay_direct_unless_that_is_slower(disk, seconds, reads):
    disk.direct_seconds = seconds
    assert disk.read(40) == reads


def test_what_is_cached_or_unaligned_is_read_the_ordinary_way(disk):
    assert disk.read(2, offset=1) == 0
    disk.cached = True
    assert disk.read(2) == 0


def test_a_refused_direct_read_falls_back(disk):
    disk.direct_seconds = None
    assert disk.read(4) == 2


def test_this_file_system_gives_the_same_bytes_cold(tmp_path):
    with (path := tmp_path / "data").open("wb") as file:
        file.write(DATA.tobytes())
        file.flush()
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    Disk(path).read(3)
