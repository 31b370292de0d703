"""Choosing the next token, on the device."""

import dataclasses
import functools
import secrets
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float32, Int32, UInt32

from ds4jax.checks import real, whole

NOT_FINITE = -1  # in place of a token
KEY_KIND = "threefry2x32"  # so that a seed means the same whatever JAX's default is
MIN_TEMPERATURE = 1e-5  # below it, choice is greedy
ONE_TOKEN = np.ones(1, np.int32)  # the lengths of a lone sequence's step


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class SamplingParams:
    """Applied in this order: penalties, temperature, top-k, top-p, min-p."""

    temperature: float = 1.0
    top_k: int = 0  # 0 keeps all
    top_p: float = 1.0
    min_p: float = 0.05
    repetition_penalty: float = 1.0  # on tokens of the prompt and the answer
    presence_penalty: float = 0.0  # this and the next on those of the answer alone
    frequency_penalty: float = 0.0

    @property
    def greedy(self) -> bool:
        return self.temperature < MIN_TEMPERATURE

    @property
    def ranked(self) -> bool:
        return not self.greedy and (self.top_k > 0 or self.top_p < 1)

    def checked(self) -> "SamplingParams":
        return SamplingParams(
            real("temperature", self.temperature, 0, 100),
            whole("top_k", self.top_k, 0, 2**31 - 1),
            real("top_p", self.top_p, 0, 1),
            real("min_p", self.min_p, 0, 1),
            real("repetition_penalty", self.repetition_penalty, 0.01, 100),
            real("presence_penalty", self.presence_penalty, -100, 100),
            real("frequency_penalty", self.frequency_penalty, -100, 100),
        )


def penalise(
    logits: Float32[Array, " vocab"],
    in_prompt: Bool[Array, " vocab"],
    counts: Int32[Array, " vocab"],
    filters: SamplingParams,
) -> Float32[Array, " vocab"]:
    factor = jnp.where(in_prompt | (counts > 0), filters.repetition_penalty, 1.0)
    logits = jnp.where(logits > 0, logits / factor, logits * factor)
    return logits - filters.presence_penalty * (counts > 0) - filters.frequency_penalty * counts


def _likeliest(
    logits: Float32[Array, " vocab"], weights: Float32[Array, " vocab"], wanted: Float32[Array, ""]
) -> Bool[Array, " vocab"]:
    """The fewest of the likeliest tokens, ties included, whose weights reach `wanted`. The best logit must be 0.

    The threshold is found digit by digit, since a GPU sorts each row of a batch on a single block.
    """
    depths = lax.bitcast_convert_type(jnp.abs(logits), jnp.uint32)

    def add_digit(index: Array, limit: Array) -> Array:
        unit = jnp.uint32(1 << 28) >> 4 * jnp.uint32(index)
        trials = limit + unit * jnp.arange(1, 16, dtype=jnp.uint32)
        return limit + unit * (jnp.where(depths < trials[:, None], weights, 0).sum(1) < wanted).sum(dtype=jnp.uint32)

    # A loop is quicker to compile, and on a GPU slower to run.
    return depths <= lax.fori_loop(0, 8, add_digit, jnp.uint32(0), unroll=jax.default_backend() != "cpu")


def truncate(logits: Float32[Array, " vocab"], filters: SamplingParams, *, ranked: bool) -> Float32[Array, " vocab"]:
    """Scales by the temperature, and sets what is filtered out to −∞. Only if `ranked` do top-k and top-p apply."""
    logits = (logits - logits.max()) / filters.temperature
    kept = logits >= jnp.log(filters.min_p)
    if ranked:
        in_top = _likeliest(logits, jnp.ones_like(logits), jnp.where(filters.top_k > 0, filters.top_k, jnp.inf))
        shares = jax.nn.softmax(logits, where=in_top)
        kept &= in_top & _likeliest(logits, shares, jnp.where(filters.top_p < 1, filters.top_p, jnp.inf))
    return jnp.where(kept, logits, -jnp.inf)


@jax.jit(static_argnames=("greedy", "ranked"))
def _choose(
    logits: Array, in_prompt: Array, counts: Array, key: Array, filters: SamplingParams, *, greedy: bool, ranked: bool
) -> tuple[Array, Array, Array, Array]:
    finite, (key, draw) = jnp.isfinite(logits).all(), jax.random.split(key)
    logits = penalise(logits, in_prompt, counts, filters)
    token = logits.argmax()
    if not greedy:
        drawn = jax.random.categorical(draw, truncate(logits, filters, ranked=ranked))
        token = jnp.where(filters.temperature < MIN_TEMPERATURE, token, drawn)
    return token.reshape(1, 1), jnp.where(finite, token, NOT_FINITE), counts.at[token].add(1), key


@jax.jit(static_argnames=("greedy", "ranked"))
def _verify(
    logits: Array,
    inputs: Array,
    length: Array,
    in_prompt: Array,
    counts: Array,
    key: Array,
    filters: SamplingParams,
    *,
    greedy: bool,
    ranked: bool,
) -> tuple[Array, Array, Array, Array, Array]:
    """Chooses at every position at once, each with the key and the counts that it has if the drafts before it hold."""
    drafts, places, keys = inputs[0, 1:], jnp.arange(inputs.size), [key]
    for _ in range(inputs.size):
        keys.append(jax.random.split(keys[-1])[0])
    chain = jnp.stack(keys)
    assumed = jax.vmap(lambda place: counts.at[drafts].add(places[1:] <= place))(places)
    choose = jax.vmap(functools.partial(_choose, greedy=greedy, ranked=ranked), (0, None, 0, 0, None))
    chosen, verdicts, *_ = choose(logits[0], in_prompt, assumed, chain[:-1], filters)

    kept = jnp.minimum(length, 1 + jnp.append(verdicts[:-1] == drafts, False).argmin())
    return chosen.reshape(1, -1), verdicts, kept, counts.at[chosen.ravel()].add(places < kept), chain[kept[0]]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Draws:
    """A sampler as a `Chooser`. Without `greedy` and with `ranked`, it serves any filters."""

    in_prompt: Bool[Array, " vocab"]
    counts: Int32[Array, " vocab"]
    key_data: UInt32[Array, "2"]
    filters: SamplingParams
    greedy: bool = dataclasses.field(metadata={"static": True})
    ranked: bool = dataclasses.field(metadata={"static": True})

    lengths = ONE_TOKEN

    def choose(self, logits: Float32[Array, "*one vocab"]) -> tuple[Int32[Array, "1 1"], Int32[Array, ""], "Draws"]:
        key = jax.random.wrap_key_data(self.key_data, impl=KEY_KIND)
        token, verdict, counts, key = _choose(
            logits.ravel(), self.in_prompt, self.counts, key, self.filters, greedy=self.greedy, ranked=self.ranked
        )
        return token, verdict, dataclasses.replace(self, counts=counts, key_data=jax.random.key_data(key))


def checked_seed(seed: int | None) -> int:
    return secrets.randbits(64) if seed is None else whole("seed", seed, -(2**63), 2**64 - 1) % 2**64


def seed_key(seed: int | None) -> UInt32[np.ndarray, "2"]:
    return np.array(divmod(checked_seed(seed), 2**32), np.uint32)


class Sampler:
    def __init__(
        self, filters: SamplingParams, seed: int | None, prompt: Sequence[int], vocab: int, device: jax.Device
    ) -> None:
        filters = filters.checked()
        self._mode = {"greedy": filters.greedy, "ranked": filters.ranked}
        key = jax.random.wrap_key_data(jax.device_put(seed_key(seed), device), impl=KEY_KIND)
        start = filters, np.bincount(prompt, minlength=vocab) > 0, np.zeros(vocab, np.int32), key
        self._filters, self._in_prompt, self._counts, self._key = jax.device_put(start, device)

    @property
    def chooser(self) -> Draws:
        """Goes on from here without changing this sampler."""
        return Draws(self._in_prompt, self._counts, jax.random.key_data(self._key), self._filters, **self._mode)

    def __call__(self, logits: Float32[Array, " vocab"]) -> tuple[Int32[Array, "1 1"], Int32[Array, ""]]:
        """Returns the token twice: as a step's input, and as a number that is `NOT_FINITE` if a logit was."""
        token, verdict, self._counts, self._key = _choose(
            logits, self._in_prompt, self._counts, self._key, self._filters, **self._mode
        )
        return token, verdict

    def verify(
        self,
        logits: Float32[Array, "1 tokens vocab"],
        inputs: Int32[Array | np.ndarray, "1 tokens"],
        length: Int32[Array | np.ndarray, " 1"],
    ) -> tuple[Int32[Array, "1 tokens"], Int32[Array, " tokens"], Int32[Array, " 1"]]:
        """Chooses as one call after another would, until a choice is not the next of the step's `length` inputs.

        Returns the tokens twice, as a call does, and how many of them count. A draft is kept only if it is the very
        token drawn, so drafts cannot change the distribution, nor even the text that a seed gives.
        """
        tokens, verdicts, kept, self._counts, self._key = _verify(
            logits, inputs, length, self._in_prompt, self._counts, self._key, self._filters, **self._mode
        )
        return tokens, verdicts, kept
