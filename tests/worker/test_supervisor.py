"""The supervisor's policy, on real processes that follow a script."""

import contextlib
import functools
import json
import os
import random
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from converters import Ds4jaxError
from ds4jax.messages import Busy, Finished, Progress, Request, Scores, Token
from ds4jax.worker import child, in_flight, reports, supervisor
from ds4jax.worker.channel import Load
from tests.server.scripted import until
from tests.worker.scripted_worker import COMMAND, COMPUTE, CRASH, END, FATAL, GOOD, HOLD, READ, SPIN, STALL, STOP, token


class Client:
    def __init__(self, backend, prompt, count=120, seed=5, **options):
        self.reports, self._asked, self._count = [], (prompt, seed), count
        (self.cancel,) = backend.submit((Request(prompt, count, seed=seed, **options), self.reports.append))

    tokens = property(lambda self: [report.token for report in self.reports if isinstance(report, Token)])
    end = property(lambda self: until(lambda: next((r for r in self.reports if isinstance(r, Finished)), None)))

    @property
    def is_whole(self):
        want = [token(*self._asked, index) for index in range(self._count)]
        late = self.end and self.reports[-1 - len(want) : -1]
        return self.end.reason == "length" and self.tokens == want and not any(type(r) is Progress for r in late)


class Rig:
    def __init__(self, folder, stack):
        self.folder, self._stack, self.lines = folder, stack, []
        (folder / "model").write_text("weights")

    def start(self, queue=4, stall_seconds=0):
        load = Load(str(self.folder / "model"), {})
        self.backend = supervisor.Supervisor(load, lambda *_: None, queue_size=queue, stall_seconds=stall_seconds)
        self._stack.callback(self.backend.close)
        until(lambda: self.backend.status().healthy or self.backend.ended.done())
        if self.backend.ended.done():
            self.backend.close()
        return functools.partial(Client, self.backend)

    def kill(self):
        deaths = len(self.lines)
        (worker,) = until(lambda: [it for it in psutil.Process().children() if COMMAND[-1] in it.cmdline()])
        worker.kill()
        until(lambda: len(self.lines) > deaths)

    paths = property(lambda self: sorted(self.folder.glob("ds4jax/faults/*")))
    reports = property(lambda self: [json.loads(path.read_text()) for path in self.paths])


@pytest.fixture
def rig(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    monkeypatch.setattr(supervisor, "BACK_OFF_SECONDS", 0.01)
    monkeypatch.setattr(child, "_memory_kills", lambda: 0)
    monkeypatch.setattr(child, "WORKER", COMMAND)
    monkeypatch.setenv("OPENBLAS_NUM_THREADS", "1")  # for a quicker start
    with contextlib.ExitStack() as stack:
        rig = Rig(tmp_path, stack)
        monkeypatch.setattr(supervisor, "say", rig.lines.append)
        yield rig


def test_a_path_that_is_not_utf_8_reaches_the_worker(rig):
    rig.folder /= os.fsdecode(b"caf\xe9")
    rig.folder.mkdir()
    (rig.folder / "model").write_text("weights")
    assert rig.start()([GOOD, 0], 3).is_whole


@pytest.mark.slow
def test_twenty_kills_from_outside_cost_no_client_a_token(rig, monkeypatch):
    monkeypatch.setattr(reports, "MAX_REPORTS", 3)
    ask, rng, counts = rig.start(), random.Random(0), []
    clients = [ask([GOOD, i], 400) for i in range(6)]
    for _ in range(20):
        time.sleep(rng.uniform(0, 0.15))
        rig.kill()
        counts.append((status := rig.backend.status()).decoded_tokens)
    assert all(client.is_whole for client in clients)
    assert (
        counts == sorted(counts) and status.restarts == 20 and status.expert_uses == {"ram": counts[-1]} != {"ram": 0}
    )
    assert [report["signal"] for report in rig.reports] == [signal.SIGKILL] * 3


@pytest.mark.parametrize(("kind", "index", "cause"), [(CRASH, 0, "signal 11"), (FATAL, 60, "illegal memory access")])
def test_a_request_that_kills_the_worker_twice_is_refused_and_the_others_go_on(rig, kind, index, cause):
    ask = rig.start()
    first, poison, *others = ask([GOOD, 0]), ask([kind, index]), *(ask([GOOD, i]) for i in range(1, 4))
    assert poison.end.reason == "failed" and in_flight.REFUSAL in poison.end.error and cause in poison.end.error
    assert all(client.is_whole for client in (first, *others)) and len(poison.tokens) == index
    with pytest.raises(Ds4jaxError, match=in_flight.REFUSAL):
        ask([kind, index])
    assert len(rig.lines) == 2 and "1 refused" in rig.lines[1]
    assert [job["with_worker"] for job in rig.reports[1]["jobs"]].count(True) == 1


def test_the_report_is_private_and_has_the_state_but_no_tokens(rig):
    assert rig.start()([CRASH, 0, 1, *[77] * 20], seed=123456789).is_whole
    (report,), (path,) = rig.reports, rig.paths
    assert path.stat().st_mode & 0o777 == 0o600 and rig.lines[0].endswith(f"the report is {path}")
    assert (report["version"], report["signal"], report["exit_status"]) == (1, signal.SIGSEGV, None)
    assert any("in go_wrong" in line for line in report["stacks"]) and report["versions"]["jax"]
    (job,) = report["jobs"]
    assert (job["prompt_tokens"], job["chunk"]) == (23, {"position": 0, "length": 23, "size": 32})
    assert "77,77" not in json.dumps(report, separators=",:") and "123456789" not in path.read_text()


def test_faults_with_progress_between_them_do_not_add_up(rig):
    ask = rig.start()
    clients = [ask([GOOD, 0], 150), *(ask([FATAL, index, times], 150) for index, times in [(2, 1), (99, 2)])]
    assert all(client.is_whole for client in clients) and len(rig.lines) == 2
    assert [job["earlier_strikes"] for job in rig.reports[1]["jobs"]] == [0, 0, 0]


def test_the_kernels_kill_for_memory_is_a_full_strike(rig, monkeypatch):
    client = rig.start()([HOLD, 0])
    for deaths in (1, 2):
        until(lambda deaths=deaths: len(client.reports) == deaths)
        monkeypatch.setattr(child, "_memory_kills", lambda deaths=deaths: deaths)
        rig.kill()
    assert "out of memory" in client.end.error


def test_an_answer_whose_end_was_lost_is_not_continued(rig):
    client = rig.start()([STOP, 4])
    assert (client.end.reason, client.tokens[4:]) == ("stop", [END])


def test_a_stall_is_a_fault_and_a_client_that_leaves_and_tries_again_keeps_its_strike(rig):
    ask = rig.start(stall_seconds=0.2)
    leaver = ask([STALL, 3])
    until(lambda: len(leaver.tokens) == 3)
    leaver.cancel()
    assert leaver.end.reason == "cancelled"
    assert "no progress for 0.2 s" in ask([STALL, 3]).end.error and len(rig.lines) == 2
    assert any("in go_wrong" in line for line in rig.reports[0]["stacks"])


@pytest.mark.parametrize(("kind", "restarts"), [(COMPUTE, 0), (READ, 0), (SPIN, 1)])
def test_a_long_wait_for_the_compiler_or_the_disk_is_no_stall_but_spinning_is(rig, monkeypatch, kind, restarts):
    monkeypatch.setattr(child, "WINDOW_SECONDS", 0.1)
    monkeypatch.setattr(child, "LEAST_CPU_SECONDS", 0.005)
    assert rig.start(stall_seconds=0.5)([kind, 1, 1], 3).is_whole and len(rig.lines) == restarts


def test_while_the_worker_is_away_requests_queue_within_the_bound(rig):
    ask = rig.start(queue=1, stall_seconds=0.1)
    assert rig.backend.status().healthy
    (rig.folder / "slow").touch()
    rig.kill()
    clients = [ask([GOOD, i], 5) for i in range(4)]
    with pytest.raises(Busy):
        ask([GOOD, 0])
    clients[0].cancel()
    clients.append(ask([GOOD, 9], 5))
    time.sleep(0.4)  # loading is no stall
    status = rig.backend.status()
    assert (status.healthy, status.running, status.waiting, clients[0].end.reason) == (False, 0, 4, "cancelled")
    assert rig.backend.expert_map().tolist() == [[0, 1], [2, 2]]
    (rig.folder / "slow").unlink()
    assert all(client.is_whole for client in clients[1:]) and len(rig.lines) == 1


@pytest.mark.parametrize(
    ("harm", "cause"),
    [
        (lambda model: model.unlink(), "model: no such file"),
        (lambda model: model.write_text("other"), "the model's files have changed"),
        (lambda model: model.with_name("broken").touch(), "it exited with status 3"),
    ],
)
def test_a_worker_that_cannot_start_again_fails_the_requests_and_ends_the_server(rig, monkeypatch, harm, cause):
    monkeypatch.setattr(supervisor, "MAX_FAILED_STARTS", 3)
    monkeypatch.setattr(supervisor, "SETTLED_SECONDS", 0)  # as if each had taken long to fail
    client = rig.start()([HOLD, 1])
    until(lambda: client.tokens)
    harm(rig.folder / "model")
    rig.kill()
    assert client.end.error == f"the worker cannot be started again: {cause}"
    assert until(lambda: rig.backend.ended.done()) and len(rig.lines) == 1 + supervisor.MAX_FAILED_STARTS
    with pytest.raises(Ds4jaxError, match=cause):
        rig.backend.close()


def test_errors_in_the_first_load_and_in_closing_are_raised(rig):
    client = rig.start()([HOLD, 0])
    (rig.folder / "model").unlink()
    with pytest.raises(Ds4jaxError, match=r"^the profile cannot be written$"):
        rig.backend.close()
    assert (client.end.reason, client.end.error) == ("failed", "the engine is shutting down")
    with pytest.raises(Ds4jaxError, match=r"^model: no such file$"):
        rig.start()
    assert not rig.lines


def test_a_load_that_cannot_be_sent_is_an_error_and_no_hang(rig, monkeypatch):
    monkeypatch.setattr("threading.excepthook", lambda _: None)
    backend = supervisor.Supervisor(Load("model", {"device": object()}), lambda *_: None, queue_size=0, stall_seconds=0)
    backend.ended.result(20)
    with pytest.raises(Ds4jaxError, match="could not start"):
        backend.close()


def test_a_worker_that_warms_up_answers_and_may_die_of_a_request(rig):
    (rig.folder / "cold").touch()
    load, planned = Load(str(rig.folder / "model"), {}), []
    backend = supervisor.Supervisor(load, lambda *_: planned.append(True), queue_size=4, stall_seconds=0)
    with contextlib.closing(backend):
        assert until(lambda: planned) and Client(backend, [GOOD, 0], 3).is_whole and not backend.status().healthy
        assert Client(backend, [CRASH, 2, 1], 5).is_whole and backend.status().restarts == 1


def test_closing_does_not_wait_for_a_load(rig):
    rig.start()
    (rig.folder / "slow").touch()
    rig.kill()
    rig.backend.close()
    assert not [it for it in psutil.Process().children() if COMMAND[-1] in it.cmdline()]


def test_a_listener_that_fails_ends_only_its_own_request(rig):
    ask, seen = rig.start(), []
    rig.backend.submit((Request([GOOD, 0], 9000), lambda report: (seen.append(report), 1 / 0)))
    assert ask([GOOD, 1]).is_whole and until(lambda: len(seen) == 2)
    assert (seen[1].reason, seen[1].error) == ("failed", "ZeroDivisionError: division by zero")


def test_only_so_many_refusals_are_remembered(rig, monkeypatch):
    monkeypatch.setattr(in_flight, "REMEMBERED_REQUESTS", 1)
    ask = rig.start()
    assert [ask([FATAL, index]).end.reason for index in (0, 1, 0)] == ["failed"] * 3 and len(rig.lines) == 6


def test_a_worker_that_is_stopped_still_dies_with_the_front(rig):
    front = f"""
import queue
from ds4jax.worker import channel, child
child.WORKER, events = {COMMAND}, queue.SimpleQueue()
child.Child(events).channel.send(channel.Load({str(rig.folder / "model")!r}, {{}}))
print(events.get()[0], flush=True)
input()
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", front], cwd=Path(__file__).parents[2], **pipes) as process:
        process.stdout.readline()
        (worker,) = psutil.Process(process.pid).children()
        assert os.getpgid(worker.pid) != os.getpgid(process.pid)
        worker.suspend()
        process.kill()
    with contextlib.suppress(psutil.NoSuchProcess):
        until(lambda: worker.status() == psutil.STATUS_ZOMBIE)


@pytest.mark.parametrize("count", [0, 3])
def test_a_prompts_scores_go_on_where_the_worker_died(rig, count):
    client = rig.start()(prompt := [GOOD, 7, 8, 0, 9, 10], count, scored_from=1)
    assert client.end.reason == "length" and len(client.tokens) == count and len(rig.reports) == 1
    scores = [token for report in client.reports if isinstance(report, Scores) for token in report.tokens]
    assert scores == [Token(token, -float(place)) for place, token in enumerate(prompt)][1:]
