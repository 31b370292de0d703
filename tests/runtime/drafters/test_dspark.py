"""DSpark for V4, with its experts resident or streamed. The reference data checks its equations."""

import dataclasses
import os

import jax
import numpy as np
import pytest

import ds4jax
from benchmarks.synthetic import SHAPES, dspark
from benchmarks.synthetic.metadata import metadata
from benchmarks.synthetic.tensors import model_tensors
from ds4jax.cli.plan import memory_lines
from ds4jax.options import DraftOptions
from tests.experts.spoiling import spoilt
from tests.memory.answers import answers, scheduler_for
from tests.model_files import write_floats
from tests.qwen_files import load_unoptimised

pytestmark = pytest.mark.slow
SHAPE = dataclasses.replace(SHAPES["tiny"], layers=2, hash_layers=0, heads=2, experts=6, experts_used=2, expert_dim=256)
PROMPT = np.random.default_rng(0).integers(3, 320, 20).tolist()


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dspark")
    path = write_floats(folder / "v4.gguf", SHAPE, metadata(SHAPE, 1), list(model_tensors(SHAPE)))
    drafter = write_floats(folder / "dspark.gguf", SHAPE, dspark.metadata(SHAPE), dspark.tensors(SHAPE))
    return lambda **options: load_unoptimised(path, mtp=drafter, context=64, prefill_chunk=32, **options)


def forced(engine):
    """A text of the drafter's own tokens."""
    (answer,) = answers(scheduler_for(engine, 1, DraftOptions()), [PROMPT], 20, forced_acceptance=1.0)
    assert answer.sequence.accepted == answer.sequence.drafted == 15  # one token, three steps of six, and one more
    return answer.tokens


def test_streamed_experts_give_the_same_drafts_and_a_failed_read_is_an_error(load, monkeypatch):
    reports, resident = [], load()
    engine = load(expert_cache=10, host_cache=5, progress=lambda *report: reports.append(report))
    (pool,), lines = engine.loaded.plan.draft_pools, "\n".join(memory_lines(engine.loaded.plan, gpu=False))
    assert (pool.slots, pool.host_slots, pool.keys) == (5, 3, 18) and not resident.loaded.plan.draft_pools
    assert "pool of the drafter's experts" in lines and reports[-1][0] == reports[-1][1]

    by_layers = forced(engine)
    monkeypatch.setattr(engine.loaded.pipeline.stages[0], "whole", True)  # as on a GPU
    assert by_layers == forced(engine) == forced(resident)
    if jax.default_backend() == "cpu":  # which is sure to fail this allocation after the call
        pools = engine.loaded.draft_pools.pools
        pools[0] = spoilt(pools[0])
        assert forced(engine) == by_layers
    os.truncate(engine.loaded.files.path.with_name("dspark.gguf"), 0)
    with pytest.raises(ds4jax.Ds4jaxError, match=r"dspark\.gguf"):
        forced(engine)
