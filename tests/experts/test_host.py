import numpy as np
import pytest

from ds4jax import Ds4jaxError
from ds4jax.experts.host import STAGING_SLOTS, HostCache
from ds4jax.experts.link import Link


class Disk(Link):
    """Stands for the files and the link, and keeps count."""

    def __init__(self):
        self.reads, self.broken, self.allocated = [], set(), 0

    def read_expert(self, layer, expert, out):
        out[0] = layer
        if (layer, expert) in self.broken:
            raise Ds4jaxError("read failed")
        out[1] = expert
        self.reads.append((layer, expert))

    def allocate(self, rows, words):
        self.allocated += rows
        return super().allocate(rows, words)


def fetch(cache, keys):
    records = {}
    cache.fetch(keys, lambda key, record, _: records.update({key: tuple(record)}))
    assert records == {key: key for key in keys}


@pytest.mark.parametrize("slots", [0, 1, 5, 40])
def test_records_are_right_and_memory_is_bounded(slots):
    disk, rng = Disk(), np.random.default_rng(0)
    cache = HostCache(disk, 2, slots, disk, 100)
    assert disk.allocated == 0
    for _ in range(30):
        fetch(cache, [divmod(int(i), 50) for i in rng.choice(100, rng.integers(60), replace=False)])
    assert disk.allocated == (slots or STAGING_SLOTS)


@pytest.mark.parametrize(("slots", "reads"), [(0, 6), (3, 3)])
def test_recurring_misses_come_from_ram_if_there_is_any(slots, reads):
    disk = Disk()
    cache = HostCache(disk, 2, slots, disk, 100)
    for _ in range(2):
        fetch(cache, [(0, 1), (0, 2), (1, 1)])
    assert len(disk.reads) == reads


def test_a_failed_read_is_not_kept_and_loses_no_slot():
    disk, keys = Disk(), [(1, 1), (1, 2), (1, 3)]
    cache, disk.broken = HostCache(disk, 2, 3, disk, 100), {(1, 2)}
    with pytest.raises(Ds4jaxError, match="read failed"):
        fetch(cache, keys)
    disk.broken = set()
    fetch(cache, keys)
    assert sorted(disk.reads) == keys
