"""What a user sees during a wait."""

import contextlib
import json
import re
import time

import jax
import pytest

import ds4jax
from ds4jax import console
from ds4jax.cli.app import execute
from ds4jax.runtime.compiles import waiting


@pytest.fixture
def shown(monkeypatch, capsys):
    """Waits until a text has been written, and returns all that has. Every wait counts as long."""
    monkeypatch.delenv("DS4JAX_NO_PROGRESS")
    monkeypatch.setenv("TERM", "xterm")
    for name, value in {"PATIENCE_SECONDS": 0, "LINE_SECONDS": 0, "TICK_SECONDS": 0.005}.items():
        monkeypatch.setattr(console, name, value)
    written = []

    def until(text):
        deadline = time.monotonic() + 20
        while written.append(capsys.readouterr().err) or text not in "".join(written):
            assert time.monotonic() < deadline, written
            time.sleep(0.005)
        return "".join(written)

    return until


def tick():
    console.display.update()


def test_a_terminal_shows_the_innermost_wait_and_keeps_an_unfinished_line(shown, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")  # which makes any stream count as a terminal
    monkeypatch.setenv("COLUMNS", "70")
    with console.Wait("reading") as outer:
        outer(2, 8)
        assert shown("25% after").startswith(" " * 70 + "\r")
        with console.Wait("[compiling]") as inner:
            inner(1, 2)
            assert "[compiling]" in shown("50% after")
        outer(6, 8)
        assert "reading" in shown("75% after").rpartition("[compiling]")[2]
    assert shown("").endswith("\x1b[2K")  # the bar is erased


def test_a_command_logs_each_tenth_once_and_then_a_reminder(shown, monkeypatch):
    with console.logging_waits(), console.Wait("loading", of_bytes=True, late=True) as wait:
        tick()
        assert not shown("")
        for done in (0, 1, 50, 51):
            wait(done << 30, 100 << 30)
            tick()
        first, second = shown("").splitlines()
        assert re.fullmatch(r"loading: 0% of 100.0 GiB after \d+ s", first)
        assert re.fullmatch(r"loading: 50% of 100.0 GiB after \d+ s; about \d+ s left", second)
        monkeypatch.setattr(console, "REMINDER_SECONDS", 0)
        shown("51%")


@pytest.mark.parametrize("why", ["short", "a library's, in a log", "turned off"])
def test_a_wait_shows_nothing_if_it_is(shown, monkeypatch, why):
    if "log" not in why:
        monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("DS4JAX_NO_PROGRESS", "1" * (why == "turned off"))
    monkeypatch.setattr(console, "PATIENCE_SECONDS", 1000 * (why == "short"))
    with console.Wait("reading"):
        tick()
    assert not shown("")


def test_work_that_compiles_as_it_goes_counts_its_programs():
    def function(x):
        during.append(wait.figures)
        return x + 1

    during, x = [], jax.numpy.zeros(())
    with waiting("training") as wait:
        for _ in range(2):
            jax.jit(lambda x: function(x))(x)
    assert [re.search(r"compiling: (\d) done", text)[1] for text in during] == ["0", "1"]


@pytest.fixture
def told(monkeypatch):
    """Each wait's label, and the shares that it was told of. None may be left open."""
    waits, call, add = {}, console.Wait.__call__, console.display.add

    def note(wait, done, total):
        call(wait, done, total)
        waits[wait.label].append((done, total))

    monkeypatch.setattr(console.Wait, "__call__", note)
    monkeypatch.setattr(console.display, "add", lambda wait: (waits.setdefault(wait.label, []), add(wait)))
    yield waits
    assert not console.display.waits


def test_the_library_reports_its_waits(tiny_granite, told, tmp_path):
    engine = ds4jax.load(tiny_granite, context=128, prefill_chunk=32, dtype="float32")
    assert told["loading"][0][0] == 0 and told["loading"][-1][0] == told["loading"][-1][1] and told["opening"]
    prompt = engine.prompt_tokens(text := "1 2 3 " * 12, raw=True)
    next(answer := engine.generate(text, raw=True, max_tokens=9))
    assert not answer.finish_reason and not console.display.waits
    shares = [done for done, _ in told["compiling"]]
    assert shares == sorted(shares) and shares[0] == 0 and shares[-1] >= 90
    assert [*dict.fromkeys(told["reading"])] == [(done, len(prompt) - 1) for done in (0, 32, 64, len(prompt) - 1)]
    for work, reports in {
        lambda: engine.logits(prompt[:40]): [(32, 40), (40, 40)],
        lambda: engine.session().prefill(prompt[:40]): [(0, 40), (32, 40), (40, 40)],
        lambda: engine.perplexity([5] * 140): [(done, 140) for done in (33, 65, 97, 129, 140)],
    }.items():
        told["reading"].clear()
        work()
        assert told["reading"] == reports
    engine.score([(prompt[:3], prompt[3:5])] * 2)
    (session := engine.session()).decode(5)
    session.save(tmp_path / "saved")
    engine.restore(tmp_path / "saved")
    assert told["scoring"] == [(0, 2), (1, 2)] and told["saving"] == told["restoring"] == [(0, 1)]


def test_an_interrupted_prefill_leaves_no_wait_behind(tiny_engine, told, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(tiny_engine.loaded.pipeline, "logits", interrupt)
    with pytest.raises(KeyboardInterrupt) as held:  # as a prompt holds the last traceback, and all its frames
        tiny_engine.session().prefill([5, 6])
    assert held.traceback and "reading" in told and not console.display.waits


@pytest.mark.slow
def test_the_commands_report_their_waits(tiny_granite, told, tmp_path):
    turns = [{"role": "user", "content": "1"}, {"role": "assistant", "content": "2"}]
    (chats := tmp_path / "chats.jsonl").write_text(f"{json.dumps({'messages': turns})}\n" * 3)
    bench = "--prompt-file", chats, "--ctx-start", 8, "--ctx-max", 8, "-n", 2
    for words, labels in {
        ("convert", tiny_granite, tmp_path / "checkpoint"): {"converting"},
        ("bench", "-m", tiny_granite, *bench): {"loading", "compiling", "reading", "decoding"},
        ("tune", tiny_granite, chats, "--out", tmp_path / "lora", "-c", 128, "--steps", 1): {"training", "scoring"},
    }.items():
        told.clear()
        with contextlib.suppress(SystemExit):
            execute(list(map(str, words)))
        assert labels <= {label for label, reports in told.items() if reports}
