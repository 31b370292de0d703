import pytest

import ds4jax
from tests.cli.conftest import command, refusal  # noqa: F401
from tests.model_files import write_deepseek
from tests.qwen_files import write_qwen

DEEPSEEK = {"layers": 1, "hash_layers": 0, "lead_ratio": 4, "window": 16, "index_top_k": 8, "experts": 8}


@pytest.fixture(scope="session")
def deepseek_file(tmp_path_factory):
    return write_deepseek(tmp_path_factory.mktemp("deepseek") / "model.gguf", **DEEPSEEK, expert_dim=256)


@pytest.fixture(scope="session")
def deepseek(deepseek_file):
    return ds4jax.load(deepseek_file, context=128, prefill_chunk=32, dtype="float32")


@pytest.fixture(scope="session")
def qwen(tmp_path_factory):
    return ds4jax.load(write_qwen(tmp_path_factory.mktemp("qwen"))[0], context=384, prefill_chunk=32, dtype="float32")
