"""What a multi-token-prediction head gives the engine: one more layer, which looks one token further ahead."""

from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import jax
from flax import nnx
from jaxtyping import Array, Float32

from ds4jax.models.base import Batch, Compute, Experts, LayerCache, Weights


class DraftModel(nnx.Module):
    """It is called as a block is: from the model's carry at position t and, in the batch, the token at t + 1, to a
    carry from which `head` predicts t + 2.
    """

    cost: ClassVar[float]  # in decode steps: the share of the model's bytes that the layer and the output matrix are

    block: Any
    head: Callable[[Any], Float32[Array, "batch tokens vocab"]]

    def __init__(
        self, keys: Mapping[str, Any], weights: Weights, compute: Compute, main: Any, vocab: int | None = None
    ) -> None:
        """`keys` and `weights` are those of a model of one layer, whose footprint is the head's.

        With `vocab`, `head` scores only the first so many ids, from a copy of those rows of `main`'s output matrix.
        """
        raise NotImplementedError

    def join(self, carry: Any, batch: Batch) -> Any:
        """The block's input."""
        raise NotImplementedError

    @jax.named_scope("draft")
    def __call__(self, carry: Any, cache: LayerCache, batch: Batch, experts: Experts) -> tuple[Any, LayerCache]:
        return self.block(self.join(carry, batch), cache, batch, experts)

    def remember(self, carry: Any, cache: LayerCache, batch: Batch) -> LayerCache:
        """The cache that a call would return, without the attention and the experts. It must be on the device."""
        raise NotImplementedError
