"""The multi-token-prediction head: an attention layer with its own cache."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from ds4jax.models.base import Batch, Compute, Experts, LayerCache, Model, WeightsAndTables, read_config
from ds4jax.models.draft import DraftModel
from ds4jax.models.layers import Linear, RMSNorm
from ds4jax.models.qwen.attention import Attention
from ds4jax.models.qwen.config import Config
from ds4jax.models.qwen.model import Block, Head
from ds4jax.models.qwen.streams import Streams


class DraftHead(DraftModel):
    cost = 0.13

    def __init__(
        self,
        keys: Mapping[str, Any],
        weights: WeightsAndTables,
        compute: Compute,
        main: Model,
        vocab: int | None = None,
    ) -> None:
        assert isinstance(main.head, Head)
        config = read_config(Config, keys)
        self.embed, self.reach = main.embed, None
        self.token_norm = RMSNorm(weights, "enorm", config.epsilon)
        self.streams_norm = RMSNorm(weights, "hnorm", config.epsilon)  # over all the streams together
        self.join = Linear(weights, compute, "eh_proj")
        self.block = Block(weights, config, 0, compute)
        self.head = Head(weights, main.head.output.first(vocab), config, compute)

    def _input(self, streams: Streams, batch: Batch) -> Streams:
        token = self.token_norm(self.embed(batch))
        normed = self.streams_norm(streams.reshape(*streams.shape[:2], -1)).reshape(streams.shape)
        return self.join(jnp.concatenate([token, normed], axis=-1))

    @jax.named_scope("draft")
    def __call__(
        self, streams: Streams, cache: LayerCache, batch: Batch, experts: Experts
    ) -> tuple[Streams, LayerCache]:
        return self.block(self._input(streams, batch), cache, batch, experts)

    @jax.named_scope("remember")
    def remember(self, streams: Streams, cache: LayerCache, batch: Batch) -> LayerCache:
        assert isinstance(self.block.mixer, Attention)
        x, _ = self.block.before_mixer(self._input(streams, batch))
        ring, *kv = self.block.mixer.update(x, LayerCache(cache.recurrent[0], cache.kv), batch)[1].caches
        return LayerCache((ring, ()), tuple(kv))
