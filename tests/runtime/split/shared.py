import collections
import contextlib
import gc
import os
import socket
from pathlib import Path
from unittest import mock

import jax
import numpy as np
from jax._src import cache_key

from tests.qwen_files import load_unoptimised

TOKENS = np.random.default_rng(0).integers(3, 250, 13)


def load(model, **options):
    """With chunks of one token, prefill and decode have the same programs."""
    return load_unoptimised(model, **{"context": 64, "prefill_chunk": 1} | options)


@contextlib.contextmanager
def programs_for_any_device():
    """JAX's cache gives one GPU what was compiled for another. This has it do so for CPU devices."""
    hash_options = vars(cache_key)["_hash_serialized_compile_options"]
    with mock.patch.multiple(
        cache_key,
        _hash_accelerator_config=lambda *_: None,
        _hash_serialized_compile_options=lambda digest, options, **_: hash_options(digest, options, True),
    ):
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
        yield


def on_loopback():
    """A coordinator's address, and an environment in which nothing listens on any other interface."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    settings = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
    settings |= {"JAX_NUM_CPU_DEVICES": "1", "JAX_PLATFORMS": "cpu", "JAX_COORDINATOR_BIND_ADDRESS": address}
    return address, settings | {"PYTHONPATH": str(Path(__file__).with_name("loopback"))}


def held_bytes():
    """In all the arrays that are alive, by device."""
    buffers = {(x.device, x.unsafe_buffer_pointer()): x.nbytes for x in jax.live_arrays() if x.is_fully_addressable}
    held = collections.Counter()
    for (device, _), size_bytes in buffers.items():
        held[device] += size_bytes
    return held


def load_and_weigh(model, **options):
    """Also returns what each of this process's devices gains by loading, and then by a state."""
    gc.collect()
    before = held_bytes()
    engine = load(model, **options)
    gc.collect(1)
    loaded, _state, with_state = held_bytes(), engine.new_state(), held_bytes()
    return engine, [[loaded[d] - before[d], with_state[d] - loaded[d]] for d in jax.local_devices()]
