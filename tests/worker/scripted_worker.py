"""A worker with no model, and no JAX. Its "model" is a file, and a prompt's first token says what goes wrong.

The second token is the length of the answer at which it does. A third makes it go wrong only so many times.
"""

import ctypes
import os
import queue
import sys
import time
from pathlib import Path

from ds4jax.worker.parent_death import tether

GOOD, CRASH, FATAL, STALL, SPIN, COMPUTE, READ, STOP, HOLD = range(1, 10)
END, SEATS, BUSY_SECONDS = 0, 3, 0.9


def token(job, index):
    return END if job["prompt"][:2] == [STOP, index] else 1 + hash((job["seed"], *job["prompt"], index)) % 99


class Worker:
    def __init__(self):
        self.channel, self.inbox, _ = tether()
        self.jobs, self.decoded, self.options = {}, 0, self.inbox.get()[1]
        self.model = Path(self.options["model"])

    def leave(self, *message):
        self.channel.send(*message)
        self.channel.flush()
        os._exit(len(message) > 0)

    def show(self, computing=False):
        counts = dict.fromkeys(["prefilled_tokens", "cached_tokens", "prefill_seconds", "decode_seconds"], 0)
        fields = {"decoded_tokens": self.decoded, "memory_bytes": {}, "expert_uses": {"ram": self.decoded}}
        self.channel.send("status", counts | fields, computing)

    def serve(self):
        while self.model.with_name("slow").exists():
            time.sleep(0.005)
        if not self.model.exists():
            self.leave("failed", f"{self.model.name}: no such file")
        facts = {"context": 9999, "vocab": 100, "stops": [END], "seats": SEATS, "engine": "scripted"}
        self.channel.send("experts", ["01", "22"])
        self.channel.send("ready", facts | {"weights": self.model.read_text()})
        if self.model.with_name("broken").exists():
            time.sleep(0.02)
            os._exit(3)
        while True:
            try:
                self.obey(self.inbox.get(timeout=0.001 if self.jobs else None))
            except queue.Empty:
                for number in list(self.jobs)[:SEATS]:
                    self.step(number, self.jobs[number])
                self.show()

    def obey(self, message):
        match message:
            case ["submit", number, job]:
                self.jobs[number] = job
            case ["cancel", number] if number in self.jobs:
                self.end(number, "cancelled")
            case ["close"]:
                self.leave(*["failed", "the profile cannot be written"] * (not self.model.exists()))

    def end(self, number, reason):
        del self.jobs[number]
        self.channel.send("ended", number, reason, [1, 1, 1], "")

    def step(self, number, job):
        (kind, index, *times), answered = job["prompt"], job["answered"]
        if not job.get("begun"):
            job["begun"] = True
            self.channel.send("progress", number, 0, 0)
            self.channel.send("chunk", number, 0, len(job["prompt"]), 32)
        if index == len(answered) and kind == HOLD:
            return
        if index == len(answered) and kind not in (GOOD, STOP):
            with self.model.with_name("faults").open("a") as faults:
                due = not times or faults.tell() < times[0]
                faults.write("x" * due)
            if due:
                self.go_wrong(kind)
        answered.append(token(job, len(answered)))
        self.decoded += 1
        self.channel.send("drawn", number, answered[-1], None, [])
        if answered[-1] == END:  # with no word of the job's end
            self.leave()
        if len(answered) == job["max_tokens"]:
            self.end(number, "length")

    def go_wrong(self, kind):
        self.show(computing=kind == COMPUTE)
        if kind == CRASH:
            self.channel.flush()
            ctypes.string_at(0)
        if kind == FATAL:
            self.leave("fatal", "an illegal memory access")
        deadline = time.monotonic() + (BUSY_SECONDS if kind in (COMPUTE, READ) else 60)
        while time.monotonic() < deadline:
            time.sleep(0.02)
            if kind == READ:
                Path(os.__file__).read_bytes()
            elif kind != STALL:
                until = time.process_time() + 0.02
                while time.process_time() < until:
                    pass


if __name__ == "__main__":
    import resource

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    assert "jax" not in sys.modules
    Worker().serve()
