from types import SimpleNamespace

import jax
import numpy as np
import pytest

import ds4jax
from converters.model import TensorInfo
from ds4jax import Ds4jaxError
from ds4jax.checks import split_setting
from ds4jax.cli.plan import memory_lines
from ds4jax.memory.plan import GIB, MIB, DraftBytes, Room
from ds4jax.models.base import Footprint, LayerCache
from ds4jax.options import LoadOptions
from ds4jax.runtime.split.planning import Planner
from pallas_kernels.quant import FORMATS, ExpertLayout
from tests.memory.test_plan import plan_for

# Qwen's sizes, and its counts of each type in an order of our own.
GATES = ["IQ2_XXS"] * 9 + ["IQ2_XS"] * 10 + ["IQ2_S"] * 10 + ["IQ3_XXS"] * 6 + ["IQ3_S"] * 13
DOWNS = np.random.default_rng(0).permutation(["Q2_0"] * 30 + ["IQ4_NL"] * 18)
QWEN = SimpleNamespace(
    config={"expert_count": 512, "expert_used_count": 10},
    tensors={
        name: TensorInfo(FORMATS["F32"], (mib * 256, 1024))
        for name, mib in ({"token_embd": 260, "output": 420} | {f"blk.{i}.all": 67 for i in range(48)}).items()
    },
    expert_layouts=tuple(
        ExpertLayout.of(FORMATS[gate], FORMATS[gate], FORMATS[down], embed=2560, hidden=640)
        for gate, down in zip(np.random.default_rng(1).permutation(GATES), DOWNS, strict=True)
    ),
)
CARRY = jax.ShapeDtypeStruct((4, 2560), np.float32)


def footprint_at(context):
    return Footprint((LayerCache((), jax.ShapeDtypeStruct((512 * context,), np.int8)),) * 48, 300_000, (), CARRY)


def plan(*gibs, starts=None, draft_bytes=0, hosts="aaaa", ram_gib=32, kv_ram=(), **changes):
    card, draft = SimpleNamespace(platform="gpu", device_kind="GPU"), DraftBytes(draft_bytes)
    rooms = [Room(card, gib * GIB, ram_gib * GIB, host) for gib, host in zip(gibs, hosts, strict=False)]
    planner = Planner(QWEN, lambda context: footprint_at(context)._replace(ram_bytes=kv_ram), rooms, draft)
    return planner.plan(starts or planner.balanced(65536), LoadOptions(context=65536, **changes))


def test_three_pools_fill_one_card_with_the_same_fraction_each_and_a_whole_layer():
    options = {"prefill_chunk": "auto:32768", "device_bytes": 15 * GIB, "host_bytes": 64 * GIB}
    made = plan_for(QWEN, footprint_at, context=65536, **options)
    assert len(made.pools) == 3 and made.chunk == 32768 and 15 * GIB - 20 * MIB < made.device_bytes <= 15 * GIB
    for pool in made.pools:
        assert pool.slots / pool.keys == pytest.approx(made.pool_bytes / made.expert_bytes, rel=0.02)
        assert pool.host_slots == pool.keys and pool.slots >= pool.experts


@pytest.mark.parametrize("gibs", [(15, 15), (11, 23), (23, 11, 15)])
def test_auto_fills_each_card_with_about_the_same_fraction_of_its_experts(gibs):
    made = plan(*gibs)
    assert [layer for card in made.stages for layer in card.layers] == list(range(48))
    fractions = [card.plan.pool_bytes / card.plan.expert_bytes for card in made.stages]
    assert min(fractions) > 0.75 * max(fractions)
    for card, gib in zip(made.stages, gibs, strict=True):
        assert card.plan.device_bytes <= gib * GIB and card.plan.chunk == made.chunk
        assert sorted(layer for pool in card.plan.pools for layer in pool.layers) == list(card.layers)
    assert made.dense_bytes == (260 + 420 + 48 * 67) * MIB and made.state_bytes == 48 * 512 * 65536


def test_a_draft_head_takes_room_on_the_last_card_with_a_copy_of_the_embedding():
    plain, drafting = (plan(15, 15, starts=(24,), draft_bytes=size).stages for size in (0, GIB))
    assert [b.plan.dense_bytes - a.plan.dense_bytes for a, b in zip(plain, drafting, strict=True)] == [
        0,
        GIB + 260 * MIB,
    ]


def test_a_machines_ram_goes_to_its_cards_that_stream():
    def held(made):
        return [sum(p.host_slots * p.slot_bytes for p in card.plan.pools) / GIB for card in made.stages]

    assert sum(held(plan(15, 15, host_cache="10GiB"))) == pytest.approx(10, rel=0.01)
    assert held(plan(78, 15, starts=(24,), host_cache="10GiB")) == pytest.approx([0, 10], rel=0.01)
    assert held(plan(15, 15, hosts="ab", host_cache="10GiB")) == pytest.approx([10, 10], rel=0.01)
    assert all(pool.host_slots == pool.keys for pool in plan(15, 15, ram_gib=64).pools)
    with pytest.raises(Ds4jaxError, match="host_cache 30GiB is too much"):
        plan(15, 15, host_cache="30GiB")


def test_the_keys_and_values_of_all_a_machines_cards_come_out_of_its_ram():
    options = {"starts": (3, 24), "kv_resident": 4096, "kv_ram": (0, 0, 0, GIB) * 12}
    before, after = plan(15, 15, 15, starts=(3, 24)), plan(15, 15, 15, **options)
    assert [card.plan.kv_ram_bytes / GIB for card in after.stages] == [0, 6, 6]
    assert (after.kv_resident, after.kv_ram_bytes) == (4096, 12 * GIB)
    assert after.scratch_bytes - before.scratch_bytes == 2 * GIB
    assert before.host_bytes - after.host_bytes == pytest.approx(0.75 * 12 * GIB, rel=0.01)
    assert plan(15, 15, 15, hosts="aab", ram_gib=14, **options).kv_resident
    with pytest.raises(Ds4jaxError, match=r"kv_resident keeps 6\.0 GiB of keys and values in RAM, but only 3\.8 GiB"):
        plan(15, 15, 15, ram_gib=14, **options)


def test_the_plan_shows_each_card_and_names_one_that_is_too_small():
    titles = [line[:30].strip() for line in memory_lines(plan(15, 15, starts=(26,)), gpu=True) if line[0] != " "]
    assert titles[:3] == ["Card 0 (GPU): layers 0 to 25", "Card 1 (GPU): layers 26 to 47", "RAM"]
    with pytest.raises(Ds4jaxError, match=r"card 1, with layers 2 to 47: 3\.0 GiB of GPU memory is free"):
        plan(15, 3, starts=(2,))


def test_settings():
    values = None, " Auto", 26, "16, 32", [16, 32]
    assert [split_setting("split", value) for value in values] == [(), None, (26,), (16, 32), (16, 32)]


@pytest.mark.parametrize(
    ("split", "message"),
    [
        *((split, "leaves a card with no layer") for split in (0, "3,2", "1,1")),
        *((split, "layer_split must be") for split in ("", -1, 1.5, True, "1,", [], ["1"])),
        (2, "past the model's last layer, which is 1"),
        (1, "makes 2 parts, but JAX finds only 1 CPU device"),
    ],
)
def test_a_bad_split_is_refused_before_anything_loads(tiny_granite, split, message):
    with pytest.raises(Ds4jaxError, match=message):
        ds4jax.load(tiny_granite, device="cpu", layer_split=split, progress=lambda *_: pytest.fail("it loads"))
