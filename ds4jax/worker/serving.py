"""The worker's side: letters become a scheduler's requests, and its reports become letters."""

import contextlib
import faulthandler
import functools
import os
import queue
import socket
import sys
import threading
import time
import traceback
import warnings
from typing import NoReturn

import jax

from converters import Ds4jaxError
from ds4jax.api.engine import Engine
from ds4jax.collector import collecting_seldom
from ds4jax.console import Wait, say
from ds4jax.memory.machine import taking_share
from ds4jax.messages import Cancel, Finished, Report, Status, error_text
from ds4jax.options import ClusterOptions, DraftOptions, LoadOptions
from ds4jax.runtime.compiles import compiles
from ds4jax.runtime.faults import OUT_OF_MEMORY, is_out_of_memory
from ds4jax.runtime.loading import load_model
from ds4jax.runtime.opening import planned
from ds4jax.runtime.runner import ModelRunner
from ds4jax.runtime.split.leader import SharedRunner
from ds4jax.runtime.split.peers import join
from ds4jax.runtime.vision import rules_of
from ds4jax.scheduler.grammar import Grammars
from ds4jax.scheduler.serving import SchedulerThread
from ds4jax.text import Tokenizer
from ds4jax.worker import channel
from ds4jax.worker.channel import Close, Failed, Letter, Load, Ready, Reported, Shown

STATUS_SECONDS = 0.2


class Worker:
    def __init__(self, connection: socket.socket, stacks: int) -> None:
        self._inbox: queue.SimpleQueue[Letter] = queue.SimpleQueue()
        self._channel = channel.Channel(connection, lambda letter: self._inbox.put(letter) if letter else os._exit(1))
        self._stacks, self._cancels, self._due = stacks, dict[int, Cancel](), 0.0

    def run(self) -> NoReturn:
        warnings.formatwarning = lambda message, *_, **__: f"warning: {message}\n"
        load = self._inbox.get()
        assert isinstance(load, Load)
        try:
            self._work(engine := self._load(load), load)
            if profile := load.options.get("expert_profile"):
                engine.save_expert_profile(profile)
            engine.loaded.keep_profile()
            jax.distributed.shutdown()  # or the first process to exit would look to any others like a crash
        except Exception as error:
            if not isinstance(error, Ds4jaxError | OSError) and not is_out_of_memory(error):
                traceback.print_exc()
            self._fail(error)
        self._leave(Close())

    def _leave(self, last: Failed | Close) -> NoReturn:
        """An ordinary exit would wait for the compiler, or for a device that no longer answers."""
        self._channel.send(last)
        self._channel.flush()
        sys.stderr.flush()
        os._exit(isinstance(last, Failed))

    def _fail(self, error: Exception) -> NoReturn:
        text = str(error) if isinstance(error, OSError) else error_text(error)
        self._leave(Failed(OUT_OF_MEMORY if is_out_of_memory(error) else text))

    def _leave_when_closed(self) -> NoReturn:
        """For one that follows, and so has nothing to write. The others then wait for a process to take its place."""
        while not isinstance(self._inbox.get(), Close):
            pass
        self._leave(Close())

    def _on_fatal(self, error: Exception) -> NoReturn:
        os.write(self._stacks, "".join(["The error came from:\n", *traceback.format_tb(error.__traceback__)]).encode())
        faulthandler.dump_traceback(self._stacks)
        self._fail(error)

    def _is_due(self) -> bool:
        if due := time.monotonic() >= self._due:
            self._due = time.monotonic() + STATUS_SECONDS
        return due

    def _load(self, load: Load) -> Engine:
        join(ClusterOptions(**load.cluster))
        options, start = LoadOptions(**load.options), time.perf_counter()
        with planned(load.model, options) as opened, Wait("loading", of_bytes=True) as wait, collecting_seldom():

            def progress(done: int, total: int) -> None:
                wait(done, total)
                if self._is_due():
                    self._channel.send(Shown(Status(starting="loading", progress=done / total)))

            rules = rules_of(opened.mmproj, options.image_max_tokens) if opened.mmproj else None
            words, plan = (opened.files.vocabulary, opened.files.architecture), opened.plan
            with taking_share(opened.device):
                tokenizer = Tokenizer(*words)
            self._channel.send(
                channel.Planned(plan.context, plan.parallel, opened.files.config["vocab_size"], *words, rules)
            )
            engine = Engine(load_model(opened, options, progress), tokenizer)
        say(f"loaded in {time.perf_counter() - start:.1f} s: {engine}")
        return engine

    def _work(self, engine: Engine, load: Load) -> None:
        """Until it is closed, and the snapshots are on disk."""
        model, start, follows = engine.loaded, time.perf_counter(), load.cluster.get("process_id")
        kind = ModelRunner if model.peers.alone else SharedRunner
        runner = kind(model, model.plan.parallel, DraftOptions(**load.drafts))
        if follows and isinstance(runner, SharedRunner):
            threading.Thread(target=self._leave_when_closed, daemon=True).start()
            runner.warm_up_all(lambda done, total: None)
            self._channel.send(Ready(model.identity.files, str(engine)))
            return runner.follow()
        grammars, tiers, ready, early = Grammars(engine.tokenizer, engine.chat.calls), None, False, False
        scheduler = SchedulerThread(runner, grammars, cache=load.cache, warms_up=True, on_fatal=self._on_fatal)
        with contextlib.closing(scheduler):
            while self._obey(scheduler):
                if not self._is_due():
                    continue
                status, shown, tiers = scheduler.status(watched=False), tiers, scheduler.expert_map(watched=False)
                # A wait for a GPU that has hung may spin, so there the CPU's time shows nothing but compiling.
                computing = compiles().were_busy() or model.device.platform == "cpu"
                if not ready:
                    if ready := not status.starting:
                        say(f"ready after {time.perf_counter() - start:.1f} s of compiling")
                    if ready or (not early and (early := scheduler.answers)):
                        self._channel.send(Ready(model.identity.files, str(engine), warm=ready))
                self._channel.send(Shown(status, computing, None if tiers is shown else list(map(bytes, tiers))))
        if isinstance(runner, SharedRunner):
            runner.dismiss()

    def _obey(self, scheduler: SchedulerThread) -> bool:
        """The next letter, if one comes before the status is due. Returns whether to go on."""
        try:
            letter = self._inbox.get(timeout=max(0, self._due - time.monotonic()))
        except queue.Empty:
            return True
        match letter:
            case channel.Submit(requests):
                pairs = [(request, functools.partial(self._report, number)) for number, request in requests.items()]
                try:
                    self._cancels |= dict(zip(requests, scheduler.submit(*pairs), strict=True))
                except Ds4jaxError as error:
                    for number in requests:
                        self._report(number, Finished("failed", error=str(error)))
            case channel.Withdraw(number) if number in self._cancels:
                self._cancels[number]()
            case Reported(number):
                self._cancels.pop(number, None)
            case channel.Look():
                scheduler.status(watched=True)
        return not isinstance(letter, Close)

    def _report(self, number: int, report: Report) -> None:
        if isinstance(report, Finished):  # by way of the inbox, since it may come before `submit` has returned
            self._inbox.put(Reported(number, report))
        self._channel.send(Reported(number, report))
