"""The multi-token-prediction head: a layer with a window alone."""

from collections.abc import Mapping
from typing import Any

import jax

from ds4jax.models.base import Batch, Compute, LayerCache, Weights, read_config
from ds4jax.models.deepseek.config import Config
from ds4jax.models.deepseek.model import Block, Head
from ds4jax.models.draft import DraftModel
from ds4jax.models.layers import Linear, RMSNorm, Streams


class DraftHead(DraftModel):
    cost = 0.08

    def __init__(
        self, keys: Mapping[str, Any], weights: Weights, compute: Compute, main: Any, vocab: int | None = None
    ) -> None:
        config, self.embed = read_config(Config, keys), main.embed
        self.token_norm, self.token_in = RMSNorm(weights, "enorm", config.epsilon), Linear(weights, compute, "e_proj")
        self.stream_norm, self.stream_in = RMSNorm(weights, "hnorm", config.epsilon), Linear(weights, compute, "h_proj")
        self.block = Block(weights, config, 0, compute)
        self.head = Head(weights, main.head.output.first(vocab), config, compute)

    def join(self, carry: Streams, batch: Batch) -> Streams:
        token = self.token_in(self.token_norm(self.embed(batch)[:, :, 0]))
        return token[:, :, None] + self.stream_in(self.stream_norm(carry))

    @jax.named_scope("remember")
    def remember(self, carry: Streams, cache: LayerCache, batch: Batch) -> LayerCache:
        x, _ = self.block.before_attention(self.join(carry, batch))
        return self.block.attention.update(x, cache, batch)[-1]
