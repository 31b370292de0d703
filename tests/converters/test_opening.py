import os
import shutil

import huggingface_hub
import pytest

from converters import open_model
from tests.converters.checks import assert_same_model, edit_json, refused


@pytest.fixture(autouse=True)
def requests(granite, tmp_path, monkeypatch):
    """Stands in for a hub whose only repository is `owner/model`, and lists the files asked of it."""
    asked, repository = [], tmp_path / "cache/models--owner--model"

    def snapshot_download(name, *, allow_patterns):
        asked.extend(allow_patterns)
        if name != "owner/model":
            raise ConnectionError("no route\nand more")
        (snapshot := repository / "snapshots/abc").mkdir(parents=True, exist_ok=True)
        (repository / "refs").mkdir(exist_ok=True)
        (repository / "refs/main").write_text("abc")
        for file in set(allow_patterns) & set(os.listdir(granite)):
            shutil.copy(granite / file, snapshot)
        return str(snapshot)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", snapshot_download)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)
    return asked


def test_a_hub_model_is_fetched_once_and_again_if_incomplete(granite, requests):
    assert_same_model("owner/model", granite)
    requests.clear()
    folder = open_model("owner/model").path
    assert not requests

    (folder / "model.safetensors").unlink()
    assert_same_model("owner/model", granite)


def test_an_unsupported_hub_model_is_refused_before_its_weights_are_fetched(granite, requests):
    edit_json(granite / "config.json", model_type="deepseek_v4")
    with refused("owner/model: DeepSeek's FP8"):
        open_model("owner/model")
    assert not any(name.endswith(".safetensors") for name in requests)


def test_a_failed_download_is_one_line():
    with refused("owner/other: no such file or folder, and the download failed: no route"):
        open_model("owner/other")


@pytest.mark.parametrize(
    "name", ["typo", "models/typo.gguf", "granite/typo", "./a/b", "a/b/c", "a/b..c", "~/no-such-model"]
)
def test_a_mistyped_path_never_reaches_the_hub(name, requests):
    with refused("no such file"):
        open_model(name)
    assert not requests


def test_what_is_not_one_model_is_refused(tmp_path):
    with refused("path is empty"):
        open_model("")
    with refused("holds no checkpoint, safetensors or GGUF"):
        open_model(tmp_path)
    os.mkfifo("a.gguf")
    with refused("not a regular file"):
        open_model("a.gguf")
    (tmp_path / "b.gguf").touch()
    with refused("holds 2 GGUF models"):
        open_model(tmp_path)
