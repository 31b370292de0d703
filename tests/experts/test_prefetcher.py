import contextlib

import numpy as np

import ds4jax
from converters import open_model
from ds4jax.experts.prefetcher import Prefetcher
from tests.model_files import rewrite_gguf, write_deepseek


def test_the_next_layer_is_loaded_ahead_whichever_pool_it_is_in(tmp_path):
    """Layers 0 and 2 have one pool, with room for only one of them, and layer 1 has room for half of its experts."""
    plain = write_deepseek(tmp_path / "plain.gguf", layers=3, experts=8, expert_dim=256)
    (path,) = rewrite_gguf(plain, tmp_path / "mixed.gguf", retype={"blk.1.ffn_down_exps.weight": "Q8_0"})
    engine = ds4jax.load(path, context=32, expert_cache=13, host_cache=0, device="cpu")
    pools = list(engine.pools)
    assert [(pool.layers, len(pool.words)) for pool in pools] == [((0, 2), 8), ((1,), 4)]
    with contextlib.closing(Prefetcher(pools)) as prefetcher, contextlib.closing(open_model(path)) as files:
        for layer, (index, row, read) in enumerate([(0, 0, 12), (1, 0, 20), (0, 1, 20)]):
            prefetcher.deliver(layer)
            assert sum(pool.pager.traffic.from_disk for pool in pools) == read
            slots, words = np.array(pools[index].directory.slots[row]), np.array(pools[index].words)
            assert (slots >= 0).sum() == len(words)
            for expert in np.flatnonzero(slots >= 0):
                files.read_expert(layer, expert, record := np.empty_like(words[0]))
                np.testing.assert_array_equal(words[slots[expert]], record)
