import contextlib
import queue
import shutil
import threading
import time
import types

import jax
import numpy as np
import pytest

import ds4jax
from ds4jax.messages import IN_RAM, ON_DEVICE, ON_DISK, CacheOptions, Finished, Progress, Request, Token
from ds4jax.options import DraftOptions, SamplingParams
from ds4jax.runtime.decoder import Decoder
from ds4jax.runtime.drafters.pacing import Costs
from ds4jax.runtime.runner import ModelRunner
from ds4jax.runtime.stage import Stage
from ds4jax.scheduler.grammar import mask_of
from ds4jax.scheduler.serving import SchedulerThread
from pallas_kernels.mailbox import layout
from tests import sampling
from tests.converters.checks import edit_json
from tests.serving import until

pytestmark = pytest.mark.usefixtures("optimised")
GREEDY = SamplingParams(temperature=0, frequency_penalty=0.3)
SAMPLED = SamplingParams(temperature=2.0, top_k=40, top_p=0.9, min_p=0.0, repetition_penalty=1.2)


@pytest.fixture(scope="module")
def engine(tiny_granite):
    return ds4jax.load(tiny_granite, context=1024, prefill_chunk=32, parallel=8, dtype="float32")


@pytest.fixture
def start(engine, tmp_path):
    """Starts a scheduler, in place of any before it."""
    with contextlib.ExitStack() as stack:

        def start(engine=engine, folder=None, spec=0, **options):
            stack.close()
            runner = ModelRunner(engine.loaded, engine.loaded.plan.parallel, DraftOptions(spec, 0))
            grammars = types.SimpleNamespace(ends=engine.tokenizer.stops, trie=None, start=Thirds)
            cache = CacheOptions(1 << 30, folder and str(folder), 1 << 30)
            scheduler = SchedulerThread(runner, grammars, cache=cache, **options)
            return stack.enter_context(contextlib.closing(scheduler))

        yield start


class Thirds:
    """A grammar that leaves five tokens free, and then lets two be only a third of the ids, by the tokens so far.

    Its constraint is a function, which it calls with them whenever it is asked.
    """

    def __init__(self, constraint, answered):
        self.tokens, self.watch = list(answered), constraint

    @staticmethod
    def allowed(tokens):
        return range(4 + sum(tokens) % 3, 301, 3) if len(tokens) % 7 >= 5 else None

    def push(self, token):
        self.tokens.append(token)

    def masks(self, drafts):
        self.watch(self.tokens)
        return [(ids := self.allowed(self.tokens + drafts[:n])) and mask_of(ids) for n in range(1 + len(drafts))]


def keeps_to_thirds(tokens):
    return all(token in (Thirds.allowed(tokens[:n]) or [token]) for n, token in enumerate(tokens))


class Client:
    def __init__(self, scheduler, prompt, count=6, params=GREEDY, on_report=lambda report: None, **options):
        self.reports, self._done = [], threading.Event()

        def report(event):
            self.reports.append(event)
            on_report(event)
            if isinstance(event, Finished):
                self._done.set()

        (self.cancel,) = scheduler.submit((Request(prompt, count, sampling=params, **options), report))

    def of(self, kind):
        assert self._done.wait(120)
        return [report for report in self.reports if isinstance(report, kind)]

    tokens = property(lambda self: [drawn.token for drawn in self.of(Token)])
    cached = property(lambda self: self.of(Progress)[-1].cached)
    end = property(lambda self: self.of(Finished)[0])


def text(seed, length):
    return np.random.default_rng(seed).integers(4, 320, length).tolist()


def alone(engine, prompt, count=6, params=GREEDY, seed=0):
    return sampling.alone(engine, prompt, count, params, seed)


@contextlib.contextmanager
def held(scheduler):
    """Keeps the scheduler from its work, with one request running."""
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


def test_clients_together_get_what_each_gets_alone(engine, start, any_loop):
    lengths = [1, 2, 33, 64, 257, 300, 40, 90, 20, 513]
    asks = [(text(n, n), 14 + n % 23, SAMPLED if n % 4 == 1 else GREEDY) for n in lengths]
    want = [alone(engine, *ask) for ask in asks]
    with held(scheduler := start(any_loop(engine))):
        clients = [Client(scheduler, *ask, seed=0) for ask in asks]
    assert [client.tokens for client in clients] == want
    scheduler.close()
    assert scheduler.status().decoded_tokens == 1 + sum(map(len, want))


def mixed(scheduler, answered=((),) * 4):
    """Requests whose answers repeat themselves, so that lookup drafts them."""
    loops = SamplingParams(temperature=0.7, top_k=40, frequency_penalty=-1.0)
    kinds = [{}, {"top_logprobs": 2}, {"constraint": len, "top_logprobs": 2}, {"constraint": len, "logit_bias": {9: 8}}]
    return [
        Client(scheduler, text(i, 70 - 20 * i), 60, loops, seed=i, answered=list(answered[i]), **options)
        for i, options in enumerate(kinds)
    ]


def assert_same(got, want):
    """Steps of other shapes add in another order."""
    assert [[drawn.token for drawn in answer] for answer in got] == [[d.token for d in answer] for answer in want]
    scores = ([[d.logprob, *dict(d.top).values()] for d in it[1] + it[2]] for it in (got, want))
    np.testing.assert_allclose(*scores, atol=1e-4)


@pytest.mark.slow
def test_drafts_grammars_bias_and_logprobs_combine_in_one_batch(engine, start, any_loop, monkeypatch):
    monkeypatch.setattr("ds4jax.runtime.decoder.assumed_costs", lambda *_, **__: Costs(0, 0))
    want = [client.of(Token) for client in mixed(start(any_loop(engine)))]
    with held(scheduler := start(spec=4)):
        clients = mixed(scheduler)
    assert_same([client.of(Token) for client in clients], want)
    assert [keeps_to_thirds(client.tokens) for client in clients] == [False, False, True, True]
    assert clients[3].tokens.count(9) > 20 and all(client.end.accepted > 0 for client in clients)
    assert clients[3].end.drafted > clients[3].end.accepted
    scheduler.close()
    assert scheduler.status().accepted_tokens == sum(client.end.accepted for client in clients)
    assert scheduler.status().drafted_tokens == sum(client.end.drafted for client in clients)


def test_a_snapshot_holds_the_drafters_state(engine, start, tmp_path):
    """Lookup has nothing else to go by than the cached prompt, which holds the answer."""
    answer = list(range(100, 130))
    prompt, force = [*answer, *text(0, 300), *answer[:4]], {"constraint": len, "seed": 0}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Thirds, "allowed", staticmethod(lambda tokens: answer[4 + len(tokens) :][:1] or None))
        cold = Client(start(folder=tmp_path, spec=4), prompt, 20, **force)
        assert cold.end.accepted >= 10
        warm = Client(start(folder=tmp_path, spec=4), prompt, 20, **force)
        assert (warm.cached, warm.end.accepted) == (len(prompt) - 1, cold.end.accepted)
        assert Client(start(folder=tmp_path), prompt, 20, **force).cached == 0  # it is laid out otherwise


@pytest.mark.slow
def test_it_answers_while_it_warms_up_and_then_nothing_compiles(tiny_granite, start):
    engine = ds4jax.load(tiny_granite, context=640, prefill_chunk=128, parallel=2, dtype="float32")
    early = Client(scheduler := start(engine, spec=2, warms_up=True), text(0, 9))
    assert (scheduler.status().healthy, scheduler.status().starting) == (False, "compiling")
    assert early.tokens and scheduler.status().starting and until(lambda: scheduler.status().healthy)
    assert Client(scheduler, text(0, 9)).tokens == early.tokens
    for client in [*mixed(scheduler), *(Client(scheduler, text(0, 600), boundaries=[300]) for _ in range(2))]:
        assert client.end.reason == "length"
    assert scheduler.status().late_compiles == 0
    jax.jit(lambda: 0)()
    assert scheduler.status().late_compiles == 1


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


def test_requests_wait_for_a_slot_and_one_that_is_cancelled_meanwhile_never_runs(start):
    with held(scheduler := start()):
        clients = [Client(scheduler, [5], 3) for _ in range(8)]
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
    failing(monkeypatch, Decoder, "step", RuntimeError("once"), lambda call: call == 6)
    with held(scheduler := start()):
        clients = [Client(scheduler, text(i, 50), 12, SAMPLED, seed=0) for i in range(3)]
        bad = Client(scheduler, [5], on_report=lambda report: isinstance(report, Token) and 1 / 0)
    assert [client.tokens for client in clients] == want
    assert bad.end.error == "ZeroDivisionError: division by zero"


def test_faults_with_tokens_between_them_cost_no_answer(engine, start, monkeypatch):
    want = alone(engine, text(0, 50), 12, SAMPLED)
    failing(monkeypatch, Decoder, "step", RuntimeError("now and then"), lambda call: call % 4 == 0)
    assert Client(start(), text(0, 50), 12, SAMPLED, seed=0).tokens == want


def test_running_out_of_memory_in_decode_fails_the_request_and_not_the_health_check(engine, start, monkeypatch):
    failing(monkeypatch, Decoder, "step", jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED"), lambda _: True)
    assert Client(scheduler := start(), [5]).end.reason == "failed" and scheduler.status().healthy
    error = ds4jax.Ds4jaxError("the CUDA driver refused cuMemcpy: CUDA_ERROR_ILLEGAL_ADDRESS")
    monkeypatch.undo()
    failing(monkeypatch, Decoder, "step", error, lambda _: True)
    assert Client(scheduler, [5]).end.reason == "failed" and not scheduler.status().healthy


def test_a_mask_that_comes_late_changes_no_answer(engine, start, any_loop, monkeypatch):
    def slow(tokens):
        if len(tokens) == 6 and not slept:
            slept.append(time.sleep(0.5))

    want, slept = Client(start(any_loop(engine)), text(0, 9), 15, SAMPLED, seed=0, constraint=len).tokens, []
    monkeypatch.setattr(layout, "PATIENCE_SECONDS", 0.1)
    with held(scheduler := start()):
        late, beside = (Client(scheduler, text(0, 9), 15, SAMPLED, seed=0, constraint=own) for own in (slow, len))
    assert late.tokens == beside.tokens == want and slept


def test_bad_sampling_params_are_refused_before_they_join_a_batch(start):
    with pytest.raises(ds4jax.Ds4jaxError, match="top_k"):
        Client(start(), [5], params=SamplingParams(top_k=2**40))


def test_after_a_fatal_error_every_kind_of_request_can_go_on_elsewhere(engine, start, any_loop, monkeypatch):
    want, errors = [client.of(Token) for client in mixed(start(any_loop(engine)))], queue.SimpleQueue()
    error = jax.errors.JaxRuntimeError("INTERNAL: CUDA_ERROR_ILLEGAL_ADDRESS")
    failing(monkeypatch, Decoder, "step", error, lambda call: call == 22)
    with held(scheduler := start(on_fatal=errors.put)):
        first = mixed(scheduler)
    assert errors.get(timeout=120) is error
    before = [[report for report in client.reports if isinstance(report, Token | Finished)] for client in first]
    assert any(before)
    rest = mixed(start(), [[drawn.token for drawn in answer] for answer in before])
    assert_same([answer + client.of(Token) for answer, client in zip(before, rest, strict=True)], want)


def test_a_snapshot_after_which_prefill_fails_is_discarded_and_retries_do_not_loop(engine, start, monkeypatch):
    scheduler, prompt, want = start(), text(0, 100), alone(engine, text(0, 100))
    assert Client(scheduler, prompt[:60]).tokens
    failing(monkeypatch, Stage, "prefill", RuntimeError("once"), lambda call: call == 1)
    client = Client(scheduler, prompt)
    assert (client.of(Progress)[0].cached, client.cached, client.tokens) == (59, 0, want)

    calls = failing(monkeypatch, Stage, "prefill", ds4jax.Ds4jaxError("always"), lambda call: True)
    assert Client(scheduler, prompt + [3] * 9).end.error == "always" and len(calls) == 2
    monkeypatch.undo()
    assert Client(scheduler, prompt).tokens == want


def test_logits_that_are_not_finite_fail_a_request_and_its_state_is_never_used(
    engine, start, spoil_logits, monkeypatch
):
    scheduler = start()
    spoil_logits(engine, 59)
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


def test_the_status_forgets_a_deleted_folder_and_the_cache_goes_on(engine, start, tmp_path):
    def on_disk():
        return scheduler.status().memory_bytes["disk"]["prefix cache"]

    scheduler, prompt = start(folder=(folder := tmp_path / "kv")), text(0, 60)
    assert Client(scheduler, prompt).tokens
    scheduler = start(folder=folder)
    assert on_disk()
    shutil.rmtree(folder)
    until(lambda: not on_disk())
    assert Client(scheduler, prompt).cached == 0
    assert Client(start(folder=folder), prompt).cached == 59


@pytest.mark.slow
def test_snapshots_on_disk_serve_a_new_load_unless_a_setting_has_changed(tiny_granite, start, tmp_path):
    def cached():
        engine = ds4jax.load(model, context=128, prefill_chunk=32, dtype="float32")
        return Client(start(engine, folder=tmp_path / "kv"), text(0, 60)).cached

    model = shutil.copytree(tiny_granite, tmp_path / "model")
    assert [cached(), cached()] == [0, 59]
    edit_json(model / "config.json", rope_theta=10.0)
    assert cached() == 0


def test_prefill_that_runs_out_of_memory_goes_on_in_smaller_chunks(engine, start, monkeypatch):
    want, scheduler, prefill = alone(engine, text(0, 200)), start(), Stage.prefill
    assert Client(scheduler, [5]).tokens
    monkeypatch.setattr(engine.loaded.chunks, "largest", 512)

    def cramped(stage, caches, batch, *rest):
        if batch.tokens.size > 32:
            raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: out of memory")
        return prefill(stage, caches, batch, *rest)

    monkeypatch.setattr(Stage, "prefill", cramped)
    with pytest.warns(UserWarning, match="going on with 32"):
        assert Client(scheduler, text(0, 200)).tokens == want


def test_closing_ends_every_request_and_takes_no_more(start):
    scheduler = start()
    clients = [Client(scheduler, text(i, 900), 100) for i in range(10)]
    scheduler.close()
    assert {(client.end.reason, client.end.error) for client in clients} == {("failed", "the engine is shutting down")}
    with pytest.raises(ds4jax.Ds4jaxError, match="shutting down"):
        Client(scheduler, [5])


@pytest.mark.slow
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
