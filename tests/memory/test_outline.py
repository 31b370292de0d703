"""The catalogue's figures, against hollow files of the published shapes."""

import contextlib
import dataclasses
from types import SimpleNamespace

import jax.numpy as jnp
import pytest

from benchmarks.synthetic import QWEN_SHAPES, SHAPES, V41_SHAPES, write_model, writer
from converters import catalogue, open_model
from ds4jax.memory.forecast import Forecast, Rates, work_of
from ds4jax.memory.machine import GpuLimits
from ds4jax.memory.outline import drafter_pays, needs, outline_plan, outline_work
from ds4jax.memory.plan import GIB, MIB, DraftBytes, Room, make_plan
from ds4jax.models.base import Compute
from ds4jax.options import LoadOptions
from ds4jax.runtime.weights import footprint_of

FLASH, QWEN = catalogue.find("deepseek-v4-flash"), catalogue.find("qwen3.8-flash-next")
V41 = catalogue.find("deepseek-v4.1-flash")
RATES, OPTIONS = Rates(memory=9e11, arithmetic=1e14, link=2.5e10, disk=3e9), LoadOptions(context=32768)


def room(card_bytes, ram_bytes, platform="gpu"):
    device_bytes = GpuLimits(None, 512 * MIB).room_bytes(card_bytes - 544 * MIB)
    return Room(SimpleNamespace(platform=platform), device_bytes, ram_bytes)


@pytest.mark.parametrize(
    ("entry", "shape"), [(FLASH, SHAPES["full"]), (QWEN, QWEN_SHAPES["full"]), (V41, V41_SHAPES["full"])]
)
def test_an_outline_forecasts_what_the_file_itself_does(entry, shape, tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "chunks", lambda _: ())
    paths = write_model(tmp_path / "m.gguf", shape, 1, None, 1)
    assert sum(path.stat().st_size for path in paths) == pytest.approx(entry.size_bytes, rel=1e-3)
    with contextlib.closing(open_model(paths[0])) as files:
        footprint = footprint_of(files, Compute("reference", jnp.dtype("bfloat16")), 1, OPTIONS.context)
        for free in (room(16 * GIB, 60 * GIB), room(24 * GIB, 30 * GIB), room(140 * GIB, 120 * GIB)):
            true = make_plan(files, lambda _: footprint, OPTIONS, free, DraftBytes())
            outline = outline_plan(entry, OPTIONS, free)
            assert (outline.chunk, outline.streaming) == (true.chunk, true.streaming)
            for figure in ("state_bytes", "scratch_bytes", "pool_bytes"):
                assert getattr(outline, figure) == pytest.approx(getattr(true, figure), rel=0.01)
            ours, theirs = Forecast(outline_work(entry), outline, RATES), Forecast(work_of(files), true, RATES)
            assert ours.decode(ours.hit_rate) == pytest.approx(theirs.decode(theirs.hit_rate), rel=0.02)
            # An outline's pools have equal numbers of layers, and the file's do not, so prefill borrows other slots.
            assert ours.prefill() == pytest.approx(theirs.prefill(), rel=0.05)
    for path in paths:
        path.unlink()


@pytest.mark.parametrize("entry", catalogue.ENTRIES, ids=lambda entry: entry.name)
def test_what_a_file_is_said_to_need_is_enough(entry):
    least, whole, ram = (size + 20 * MIB for size in needs(entry, OPTIONS))
    assert all(pool.host_slots == pool.keys for pool in outline_plan(entry, OPTIONS, room(least, ram)).pools)
    assert not outline_plan(entry, OPTIONS, room(whole, 8 * GIB)).streaming


def test_a_drafter_pays_only_beside_every_expert_on_a_gpu():
    assert drafter_pays(QWEN, OPTIONS, room(80 * GIB, 64 * GIB))
    for card_bytes in (4 * GIB, 16 * GIB, needs(QWEN, OPTIONS).whole_card_bytes):
        assert not drafter_pays(QWEN, OPTIONS, room(card_bytes, 64 * GIB))
    assert not drafter_pays(QWEN, dataclasses.replace(OPTIONS, streaming=True), room(80 * GIB, 64 * GIB))
    assert not drafter_pays(QWEN, OPTIONS, room(200 * GIB, 200 * GIB, "cpu"))
    assert not drafter_pays(FLASH, OPTIONS, room(200 * GIB, 200 * GIB))


@pytest.mark.parametrize(
    ("entry", "card_gib", "hits", "prefill", "decode"),
    [
        (FLASH, 140, 1, 8449, 186.5),
        (FLASH, 16, 0.5, 5299, 50.2),
        (FLASH, 16, 0.8, 5299, 94.5),
        (FLASH, 16, 0.95, 5299, 147.3),
        (QWEN, 140, 1, 14071, 236.3),
        (QWEN, 16, 0.345, None, 55.2),
        (QWEN, 16, 0.96, None, 154.4),
    ],
)
def test_forecasts_are_within_15_percent_of_an_h200s_figures(entry, card_gib, hits, prefill, decode):
    """At the rates that `plan` measured there. Qwen's prefill in 16 GiB was timed with other pools than these."""
    plan = outline_plan(entry, OPTIONS, room(card_gib * GIB, 120 * GIB))
    forecast = Forecast(outline_work(entry), plan, RATES._replace(memory=2.97e12, arithmetic=7.8e14, link=55.3e9))
    assert forecast.decode(hits) == pytest.approx(decode, rel=0.15)
    assert prefill is None or forecast.prefill() == pytest.approx(prefill, rel=0.15)
