"""What the scheduler is asked, and what it reports. All of it is in tokens, never text."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple, Protocol

import numpy as np
from jaxtyping import Bool, UInt8

from converters import Ds4jaxError
from ds4jax.checks import token_ids
from ds4jax.runtime.sampler import SamplingParams, checked_seed

MAX_TOP_LOGPROBS = 20
ON_DISK, IN_RAM, ON_DEVICE = range(3)


class Busy(Ds4jaxError):
    """The queue is full."""


class Leeway(NamedTuple):
    """What may be drawn before the guide is asked again. A mask costs a trip to the host for its one token."""

    allowed: Bool[np.ndarray, " vocab"] | None = None  # never all false; the model's logits may be more, and are barred
    tokens: int | None = None  # without a mask: at most this many. 0 is for a guide that does not know yet
    until: int | None = None  # and none past this token


class Guide(Protocol):
    """Restricts an answer as it is drawn. It is called on the scheduler's thread."""

    def leeway(self) -> Leeway: ...

    def push(self, token: int) -> None:
        """Every token drawn, in order, but for the one that ends the turn."""


@dataclasses.dataclass(frozen=True)
class Job:
    prompt: Sequence[int]  # at least one token, and fewer than the context
    max_tokens: int  # at least one; with the prompt, at most the context
    boundaries: Sequence[int] = ()  # ascending lengths of the prompt that other prompts are likely to begin with
    filters: SamplingParams = dataclasses.field(default_factory=SamplingParams)
    seed: int | None = None
    top_logprobs: int | None = None  # None asks for no probabilities, and 0 for the drawn token's alone
    guide: Guide | None = None
    answered: Sequence[int] = ()  # drawn elsewhere with this seed. They count in `max_tokens`, and the guide has them
    on_chunk: Callable[[int, int, int], None] | None = None  # before each one: its position, length and padded size

    def checked(self, *, vocab: int, context: int) -> "Job":
        """With a seed, if it had none."""
        prompt = token_ids(self.prompt, vocab).tolist()
        if not len(self.answered) < self.max_tokens <= context - len(prompt):
            raise Ds4jaxError(f"{len(prompt):,} tokens and {self.max_tokens:,} more do not fit {context:,}")
        return dataclasses.replace(self, prompt=prompt, filters=self.filters.checked(), seed=checked_seed(self.seed))


class Token(NamedTuple):
    """A token of the answer, or the one that ends it. Probabilities are the model's own, before filters and guide."""

    token: int
    logprob: float | None = None
    top: Sequence[tuple[int, float]] = ()


class Timings(NamedTuple):
    queue_seconds: float = 0.0
    prefill_seconds: float = 0.0
    decode_seconds: float = 0.0


class Progress(NamedTuple):
    """When the prefill starts, and after each chunk: so at least once before the first token."""

    done: int  # tokens of the prompt and `answered`, with those that were cached
    cached: int


class Finished(NamedTuple):
    """A job's last report, whatever happens."""

    reason: Literal["stop", "length", "cancelled", "failed"]
    timings: Timings = Timings()
    error: str = ""


type Report = Progress | Token | Finished
type Cancel = Callable[[], None]  # from any thread, at any time. A few more tokens may come before the end.


@dataclasses.dataclass(frozen=True)
class Status:
    """Counts are since the start."""

    healthy: bool
    running: int
    waiting: int
    prefilled_tokens: int
    cached_tokens: int
    decoded_tokens: int
    prefill_seconds: float
    decode_seconds: float
    memory_bytes: dict[str, dict[str, int]]  # by tier (gpu, if there is one; ram; disk), then by use
    expert_uses: dict[str, int]  # by the tier that they were found in; empty if all are resident
    restarts: int = 0  # of a supervised worker
    drafted_tokens: int = 0  # drafts that were checked
    accepted_tokens: int = 0  # those that were right
    starting: str = ""  # what is being done before the first request can be answered; empty from then on
    progress: float = 1.0  # of that, from 0 to 1
    late_compiles: int = 0  # programs compiled after the start, for which some request may have waited
    buffer_moves: int = 0  # calls of the decode loop whose temporaries had moved, which makes a call slow


class Backend(Protocol):
    """Every method may be called from any thread."""

    context: int

    def submit(self, job: Job, report: Callable[[Report], None]) -> Cancel:
        """Raises `Busy`, or returns at once. `report` is called on the scheduler's thread, and must be quick."""

    def status(self) -> Status:
        """Returns at once."""

    def expert_map(self) -> UInt8[np.ndarray, "layers experts"]:
        """`ON_DISK`, `IN_RAM` or `ON_DEVICE`, as of a moment ago. Returns at once."""
