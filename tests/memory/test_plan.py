import itertools
import re
from types import SimpleNamespace

import jax
import numpy as np
import psutil
import pytest

import ds4jax
from converters.model import TensorInfo
from ds4jax import Ds4jaxError
from ds4jax.checks import budget_bytes
from ds4jax.memory import machine
from ds4jax.memory.machine import CONTEXT_BYTES, LATER_BYTES, GpuLimits
from ds4jax.memory.plan import GIB, MIB, DraftBytes, Room, chunk_bytes, default_context, make_plan
from ds4jax.models.base import Footprint, LayerCache
from ds4jax.options import LoadOptions
from pallas_kernels.quant import FORMATS, ExpertLayout


def layout(*types, embed=4096, hidden=2048):
    return ExpertLayout.of(*(FORMATS[name] for name in types), embed=embed, hidden=hidden)


def model(dense_bytes, layouts, experts):
    tensors = {"dense": TensorInfo(FORMATS["F32"], (dense_bytes // 4096, 1024))}
    config = {"expert_count": experts, "expert_used_count": 6, "context_length": 131072}
    return SimpleNamespace(config=config, tensors=tensors, expert_layouts=layouts)


def footprint(state_bytes):
    state, carry = (jax.ShapeDtypeStruct((size,), np.int8) for size in (state_bytes, 2**19))
    return Footprint((LayerCache((), state),), 2**20, (), carry)


FLASH = model(8 * GIB, (layout("IQ2_XXS", "IQ2_XXS", "Q2_K"),) * 37 + (layout("Q4_K", "Q4_K", "Q4_K"),) * 6, 256)
GRANITE = model(GIB // 4, (layout("BF16", "BF16", "BF16", embed=1024, hidden=512),) * 24, 32)


def plan_for(files, footprint_at, *, platform="gpu", device_bytes=24 * GIB, host_bytes=32 * GIB, **options):
    room = Room(SimpleNamespace(platform=platform), device_bytes, host_bytes)
    return make_plan(files, footprint_at, LoadOptions(**{"context": 32768} | options), room, DraftBytes())


def plan(files=FLASH, state_bytes=GIB // 4, **changes):
    return plan_for(files, lambda context: footprint(state_bytes * context // 32768), **changes)


def host_bytes(plan):
    return sum(pool.host_slots * pool.slot_bytes for pool in plan.pools)


def test_a_model_that_fits_is_resident_unless_told_to_stream():
    for streaming in (False, True):
        made = plan(device_bytes=130 * GIB, streaming=streaming)
        assert (made.streaming, made.chunk, host_bytes(made) > 0) == (streaming, 8192, streaming)
        assert [pool.slots for pool in made.pools] == [37 * 256, 6 * 256]


@pytest.mark.parametrize("gib", [9.5, 11, 16, 24, 78])
def test_the_plan_fills_the_card_and_no_more(gib):
    made = plan(device_bytes=int(gib * GIB))
    assert made.streaming and (gib - 0.05) * GIB < made.device_bytes <= gib * GIB
    assert made.device_bytes == made.dense_bytes + made.state_bytes + made.scratch_bytes + made.pool_bytes
    assert made.scratch_bytes > made.chunk * 2**20
    assert 21.15 * GIB < host_bytes(made) <= 21.1875 * GIB  # three quarters of what the process leaves


def test_ram_holds_every_expert_if_it_can_with_a_tenth_to_spare():
    whole = [all(pool.host_slots == pool.keys for pool in plan(host_bytes=gib * GIB).pools) for gib in (95, 97)]
    assert whole == [False, True]


def test_a_12_gb_card_that_drives_a_display_keeps_its_reserve_and_its_cap():
    free = 11 * GIB
    for limits in (GpuLimits(None, 690 * MIB), GpuLimits(10 * GIB, 0)):
        made = plan(device_bytes=limits.room_bytes(free - CONTEXT_BYTES))
        taken = made.device_bytes + CONTEXT_BYTES + LATER_BYTES
        assert 0 <= (limits.cap_bytes or free - limits.reserve_bytes) - taken < 32 * MIB
        assert all(0 < pool.slots < pool.experts for pool in made.pools)


def test_a_small_card_gets_smaller_chunks():
    assert [plan(device_bytes=gib * GIB).chunk for gib in (10, 11, 14, 24)] == [512, 512, 2048, 4096]
    assert [plan(device_bytes=gib * GIB, prefill_chunk="auto:32768").chunk for gib in (48, 64)] == [16384, 32768]
    assert plan(prefill_chunk="auto:3000").chunk == 3000 and plan(prefill_chunk=8192).chunk == 8192
    assert plan(context=100).chunk == plan(prefill_chunk=100).chunk == 100


def test_past_a_sub_chunk_a_token_takes_only_its_carry_and_what_is_held():
    sizes = [chunk_bytes(footprint(0).holding(2**10), chunk) for chunk in (8192, 16384, 32768)]
    assert sizes == [8 * GIB + 8 * MIB, 16 * GIB + 16 * MIB, 24 * GIB + 32 * MIB]


def test_a_pool_just_short_of_a_layer_is_given_one():
    small, large = (plan(device_bytes=32 * GIB, expert_cache=size).pools for size in ("6GiB", "12GiB"))
    assert small[1].slots < 128 and large[1].slots == 256
    assert 11.98 * GIB < sum(pool.slots * pool.slot_bytes for pool in large) <= 12 * GIB


def test_budgets_count_real_bytes_and_each_size_gets_the_same_share():
    made = plan(expert_cache="6GiB", host_cache="10GB")
    assert 5.95 * GIB < made.pool_bytes <= 6 * GIB and 9.95e9 < host_bytes(made) <= 1e10
    assert made.pools[0].slots / made.pools[1].slots == pytest.approx(37 / 6, rel=0.02)
    assert [pool.slots for pool in plan(GRANITE, expert_cache=100).pools] == [100]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"expert_cache": 0}, "holds no expert"),
        ({"expert_cache": "10MiB"}, "holds no expert: give it at least 21 MiB"),
        ({"host_cache": "40GiB"}, "too much for the 32.0 GiB of RAM.*host_cache of 28928MiB would fit"),
        ({"state_bytes": 16 * GIB}, "a context of 16384 would fit"),
        ({"prefill_chunk": 32768}, "a prefill_chunk of 8192 would fit"),
        ({"prefill_chunk": 32768, "state_bytes": 64 * GIB}, "a context of 4096 would fit"),
        ({"prefill_chunk": "auto:x"}, "prefill_chunk"),
        ({"device_bytes": 8 * GIB}, "8.0 GiB of GPU memory is free.*cannot run here"),
        ({"device_bytes": 4 * GIB, "platform": "cpu"}, "of RAM is free"),
        ({"prefill_chunk": 0}, "prefill_chunk"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(Ds4jaxError, match=message):
        plan(**options)


def test_the_cache_size_that_a_refusal_offers_does_fit():
    with pytest.raises(Ds4jaxError) as refusal:
        plan(expert_cache="20GiB")
    offered = re.search(r"expert_cache of (\w+) would fit", str(refusal.value))[1]
    assert plan(expert_cache=offered).pool_bytes > 14 * GIB


@pytest.mark.parametrize(("free", "context", "resident"), [(16e9, 32768, True), (5e9, 8192, True), (2e9, 4096, False)])
def test_granite_suits_a_laptop(free, context, resident):
    def footprint_at(context):
        return footprint(98304 * context)._replace(scratch_bytes_per_token=180224)

    assert default_context(GRANITE, footprint_at, int(free)) == context
    made = plan_for(
        GRANITE, footprint_at, context=context, platform="cpu", device_bytes=int(free), host_bytes=int(free)
    )
    assert made.streaming != resident


def test_streamed_experts_of_like_size_share_a_pool_and_resident_ones_are_not_padded():
    types = itertools.product(("IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S"), ("Q2_0", "IQ4_NL"))
    layouts = tuple(layout(gate, gate, down, embed=2560, hidden=640) for gate, down in types) * 5
    files, size_bytes = model(4 * GIB, layouts, 512), 512 * sum(own.record_bytes for own in layouts)
    streamed, resident = plan(files, device_bytes=24 * GIB, host_bytes=64 * GIB), plan(files, device_bytes=80 * GIB)
    assert len(streamed.pools) == 3 and all(pool.slots >= 512 for pool in streamed.pools)
    assert size_bytes == resident.pool_bytes < streamed.expert_bytes < 1.1 * size_bytes
    for own in streamed, resident:
        by_layer = {layer: kind for pool in own.pools for layer, kind in zip(pool.layers, pool.layouts, strict=True)}
        assert by_layer == dict(enumerate(layouts))


def test_sizes():
    sizes = {"auto": None, 3: 30, " 3 ": 30, "12GiB": 12 * GIB, "1.5 gb": 1_500_000_000, "7B": 7, "2kib": 2048}
    assert {size: budget_bytes("cache", size, 10) for size in sizes} == sizes
    for size in ("", "12G", "-1", -1, 1.5, True, None, "1e9", "lots"):
        with pytest.raises(Ds4jaxError, match="cache must be"):
            budget_bytes("cache", size, 10)


V1 = "memory/memory.limit_in_bytes", "memory/memory.usage_in_bytes", "memory/memory.stat"
V2 = "memory.max", "memory.current", "memory.stat"


@pytest.mark.parametrize(
    ("names", "texts", "free"),
    [
        (V2, ("1000\n", "900\n", "anon 600\nactive_file 100\ninactive_file 200\n"), 400),
        (V2, ("max\n", "900\n", "active_file 100\ninactive_file 200\n"), 5000),
        (V1, ("1000\n", "900\n", "total_active_file 10\ntotal_inactive_file 20\n"), 130),
        (V1, (f"{2**63 - 4096}\n", "900\n", "total_active_file 10\ntotal_inactive_file 20\n"), 5000),
        ((), (), 5000),
    ],
)
def test_a_containers_limit_counts_and_its_file_cache_is_free(tmp_path, monkeypatch, names, texts, free):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=5000))
    (tmp_path / "memory").mkdir()
    for name, text in zip(names, texts, strict=True):
        (tmp_path / name).write_text(text)
    assert machine.free_host_bytes(tmp_path) == free


def test_a_limit_on_a_group_above_the_processs_own_counts(tmp_path):
    (tmp_path / "job" / "task").mkdir(parents=True)
    (tmp_path / "membership").write_text("0::/job/task\n")
    for name, text in zip(V2, ("1000", "900", "active_file 0\ninactive_file 0"), strict=True):
        (tmp_path / "job" / name).write_text(text)
    assert machine.free_host_bytes(tmp_path, tmp_path / "membership") == 100


def test_load_keeps_within_the_models_context_and_reports_progress(tiny_granite):
    calls = []
    assert ds4jax.load(tiny_granite, dtype="float32", progress=lambda *call: calls.append(call)).context == 4096
    assert calls == sorted(calls) and calls[-1][0] == calls[-1][1]


@pytest.mark.parametrize(
    "option",
    [
        {"context": 0},
        {"context": 4097},
        {"dtype": "int8"},
        {"device": "tpu"},
        {"host_cache": "x"},
        {"model": None},
        {"gpu_memory": 16},
        {"vram_reserve_mib": -1},
        {"expert_profile": 3},
    ],
    ids=str,
)
def test_load_names_a_bad_argument(tiny_granite, option):
    with pytest.raises(Ds4jaxError, match=f"{next(iter(option))} must be"):
        ds4jax.load(**{"model": tiny_granite} | option)
