"""Two versions of a model are never mixed, in a run, a checkpoint or a cache."""

import contextlib
import os
import shutil

import numpy as np
import pytest

import ds4jax
from converters import open_model
from converters.checkpoint.manifest import JOURNAL, MANIFEST
from converters.model import model_stamp
from ds4jax.options import DraftOptions
from ds4jax.runtime.runner import ModelRunner
from tests.converters.checks import assert_same_model, record, refused
from tests.model_files import overwrite, write_granite
from tests.qwen_files import qwen_draft_weights, write_qwen, write_weights
from tests.reliability.subjects import begin_conversion, quick_convert

LOADING = {"context": 128, "prefill_chunk": 32, "dtype": "float32"}
STREAMING = LOADING | {"expert_cache": 8, "host_cache": 0}
TOKENS = list(range(5, 35))


@pytest.fixture
def weights(tiny_granite, tmp_path):
    return shutil.copytree(tiny_granite, tmp_path / "model") / "model.safetensors"


@pytest.fixture(scope="module")
def other(tmp_path_factory):
    return write_granite(tmp_path_factory.mktemp("other"), seed=2) / "model.safetensors"


def test_a_file_that_is_overwritten_while_it_streams(weights, other):
    session = ds4jax.load(weights, **STREAMING).session()
    session.prefill(TOKENS)
    shutil.copy2(other, weights)
    with refused("model.safetensors: the file changed"):
        session.prefill(TOKENS)
    assert session.tokens == TOKENS


def test_names_and_modes_are_not_bytes(weights, other, tiny_engine, tmp_path):
    engine = ds4jax.load(weights, **STREAMING)
    weights.chmod(0o400)
    os.link(weights, tmp_path / "link")
    (tmp_path / "link").rename(tmp_path / "renamed")
    assert ds4jax.load(weights, **LOADING).loaded.identity.files == engine.loaded.identity.files
    os.replace(shutil.copy(other, tmp_path / "new"), weights)
    np.testing.assert_allclose(engine.logits(TOKENS), tiny_engine.logits(TOKENS), atol=1e-4)


def test_a_restarted_worker_would_notice_any_write(weights):
    before = ds4jax.load(weights, **LOADING).loaded.identity
    with contextlib.closing(open_model(weights)) as files:
        overwrite(weights, record(files, 1, 7).tobytes()[-512:])
    after = ds4jax.load(weights, **LOADING).loaded.identity
    assert before.model == after.model and before.files != after.files


@pytest.mark.parametrize("direct", [False, True])
def test_either_kind_of_read_notices(weights, direct):
    with contextlib.closing(open_model(weights)) as files:
        out = record(files, 1, 3)
        overwrite(weights)
        with refused(r"the file changed.*\(layer 1, expert 3\)"):
            files.read_expert(1, 3, out, direct=direct)


def test_a_file_that_is_overwritten_while_it_loads(weights):
    with refused("the file changed"):
        ds4jax.load(weights, progress=lambda done, total: overwrite(weights), **LOADING)


def test_a_file_that_is_overwritten_while_it_converts(weights, other, tmp_path):
    with refused("model.safetensors: the file changed"):
        quick_convert(weights, tmp_path / "out", progress=lambda done, total: shutil.copyfile(other, weights))
    with refused("the file changed"):
        quick_convert(weights, tmp_path / "out")
    assert not (tmp_path / "out" / MANIFEST).exists()


def test_a_resumed_conversion_keeps_no_part_of_a_file_whose_time_was_set_back(weights, other, tmp_path):
    begin_conversion(weights, out := tmp_path / "out")
    before = weights.stat()
    assert (out / JOURNAL).exists()
    shutil.copyfile(other, weights)
    os.utime(weights, ns=(before.st_atime_ns, before.st_mtime_ns))
    quick_convert(weights, out)
    assert_same_model(out, other)


@pytest.mark.parametrize("kind", ["GGUF", "checkpoint", "linked checkpoint"])
def test_the_stamp_covers_an_n_gram_table_wherever_it_lies(tmp_path, kind):
    def stamp():
        with contextlib.closing(open_model(model)) as files:
            return model_stamp(files), next(iter(files.tables.values())).file.path

    model = write_qwen(tmp_path)[0]
    if kind != "GGUF":
        quick_convert(model, model := tmp_path / "out", link_experts=kind != "checkpoint")
    before, table = stamp()
    assert stamp()[0] == before
    table.write_bytes(table.read_bytes())  # all of so small a table is in its checksum, so the bytes must stay
    assert stamp()[0] != before


def test_snapshots_are_bound_to_the_draft_head_and_sessions_are_not(tmp_path):
    def origins():
        loaded = ds4jax.load(model, mtp=head, **LOADING).loaded
        return ModelRunner(loaded).origin, ModelRunner(loaded, 1, DraftOptions()).origin

    model, head = write_qwen(tmp_path)[0], write_weights(tmp_path / "head.gguf", qwen_draft_weights())
    plain, drafting = origins()
    overwrite(head)
    assert [old == new for old, new in zip((plain, drafting), origins(), strict=True)] == [True, False]
