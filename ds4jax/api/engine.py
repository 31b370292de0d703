"""A loaded model."""

import functools
import math
import os
from collections.abc import Callable, Iterable, Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.buffer_callback import buffer_callback
from jaxtyping import Array, Float32

from converters import Ds4jaxError, ModelFiles
from ds4jax.api.generation import Generation
from ds4jax.api.session import Session
from ds4jax.checks import file_path, token_ids, whole
from ds4jax.experts.profile import write_profile
from ds4jax.experts.traffic import Traffic
from ds4jax.memory.kv_ram import KvRam, shrunk
from ds4jax.memory.pages import Pages
from ds4jax.memory.plan import Plan, size_text
from ds4jax.memory.ram_pages import RamPages
from ds4jax.memory.saved import Saving
from ds4jax.models import ARCHITECTURES
from ds4jax.models.base import Compute, Footprint, LayerCache, Model, Tokens
from ds4jax.runtime.chunks import Chunks
from ds4jax.runtime.drafters.head import LoadedHead
from ds4jax.runtime.drafters.settings import MIN_P, speculate
from ds4jax.runtime.kernels import kernels_text
from ds4jax.runtime.sampler import Sampler, SamplingParams, checked_seed
from ds4jax.runtime.split.pages import SplitPages
from ds4jax.runtime.split.peers import ALONE, Peers, is_local
from ds4jax.runtime.split.pipeline import Runs
from ds4jax.runtime.steps import Pools, State
from ds4jax.text import StopStrings, Tokenizer, chat_format

Messages = Sequence[Mapping[str, str]]


@jax.jit(static_argnums=(0, 1))
def _unwritten(like: jax.ShapeDtypeStruct, platform: str) -> Array:
    """On a CPU `lax.empty` writes zeros. The output of a callback that does nothing takes no RAM until it is used."""
    if platform == "cpu" and like.size:
        return buffer_callback(lambda context, out: None, like)()
    return lax.empty(like.shape, like.dtype)


def _blank_layer(shapes: LayerCache, device: jax.Device) -> LayerCache:
    if not is_local(device):
        return LayerCache((), ())
    with jax.default_device(device):
        recent = jax.tree.map(lambda like: jnp.zeros(like.shape, like.dtype), shapes.recurrent)
        log = jax.tree.map(lambda like: _unwritten(like, device.platform), shapes.kv)
        return jax.device_put(LayerCache(recent, log), device)


class Engine:
    """Made by `ds4jax.load`."""

    def __init__(
        self,
        files: ModelFiles,
        tokenizer: Tokenizer,
        runner: Runs,
        plan: Plan,
        compute: Compute,
        *,
        digest: str,
        draft_head: LoadedHead | None = None,
        peers: Peers = ALONE,
        kv_rams: Sequence[KvRam] = (),
    ) -> None:
        self.tokenizer, self.context = tokenizer, plan.context
        self._files, self._plan, self._compute, self._device = files, plan, compute, runner.device
        self._chat = chat_format(tokenizer, files.vocabulary, files.architecture)
        self._runner, self._peers, self._architecture = runner, peers, ARCHITECTURES[files.architecture]
        self._vocab, self._draft_head = files.config["vocab_size"], draft_head
        self._chunks = Chunks(plan.chunk, self._runner.streaming)
        shapes, self._digest = functools.partial(self._state_shapes, 1), digest
        self._kv_rams, pages = kv_rams, RamPages if plan.kv_resident else Pages
        self._pages = SplitPages(shapes, plan.cards, peers, pages) if plan.cards else pages(shapes, self._device)

    def __str__(self) -> str:
        plan = self._plan
        slots, experts = sum(pool.slots for pool in plan.pools), sum(pool.keys for pool in plan.pools)
        in_ram = sum(pool.host_slots for pool in plan.pools)
        kernels = "checked " * bool(self._runner.checker) + kernels_text(self._compute.backend)
        held = f"streamed through {slots:,} slots" if plan.streaming else "resident"
        at_once = f", {plan.parallel} at once" if plan.parallel > 1 else ""
        in_slots = f" ({plan.kv_resident:,} resident)" if plan.kv_resident else ""
        cards = ", ".join(f"{card.device.device_kind} from layer {card.layers[0]}" for card in plan.cards)
        return (
            f"{self._files.architecture} on {cards or self._device.device_kind}, {kernels} in {self._compute.dtype}, "
            f"context {self.context:,}{in_slots}{at_once}; {experts:,} experts {held} ({size_text(plan.pool_bytes)})"
            + (f", and RAM holds {'all' if in_ram == experts else f'{in_ram:,}'}" if in_ram else "")
        )

    @property
    def model(self) -> Model:
        """For `ds4jax.step`."""
        return self._runner.model

    @property
    def pools(self) -> Pools:
        """The routed experts on the device, for `ds4jax.step`."""
        return tuple(self._runner.pools)

    @property
    def traffic(self) -> Traffic | None:
        """Where experts have been found since loading; None if they are all resident."""
        return self._runner.traffic() if self._plan.streaming else None

    def save_expert_profile(self, path: str | os.PathLike[str]) -> None:
        """For `load`'s `expert_profile`. Resident experts' uses are not counted, so nothing is written then."""
        path = file_path("path", path)
        if self._plan.streaming:
            uses = self._runner.uses()
            with self._peers.together():
                write_profile(path, uses)

    def _footprint(self, batch: int, context: int) -> Footprint:
        keys, dtype, kv = self._files.config, self._compute.dtype, self._compute.kv
        return self._architecture.footprint(keys, batch=batch, context=context, dtype=dtype, kv=kv)

    def _state_shapes(self, batch: int, context: int) -> tuple[LayerCache, ...]:
        return self._footprint(batch, context).state

    def new_state(self, batch: int = 1) -> State:
        """The state of `batch` empty sequences, for `ds4jax.step`."""
        if self._plan.kv_resident:
            raise Ds4jaxError("with kv_resident, a state needs RAM that only a session can hold: use `session`")
        return self._blank_state(whole("batch", batch, 1))

    def _state_maker(self) -> Callable[[int], State]:
        """For whatever has one state at a time, and keeps this for as long."""
        make: Callable[[int], State] = self._blank_state
        for ram in self._kv_rams:
            make = ram.lend(make)
        return make

    def _blank_state(self, batch: int) -> State:
        footprint, resident = self._footprint(batch, self.context), self._plan.kv_resident
        shapes = (shrunk(footprint, resident) if resident else footprint).state
        devices = [card.device for card in self._plan.cards for _ in card.layers] or [self._device] * len(shapes)
        positions = jax.device_put(np.zeros(batch, np.int32), self._device)
        return State(positions, tuple(map(_blank_layer, shapes, devices)))

    def session(self) -> Session:
        saving = Saving(self._pages, self._digest)
        parts = self._runner, self._peers, functools.partial(self._state_maker(), 1), saving, self._chunks
        return Session(*parts, context=self.context, vocab=self._vocab)

    def restore(self, path: str | os.PathLike[str]) -> Session:
        """The session that `Session.save` wrote, with this model."""
        session = self.session()
        session._load(file_path("path", path))
        return session

    def logits(self, tokens: Tokens) -> Float32[np.ndarray, "tokens vocab"]:
        """The logits after each token."""
        return np.concatenate(list(self.session()._all_logits(tokens)))

    def perplexity(self, tokens: Tokens) -> float:
        """Of every token but the first. A text longer than the context is scored in stretches that start afresh."""
        ids = token_ids(tokens, self._vocab)
        if len(ids) < 2:
            raise Ds4jaxError("perplexity needs at least two tokens")
        total, scored = 0.0, 1
        for first in range(0, len(ids) - 1, self.context):
            for logits in self.session()._all_logits(ids[:-1][first : first + self.context]):
                logits = logits - logits.max(1, keepdims=True)
                right = logits[np.arange(len(logits)), ids[scored : scored + len(logits)]]
                total += float(np.sum(np.log(np.exp(logits).sum(1)) - right, dtype=np.float64))
                scored += len(logits)
        if not math.isfinite(total):
            raise Ds4jaxError("the model's logits are not finite")
        return math.exp(total / (len(ids) - 1))

    def prompt_tokens(
        self, prompt: str | Messages, *, system: str | None = None, thinking: bool = True, raw: bool = False
    ) -> list[int]:
        """What `generate` feeds the model: one user turn, or messages, in the chat format; with `raw`, bare text."""
        if raw:
            if not isinstance(prompt, str) or system:
                raise Ds4jaxError("a raw prompt is one string, with no messages or system text")
            return self.tokenizer.encode(prompt)
        if not isinstance(prompt, Sequence):
            raise Ds4jaxError(f"the prompt must be text or a list of messages, not {type(prompt).__name__}")
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else list(prompt)
        preamble = [{"role": "system", "content": system}] if system else []
        return self._chat.render([*preamble, *messages], thinking=thinking)

    def generate(
        self,
        prompt: str | Messages,
        *,
        system: str | None = None,
        thinking: bool = True,
        raw: bool = False,
        max_tokens: int | None = None,
        stop: str | Sequence[str] = (),
        seed: int | None = None,
        temperature: float = SamplingParams.temperature,
        top_k: int = SamplingParams.top_k,
        top_p: float = SamplingParams.top_p,
        min_p: float = SamplingParams.min_p,
        repetition_penalty: float = SamplingParams.repetition_penalty,
        presence_penalty: float = SamplingParams.presence_penalty,
        frequency_penalty: float = SamplingParams.frequency_penalty,
        spec: int | None = None,
        spec_min_p: float = MIN_P,
    ) -> Generation:
        """Streams an answer, until the turn ends, a stop string comes, or `max_tokens` or the context runs out."""
        ids = self.prompt_tokens(prompt, system=system, thinking=thinking, raw=raw)
        room = self.context - len(token_ids(ids, self._vocab))
        if room < 1:
            raise Ds4jaxError(f"the prompt's {len(ids):,} tokens leave no room in the context of {self.context:,}")
        count = room if max_tokens is None else min(room, whole("max_tokens", max_tokens, 0))
        filters = SamplingParams(
            temperature, top_k, top_p, min_p, repetition_penalty, presence_penalty, frequency_penalty
        )
        seed = self._peers.gather(checked_seed(seed))[0]
        sampler = Sampler(filters, seed, ids, self._vocab, self._device)
        if not isinstance(stop, Iterable | None):
            raise Ds4jaxError(f"stop must be text or a list of texts, not {stop!r}")
        stops = StopStrings(() if stop is None else stop)
        streaming = self._plan.pool_bytes < self._plan.expert_bytes
        speculation = speculate(spec, spec_min_p, self._draft_head, self._device, streaming=streaming)
        return Generation(self.session(), ids, sampler, self.tokenizer, stops, speculation, max_tokens=count)
