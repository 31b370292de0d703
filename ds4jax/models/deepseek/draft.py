"""The multi-token-prediction head: a layer with a window alone."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from ds4jax.models.base import Batch, Compute, Experts, LayerCache, Model, Weights, read_config
from ds4jax.models.deepseek.config import Config
from ds4jax.models.deepseek.model import Block, Head, Streams
from ds4jax.models.draft import DraftModel, WithOutput
from ds4jax.models.layers import Linear, RMSNorm


class DraftHead(DraftModel):
    cost = 0.08

    def __init__(self, keys: Mapping[str, Any], weights: Weights, compute: Compute, main: Model) -> None:
        assert isinstance(main.head, Head)
        config = read_config(Config, keys)
        self.embed, self.reach = main.embed, config.window
        self.token_norm, self.token_in = RMSNorm(weights, "enorm", config.epsilon), Linear(weights, compute, "e_proj")
        self.stream_norm, self.stream_in = RMSNorm(weights, "hnorm", config.epsilon), Linear(weights, compute, "h_proj")
        self.block = Block(weights, config, 0, compute)
        self.head = Head(WithOutput(weights, main.head.output), config, compute)

    @jax.named_scope("draft")
    def __call__(
        self, streams: Streams, state: LayerCache, chunk: Batch, experts: Experts
    ) -> tuple[Streams, LayerCache]:
        token = self.token_in(self.token_norm(self.embed(chunk)[:, :, 0]))
        # A stream at a time, so that a pass's few tokens stay within the products made for decoding.
        each = [token + self.stream_in(stream) for stream in jnp.unstack(self.stream_norm(streams), axis=2)]
        return self.block(jnp.stack(each, axis=2), state, chunk, experts)
