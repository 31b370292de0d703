"""A worker with no model, and no JAX. Its "model" is a file, and a prompt's first token says what goes wrong.

The second token is the length of the answer at which it does. A third makes it go wrong only so many times.
"""

import ctypes
import os
import queue
import sys
import time
from pathlib import Path

from msgspec.structs import replace

from converters import Vocabulary
from ds4jax.messages import Chunk, Finished, Progress, Scores, Status, Timings, Token
from ds4jax.worker.channel import Channel, Close, Failed, Planned, Ready, Reported, Shown, Submit, Withdraw
from ds4jax.worker.parent_death import attach

GOOD, CRASH, FATAL, STALL, SPIN, COMPUTE, READ, STOP, HOLD = range(1, 10)
END, SLOTS, BUSY_SECONDS = 0, 3, 0.9
VOCABULARY = Vocabulary(["<end>", *map(chr, range(33, 127)), *"¡¢£¤¥"], [], [END], [], None, [END], None)


def token(prompt, seed, index):
    return END if prompt[:2] == [STOP, index] else 1 + hash((seed, *prompt, index)) % 99


class Worker:
    """Beside its model, a file named `downloading` or `slow` holds it up, and one named `broken` ends it. With one
    named `cold`, it answers but never ends its warm-up.
    """

    def __init__(self):
        self.inbox, self.requests, self.begun, self.decoded = queue.SimpleQueue(), {}, set(), 0
        self.channel = Channel(attach()[0], lambda letter: self.inbox.put(letter) if letter else os._exit(1))
        self.model = Path(self.inbox.get().model)

    def leave(self, *letters):
        for letter in letters:
            self.channel.send(letter)
        self.channel.flush()
        os._exit(len(letters) > 0)

    def show(self, computing=False):
        self.channel.send(Shown(Status(decoded_tokens=self.decoded, expert_uses={"ram": self.decoded}), computing))

    def wait_while(self, name):
        while self.model.with_name(name).exists():
            time.sleep(0.005)

    def serve(self):
        self.wait_while("downloading")
        if not self.model.exists():
            self.leave(Failed(f"{self.model.name}: no such file"))
        self.channel.send(Planned(9999, SLOTS, 100, VOCABULARY, "granitemoe"))
        self.channel.send(Shown(Status(starting="compiling", progress=0.5), False, [b"\0\1", b"\2\2"]))
        self.wait_while("slow")
        self.channel.send(Ready(self.model.read_text(), "scripted", warm=not self.model.with_name("cold").exists()))
        if self.model.with_name("broken").exists():
            time.sleep(0.02)
            os._exit(3)
        while True:
            try:
                self.obey(self.inbox.get(timeout=0.001 if self.requests else None))
            except queue.Empty:
                for number in list(self.requests)[:SLOTS]:
                    self.step(number, self.requests[number])
                self.show()

    def obey(self, letter):
        match letter:
            case Submit(requests):
                self.requests |= requests
            case Withdraw(number) if number in self.requests:
                self.end(number, "cancelled")
            case Close():
                self.leave(*[Failed("the profile cannot be written")] * (not self.model.exists()))

    def end(self, number, reason):
        del self.requests[number]
        self.begun.discard(number)
        self.channel.send(Reported(number, Finished(reason, Timings(1, 1, 1), drafted=3, accepted=2)))

    def step(self, number, request):
        (kind, index, *times), answered = request.prompt, request.answered
        if number not in self.begun:
            self.begun.add(number)
            self.channel.send(Reported(number, Progress(0, 0)))
            self.channel.send(Reported(number, Chunk(0, len(request.prompt), 32)))
        if (first := request.scored_from) and first < len(request.prompt):  # a token at a time, with a crash at each 0
            self.requests[number] = replace(request, scored_from=first + 1)
            self.channel.send(Reported(number, Scores([Token(request.prompt[first], -float(first))])))
            return None if request.prompt[first] else self.go_wrong(FATAL)
        if not request.max_tokens:
            return self.end(number, "length")
        if index == len(answered) and kind == HOLD:
            return
        if index == len(answered) and kind not in (GOOD, STOP):
            with self.model.with_name("faults").open("a") as faults:
                due = not times or faults.tell() < times[0]
                faults.write("x" * due)
            if due:
                self.go_wrong(kind)
        answered.append(token(request.prompt, request.seed, len(answered)))
        self.decoded += 1
        self.channel.send(Reported(number, Token(answered[-1])))
        if answered[-1] == END:  # with no word of the request's end
            self.leave()
        if len(answered) == request.max_tokens:
            self.end(number, "length")

    def go_wrong(self, kind):
        self.show(computing=kind == COMPUTE)
        if kind == CRASH:
            self.channel.flush()
            ctypes.string_at(0)
        if kind == FATAL:
            self.leave(Failed("an illegal memory access"))
        deadline = time.monotonic() + (BUSY_SECONDS if kind in (COMPUTE, READ) else 60)
        while time.monotonic() < deadline:
            time.sleep(0.02)
            if kind == READ:
                Path(os.__file__).read_bytes()
            elif kind != STALL:
                until = time.process_time() + 0.02
                while time.process_time() < until:
                    pass


COMMAND = (sys.executable, "-S", __file__)

if __name__ == "__main__":
    import resource

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    assert "jax" not in sys.modules
    Worker().serve()
