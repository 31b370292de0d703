"""The n-gram embedding (PLE): hashes of the last few tokens pick rows of a table that stays on disk."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float32, Int32, Int64

from ds4jax.models.base import MAX_ROLLBACK, Batch, Compute, Tokens, Weights
from ds4jax.models.layers import Linear, MergedLinear, Streams
from ds4jax.models.qwen.config import Config
from ds4jax.models.qwen.streams import StreamNorm
from ds4jax.models.rings import look_back, ngrams_after
from pallas_kernels.rows import put_slots, take_slots

# Rings of the last tokens, and of the convolution's last inputs: position p has row `p mod size`.
History = tuple[Int32[Array, "batch earlier"], Float32[Array, "batch kept streams_by_embed"]]


def cache_shapes(c: Config, batch: int) -> tuple[jax.ShapeDtypeStruct, jax.ShapeDtypeStruct]:
    earlier, kept = c.ngram_size - 1 + MAX_ROLLBACK, (c.ngram_taps - 1) * c.ngram_size + MAX_ROLLBACK
    tokens = jax.ShapeDtypeStruct((batch, earlier), jnp.int32)
    return tokens, jax.ShapeDtypeStruct((batch, kept, c.streams * c.embed), jnp.float32)


def hashed_rows(c: Config, ngrams: Int32[np.ndarray, "tokens size"]) -> Int64[np.ndarray, "tokens heads"]:
    """From each token, followed by those before it. This runs on the host, since the products need 63 bits."""
    ngrams = ngrams.astype(np.int64)
    ngrams[:, 1:][np.logical_or.accumulate(ngrams[:, 1:] == c.ngram_end, axis=1)] = c.ngram_end
    hashes = np.bitwise_xor.accumulate(ngrams * np.array(c.hash_multipliers), axis=1)[:, 1:]
    by_head = np.repeat(hashes, len(c.hash_sizes) // hashes.shape[1], axis=1)
    return by_head % np.array(c.hash_sizes) + np.array(c.hash_offsets)


class Ngrams(nnx.Module):
    def __init__(self, weights: Weights, block: str, config: Config, compute: Compute) -> None:
        self.config, self.table = config, weights.table("per_layer_token_embd")
        self.inputs = MergedLinear(Linear(weights, compute, f"{block}.ple_key", f"{block}.ple_value"))
        self.key_norm = StreamNorm(weights, f"{block}.ple_norm_key", config.epsilon)
        self.query_norm = StreamNorm(weights, f"{block}.ple_norm_query", config.epsilon)
        self.convolution_norm = StreamNorm(weights, f"{block}.ple_norm_conv", config.epsilon)
        self.taps = nnx.Param(weights.array(f"{block}.ple_conv1d"))

    def prefetch(self, tokens: Tokens, following: Tokens) -> None:
        ngrams = ngrams_after(tokens, following, self.config.ngram_size)
        self.table.prefetch(ngrams, functools.partial(hashed_rows, self.config), len(tokens))

    @jax.named_scope("ngrams")
    def __call__(self, streams: Streams, history: History, batch: Batch) -> tuple[Streams, History]:
        c, shape, own = self.config, batch.tokens.shape, take_slots(history, batch.slots)
        # With this xor, the zeros of a fresh ring stand for the end token.
        tokens, earlier = look_back(own[0], batch.tokens ^ c.ngram_end, batch, 1)
        ngrams = jnp.where(batch.valid[..., None], jnp.stack(tokens, -1) ^ c.ngram_end, -1)
        rows_of = functools.partial(hashed_rows, c)
        rows = self.table.look_up(ngrams, rows_of, count=len(c.hash_sizes), line=batch.table_line, after=streams)

        keys, values = map(jnp.asarray, self.inputs(rows.reshape(*shape, -1)))
        match = (self.key_norm(keys.reshape(streams.shape)) * self.query_norm(streams)).sum(-1) * c.embed**-0.5
        gates = jax.nn.sigmoid(jnp.sign(match) * jnp.sqrt(jnp.maximum(jnp.abs(match), 1e-6)))
        gated = gates[..., None] * values[:, :, None]
        inputs, kept = look_back(own[1], self.convolution_norm(gated).reshape(*shape, -1), batch, c.ngram_size)
        spread = jax.nn.silu(sum(self.taps[:, -1 - i] * x for i, x in enumerate(inputs)))
        return gated + spread.reshape(streams.shape), put_slots(history, batch.slots, (earlier, kept))
