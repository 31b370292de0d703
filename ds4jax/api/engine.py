"""A loaded model."""

import contextlib
import inspect
import math
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import Float32

from converters import Ds4jaxError
from converters.arguments import boolean, file_path, known_options
from ds4jax.api.exclusive import Uncopyable
from ds4jax.api.generation import Answer, Generation, generations
from ds4jax.api.images import read_images, with_images
from ds4jax.api.scoring import Score, score
from ds4jax.api.session import Session
from ds4jax.checks import checked_seed, token_ids, whole
from ds4jax.experts.profile import write_profile
from ds4jax.experts.traffic import Traffic
from ds4jax.messages import Image, Request
from ds4jax.models.base import Model, Tokens
from ds4jax.options import DraftOptions, Effort, SamplingParams, checked_effort, given_filters
from ds4jax.runtime import revisions
from ds4jax.runtime.compiles import waiting
from ds4jax.runtime.loading import LoadedModel
from ds4jax.runtime.runner import ModelRunner
from ds4jax.runtime.steps import Pools, State
from ds4jax.text import StopStrings, Tokenizer, chat_format
from ds4jax.text.images import PAD, ImageSource, placed
from ds4jax.text.messages import Conversation, parse_messages

Messages = Sequence[Mapping[str, Any]]


def _listed(name: str, items: Any) -> list[Any]:
    if not isinstance(items, Iterable) or isinstance(items, str | bytes | bytearray | Mapping):
        raise Ds4jaxError(f"{name} must be a list, not {type(items).__name__}")
    return list(items)


@contextlib.contextmanager
def _naming(place: str) -> Iterator[None]:
    try:
        yield
    except Ds4jaxError as error:
        raise Ds4jaxError(f"{place}: {error}") from None


class Engine(Uncopyable):
    """Made by `ds4jax.load`. `loaded` and `chat` are for the package's own use."""

    _instead = "each process must `load` its own"

    def __init__(self, loaded: LoadedModel, tokenizer: Tokenizer) -> None:
        self.loaded, self.tokenizer, self.context = loaded, tokenizer, loaded.plan.context
        self.chat = chat_format(tokenizer, loaded.files.vocabulary, loaded.files.architecture)

    def __str__(self) -> str:
        return str(self.loaded)

    @property
    def model(self) -> Model:
        """The Flax module. Edit it in place, or assign another: everything uses that from its next step on."""
        return revisions.lend(self.loaded)

    @model.setter
    def model(self, model: Model) -> None:
        revisions.replace(self.loaded, model)

    @property
    def pools(self) -> Pools:
        """The routed experts on the device, for `ds4jax.step`."""
        return tuple(self.loaded.pipeline.survey(lambda pool: pool))

    @property
    def traffic(self) -> Traffic | None:
        """Where experts have been found since loading; None if they are all resident."""
        return self.loaded.traffic()

    def save_expert_profile(self, path: str | os.PathLike[str]) -> None:
        """For `load`'s `expert_profile`. Resident experts' uses are not counted, so nothing is written then."""
        path = file_path("path", path)
        if self.loaded.plan.streaming:
            uses = self.loaded.uses()
            with self.loaded.peers.together():
                write_profile(path, uses)

    def new_state(self, batch: int = 1) -> State:
        """The state of `batch` empty sequences, for `ds4jax.step`."""
        if self.loaded.plan.kv_resident:
            raise Ds4jaxError("with kv_resident, a state needs RAM that only a session can hold: use `session`")
        positions = jax.device_put(np.zeros(whole("batch", batch, 1), np.int32), self.loaded.device)
        return State(positions, tuple(self.loaded.blank_caches(batch)))

    def session(self) -> Session:
        return Session(ModelRunner(self.loaded))

    def restore(self, path: str | os.PathLike[str]) -> Session:
        """The session that `Session.save` wrote, with this model."""
        return Session(ModelRunner(self.loaded), file_path("path", path))

    def logits(self, tokens: Tokens, images: Iterable[ImageSource] = ()) -> Float32[np.ndarray, "tokens vocab"]:
        """The logits after each token. There is an image for each run of pads, or none at all."""
        ids, parts, done = token_ids(tokens, self.loaded.vocab), [], 0
        with waiting("reading") as wait:
            for logits in self.session().all_logits(ids, images):
                parts.append(logits)
                wait(done := done + len(logits), len(ids))
        return np.concatenate(parts)

    def perplexity(self, tokens: Tokens) -> float:
        """Of every token but the first. A text longer than the context is scored in stretches that start afresh."""
        ids = token_ids(tokens, self.loaded.vocab)
        if len(ids) < 2:
            raise Ds4jaxError("perplexity needs at least two tokens")
        total, scored = 0.0, 1
        stretches = (ids[:-1][first : first + self.context] for first in range(0, len(ids) - 1, self.context))
        with waiting("reading") as wait:
            for logits in (own for stretch in stretches for own in self.session().all_logits(stretch)):
                logits = logits - logits.max(1, keepdims=True)
                right = logits[np.arange(len(logits)), ids[scored : scored + len(logits)]]
                total += float(np.sum(np.log(np.exp(logits).sum(1)) - right, dtype=np.float64))
                wait(scored := scored + len(logits), len(ids))
        if not math.isfinite(total):
            raise Ds4jaxError("the model's logits are not finite")
        return math.exp(total / (len(ids) - 1))

    def score(self, pairs: Iterable[tuple[str | Tokens, str | Tokens]]) -> list[Score]:
        """For each context and continuation: the continuation's log-probability, and whether it is the greedy one.

        Texts are encoded apart, with nothing added. What contexts have in common is computed once.
        """
        encoded, checked = dict[str, list[int]](), []

        def ids_of(part: str | Tokens) -> list[int]:
            if isinstance(part, str) and part not in encoded:
                encoded[part] = ids_of(self.tokenizer.encode(part))
            return encoded[part] if isinstance(part, str) else token_ids(part, self.loaded.vocab).tolist()

        for index, pair in enumerate(_listed("pairs", pairs)):
            if len(parts := _listed(f"pairs[{index}]", pair)) != 2:
                raise Ds4jaxError(f"pairs[{index}] must be a context and a continuation, not {len(parts)} items")
            with _naming(f"pairs[{index}]'s context"):
                context = ids_of(parts[0])
            with _naming(f"pairs[{index}]'s continuation"):
                continuation = ids_of(parts[1])
            if (total := len(context) + len(continuation)) > self.context:
                raise Ds4jaxError(f"pairs[{index}]: {total:,} tokens do not fit the context of {self.context:,}")
            checked.append((context, continuation))
        return score(self.loaded, checked)

    @known_options
    def prompt_tokens(
        self,
        prompt: str | Messages,
        *,
        system: str | None = None,
        thinking: bool = True,
        effort: Effort | None = None,
        raw: bool = False,
        images: Iterable[ImageSource] = (),
    ) -> list[int]:
        """What `generate` feeds the model: one user turn, or messages, in the chat format; with `raw`, bare text."""
        return self._prompt(prompt, system=system, thinking=thinking, effort=effort, raw=raw, images=images)[0]

    def _prompt(
        self, prompt: str | Messages, *, system: Any, thinking: Any, effort: Any, raw: Any, images: Any
    ) -> tuple[list[int], list[Image]]:
        thinking, level = boolean("thinking", thinking), checked_effort(effort)
        if not isinstance(system, str | None):
            raise Ds4jaxError(f"system must be a string or None, not {type(system).__name__}")
        if boolean("raw", raw):
            if not isinstance(prompt, str) or system or images:
                raise Ds4jaxError("a raw prompt is one string, with no messages or system text, and no images")
            return self.tokenizer.encode(prompt), []
        if not isinstance(prompt, Sequence) or isinstance(prompt, bytes | bytearray):
            raise Ds4jaxError(f"the prompt must be text or a list of messages, not {type(prompt).__name__}")
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else list(prompt)
        preamble = [{"role": "system", "content": system}] if system else []
        parsed = parse_messages(with_images([*preamble, *messages], images))
        conversation = read_images(self.loaded, Conversation(parsed, (), thinking and self.chat.can_think, level))
        ids = self.tokenizer.encode_parts(self.chat.parts(conversation))
        return ids, placed(conversation.images, ids, self.tokenizer.added.get(PAD, -1))

    @known_options
    def generate(
        self,
        prompt: str | Messages,
        *,
        system: str | None = None,
        thinking: bool = True,
        effort: Effort | None = None,
        raw: bool = False,
        images: Iterable[ImageSource] = (),
        max_tokens: int | None = None,
        stop: str | Sequence[str] = (),
        seed: int | None = None,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        min_p: float | None = None,
        repetition_penalty: float | None = None,
        presence_penalty: float | None = None,
        frequency_penalty: float | None = None,
        spec: int | None = None,
        spec_min_p: float = DraftOptions.spec_min_p,
    ) -> Generation:
        """Streams an answer, until the turn ends, a stop string comes, or `max_tokens` or the context runs out.

        An effort or a sampling option that is None takes the model's own value.
        """
        options = {name: value for name, value in locals().items() if name not in ("self", "prompt")}
        return generations(self.loaded, [self._answer(prompt, **options)])[0]

    def generate_batch(self, prompts: Iterable[str | Messages], **options: Any) -> list[Generation]:
        """A `Generation` for each prompt, with `generate`'s options. They are decoded together, whichever is read.

        The seed goes up by one from each prompt to the next.
        """
        defaults = {
            name: x.default for name, x in inspect.signature(self.generate).parameters.items() if name != "prompt"
        }
        if unknown := [name for name in options if name not in defaults]:
            raise Ds4jaxError(f"generate_batch has no option {unknown[0]!r}; it takes {', '.join(defaults)}")
        options, answers = defaults | options, []
        seed = checked_seed(options.pop("seed"))
        options |= {name: list(options[name]) for name in ("stop", "images") if isinstance(options[name], Iterator)}
        for index, prompt in enumerate(_listed("prompts", prompts)):
            with _naming(f"prompts[{index}]"):
                answers.append(self._answer(prompt, seed=(seed + index) % 2**64, **options))
        return generations(self.loaded, answers) if answers else []

    def _answer(
        self, prompt: str | Messages, *, max_tokens: Any, stop: Any, seed: Any, spec: Any, spec_min_p: Any, **rest: Any
    ) -> Answer:
        form = {name: rest.pop(name) for name in ("system", "thinking", "effort", "raw", "images")}
        ids, images = self._prompt(prompt, **form)
        room = self.context - len(token_ids(ids, self.loaded.vocab))
        if room < 1:
            raise Ds4jaxError(f"the prompt's {len(ids):,} tokens leave no room in the context of {self.context:,}")
        count = room if max_tokens is None else min(room, whole("max_tokens", max_tokens, 0))
        given = given_filters(*map(rest.get, vars(SamplingParams())))
        sampling = self.chat.sampling(given, thinking=form["thinking"], raw=form["raw"])
        seed = self.loaded.peers.gather(checked_seed(seed))[0]
        request = Request(ids, count, sampling=sampling, seed=seed, continued=False, images=images)
        if not isinstance(stop, Iterable | None) or isinstance(stop, bytes | bytearray):
            raise Ds4jaxError(f"stop must be text or a list of texts, not {stop!r}")
        stops = StopStrings(stop if isinstance(stop, str) else [*(() if stop is None else stop)], self.tokenizer)
        return Answer(request, DraftOptions(spec, spec_min_p), self.tokenizer, stops)
