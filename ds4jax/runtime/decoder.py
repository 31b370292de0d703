"""Driving the decode loop from the host.

Where one program holds all the layers, the loop runs on the device and reports through a mailbox. Elsewhere (on a CPU,
with a checker, or over several stages) the host calls the parts of each step in turn. Several stages
take several *groups* of sequences, so that each has one to work on.
"""

import collections
import functools
import time
import weakref
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float32

from ds4jax.messages import MAX_TOP_LOGPROBS, Image
from ds4jax.models.base import Batch, LayerCache
from ds4jax.options import SamplingParams
from ds4jax.runtime import decode, programs
from ds4jax.runtime.decode import Loop, Members, Sequences, Shape, Step
from ds4jax.runtime.drafters.base import Drafter
from ds4jax.runtime.drafters.loading import DraftPools
from ds4jax.runtime.drafters.pacing import PATIENCE, UNTRIED, assumed_costs
from ds4jax.runtime.feeder import STOP, Feeder
from ds4jax.runtime.loading import LoadedModel
from ds4jax.runtime.mailbox import Mailbox, mask_words
from ds4jax.runtime.positions import Anchor, positions_of
from ds4jax.runtime.rounds import Input, Output
from ds4jax.runtime.sampler import Logprobs, skip_draws, start_sampling
from ds4jax.runtime.stage import Call, Stage
from ds4jax.runtime.work import Decode, Start
from pallas_kernels.mailbox.layout import MAX_MASKS
from pallas_kernels.simt.remote import address_of

GREEDY = SamplingParams(temperature=0)
# A step that looks rows up on the host needs the interpreter for so long after the report of the step before it.
LOOK_UP_SECONDS = 0.0004


class Decoded(NamedTuple):
    steps: list[Step]  # on the host
    rows: list[dict[int, int]]  # for each step: the slots that took it, and their places in it
    running: bool


class Program(NamedTuple):
    batch: int  # 1, or the most slots in a group
    shape: Shape


class Group(NamedTuple):
    """Slots that take a step together."""

    program: Program
    members: Members
    rows: dict[int, int]  # each one's place in the step


@jax.jit(donate_argnums=0)
def _start(sequences: Sequences, slot: int, new: Sequences, drawn: int) -> Sequences:
    new = new._replace(sampling=new.sampling._replace(key=skip_draws(new.sampling.key, drawn)))  # type: ignore[arg-type]
    return jax.tree.map(lambda old, own: old.at[slot].set(own), sequences, new)


@jax.jit(static_argnums=2)
def _next_batch(sequences: Sequences, members: Members, width: int) -> Any:
    return decode.next_batch(decode.take(Loop(sequences, LayerCache((), ())), members).sequences, members, width)


@programs.program(donate_argnums=1, static_argnames="shape")
def _conclude(drafter: Drafter | None, loop: Loop, members: Members, *operands: Any, shape: Shape) -> tuple[Loop, Step]:
    batch, logits, taps, masks = operands
    own, step = decode.conclude(drafter, decode.take(loop, members), batch, logits, taps, masks, jnp.array(True), shape)
    return decode.put(loop, members, own), step


def _step_shapes(program: Program, size: int) -> Step:
    def like(*shape: int, dtype: Any = np.int32) -> Any:
        return jax.ShapeDtypeStruct((program.batch, *shape), dtype)

    width, top = program.shape.width, MAX_TOP_LOGPROBS
    logprobs = Logprobs(like(width, dtype=np.float32), like(width, top), like(width, top, dtype=np.float32))
    return Step(like(width), like(), logprobs, like(), like(), like(size), like(), like())


class Decoder:
    """Keeps what the device knows of each slot's sequence. Steps update the list of caches in place."""

    def __init__(self, model: LoadedModel, slots: int, drafter: Drafter | None, size: int, min_p: float) -> None:
        self._model, self._slots, self._drafter, self._size, self._min_p = model, slots, drafter, size, min_p
        self._taps, self._launcher = drafter.taps if drafter else (), ThreadPoolExecutor(1, "ds4jax-decode")
        self._stage = model.pipeline.stages[0] if len(model.pipeline.plans) == 1 else None
        self._pools = model.draft_pools if drafter else DraftPools((), model.device)
        self._wide: set[int] = set()  # the slots that want steps with room for drafts
        self._largest = -(-slots // len(model.pipeline.plans))  # group
        self._launch: Future[None] | None = None
        self._launched = self._group([])  # the launch's
        self._feeder: Feeder | None = None  # if it is the launch's line
        self._queued: collections.deque[tuple[Step, Group]] = collections.deque()
        self._rounds, self._moving = model.pipeline.rounds(), collections.deque[Group]()  # through the stages

    @property
    def on_device(self) -> bool:
        return bool(self._stage and self._stage.whole)

    @property
    def programs(self) -> list[Program]:
        batches = sorted({1, self._largest})
        return list(dict.fromkeys(self._program(batch, wide) for batch in batches for wide in (False, True)))

    def _program(self, batch: int, wide: bool) -> Program:
        size = min(self._size, MAX_MASKS // batch)
        costs = assumed_costs(self._model.device.platform, streaming=self._model.plan.can_miss)
        return Program(batch, Shape(size if wide else 1, size, PATIENCE if self.on_device else 1, costs))

    def _new(self, work: Start) -> Sequences:
        vocab, forced = self._model.vocab, -1 if work.forced_acceptance is None else work.forced_acceptance
        tokens, ends = np.zeros(self._size, np.int32), np.isin(np.arange(vocab), work.ends)
        tokens[0], position = (work.answer or work.prompt)[-1], len(work.prompt) + len(work.answer) - 1
        fields: list[Any] = [tokens, *map(np.int32, (1, position, work.remaining)), ends]
        fields += [np.bool_(work.masked), np.bool_(work.scored), np.float32(self._min_p), np.float32(forced)]
        fields += [start_sampling(work.sampling, work.seed, work.prompt, work.answer, work.logit_bias, vocab), UNTRIED]
        if vision := self._model.vision:
            known: Any = positions_of(work.images, position - vision.earlier, position + 1)
            fields.append(Anchor(fields[2], known))
        return Sequences(*fields)

    @functools.cached_property
    def _sequences(self) -> Sequences:
        halted = jax.tree.map(lambda x: np.stack([x] * self._slots), self._new(Start(0, [0], [], 0)))
        return jax.device_put(halted, self._model.device)

    @functools.cached_property
    def _mailbox(self) -> Mailbox:
        """Pinning and unpinning wait for the device, so a model keeps its mailboxes."""
        model, spare = self._model, self._model.spare_mailboxes
        try:
            mailbox = spare.pop()
        except IndexError:
            mailbox = Mailbox(model.vocab, model.device, model.compute.backend)
        weakref.finalize(self, spare.append, mailbox).atexit = False
        return mailbox

    def start(self, work: Start) -> None:
        self._sequences = _start(self._sequences, work.slot, self._new(work), len(work.answer))
        self._wide.discard(work.slot)

    def reset(self) -> None:
        if launch := self._launch:
            self._feeder.tokens.put(STOP) if self._feeder else self._mailbox.send(None, last=True)
            launch.exception()
        self._launch = self._feeder = None
        self._queued.clear()
        self._rounds, self._moving = self._model.pipeline.rounds(), collections.deque()
        vars(self).pop("_sequences", None)

    def _group(self, slots: list[int], program: Program | None = None) -> Group:
        """One with room to spare is filled up with other slots, which are absent."""
        program = program or self._program(1 if len(slots) == 1 else self._largest, not self._wide.isdisjoint(slots))
        every, is_table = range(self._slots), program.batch == self._slots
        order = list(every if is_table else dict.fromkeys([*slots, *every]))[: program.batch]
        members: Any = None if is_table else np.array(order, np.int32), np.array([x in slots for x in order])
        return Group(program, Members(*members), {slot: order.index(slot) for slot in slots})

    def _call(self, caches: list[LayerCache], group: Group) -> Call:
        tables = [address_of(table.mailbox[0]) for table in self._stage.tables] if self._stage else []
        inputs = group.members, self._mailbox.line(silent=not group.rows), np.stack(tables) if tables else None
        loop = Loop(self._sequences, caches[-1], tuple(self._pools.pools))
        return Call(decode.run_loop, {"shape": group.program.shape}, inputs, self._drafter, loop, bool(tables))

    def _run(self, caches: list[LayerCache], call: Call) -> None:
        assert self._stage
        with self._pools.stepping() as pools:  # another runner may have stepped since the call was made
            call = call._replace(carried=call.carried._replace(pools=tuple(pools)))
            caches[:-1], (self._sequences, caches[-1], pools[:]), steps = self._stage.call(tuple(caches[:-1]), call)
            steps.block_until_ready()

    def _batch(self, group: Group) -> Batch:
        return _next_batch(self._sequences, group.members, group.program.shape.width)

    def _conclude(self, caches: list[LayerCache], group: Group, batch: Batch, output: Output, work: Decode) -> Step:
        operands, shape = (group.members, batch, *output, self._masks(group, work)), group.program.shape
        with self._pools.stepping() as pools:
            loop = Loop(self._sequences, caches[-1], tuple(pools))
            (self._sequences, caches[-1], pools[:]), step = _conclude(self._drafter, loop, *operands, shape=shape)
        return step

    def _step_alone(self, caches: list[LayerCache], group: Group, work: Decode) -> Step:
        batch = self._batch(group)
        return self._conclude(caches, group, batch, self._model.pipeline.decode(caches, batch, self._taps), work)

    def _masks(self, group: Group, work: Decode) -> np.ndarray:
        masks = np.full((group.program.batch, group.program.shape.width, mask_words(self._model.vocab)), -1, np.int32)
        for slot, place in group.rows.items():
            for row, mask in zip(masks[place].view(np.uint8), work.masks.get(slot, ()), strict=False):
                if mask is not None:
                    row[:] = np.frombuffer(mask[: row.size].ljust(row.size, b"\0"), np.uint8)
        return masks

    def prepare(self, caches: list[LayerCache], program: Program) -> None:
        """Starts compiling."""
        if self._stage and self.on_device:
            with self._pools.stepping():
                self._stage.prepare_call(tuple(caches[:-1]), self._call(caches, self._group([], program)))
        else:
            self._model.pipeline.prepare(caches, self._batch(self._group([], program)), self._taps, decode=True)

    def warm_up(self, caches: list[LayerCache], program: Program) -> None:
        self.start(Start(0, [0], [], 0))
        for _ in range(2 if self._model.device.platform == "gpu" else 1):  # XLA records its launches in the second
            if self.on_device:
                self._run(caches, self._call(caches, self._group([], program)))
            else:
                jax.block_until_ready(self._step_alone(caches, self._group([], program), Decode([])))

    def step(self, caches: list[LayerCache], work: Decode) -> Decoded:
        taken = (self._from_device if self.on_device else self._from_host)(caches, work)
        for step, (_, _, rows) in taken:
            self._wide = self._wide - rows.keys() | {slot for slot, row in rows.items() if step.wide[row]}
        running = bool(self._launch or self._queued or self._moving)
        return Decoded([step for step, _ in taken], [group.rows for _, group in taken], running)

    def _from_device(self, caches: list[LayerCache], work: Decode) -> list[tuple[Step, Group]]:
        group = self._launched = self._launched if self._launch else self._group(work.slots)
        call = None if self._launch else self._call(caches, group)
        # Without its command buffer a step takes a quarter longer, so such a run of the loop takes only one.
        last = work.last or bool(call and self._stage and not self._stage.is_recorded(tuple(caches[:-1]), call))
        self._mailbox.send(self._masks(group, work) if work.masks else None, last=last)
        if call:  # on another thread, since a program with a callback returns only when it has run
            self._launch = self._launcher.submit(self._run, caches, call)
        launch, steps, goes_on = self._launch, list[Step](), True
        assert launch
        while goes_on and (work.last or not steps):
            step, goes_on = self._mailbox.read(_step_shapes(group.program, self._size), launch)
            steps.append(step)
        if not goes_on:
            self._launch = launch.result()
        elif self._model.files.tables:  # the device stands still during a look-up, and not while a report is handled
            time.sleep(LOOK_UP_SECONDS)
        return [(step, group) for step in steps]

    def feed(
        self, caches: list[LayerCache], position: int, token: int, images: list[Image]
    ) -> Float32[Array, " vocab"]:
        """A step of a lone slot, on the device. The loop is left waiting for the next token: see `settle`."""
        if self._feeder:
            self._feeder.tokens.put(token)
        while (logits := self._feeder.logits.get() if self._feeder else None) is None:
            self.settle()
            assert self._stage
            self.start(
                Start(0, [token] * (position + 1), [], self._model.plan.context, GREEDY, masked=True, images=images)
            )
            options, feeder = {"shape": self._program(1, False).shape, "in_parts": True}, Feeder(self._stage)
            inputs, loop = (self._group([0]).members, feeder.line, None), Loop(self._sequences, caches[-1])
            launch = self._launcher.submit(self._run, caches, Call(decode.run_loop, options, inputs, None, loop))
            self._launch, self._feeder = launch, feeder
            launch.add_done_callback(lambda _, own=feeder: own.logits.put(None))  # type: ignore[misc]
        if not np.isfinite(logits[0]):
            self.settle()
        return jax.device_put(logits, self._model.device)

    def settle(self) -> None:
        """Ends a loop that waits to be fed, which gives the caches back."""
        if self._feeder and self._launch:
            self._feeder.tokens.put(STOP)
            self._launch = self._feeder = self._launch.result()

    def _from_host(self, caches: list[LayerCache], work: Decode) -> list[tuple[Step, Group]]:
        """A GPU is given the next step before this one is read, unless that needs masks."""
        ahead = self._model.runs_ahead and not work.masks and not work.last
        count = min(len(work.slots), len(self._model.pipeline.plans))
        while len(self._queued) <= ahead or (work.last and self._moving):
            if count > 1:
                self._advance(caches, [work.slots[first::count] for first in range(count)], work)
            else:
                self._queued.append((self._step_alone(caches, group := self._group(work.slots), work), group))
        taken = [self._queued.popleft() for _ in range(len(self._queued) - ahead)]
        if self._model.device.platform == "cpu":  # most of `device_get`'s time would go to starting copies
            return [(jax.tree.map(np.asarray, step), group) for step, group in taken]
        return [(jax.device_get(step), group) for step, group in taken]

    def _advance(self, caches: list[LayerCache], groups: list[list[int]], work: Decode) -> None:
        """One round, in which a group that is in no stage enters the first, unless the loop is to stop."""
        given, busy = None, [[*group.rows] for group in self._moving]
        if (idle := [slots for slots in groups if slots not in busy]) and not (work.last and busy):
            self._moving.append(group := self._group(idle[0]))
            given = Input(self._batch(group), Stage.decode, self._taps)
        if done := self._model.pipeline.advance(self._rounds, caches, given):
            group = self._moving.popleft()
            self._queued.append((self._conclude(caches, group, done[0].batch, done[1], work), group))
