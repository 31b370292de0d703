import ast
import collections
import json
import os
import pickle
import re
import shutil
import struct
import zipfile
from pathlib import Path

import psutil
import pytest

from converters import Ds4jaxError, limits, open_model
from converters.checkpoint.manifest import MANIFEST, checksum, json_checksum
from ds4jax.experts.profile import read_profile
from tests.converters.checks import assert_same_model, edit_json, refused
from tests.reliability.damage import edit_gguf
from tests.reliability.mutate import mutate
from tests.reliability.subjects import load_model, write_subjects

ROOT = Path(__file__).parents[2]
FRAMING = "from multiprocessing.connection import Connection\n"


@pytest.fixture(scope="module")
def subjects(tmp_path_factory, tiny_engine):
    return write_subjects(tmp_path_factory.mktemp("subjects"), tiny_engine)


@pytest.fixture
def copy(subjects, tmp_path):
    return lambda kind: shutil.copytree(subjects[kind].folder, tmp_path / "copy")


def test_mutated_files_load_or_are_refused_in_one_line(subjects):
    for subject in subjects.values():
        if not subject.writes:
            subject.load()
    results = list(mutate(subjects, range(120), floods=False, held_bytes=psutil.Process().memory_info().rss))
    assert not [f"{result.name}: {result.detail}" for result in results if result.outcome == "fault"]
    assert {result.kind for result in results if result.outcome == "refused"} == subjects.keys()
    assert collections.Counter(result.outcome for result in results)["loaded"] > 10


def test_an_error_is_one_short_line_whatever_it_quotes():
    assert str(Ds4jaxError("é\n\x1b[2J\u2028\ud800")) == r"é\n\x1b[2J\u2028\ud800"
    assert str(Ds4jaxError(f"file: {'x' * 10**6}: cause")) == f"file: {'x' * 1994} … {'x' * 1993}: cause"


def array(kind, count, item_bytes):
    return 9, struct.pack("<IQ", kind, count) + bytes(count * item_bytes)


def setting(key, value):
    return lambda keys, tensors: next(entry for entry in keys if entry[0].endswith(key)).__setitem__(1, value)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda keys, tensors: keys.append(["more", array(0, 2**21, 1)]), "limit is 2,097,152 values"),
        (lambda keys, tensors: keys.append(["more", array(8, 2**20, 8)]), "limit is 1,048,576 strings"),
        (lambda keys, tensors: keys.append(["more", array(9, 2**16, 12)]), "65,536 keys, tensors and arrays"),
        (lambda keys, tensors: keys.append(["more", (8, struct.pack("<Q", 2**26))]), "limit is 67,108,864 bytes"),
        (lambda keys, tensors: keys.append(keys[0]), "a key appears twice"),
        (lambda keys, tensors: keys.append(["split.count", 513]), "split.count is 513"),
        (lambda keys, tensors: tensors[1].__setitem__(3, tensors[0][3] + 32), "overlap"),
        (setting(".block_count", 257), "block_count is 257.* to 256"),
        (setting(".expert_count", 1025), "expert_count is 1025.* to 1024"),
        (setting(".vocab_size", 2**18 + 1), "vocab_size is 262145.* to 262144"),
        (setting(".rope.scaling.factor", 1e-320), "factor is 1e-320"),
    ],
)
def test_a_gguf_past_a_limit_is_refused(copy, edit, message):
    edit_gguf(path := copy("GGUF") / "m.gguf", edit)
    with refused(message):
        open_model(path)


def test_shards_share_the_limits(copy, monkeypatch):
    monkeypatch.setitem(limits.GGUF_HEADER, "values", 5000)
    for path in (folder := copy("GGUF shards")).iterdir():
        edit_gguf(path, lambda keys, tensors: keys.append(["more", array(0, 2000, 1)]))
    with refused("limit is 5,000 values"):
        open_model(folder)


def long_header(path):
    path.write_bytes(struct.pack("<Q", 2**23 + 1))
    os.truncate(path, 2**24)


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("config.json", lambda path: os.truncate(path, 2**23 + 1), "limit is 8 MiB"),
        ("tokenizer.json", lambda path: os.truncate(path, 2**26 + 1), "limit is 64 MiB"),
        ("config.json", lambda path: path.write_text("[]," * 2**18), "more than 262,144 commas"),
        ("config.json", lambda path: edit_json(path, hidden_size=10**400), "hidden_size is inf"),
        ("model.safetensors", long_header, "limit of 8 MiB"),
        (
            "model.safetensors.index.json",
            lambda p: p.write_text(json.dumps({"weight_map": {i: str(i) for i in range(513)}})),
            "513 shards",
        ),
        ("tokenizer.json", lambda path: (path.unlink(), os.mkfifo(path)), "not a regular file"),
    ],
)
def test_a_folders_file_past_a_limit_is_refused(copy, name, damage, message):
    damage((folder := copy("safetensors")) / name)
    with refused(f"{name}: .*{message}"):
        open_model(folder)


def test_the_hubs_links_work_and_a_template_from_elsewhere_is_refused(subjects, copy, tmp_path):
    (snapshot := tmp_path / "repository/snapshots/commit").mkdir(parents=True)
    for blob in copy("safetensors shards").rename(tmp_path / "repository/blobs").iterdir():
        (snapshot / blob.name).symlink_to(f"../../blobs/{blob.name}")
    assert_same_model(snapshot, subjects["safetensors shards"].folder)

    (tmp_path / "private").write_text("secret")
    (snapshot / "chat_template.jinja").unlink()
    (snapshot / "chat_template.jinja").symlink_to(tmp_path / "private")
    with refused("chat_template.jinja: it is a link that leaves the model's folder"):
        open_model(snapshot)


def reseal(folder, edit):
    content = json.loads((folder / MANIFEST).read_bytes())["content"]
    edit(content)
    edit_json(folder / MANIFEST, content=content, crc32=json_checksum(content))


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda c: c.update(architecture="llama"), "'llama' is not supported"),
        (lambda c: c["config"].pop("logit_scale"), "config.logit_scale is missing"),
        (lambda c: c["tensors"]["output_norm"].update(shape=[16]), r"tensors.output_norm.shape is \[16\]"),
        (lambda c: c["tensors"]["output_norm"].update(type="Q2_K"), "output_norm cannot be Q2_K"),
        (lambda c: c["pieces"][0].update(item="../copy/dense/0000"), "is not the place of a piece"),
        (lambda c: c["pieces"].append(c["pieces"][0]), "out of place"),
        (lambda c: c["pieces"].pop(), "have 0 rows"),
        (lambda c: c["experts"].pop(), "the experts of 1 layers"),
        (lambda c: c["experts"][1]["crc32"].pop(), "a checksum each"),
        (lambda c: c["vocabulary"]["tokens"].pop(), "one token for each"),
        (lambda c: c["vocabulary"].update(stops=[]), "vocabulary.stops is"),
        (lambda c: c["vocabulary"]["tokens"].__setitem__(0, "x" * 129), "limit of 128 characters"),
    ],
)
def test_a_manifest_with_a_right_checksum_is_still_checked(copy, edit, message):
    reseal(folder := copy("Granite checkpoint"), edit)
    with refused(message):
        load_model(folder)


def test_a_checkpoints_hash_table_is_checked(copy):
    folder, name = copy("DeepSeek checkpoint"), "blk.0.ffn_gate_tid2eid"
    (table := open_model(folder).read(name))[5, 0] = 6
    table.tofile(next(folder.glob(f"dense/*/{name}/0.0")))
    reseal(folder, lambda c: next(p for p in c["pieces"] if p["tensor"] == name).update(crc32=checksum(table)))
    with refused("expert outside 0 to 5"):
        load_model(folder)


def test_a_loop_of_links_is_refused(tiny_engine, tmp_path):
    (loop := tmp_path / "loop").symlink_to(loop)
    for use in (open_model, tiny_engine.restore, lambda path: read_profile(path, (2, 8))):
        with refused("loop: "):
            use(loop)


def test_the_source_cannot_unpickle():
    banned = {"pickle", "_pickle", "cloudpickle", "dill", "joblib", "marshal", "shelve", "multiprocessing", "torch"}
    paths = [path for package in ("converters", "ds4jax", "pallas_kernels") for path in (ROOT / package).rglob("*.py")]
    assert len(paths) > 100
    for path in paths:
        text = path.read_text("utf-8")
        assert "allow_pickle" not in text, path
        if FRAMING in text:  # of its methods, only `recv` unpickles
            assert not re.search(r"\.recv\b", text), path
            text = text.replace(FRAMING, "")
        if any(name in text for name in banned):
            for node in ast.walk(ast.parse(text)):
                if isinstance(node, ast.Import | ast.ImportFrom):
                    modules = [getattr(node, "module", None) or alias.name for alias in node.names]
                    assert not banned & {module.partition(".")[0] for module in modules}, path


def test_pickles_and_pytorch_files_are_refused(copy, tiny_engine):
    ((folder := copy("safetensors")) / "model.safetensors").unlink()
    (folder / "pytorch_model.bin").write_bytes(pickle.dumps({"weight": [0.0] * 8}))
    with zipfile.ZipFile(folder / "model.pt", "w") as archive:
        archive.write(folder / "pytorch_model.bin", "model/data.pkl")
    with refused("model.safetensors: no such file"):
        open_model(folder)
    for path in (folder / "pytorch_model.bin", folder / "model.pt"):
        with refused("not a GGUF file"):
            open_model(path)
        with refused("not a state that ds4jax saved"):
            tiny_engine.restore(path)
