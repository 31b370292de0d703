import os

import jax
import pytest

import ds4jax
from tests.model_files import write_granite

# Several engines, and the commands that tests start, share one card.
os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"


@pytest.fixture(scope="session", autouse=True)
def program_cache(tmp_path_factory):
    """Keeps compiled programs out of the user's home, in child processes too."""
    folder = str(tmp_path_factory.mktemp("programs"))
    os.environ["JAX_COMPILATION_CACHE_DIR"] = folder
    jax.config.update("jax_compilation_cache_dir", folder)


@pytest.fixture(scope="session")
def tiny_granite(tmp_path_factory):
    return write_granite(tmp_path_factory.mktemp("granite"))


@pytest.fixture(scope="session")
def tiny_engine(tiny_granite):
    """With every expert resident."""
    return ds4jax.load(tiny_granite, context=128, prefill_chunk=32, dtype="float32")
