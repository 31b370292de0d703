"""Tiny files of every kind that ds4jax reads, and what it means to load each."""

import contextlib
import dataclasses
import json
import shutil
import warnings
from collections.abc import Callable
from pathlib import Path
from unittest import mock

import numpy as np

import ds4jax
from benchmarks.synthetic import SHAPES, write_draft
from converters import Ds4jaxError, convert, open_model
from converters.checkpoint import orbax_process, writer
from converters.checkpoint.manifest import JOURNAL, MANIFEST
from converters.draft import open_draft
from ds4jax.experts.profile import FORMAT, VERSION, read_profile
from ds4jax.options import LoadOptions
from ds4jax.runtime.opening import planned
from ds4jax.scheduler.block_hashes import BlockHashes, digest
from ds4jax.scheduler.prefix_cache import PrefixCache
from ds4jax.text import Tokenizer, chat_format
from tests.converters.checks import assert_same_model, record
from tests.model_files import GRANITE_TEMPLATE, rewrite_gguf, write_deepseek, write_granite

DEEPSEEK = {"layers": 3, "hash_layers": 1, "heads": 2, "index_heads": 2, "experts": 6, "expert_dim": 256}
GRANITE = {"hidden_size": 32, "intermediate_size": 32, "num_local_experts": 3}
SESSION = Path(__file__).parents[1] / "api/session_v1"  # of `write_granite`'s default model
HASHES = BlockHashes(digest(b""), range(301))


@dataclasses.dataclass
class Subject:
    folder: Path
    load: Callable[[], object]
    favourite: str = "*"  # a pattern for the files with the most structure
    load_engine: Callable[[], object] | None = None
    writes: bool = False


def _save_chunks(folder, arrays):
    for name, array in arrays.items():
        (folder / name).mkdir()
        array.tofile(folder / name / "0.0")


def quick_convert(source, out, **options):
    """Without Orbax, which takes seconds to start. It writes just the files that ds4jax reads."""
    saving = mock.patch.object(orbax_process, "saving", lambda lock: contextlib.nullcontext(_save_chunks))
    with saving, mock.patch.object(writer, "ITEM_BYTES", 150_000), mock.patch("os.fsync"):
        convert(source, out, **options)


def begin_conversion(source, out):
    def stop(done, total):
        if done > 0.8 * total:
            raise KeyboardInterrupt

    with contextlib.suppress(KeyboardInterrupt):
        quick_convert(source, out, progress=stop)


def _read_weights(files):
    for name in files.tensors:
        files.read(name)
    for layer in range(len(files.expert_layouts)):
        record(files, layer, 0)
        record(files, layer, files.config["expert_count"] - 1)


def load_model(path):
    """All that `ds4jax.load` does with the files before it compiles, and one prompt."""
    with planned(path, LoadOptions(device="cpu")) as (files, *_), contextlib.closing(files):
        tokenizer = Tokenizer(files.vocabulary, files.architecture)
        _read_weights(files)
        chat = chat_format(tokenizer, files.vocabulary, files.architecture)
        tokenizer.decode(chat.render([{"role": "user", "content": "Hello"}], thinking=False))


def _load_draft(path, main):
    with contextlib.closing(open_draft(path, main)) as files:
        _read_weights(files)


def _resume(source, out):
    try:
        open_model(out).close()
    except Ds4jaxError:
        quick_convert(source, out)
    assert_same_model(out, source)


def _cache(folder, engine):
    size_bytes = engine.loaded.pages.size_bytes
    return contextlib.closing(PrefixCache(size_bytes, ram_bytes=0, folder=folder, disk_bytes=1 << 30))


def _load_cache(folder, engine):
    """A cache refuses a file by dropping it."""
    with _cache(folder, engine) as cache, warnings.catch_warnings(record=True, action="always") as caught:
        if not (length := cache.longest(HASHES)):
            raise Ds4jaxError("the snapshot is not found")
        for part, name in enumerate(HASHES.parts(length)):
            if (data := cache.get(name, part, length)) is None:
                raise Ds4jaxError(str(caught[0].message))
            assert len(data) == engine.loaded.pages.size_bytes(part, length)


def write_subjects(root, engine):
    """`engine` has `write_granite`'s default model."""

    def folder(name):
        (root / name).mkdir(parents=True)
        return root / name

    def model(path, favourite="*"):
        home = path if path.is_dir() else path.parent
        return Subject(home, lambda: load_model(path), favourite, lambda: ds4jax.load(path, device="cpu"))

    gguf, granite = write_deepseek(folder("gguf") / "m.gguf", **DEEPSEEK), write_granite(root / "granite", **GRANITE)
    (root / "outside").touch()
    write_draft(draft := folder("draft") / "d.gguf", dataclasses.replace(SHAPES["tiny"], **DEEPSEEK), 1, threads=1)
    sharded = write_granite(root / "sharded", shards=2, **GRANITE)
    (sharded / "chat_template.jinja").write_text(GRANITE_TEMPLATE)
    (sharded / "generation_config.json").write_text('{"eos_token_id": [0, 322]}')
    quick_convert(gguf, root / "deepseek checkpoint")
    quick_convert(granite, root / "granite checkpoint")
    quick_convert(shutil.copy(gguf, folder("linked") / "m.gguf"), root / "linked/out", link_experts=True)
    source, unfinished = write_granite(root / "source", **GRANITE), root / "unfinished"
    begin_conversion(source, unfinished)
    session, profile = folder("session") / "talk.state", folder("profile") / "uses.json"
    engine.restore(SESSION).save(session)  # with a state that this engine trusts, and so reads
    profile.write_text(json.dumps({"format": FORMAT, "version": VERSION, "uses": np.eye(2, 8).tolist()}))
    with _cache(root / "cache", engine) as cache:
        cache.put(HASHES, 300, lambda part: bytes(engine.loaded.pages.size_bytes(part, 300)), shared=0, awaited=())
    (main := open_model(gguf)).close()
    return {
        "GGUF": model(gguf),
        "GGUF shards": model(rewrite_gguf(gguf, folder("shards") / "m.gguf", shards=3)[1], "*00001-of*"),
        "draft head": Subject(draft.parent, lambda: _load_draft(draft, main)),
        "safetensors": model(granite),
        "safetensors shards": model(sharded),
        "DeepSeek checkpoint": model(root / "deepseek checkpoint", MANIFEST),
        "Granite checkpoint": model(root / "granite checkpoint", MANIFEST),
        "linked checkpoint": dataclasses.replace(
            model(root / "linked/out"), folder=root / "linked", favourite="*.[gj]*"
        ),
        "unfinished checkpoint": Subject(unfinished, lambda: _resume(source, unfinished), JOURNAL, writes=True),
        "saved session": Subject(session.parent, lambda: engine.restore(session)),
        "prefix cache": Subject(root / "cache", lambda: _load_cache(root / "cache", engine), writes=True),
        "expert profile": Subject(profile.parent, lambda: read_profile(profile, (2, 8))),
    }
