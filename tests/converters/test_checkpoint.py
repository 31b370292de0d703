import contextlib
import errno
import os
import shutil
import signal
import subprocess
import sys
import zlib
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from converters import convert, open_model
from converters.checkpoint import journal, orbax_process, writer
from converters.checkpoint.manifest import JOURNAL, MANIFEST
from tests.converters.checks import (
    assert_same_model,
    assert_same_weights,
    edit_json,
    expert_values,
    record,
    refused,
    values,
)
from tests.model_files import GRANITE_CONFIG, granite_weights, rewrite_gguf, write_deepseek, write_granite

gguf = pytest.importorskip("gguf")

VERSION_1 = Path(__file__).parent / "checkpoint_v1"
ITEM_BYTES = 150_000  # below the size of the tiny embeddings
saving_in_child = orbax_process.saving


@pytest.fixture(autouse=True)
def small_items_saved_in_process(monkeypatch):
    """Starting the child takes seconds, so only the tests about it do."""
    monkeypatch.setattr(writer, "ITEM_BYTES", ITEM_BYTES)
    monkeypatch.setattr(orbax_process, "saving", lambda lock: contextlib.nullcontext(orbax_process.save))


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def small_gguf(tmp_path):
    return write_deepseek(tmp_path / "small.gguf", layers=3, heads=2, experts=6, expert_dim=256)


def contents(folder):
    return {path.relative_to(folder): zlib.crc32(path.read_bytes()) for path in folder.rglob("*") if path.is_file()}


def interrupt(source, out, *, fraction, error=KeyboardInterrupt, **options):
    def progress(done, total):
        if done > fraction * total:
            raise error

    with contextlib.suppress(KeyboardInterrupt):
        convert(source, out, progress=progress, **options)


def flip_byte(path, offset):
    data = bytearray(path.read_bytes())
    data[offset] ^= 1
    path.write_bytes(data)


def run_python(code, *arguments):
    command = [sys.executable, "-c", code, *map(str, arguments)]
    return subprocess.run(command, cwd=Path(__file__).parents[2], check=False).returncode


def test_a_checkpoint_reads_like_its_source(small_gguf, out):
    reports = []
    convert(small_gguf, out, progress=lambda *report: reports.append(report))

    assert_same_model(out, small_gguf)
    assert reports == sorted(reports) and reports[0][0] == 0 and reports[-1][0] == reports[-1][1]
    model, source = open_model(out), open_model(small_gguf)
    np.testing.assert_array_equal(model.read("token_embd", range(290, 300)), source.read("token_embd")[290:300])


def test_expert_records_start_on_4_kib_boundaries(out):
    convert(VERSION_1, out)
    expected = record(open_model(VERSION_1), 0, 1)

    assert 4096 < expected.nbytes < 8192
    assert (out / "experts/layer-000.bin").read_bytes()[8192:] == expected.tobytes().ljust(8192, b"\0")


def test_converting_again_does_not_vouch_for_a_broken_checkpoint(out):
    convert(VERSION_1, out)
    (out / "experts/layer-000.bin").unlink()
    with refused("layer-000.bin: no such file"):
        convert(VERSION_1, out)


def test_orbax_restores_the_dense_weights_in_bounded_items(granite, out):
    import orbax.checkpoint as ocp

    convert(granite, out)
    items = [ocp.PyTreeCheckpointer().restore(path) for path in sorted((out / "dense").iterdir())]

    assert max(sum(array.nbytes for array in item.values()) for item in items) <= ITEM_BYTES
    arrays, source = {name: array for item in items for name, array in item.items()}, open_model(granite)
    np.testing.assert_array_equal(arrays["blk.1.attn_q"], source.read("blk.1.attn_q"))
    np.testing.assert_array_equal(arrays["token_embd.from_row_292"], source.read("token_embd")[292:])


def test_a_stored_version_1_checkpoint_still_decodes_to_the_same_values():
    model = open_model(VERSION_1)
    decoded = [values(model, name) for name in model.tensors] + expert_values(model, 0, 1)

    assert (model.architecture, model.config["logit_scale"], model.vocabulary.stops) == ("granitemoe", 6.0, [0])
    assert zlib.crc32(np.concatenate(decoded, axis=None)) == 0x71CC1154


def test_q8_0_rounds_as_gguf_does_and_spares_norms_and_routers(granite, out):
    convert(granite, out, quantize="Q8_0")
    model, source = open_model(out), open_model(granite)

    def rounded(matrix):
        kind = gguf.GGMLQuantizationType.Q8_0
        return gguf.dequantize(gguf.quantize(np.asarray(matrix), kind), kind)

    for name, info in model.tensors.items():
        spared = name.endswith(("norm", "ffn_gate_inp"))
        assert info.format.name == ("BF16" if spared else "Q8_0")
        np.testing.assert_array_equal(
            values(model, name), values(source, name) if spared else rounded(values(source, name))
        )
    np.testing.assert_array_equal(expert_values(model, 1, 5), rounded(expert_values(source, 1, 5)))


def test_q8_0_leaves_quantised_tensors_alone(small_gguf, out):
    convert(small_gguf, out, quantize="q8_0")
    model, source = open_model(out), open_model(small_gguf)
    assert [name for name in model.tensors if model.tensors[name] != source.tensors[name]] == ["token_embd"]
    np.testing.assert_array_equal(record(model, 2, 3), record(source, 2, 3))


def test_q8_0_refuses_weights_that_it_cannot_hold(granite, out):
    from safetensors.numpy import save_file

    weights = granite_weights(GRANITE_CONFIG, seed=1)
    weights["model.embed_tokens.weight"][3, 4] = np.nan
    save_file(weights, granite / "model.safetensors")
    with refused("'token_embd' has a weight that is not finite"):
        convert(granite, out, quantize="q8_0")


def test_a_killed_conversion_says_how_to_resume_and_resumes_to_the_same_bytes(granite, out, tmp_path):
    code = (
        f"import os, sys, converters.checkpoint.writer; converters.checkpoint.writer.ITEM_BYTES = {ITEM_BYTES}\n"
        "converters.convert(*sys.argv[1:], progress=lambda done, total: done > 0.8 * total and os.kill(os.getpid(), 9))"
    )
    assert run_python(code, granite, out) == -signal.SIGKILL
    with refused(f"unfinished; resume it with: ds4jax convert {granite} {out}"):
        open_model(out)

    reports = []
    convert(granite, out, progress=lambda done, total: reports.append(done / total))
    convert(granite, tmp_path / "whole")

    assert 0.5 < reports[0] < 0.8
    assert contents(out) == contents(tmp_path / "whole")


def test_converting_starts_no_jax_back_end(granite, out):
    code = (
        "import sys, converters, jax; converters.convert(*sys.argv[1:])\n"
        "jax.config.update('jax_num_cpu_devices', 3)  # raises once any back end has started"
    )
    assert run_python(code, granite, out) == 0
    assert_same_model(out, granite)


def test_a_failure_in_the_child_is_reported(tmp_path):
    (blocker := tmp_path / "file").touch()
    with blocker.open() as lock, saving_in_child(lock.fileno()) as save:
        with pytest.raises(OSError, match="directory"):
            save(blocker / "item", {"rows": np.ones((1, 4), np.int32)})
        with pytest.raises(OSError, match="ended with status"):
            save(tmp_path, {"rows": np.ones((1, 4), np.int32)})


@pytest.mark.parametrize("fraction", [0.05, 0.9])
def test_a_full_disk_resumes_to_the_same_bytes_even_if_parts_were_deleted(granite, out, tmp_path, fraction):
    with refused("No space left on device.*resumes"):
        interrupt(granite, out, fraction=fraction, error=OSError(errno.ENOSPC, "No space left on device"))
    assert not (out / MANIFEST).exists()
    shutil.rmtree(out / "dense/0000")

    convert(granite, out)
    convert(granite, tmp_path / "whole")
    assert contents(out) == contents(tmp_path / "whole")


def test_too_little_space_is_found_before_writing(granite, out, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=1000))
    with refused("needs 0.01 GiB more"):
        convert(granite, out)
    assert not (out / "dense").exists()


@pytest.mark.parametrize("fraction", [0.05, 1], ids=["unfinished", "finished"])
def test_another_source_or_option_is_refused_and_the_same_accepted(granite, out, tmp_path, fraction):
    interrupt(granite, out, fraction=fraction)
    before = contents(out)
    with refused("another source or with other options"):
        convert(write_granite(tmp_path / "other", seed=2), out)
    with refused("another source or with other options"):
        convert(granite, out, quantize="q8_0")
    assert contents(out) == before

    convert(granite, out)
    assert not (out / JOURNAL).exists()
    assert_same_model(out, granite)


def test_wrong_arguments_change_nothing(granite, out):
    before = contents(granite)
    with refused("holds other files"):
        convert(granite, granite)
    with refused("this is a file"):
        convert(granite, granite / "config.json")
    with refused("only choice is q8_0"):
        convert(granite, out, quantize="q4_k")
    with refused("linked only to a GGUF"):
        convert(granite, out, link_experts=True)
    assert contents(granite) == before and not out.exists()


def test_a_second_conversion_cannot_enter_the_folder(granite, out, monkeypatch):
    monkeypatch.setattr(journal, "LOCK_WAIT_SECONDS", 0)

    def convert_again(done, total):
        with refused("another conversion is writing"):
            convert(granite, out)

    convert(granite, out, progress=convert_again)
    assert_same_model(out, granite)


def test_linked_experts_follow_a_folder_that_moves_and_can_be_copied_in(small_gguf, tmp_path):
    (home := tmp_path / "home").mkdir()
    convert(rewrite_gguf(small_gguf, home / "model.gguf", shards=2)[1], home / "out", link_experts=True)
    moved = home.rename(tmp_path / "moved")

    assert not (moved / "out/experts").exists()
    assert_same_model(moved / "out", small_gguf)
    convert(moved / "out", tmp_path / "copied")
    shutil.rmtree(moved)
    assert_same_weights(open_model(tmp_path / "copied"), open_model(small_gguf))


def test_a_linked_gguf_that_changed_or_left_is_noticed(small_gguf, out):
    convert(small_gguf, out, link_experts=True)

    flip_byte(small_gguf, -100)
    with refused(r"small.gguf: .*the file changed.*\(layer 2, expert 5\)"):
        record(open_model(out), 2, 5)
    for changes in ({"seed": 2, "experts": 6}, {"experts": 7}):
        write_deepseek(small_gguf, layers=3, heads=2, expert_dim=256, **changes)
        with refused("small.gguf: .*the file changed"):
            open_model(out)
    small_gguf.unlink()
    with refused("small.gguf: no such file; it holds the experts"):
        open_model(out)


def test_float_experts_cannot_be_both_linked_and_quantised(small_gguf, out, tmp_path):
    (path,) = rewrite_gguf(small_gguf, tmp_path / "float.gguf", retype={"blk.0.ffn_up_exps.weight": "F16"})
    with refused("both quantised and linked"):
        convert(path, out, quantize="q8_0", link_experts=True)


def test_damaged_weights_fail_their_checksums(out):
    shutil.copytree(VERSION_1, out)
    flip_byte(out / "dense/0000/token_embd/0.0", 50)
    flip_byte(out / "experts/layer-000.bin", 8192 + 50)
    model = open_model(out)

    record(model, 0, 0)
    with refused("token_embd/0.0: the checksum is wrong"):
        model.read("token_embd")
    with refused(r"layer-000.bin: the checksum is wrong.*\(layer 0, expert 1\)"):
        record(model, 0, 1)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda out: os.truncate(out / "experts/layer-000.bin", 5000), "layer-000.bin: the file is cut short"),
        (lambda out: shutil.rmtree(out / "dense/0000/output_norm"), "output_norm/0.0: no such file"),
        (lambda out: edit_json(out / MANIFEST, format_version=2), "format version 2.*upgrade ds4jax"),
        (lambda out: edit_json(out / MANIFEST, content={}), "damaged or was edited"),
        (lambda out: os.truncate(out / MANIFEST, 100), "not valid JSON"),
    ],
)
def test_a_damaged_or_newer_checkpoint_is_refused_when_opened(out, damage, message):
    damage(shutil.copytree(VERSION_1, out))
    with refused(message):
        open_model(out)


def test_a_manifest_saved_in_another_encoding_reads_the_same(out):
    path = shutil.copytree(VERSION_1, out) / MANIFEST
    path.write_text(path.read_text() + "\n", "utf-16", newline="\r\n")
    assert_same_model(out, VERSION_1)
