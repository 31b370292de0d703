"""Choosing a model and downloading it, against the stand-in for the hub."""

import re
import shutil
from types import SimpleNamespace

import pytest

import ds4jax
from converters import catalogue, open_model
from ds4jax.cli import models, plan
from ds4jax.memory import forecast, machine
from ds4jax.memory.forecast import Rates
from ds4jax.memory.plan import GIB
from ds4jax.runtime import opening
from ds4jax.runtime.kernels import ALL_KERNELS
from tests.qwen_files import qwen_draft_weights, write_qwen, write_weights

SHORT = "qwen3.8-flash-next"
RATES = Rates(memory=9e11, arithmetic=1e14, link=2.5e10, disk=3e9)


@pytest.fixture(scope="module")
def qwen_paths(tmp_path_factory):
    folder = tmp_path_factory.mktemp("qwen")
    return [*write_qwen(folder), write_weights(folder / "mtp-head.gguf", qwen_draft_weights())]


@pytest.fixture
def hub(server, qwen_paths, monkeypatch):
    """The short name stands for a tiny Qwen and its head."""
    server.files = {f"Q8_0/{path.name}": path.read_bytes() for path in qwen_paths}
    family = catalogue.QWEN._replace(drafter=catalogue.Drafter("owner/model:Q8_0/mtp-head.gguf", 1))
    entry = catalogue.find(SHORT)._replace(family=family, source=f"owner/model:Q8_0/{qwen_paths[0].name}")
    monkeypatch.setattr(catalogue, "ENTRIES", (entry,))
    return server


def downloaded(server):
    return sorted(path.name for path in server.cache.rglob("*") if path.suffix in (".gguf", ".safetensors"))


def test_plan_needs_only_the_headers(command, hub, qwen_paths, tiny_granite):
    def memory(*words):
        result = command("plan", *words, "-c", 64, "--expert-cache", 3, "--host-cache", 5)
        assert result.status == 0, result.err
        return re.sub("(?m)^(RAM|  the process|  free on).*\n", "", result.out)

    remote, local = (
        memory("owner/model:q8_0", "--mtp", "hf://owner/model/Q8_0"),
        memory(qwen_paths[0], "--mtp", qwen_paths[2]),
    )
    assert "To download" in remote and re.sub("To download.*\n", "", remote) == local and "draft head" in local
    hub.files = {path.name: path.read_bytes() for path in tiny_granite.iterdir()}
    assert re.sub("To download.*\n", "", memory("owner/model")) == memory(tiny_granite)
    assert not downloaded(hub)


def test_plan_times_no_holes_and_gives_one_figure(command, hub, monkeypatch):
    monkeypatch.setattr(opening, "choose_backend", lambda *_: ALL_KERNELS)
    monkeypatch.setattr(plan, "measure_rates", lambda _, disk: RATES._replace(link=1e7, disk=disk))
    monkeypatch.setattr(plan, "folder_rate", lambda folder: hub.cache.is_relative_to(folder) and 2e9)
    monkeypatch.setattr(plan, "disk_rate", lambda _: 7e9)
    out = command("plan", SHORT, "-c", 64, "--expert-cache", 3).out
    assert "reading experts 2.00 GB/s" in out and re.search(r"decode +[\d,]+ \([\d,]+ to [\d,]+\)\n +at \d+% hits", out)
    open_model(SHORT).close()
    out = command("plan", SHORT, "-c", 64).out
    assert "reading experts 7.00 GB/s" in out and re.search(r"decode +[\d,]+\n$", out) and "download" not in out


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--expert-cache", "1B"], "holds no expert"),
        (["-c", 2**30], "context"),
        (["--mtp", "absent.gguf"], "absent.gguf: no such file"),
        (["--mtp", "owner/model:a.gguf"], "error: owner/model/a.gguf: not a GGUF"),
    ],
)
def test_what_cannot_run_costs_no_download(refusal, hub, words, message):
    hub.files["a.gguf"] = b"nothing"
    assert message in refusal(1, "run", SHORT, "-p", "Hi", *words)
    assert not downloaded(hub)


def test_bench_downloads_nothing_for_a_text_that_is_too_short(refusal, hub, text_file):
    assert "are needed" in refusal(1, "bench", "-m", SHORT, "--prompt-file", text_file)
    assert not downloaded(hub)


def test_the_disk_must_hold_the_model_and_its_head_together(command, hub, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=sum(map(len, hub.files.values())) - 1))
    with pytest.raises(ds4jax.Ds4jaxError, match="the download needs"):
        ds4jax.load(SHORT, mtp=SHORT, context=64)
    assert not downloaded(hub)
    assert "too little" in command("plan", SHORT, "--mtp", SHORT, "-c", 64).out


def test_a_short_name_loads_with_its_head_where_that_pays_and_then_needs_no_request(command, hub, monkeypatch):
    assert "draft head" not in command("plan", SHORT, "-c", 64).out
    monkeypatch.setattr(opening, "drafter_pays", lambda *_: True)
    for words in (["--no-auto-mtp"], ["--spec", 0]):
        assert "draft head" not in command("plan", SHORT, "-c", 64, *words).out
    assert not any("mtp" in path for path in hub.requests)

    loaded = ds4jax.load(SHORT.upper(), context=64).loaded
    assert loaded.head and loaded.files.path.is_relative_to(hub.cache) and len(downloaded(hub)) == 3
    hub.requests.clear()
    assert "with a draft head" in command("plan", SHORT, "-c", 64).out and not hub.requests


def test_a_head_that_nobody_asked_for_may_be_refused(command, hub, monkeypatch):
    monkeypatch.setattr(opening, "drafter_pays", lambda *_: True)
    hub.files["Q8_0/mtp-head.gguf"] = hub.files[min(name for name in hub.files if "00002-of" in name)]
    with pytest.warns(UserWarning, match="without the draft head: owner/model/Q8_0/mtp-head.gguf: "):
        assert ds4jax.load(SHORT, context=64).loaded.head is None
    assert len(downloaded(hub)) == 2


def listing(command, monkeypatch, card_gib, ram_gib, disk_gib):
    gpu = SimpleNamespace(platform="gpu", device_kind="card", compute_capability="8.9")
    monkeypatch.setattr(machine, "find_device", lambda *_: gpu)
    monkeypatch.setattr(machine, "free_device_bytes", lambda *_: int((card_gib - 1.5) * GIB))
    monkeypatch.setattr(machine, "free_beside", lambda _: ram_gib * GIB)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=disk_gib * GIB))
    monkeypatch.setattr(models, "measure_rates", lambda *_: RATES)
    monkeypatch.setattr(forecast, "DISK_SAMPLE_BYTES", forecast.READ_BYTES)
    return command("models").out


@pytest.mark.parametrize(
    ("sizes", "best"),
    [
        ((16, 60, 500), [f"{SHORT}:IQ3_S"]),
        ((16, 60, 72), [SHORT]),
        ((16, 28, 500), [f"{SHORT}:Q2_0"]),
        ((24, 90, 500), ["deepseek-v4-flash", f"{SHORT}:UD-Q4_K_XL"]),
        ((96, 250, 500), ["deepseek-v4-flash:Q2-Q4", "deepseek-v4.1-flash", f"{SHORT}:UD-Q4_K_XL"]),
        ((4, 60, 500), []),
    ],
)
def test_models_marks_the_best_fit(command, server, monkeypatch, sizes, best):
    out = listing(command, monkeypatch, *sizes)
    assert sorted(re.findall(r"(?m)^\* (\S+) +\d", out)) == sorted(re.findall("ds4jax run (.*)", out)) == best
    assert ("brings a drafter" in out) == (sizes[0] == 96) and not server.requests


def test_models_says_what_is_downloaded_and_gives_no_speed_without_a_gpu(command, hub):
    assert "downloaded" not in command("models", "--cpu").out
    open_model(SHORT).close()
    out = command("models", "--cpu").out
    assert re.search(rf"{SHORT} +71 +7 +49 +51 +downloaded", out) and "No speed is given" in out
