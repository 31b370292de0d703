"""A shell leaves the `~` of `--flag=~/path` alone, so the commands expand it."""

import shutil
from types import SimpleNamespace

from ds4jax.cli import serve
from ds4jax.server import listening


def test_the_text_files_and_the_outputs(command, refusal, loads, home, tiny_granite, text_file):
    shutil.copy(text_file, home / "text")
    (home / "model").symlink_to(tiny_granite)
    bench = "bench", "--model=~/model", "--ctx-start=8", "--ctx-max=8", "-n", 0
    assert command("run", "--prompt-file=~/text", "--raw-prompt", "-n", 1).status == 0
    assert command("perplexity", "~/model", "~/text").status == 0
    assert command("plan", "~/model").status == 0
    assert command(*bench, "--chat-prompt-file=~/text").status == 0
    assert command(*bench, "--prompt-file=~/text", "--csv=~/out.csv", "--dump-frontier-logits-dir=~/logits").status == 0
    assert (home / "out.csv").read_text().startswith("ctx_tokens") and any((home / "logits").iterdir())
    assert "is a folder" in refusal(2, *bench, "--prompt-file=~/text", "--csv=~")


def test_serve(command, home, monkeypatch):
    def supervisor(load, on_plan, **settings):
        asked.append(load)
        return SimpleNamespace(ended=None, close=lambda: None)

    asked, names = [], []
    monkeypatch.setattr(serve, "Supervisor", supervisor)
    monkeypatch.setattr("ds4jax.server.app.make_app", lambda replies, backend, settings: names.append(settings.model))
    monkeypatch.setattr(listening, "run", lambda *_: None)
    (home / "granite").mkdir()
    (home / "head.gguf").touch()
    assert (
        command("serve", "--model=~/granite", "--port=0", "--kv-disk-dir=~/kv", "--mtp-model=~/head.gguf").status == 0
    )
    assert (asked[0].cache.folder, asked[0].options["mtp"], names) == (str(home / "kv"), "~/head.gguf", ["granite"])
