"""The multi-token-prediction head: an attention layer with its own cache."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from ds4jax.models.base import Batch, Compute, LayerCache, Weights, read_config
from ds4jax.models.draft import DraftModel
from ds4jax.models.layers import Linear, RMSNorm, Streams
from ds4jax.models.qwen.config import Config
from ds4jax.models.qwen.model import Block, Head


class DraftHead(DraftModel):
    cost = 0.13

    def __init__(
        self, keys: Mapping[str, Any], weights: Weights, compute: Compute, main: Any, vocab: int | None = None
    ) -> None:
        config, self.embed = read_config(Config, keys), main.embed
        self.token_norm = RMSNorm(weights, "enorm", config.epsilon)
        self.streams_norm = RMSNorm(weights, "hnorm", config.epsilon)  # over all the streams together
        self.project = Linear(weights, compute, "eh_proj")
        self.block = Block(weights, config, 0, compute)
        self.head = Head(weights, main.head.output.first(vocab), config, compute)

    def join(self, carry: Streams, batch: Batch) -> Streams:
        token = self.token_norm(self.embed(batch))
        normed = self.streams_norm(carry.reshape(*carry.shape[:2], -1)).reshape(carry.shape)
        return self.project(jnp.concatenate([token, normed], axis=-1))

    @jax.named_scope("remember")
    def remember(self, carry: Streams, cache: LayerCache, batch: Batch) -> LayerCache:
        _, x, _ = self.block.before_mixer(self.join(carry, batch))
        ring, *kv = self.block.mixer.update(x, LayerCache(cache.recurrent[0], cache.kv), batch)[1].caches
        return LayerCache((ring, ()), tuple(kv))
