"""The multi-token-prediction head: a layer with a window alone."""

from collections.abc import Mapping
from typing import Any

import jax

from ds4jax.models.base import Batch, Compute, Experts, LayerCache, Model, Weights, read_config
from ds4jax.models.deepseek.config import Config
from ds4jax.models.deepseek.model import Block, Head, Streams
from ds4jax.models.draft import DraftModel
from ds4jax.models.layers import Linear, RMSNorm


class DraftHead(DraftModel):
    cost = 0.08

    def __init__(
        self, keys: Mapping[str, Any], weights: Weights, compute: Compute, main: Model, vocab: int | None = None
    ) -> None:
        assert isinstance(main.head, Head)
        config = read_config(Config, keys)
        self.embed, self.reach = main.embed, config.window
        self.token_norm, self.token_in = RMSNorm(weights, "enorm", config.epsilon), Linear(weights, compute, "e_proj")
        self.stream_norm, self.stream_in = RMSNorm(weights, "hnorm", config.epsilon), Linear(weights, compute, "h_proj")
        self.block = Block(weights, config, 0, compute)
        self.head = Head(weights, main.head.output.first(vocab), config, compute)

    def _input(self, streams: Streams, batch: Batch) -> Streams:
        token = self.token_in(self.token_norm(self.embed(batch)[:, :, 0]))
        return token[:, :, None] + self.stream_in(self.stream_norm(streams))

    @jax.named_scope("draft")
    def __call__(
        self, streams: Streams, cache: LayerCache, batch: Batch, experts: Experts
    ) -> tuple[Streams, LayerCache]:
        return self.block(self._input(streams, batch), cache, batch, experts)

    @jax.named_scope("remember")
    def remember(self, streams: Streams, cache: LayerCache, batch: Batch) -> LayerCache:
        x, _ = self.block.before_attention(self._input(streams, batch))
        return self.block.attention.update(x, cache, batch)[-1]
