import contextlib
import queue
import socket
import threading
import time

import jax
import numpy as np
import pytest

import ds4jax
from ds4jax.messages import IN_RAM, ON_DEVICE, ON_DISK, Busy, Finished, Job, Leeway, Progress, Token
from ds4jax.runtime.sampler import Sampler, SamplingParams
from ds4jax.scheduler.scheduler import Scheduler
from ds4jax.worker.channel import Channel
from ds4jax.worker.child import Death
from ds4jax.worker.relay import Relay
from ds4jax.worker.supervisor import Supervisor

GREEDY = SamplingParams(temperature=0, frequency_penalty=0.3)
SAMPLED = SamplingParams(temperature=2.0, top_k=40, top_p=0.9, min_p=0.0, repetition_penalty=1.2)


@pytest.fixture(scope="module")
def engine(tiny_granite):
    return ds4jax.load(tiny_granite, context=1024, prefill_chunk=32, parallel=8, dtype="float32")


@pytest.fixture
def start(engine, tmp_path):
    """Starts a scheduler, in place of any before it."""
    with contextlib.ExitStack() as stack:

        def start(engine=engine, queue=4, ram_bytes=1 << 30, folder=None):
            stack.close()
            scheduler = Scheduler(engine, queue=queue, ram_bytes=ram_bytes, folder=folder, disk_bytes=1 << 30)
            return stack.enter_context(contextlib.closing(scheduler))

        yield start


class Client:
    def __init__(self, scheduler, prompt, count=6, filters=GREEDY, on_report=lambda report: None, **options):
        self.reports, self._done = [], threading.Event()

        def report(event):
            self.reports.append(event)
            on_report(event)
            if isinstance(event, Finished):
                self._done.set()

        self.cancel = scheduler.submit(Job(prompt, count, filters=filters, **options), report)

    def of(self, kind):
        assert self._done.wait(120)
        return [report for report in self.reports if isinstance(report, kind)]

    tokens = property(lambda self: [drawn.token for drawn in self.of(Token)])
    cached = property(lambda self: self.of(Progress)[-1].cached)
    end = property(lambda self: self.of(Finished)[0])


def text(seed, length):
    return np.random.default_rng(seed).integers(4, 320, length).tolist()


def alone(engine, prompt, count=6, filters=GREEDY, seed=0):
    """By a session and a sampler, with none of the scheduler's parts."""
    session, sampler = engine.session(), Sampler(filters, seed, prompt, engine._vocab, engine._device)
    tokens = [int(sampler(session.prefill(prompt))[1])]
    while len(tokens) < count and tokens[-1] not in engine.tokenizer.stops:
        tokens.append(int(sampler(session.decode(tokens[-1]))[1]))
    return tokens


@contextlib.contextmanager
def held(scheduler):
    """Keeps the scheduler from its work, with one job running."""
    entered, free = threading.Event(), threading.Event()
    client = Client(scheduler, [5], 1, on_report=lambda _: (entered.set(), free.wait(60)))
    assert entered.wait(60)
    try:
        yield client
    finally:
        free.set()


def failing(monkeypatch, owner, name, error, when):
    """`when` is given the number of the call, from 1."""
    function, calls = getattr(owner, name), []

    def maybe(*args):
        calls.append(result := function(*args))
        if when(len(calls)):
            raise error
        return result

    monkeypatch.setattr(owner, name, maybe)
    return calls


@pytest.fixture(params=["steps", "queued bursts"])
def either_way(request, engine, monkeypatch):
    """As on a CPU, and as on a GPU."""
    if request.param != "steps":
        monkeypatch.setattr(engine._runner, "replays", True)
        monkeypatch.setattr(engine._runner, "queues", True)
    return monkeypatch


def test_clients_together_get_what_each_gets_alone(engine, start, either_way):
    lengths = [1, 2, 33, 64, 257, 300, 40, 90, 20, 513]
    asks = [(text(n, n), 14 + n % 23, SAMPLED if n % 4 == 1 else GREEDY) for n in lengths]
    with held(scheduler := start()):
        clients = [Client(scheduler, *ask, seed=0) for ask in asks]
    got = [client.tokens for client in clients]
    scheduler.close()
    either_way.undo()
    assert got == [alone(engine, *ask) for ask in asks]
    assert scheduler.status().decoded_tokens == 1 + sum(map(len, got))


def test_a_guide_is_asked_exactly_when_it_says_and_an_answer_halts_at_its_end(engine, start, either_way):
    class Guide:
        def __init__(self, until):
            self.until, self.tokens = until, []

        def push(self, token):
            self.tokens.append(token)

        def leeway(self):
            forced = {free.index(self.until) + 1: 77, 20: min(engine.tokenizer.stops)}.get(len(self.tokens))
            return (
                Leeway(np.arange(100) == forced) if forced is not None else Leeway(None, 20 - len(self.tokens), until)
            )

    scheduler, prompt = start(), text(0, 40)
    free = Client(scheduler, prompt, 8, SAMPLED, seed=1).tokens
    guide = Guide(until := free[5])
    beside, client = Client(scheduler, text(1, 9), 30), Client(scheduler, prompt, 99, SAMPLED, seed=1, guide=guide)
    assert client.tokens[: free.index(until) + 2] == [*free[: free.index(until) + 1], 77]
    assert (client.end.reason, len(client.tokens), guide.tokens) == ("stop", 21, client.tokens[:-1])
    assert Client(scheduler, [*prompt, *client.tokens, 9]).cached == 60 and beside.end.reason == "length"


def test_a_next_turn_prefills_only_its_new_tokens_after_a_restart_too(engine, start, tmp_path):
    scheduler, talk = start(folder=tmp_path), text(0, 600)
    talk += Client(scheduler, talk, boundaries=[100, 500]).tokens
    for restart in (False, True):
        scheduler = start(folder=tmp_path) if restart else scheduler
        assert Client(scheduler, text(1, 300)).tokens  # takes over the state
        known, before = len(talk) - 1, scheduler.status().prefilled_tokens
        client = Client(scheduler, talk := talk + text(2, 10), 1, top_logprobs=20)
        (drawn,), cold = client.of(Token), np.asarray(jax.nn.log_softmax(engine.logits(talk)[-1]))
        assert (client.cached, scheduler.status().prefilled_tokens - before) == (known, 10)
        assert [token for token, _ in drawn.top] == np.argsort(-cold)[:20].tolist()
        np.testing.assert_allclose(
            [drawn.logprob, *dict(drawn.top).values()], cold[[drawn.token, *dict(drawn.top)]], 1e-5
        )
        talk += client.tokens

    for edited_at, nearest in [(599, 599), (590, 500), (499, 356), (130, 100), (99, 0)]:
        client = Client(scheduler, prompt := [*talk[:edited_at], 3, 3])
        assert (client.cached, client.tokens) == (nearest, alone(engine, prompt))


def test_a_prefix_that_clients_share_is_computed_once(start):
    with held(scheduler := start()):
        clients = [Client(scheduler, text(0, 300) + text(i, 5), boundaries=[300]) for i in range(1, 5)]
    assert [client.cached for client in clients] == [0, 300, 300, 300]


def test_a_long_prefill_freezes_neither_an_answer_nor_a_short_prompt(engine, start):
    order = []
    with held(scheduler := start()):
        Client(scheduler, text(0, 5), 300, on_report=lambda _: order.append("answer"))
        long = Client(scheduler, text(1, 1000), on_report=lambda report: order.append(type(report)))
        Client(scheduler, text(2, 20), 2, on_report=lambda _: order.append("short"))
    assert long.tokens == alone(engine, text(1, 1000))
    chunks = [i for i, entry in enumerate(order) if entry is Progress]
    assert "answer" in order[chunks[3] : chunks[4]] and "short" not in order[chunks[10] :]


def test_the_queue_is_bounded_and_a_cancelled_job_gives_up_its_place(start):
    with held(scheduler := start(queue=1)):
        clients = [Client(scheduler, [5], 3) for _ in range(8)]
        with pytest.raises(Busy):
            Client(scheduler, [5])
        clients[0].cancel()
        clients.append(Client(scheduler, [5], 3))
    assert [client.end.reason for client in clients] == ["cancelled"] + ["length"] * 8
    assert (scheduler.status().running, scheduler.status().waiting) == (0, 0)


def test_a_retry_resumes_from_the_work_of_a_cancelled_prefill(engine, start):
    def leave(report):
        if isinstance(report, Progress) and report.done == 96:
            first.cancel()

    with held(scheduler := start()):
        first = Client(scheduler, text(0, 400), on_report=leave)
    assert first.end.reason == "cancelled" and Client(scheduler, text(1, 40)).tokens
    again = Client(scheduler, text(0, 400))
    assert (again.cached, again.tokens) == (96, alone(engine, text(0, 400)))


def test_a_fault_in_one_client_or_one_step_costs_no_other_its_answer(engine, start, monkeypatch):
    want = [alone(engine, text(i, 50), 12, SAMPLED) for i in range(3)]
    failing(monkeypatch, engine._runner, "decode", RuntimeError("once"), lambda call: call == 6)
    with held(scheduler := start()):
        clients = [Client(scheduler, text(i, 50), 12, SAMPLED, seed=0) for i in range(3)]
        bad = Client(scheduler, [5], on_report=lambda report: isinstance(report, Token) and 1 / 0)
    assert [client.tokens for client in clients] == want
    assert bad.end.error == "ZeroDivisionError: division by zero"


def test_faults_with_tokens_between_them_cost_no_answer(engine, start, monkeypatch):
    want = alone(engine, text(0, 50), 12, SAMPLED)
    failing(monkeypatch, engine._runner, "decode", RuntimeError("now and then"), lambda call: call % 4 == 0)
    assert Client(start(), text(0, 50), 12, SAMPLED, seed=0).tokens == want


def test_running_out_of_memory_in_decode_fails_the_job_and_not_the_health_check(engine, start, monkeypatch):
    failing(monkeypatch, engine._runner, "decode", jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED"), lambda _: True)
    assert Client(scheduler := start(), [5]).end.reason == "failed" and scheduler.status().healthy
    error = ds4jax.Ds4jaxError("the CUDA driver refused cuMemcpy: CUDA_ERROR_ILLEGAL_ADDRESS")
    monkeypatch.undo()
    failing(monkeypatch, engine._runner, "decode", error, lambda _: True)
    assert Client(scheduler, [5]).end.reason == "failed" and not scheduler.status().healthy


def test_a_guide_that_does_not_know_yet_holds_up_no_other_answer(engine, start, either_way):
    class Guide:
        known = False

        def push(self, token):
            pass

        def leeway(self):
            return Leeway(tokens=None if self.known else 0)

    scheduler, guide = start(), Guide()
    slow, never = (Client(scheduler, text(0, 9), 9, SAMPLED, seed=0, guide=g) for g in (guide, Guide()))
    beside = Client(scheduler, text(1, 9), 9).tokens
    assert not any(isinstance(report, Token) for report in slow.reports)
    guide.known = True
    assert slow.tokens
    never.cancel()
    assert (never.end.reason, never.tokens) == ("cancelled", [])
    either_way.undo()
    assert (beside, slow.tokens) == (alone(engine, text(1, 9), 9), alone(engine, text(0, 9), 9, SAMPLED))


def test_bad_filters_are_refused_before_they_join_a_batch(start):
    with pytest.raises(ds4jax.Ds4jaxError, match="top_k"):
        Client(start(), [5], filters=SamplingParams(top_k=2**40))


class ThreadWorker:
    """A `Child` with the real relay and scheduler, on an engine that is compiled already."""

    def __init__(self, engine, receive):
        (ours, theirs), self._inbox = socket.socketpair(), queue.SimpleQueue()
        self._channels = near, far = Channel(ours, receive), Channel(theirs, self._inbox.put)
        cache = {"ram_bytes": 1 << 30, "folder": None, "disk_bytes": 0}
        relay = Relay(engine, far, on_fatal=lambda error: far.send("fatal", str(error)), **cache)
        self._thread = threading.Thread(target=lambda: (relay.serve(self._inbox), far.flush(), far.close()))
        self.send, self.shows_life = near.send, lambda computing: True
        self._thread.start()

    def end(self, cause, stalled):
        self._inbox.put(["close"])
        self._thread.join()
        self._channels[0].close()
        return Death(cause, 1 if cause else 0, "", False)


def test_after_fatal_device_errors_every_kind_of_job_goes_on_as_if_there_had_been_none(
    engine, start, either_way, monkeypatch, tmp_path
):
    class Guide:
        """Free until token 7 or for five tokens, and then masked for two."""

        def __init__(self):
            self.tokens, self.asked = [], 0

        def push(self, token):
            self.tokens.append(token)

        def leeway(self):
            self.asked += 1
            if (phase := len(self.tokens) % 7) < 5:
                return Leeway(None, 5 - phase, 7)
            return Leeway(np.arange(301) % 3 == sum(self.tokens) % 3)

    def ask(backend, seed):
        guides = Guide(), Guide()
        return guides, [
            Client(backend, text(0, 70), 70, GREEDY),
            Client(backend, text(1, 9), 70, SamplingParams(1.5, 40, presence_penalty=1.0), seed=seed),
            Client(backend, text(2, 40), 70, SAMPLED, seed=2, top_logprobs=2, guide=guides[0]),
            Client(backend, text(3, 5), 70, SAMPLED, seed=3, guide=guides[1]),
        ]

    want = [client.of(Token) for client in ask(start(), 11)[1]]
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    monkeypatch.setattr("ds4jax.scheduler.writer.burst_size", lambda *_: 5)  # so none ends before the fault
    seeds = iter(range(10, 99))  # for the jobs that have none, in turn
    monkeypatch.setattr("secrets.randbits", lambda _: next(seeds))
    error, lines = jax.errors.JaxRuntimeError("INTERNAL: CUDA_ERROR_ILLEGAL_ADDRESS"), []
    failing(monkeypatch, engine._runner, "burst" if engine._runner.replays else "decode", error, lambda call: call == 9)
    settings = {"queue_size": 0, "stall_seconds": 0, "say": lines.append, "on_giving_up": lambda: None}
    supervisor = Supervisor({"engine": {}}, **settings, launch=lambda receive: ThreadWorker(engine, receive))
    with contextlib.closing(supervisor):
        guides, clients = ask(supervisor, None)
        got = [client.of(Token) for client in clients]
    assert [[drawn.token for drawn in answer] for answer in got] == [[d.token for d in answer] for answer in want]
    # A prefill adds in another order than the steps that it stands for.
    np.testing.assert_allclose(*([[d.logprob, *dict(d.top).values()] for d in it[2]] for it in (got, want)), atol=1e-4)
    assert guides[1].tokens == clients[3].tokens[: len(guides[1].tokens)] and guides[1].asked < 40
    assert len(lines) == 1 and "ILLEGAL_ADDRESS; 4 requests kept, 0 refused" in lines[0]


def test_a_snapshot_after_which_prefill_fails_is_discarded_and_retries_do_not_loop(engine, start, monkeypatch):
    scheduler, prompt, want = start(), text(0, 100), alone(engine, text(0, 100))
    assert Client(scheduler, prompt[:60]).tokens
    failing(monkeypatch, engine._runner, "prefill", RuntimeError("once"), lambda call: call == 1)
    client = Client(scheduler, prompt)
    assert (client.of(Progress)[0].cached, client.cached, client.tokens) == (59, 0, want)

    calls = failing(monkeypatch, engine._runner, "prefill", ds4jax.Ds4jaxError("always"), lambda call: True)
    assert Client(scheduler, prompt + [3] * 9).end[::2] == ("failed", "always") and len(calls) == 2
    monkeypatch.undo()
    assert Client(scheduler, prompt).tokens == want


def test_logits_that_are_not_finite_fail_a_job_and_its_state_is_never_used(engine, start, monkeypatch):
    decode, scheduler = engine._runner.decode, start()
    monkeypatch.setattr(engine._runner, "decode", lambda *args: ((out := decode(*args))[0] * np.nan, out[1]))
    assert Client(scheduler, text(0, 60)).end.error == "the logits for token 1 of the answer are not finite"
    monkeypatch.undo()
    assert Client(scheduler, text(0, 60)).cached == 0


def test_a_damaged_file_costs_only_the_tokens_after_the_snapshot_before_it(engine, start, tmp_path):
    prompt = text(0, 300)
    want = Client(start(folder=tmp_path), prompt, boundaries=[100]).tokens
    scheduler = start(folder=tmp_path)
    next(tmp_path.glob("*.page")).write_bytes(b"")
    with pytest.warns(UserWarning, match="dropped from the prefix cache"):
        client = Client(scheduler, prompt)
        assert (client.cached, client.tokens) == (228, want)


def test_prefill_that_runs_out_of_memory_goes_on_in_smaller_chunks(engine, start, monkeypatch):
    want, scheduler, prefill = alone(engine, text(0, 200)), start(), engine._runner.prefill
    assert Client(scheduler, [5]).tokens
    monkeypatch.setattr(engine._chunks, "largest", 512)

    def cramped(state, tokens, lengths):
        if tokens.size > 32:
            raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: out of memory")
        return prefill(state, tokens, lengths)

    monkeypatch.setattr(engine._runner, "prefill", cramped)
    with pytest.warns(UserWarning, match="going on with 32"):
        assert Client(scheduler, text(0, 200)).tokens == want


def test_closing_ends_every_job_and_takes_no_more(start):
    scheduler = start()
    clients = [Client(scheduler, text(i, 900), 100) for i in range(10)]
    scheduler.close()
    assert {client.end[::2] for client in clients} == {("failed", "the engine is shutting down")}
    with pytest.raises(ds4jax.Ds4jaxError, match="shutting down"):
        Client(scheduler, [5])


def test_streamed_experts_serve_a_batch_and_are_mapped(engine, start, tiny_granite):
    streaming = ds4jax.load(tiny_granite, context=64, prefill_chunk=32, parallel=2, expert_cache=4, host_cache=8)
    with held(scheduler := start(streaming)):
        clients = [Client(scheduler, text(i, 20)) for i in range(2)]
    assert [client.tokens for client in clients] == [alone(engine, text(i, 20)) for i in range(2)]
    deadline = time.monotonic() + 10
    while (scheduler.expert_map() == ON_DEVICE).sum() < 4 and time.monotonic() < deadline:
        time.sleep(0.01)
    tiers = np.bincount(scheduler.expert_map().ravel())
    assert tiers[ON_DEVICE] == 4 and 4 <= tiers[IN_RAM] <= 8 and tiers[ON_DISK] >= 4
    assert scheduler.status().expert_uses["disk"] > 0
