import gc
import os

import huggingface_hub.constants
import jax
import numpy as np
import pytest

import ds4jax
from tests.compiling import compile_quickly, configure, optimising, with_room_for_frames
from tests.model_files import rewrite_gguf, write_deepseek, write_granite

# Several engines, and the commands that tests start, share one card.
os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
os.environ["DS4JAX_NO_PROGRESS"] = "1"  # or what a command prints would depend on how busy the machine is

gc.set_threshold(100_000)  # tracing makes millions of objects that last

# XLA starts a thread for each core, and they spin while they wait. So each worker gets cores of its own.
if (worker := os.environ.get("PYTEST_XDIST_WORKER")) and hasattr(os, "sched_setaffinity"):
    cores, workers = sorted(os.sched_getaffinity(0)), int(os.environ["PYTEST_XDIST_WORKER_COUNT"])
    os.sched_setaffinity(0, cores[int(worker.removeprefix("gw")) :: workers] or cores)


# These go first, or one worker would end the run alone.
SLOWEST = {
    "test_deepseek_fixture", "test_granite", "test_shapes", "test_lowering", "test_qwen_fixture", "test_qwen",
    "test_passes", "test_moe", "test_matmul", "test_check", "test_tiers", "test_layouts",
    "test_deepseek41", "test_deepseek41_fixture", "test_devices", "test_head", "test_served",
}  # fmt: skip


def pytest_addoption(parser):
    parser.addoption("--share", default="0/1", metavar="I/N", help="run only every Nth test, from the Ith")
    parser.addoption("--programs", metavar="FOLDER", help="keep compiled programs here, for other runs")
    parser.addoption("--xla-defaults", action="store_true", help="compile with XLA's defaults, which takes far longer")


def pytest_configure(config):
    if not config.getoption("xla_defaults"):
        compile_quickly()


def pytest_runtest_protocol(item, nextitem):
    return with_room_for_frames(item.config.pluginmanager.get_plugin("runner").pytest_runtest_protocol, item, nextitem)


@pytest.hookimpl(trylast=True)  # after -k
def pytest_collection_modifyitems(config, items):
    index, count = map(int, config.getoption("share").split("/"))
    items[:] = sorted(items[index::count], key=lambda item: item.path.stem not in SLOWEST)


@pytest.fixture(scope="session", autouse=True)
def program_cache(tmp_path_factory, pytestconfig):
    """Keeps compiled programs and expert profiles out of the user's home, in child processes too."""
    # Workers share it.
    base = tmp_path_factory.getbasetemp()
    folder = pytestconfig.getoption("programs") or str((base.parent if worker else base) / "programs")
    os.environ.setdefault("HF_HOME", huggingface_hub.constants.HF_HOME)  # which would follow the next line
    os.environ["XDG_CACHE_HOME"] = str(base / "cache")
    configure("jax_compilation_cache_dir", folder)
    configure("jax_persistent_cache_min_compile_time_secs", 0.05)


@pytest.fixture(scope="module", autouse=True)
def frozen_heap():
    """Spares the collector, which tests also call, its passes over all that earlier modules left in JAX's caches."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="module")
def optimised():
    """For a module whose programs take longer to run than to compile."""
    with optimising():
        yield


@pytest.fixture
def home(tmp_path, monkeypatch):
    """What `~` means. The working folder is another, and must stay empty."""
    for name in ("home", "work"):
        (tmp_path / name).mkdir()
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path / "work")
    yield tmp_path / "home"
    assert not os.listdir(tmp_path / "work")


@pytest.fixture(scope="session")
def tiny_granite(tmp_path_factory):
    return write_granite(tmp_path_factory.mktemp("granite"))


@pytest.fixture(scope="session")
def tiny_engine(tiny_granite):
    """With every expert resident."""
    return ds4jax.load(tiny_granite, context=128, prefill_chunk=32, dtype="float32")


@pytest.fixture(params=["in turn", "running ahead", "on the device"])
def any_loop(request, monkeypatch):
    """Makes an engine decode as on a CPU, as on several GPUs, and as on one."""

    def use(engine):
        monkeypatch.setattr(engine.loaded, "runs_ahead", request.param == "running ahead")
        monkeypatch.setattr(engine.loaded.pipeline.stages[0], "whole", request.param == "on the device")
        return engine

    return use


@pytest.fixture
def spoil_logits(monkeypatch):
    """Makes an engine's logits NaN after the token at a position."""

    def spoil(engine, position):
        def spoilt(caches, batch, taps, decode=engine.loaded.pipeline.decode):
            logits, tapped = decode(caches, batch, taps)
            return jax.numpy.where((batch.positions == position)[..., None], np.nan, logits), tapped

        monkeypatch.setattr(engine.loaded.pipeline.stages[0], "whole", False)
        monkeypatch.setattr(engine.loaded.pipeline, "decode", spoilt)

    return spoil


@pytest.fixture(scope="session")
def pro_file(tmp_path_factory):
    """A DeepSeek with Pro's ratios (128, 128, 4), seven experts, BF16 routers, and Q4_K experts in its last layer."""
    folder = tmp_path_factory.mktemp("pro")
    plain = write_deepseek(folder / "plain.gguf", layers=3, hash_layers=2, lead_ratio=128, experts=7, expert_dim=256)
    retype = {"*.ffn_gate_inp.weight": "BF16", "blk.2.*_exps.weight": "Q4_K"}
    return rewrite_gguf(plain, folder / "pro.gguf", retype=retype)[0]


@pytest.fixture(scope="session")
def load_pro():
    return lambda path, **options: ds4jax.load(path, context=384, prefill_chunk=32, dtype="float32", **options)


@pytest.fixture(scope="session")
def pro(pro_file, load_pro):
    return load_pro(pro_file)


@pytest.fixture(scope="session")
def tokens():
    """Enough to pass the window, end a group of 128, and give the indexer more rows than it may select."""
    return np.random.default_rng(0).integers(3, 320, 150)


@pytest.fixture(scope="session")
def pro_logits(pro, tokens):
    return pro.logits(tokens)
