"""Engram: hashes of the last few tokens pick rows of a table that stays on disk, and the streams gate their value."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Int32, Int64

from ds4jax.models.base import MAX_ROLLBACK, Batch, Compute, Tokens, Weights
from ds4jax.models.deepseek41.config import Config
from ds4jax.models.layers import Linear, Streams
from ds4jax.models.rings import look_back, ngrams_after
from pallas_kernels.norm import inverse_rms
from pallas_kernels.rows import put_slots, take_slots

type Ring = Int32[Array, "slots earlier"]  # of the last tokens


def cache_shape(c: Config, batch: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct((batch, c.ngram_size - 1 + MAX_ROLLBACK), jnp.int32)


class Hashes:
    """One layer's. They run on the host, since the products need 63 bits."""

    def __init__(self, keys: Mapping[str, Any], layer: int) -> None:
        def own(name: str) -> Int64[np.ndarray, " values"]:
            return np.reshape(keys[name], (len(keys["ple.layers"]), -1))[keys["ple.layers"].index(layer)]

        self._merged = np.array([*keys["engram.token_map"], keys["engram.pad_id"]])
        self._multipliers, self._primes = own("ple.layer_multipliers"), own("ple.head_vocab_sizes")
        self._offsets = own("ple.head_offsets") - own("ple.head_offsets").min()

    def __call__(self, ngrams: Int32[np.ndarray, "tokens size"]) -> Int64[np.ndarray, "tokens columns"]:
        """From each token, followed by those before it, with −1 before the first."""
        hashes = np.bitwise_xor.accumulate(self._merged[ngrams] * self._multipliers, axis=1)[:, 1:]
        return np.repeat(hashes, len(self._primes) // hashes.shape[1], axis=1) % self._primes + self._offsets


class Engram(nnx.Module):
    def __init__(self, weights: Weights, block: str, hashes: Hashes, config: Config, compute: Compute) -> None:
        self.config, self.hashes, self.table = config, hashes, weights.table(f"{block}.engram_embd")
        self.project = Linear(weights, compute, f"{block}.engram_kv")
        names = ["engram_gate"] if f"{block}.engram_gate" in weights else ["engram_q_norm", "engram_k_norm"]
        self.gains = nnx.Param([weights.array(f"{block}.{name}") for name in names])  # only their product matters

    def prefetch(self, tokens: Tokens, following: Tokens) -> None:
        self.table.prefetch(ngrams_after(tokens, following, self.config.ngram_size), self.hashes, len(tokens))

    @jax.named_scope("engram")
    def __call__(self, streams: Streams, ring: Ring, batch: Batch) -> tuple[Streams, Ring]:
        c, shape = self.config, batch.tokens.shape
        tokens, own = look_back(take_slots(ring, batch.slots), batch.tokens, batch, 1)
        ngrams = jnp.where(batch.places[..., None] >= jnp.arange(c.ngram_size), jnp.stack(tokens, -1), -1)
        rows = self.table.look_up(ngrams, self.hashes, count=c.engram_columns, line=batch.table_line, after=streams)
        keys, value = jnp.split(
            self.project(rows.reshape(*shape, -1)).reshape(*shape, -1, c.embed), [c.streams], axis=2
        )

        match = (jnp.stack(self.gains.get_value()).prod(0) * streams * keys).sum(-1, keepdims=True) * c.embed**-0.5
        match *= inverse_rms(streams, c.epsilon) * inverse_rms(keys, c.epsilon)
        gates = jax.nn.sigmoid(jnp.where(match < 0, -1, 1) * jnp.sqrt(jnp.maximum(jnp.abs(match), 1e-6)))
        return streams + gates * value, put_slots(ring, batch.slots, own)
