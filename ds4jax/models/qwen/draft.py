"""The multi-token-prediction head: an attention layer with its own cache."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from ds4jax.models.base import Batch, Compute, Experts, LayerCache, Model, WeightsAndTables, read_config
from ds4jax.models.draft import DraftModel, WithOutput
from ds4jax.models.layers import Linear, RMSNorm
from ds4jax.models.qwen.config import Config
from ds4jax.models.qwen.model import Block, Head
from ds4jax.models.qwen.streams import Streams


class DraftHead(DraftModel):
    cost = 0.13

    def __init__(self, keys: Mapping[str, Any], weights: WeightsAndTables, compute: Compute, main: Model) -> None:
        assert isinstance(main.head, Head)
        config = read_config(Config, keys)
        self.embed, self.reach = main.embed, None
        self.token_norm = RMSNorm(weights, "enorm", config.epsilon)
        self.streams_norm = RMSNorm(weights, "hnorm", config.epsilon)  # over all the streams together
        self.join = Linear(weights, compute, "eh_proj")
        self.block = Block(weights, config, 0, compute)
        self.head = Head(WithOutput(weights, main.head.output), config, compute)

    @jax.named_scope("draft")
    def __call__(
        self, streams: Streams, state: LayerCache, chunk: Batch, experts: Experts
    ) -> tuple[Streams, LayerCache]:
        token = self.token_norm(self.embed(chunk)[:, :, 0])
        normed = self.streams_norm(streams.reshape(*streams.shape[:2], -1)).reshape(streams.shape)
        # A stream at a time, so that a pass's few tokens stay within the products made for decoding.
        each = [self.join(jnp.concatenate([token, stream], axis=-1)) for stream in jnp.unstack(normed, axis=2)]
        return self.block(jnp.stack(each, axis=2), state, chunk, experts)
