from concurrent.futures import wait

import numpy as np
import pytest

from ds4jax import Ds4jaxError
from ds4jax.experts.host import READS_IN_FLIGHT, HostCache
from ds4jax.experts.link import Link


class Disk(Link):
    """Stands for the files and the link. Uploads finish only when they are waited for."""

    def __init__(self):
        self.reads, self.broken, self.pinned, self.uploading, self.uploaded = [], set(), 0, {}, {}

    def read_expert(self, layer, expert, out, direct):
        out[0] = layer
        if (layer, expert) in self.broken:
            raise Ds4jaxError("read failed")
        out[1] = expert
        self.reads.append((layer, expert))

    def pin(self, memory):
        self.pinned += len(memory)
        return True

    def wait(self):
        self.uploaded |= {key: tuple(record) for key, record in self.uploading.items()}
        self.uploading = {}

    def cache(self, slots):
        return HostCache(self, 2, slots, self, half_life=100)

    def fetch(self, cache, keys, passing=False):
        self.uploaded = {}
        cache.fetch(keys, lambda key, record, _: self.uploading.update({key: record}), passing=passing)
        assert self.uploaded == {key: key for key in keys}


@pytest.mark.parametrize("slots", [0, 1, 5, 40])
def test_records_are_right_and_memory_is_bounded(slots):
    disk, rng = Disk(), np.random.default_rng(0)
    cache = disk.cache(slots)
    cache.pin_slots()
    for turn in range(30):
        disk.fetch(cache, [divmod(int(i), 50) for i in rng.choice(100, rng.integers(90), replace=False)], turn % 3 == 0)
    assert disk.pinned == len(cache.memory) == slots + READS_IN_FLIGHT


@pytest.mark.parametrize(("slots", "reads"), [(0, 6), (3, 3)])
def test_recurring_misses_come_from_ram_if_there_is_any(slots, reads):
    disk = Disk()
    cache = disk.cache(slots)
    for _ in range(2):
        disk.fetch(cache, [(0, 1), (0, 2), (1, 1)])
    assert len(disk.reads) == reads


def test_prompts_that_pass_over_every_expert_do_not_churn_the_cache():
    disk = Disk()
    cache = disk.cache(20)
    for _ in range(3):
        for layer in range(4):
            disk.fetch(cache, [(layer, expert) for expert in range(10)], passing=True)
    assert len(disk.reads) == 40 + 20 + 20


def test_a_failed_read_is_not_kept_and_loses_no_slot():
    disk, keys = Disk(), [(1, 1), (1, 2), (1, 3)]
    cache, disk.broken = disk.cache(3), {(1, 2)}
    with pytest.raises(Ds4jaxError, match="read failed"):
        disk.fetch(cache, keys)
    disk.broken = set()
    for _ in range(2):
        disk.fetch(cache, keys)
    assert sorted(disk.reads) == keys


def guess(cache, *keys):
    cache.read_ahead(keys)
    wait(read for _, read in cache._guessed.values())  # noqa: SLF001


@pytest.fixture
def guessing():
    """Eight slots, of which two have been set aside."""
    cache = (disk := Disk()).cache(8)
    disk.fetch(cache, [(0, expert) for expert in range(8)])
    guess(cache, (9, 9))
    disk.fetch(cache, [(0, 0)])
    disk.reads.clear()
    return disk, cache


def test_the_first_guess_that_ram_lacks_is_read_once_and_then_kept(guessing):
    disk, cache = guessing
    guess(cache, (0, 0), (1, 1), (1, 2))
    assert disk.reads == [(1, 1)]
    for _ in range(2):
        disk.fetch(cache, [(1, 1), (0, 0)])
    assert disk.reads == [(1, 1)] and len(cache.held()) == 6


def test_wrong_guesses_evict_nothing(guessing):
    disk, cache = guessing
    held, cache.publish = cache.held(), None
    for expert in range(5):
        guess(cache, (1, expert))
    assert len(disk.reads) == 5 and cache.held() == held
    disk.fetch(cache, held)


def test_a_guess_that_failed_is_read_again(guessing):
    disk, cache = guessing
    disk.broken = {(1, 1)}
    guess(cache, (1, 1))
    disk.broken = set()
    disk.fetch(cache, [(1, 1)])


@pytest.mark.parametrize("slots", [0, 3, 40])
def test_records_are_right_among_guesses(slots):
    cache, rng = (disk := Disk()).cache(slots), np.random.default_rng(0)
    for turn in range(200):
        keys = [divmod(int(i), 30) for i in rng.choice(60, 8, replace=False)]
        cache.read_ahead(keys[:3])
        disk.fetch(cache, keys[turn % 2 :], turn % 7 == 0)
    assert len(cache.held()) == slots - min(4, slots // 4)


def test_pageable_records_are_uploaded_from_pinned_copies():
    disk, keys, sources = Disk(), [divmod(i, 50) for i in range(100)], {}
    disk.overlaps = True
    disk.fetch(cache := disk.cache(90), keys)  # none of its slots is pinned

    def deliver(key, record, from_disk):
        disk.uploading[key], sources[key] = record, (np.shares_memory(record, cache.memory[90:]), from_disk)

    cache.fetch(keys, deliver, passing=True, uploads=True)
    assert disk.uploaded == {key: key for key in keys} and len(disk.reads) == 110
    assert list(sources.values()) == [(True, False)] * 90 + [(True, True)] * 10
