"""What a multi-token-prediction head gives the engine: one more layer, which looks one token further ahead."""

from collections.abc import Callable, Mapping
from typing import Any, ClassVar

from flax import nnx
from jaxtyping import Array, Float32

from ds4jax.models.base import Batch, Compute, LayerCache, Model, WeightsAndTables


class DraftModel(nnx.Module):
    """It is called as a block is: from the hidden state at position t and, in the chunk, the token at t + 1, to a
    hidden state from which `head` predicts t + 2.
    """

    cost: ClassVar[float]  # in decode steps: the share of the model's bytes that the layer and the output matrix are

    reach: int | None  # how many earlier positions it sees, if not all
    head: Callable[[Float32[Array, "batch tokens ..."]], Float32[Array, "batch tokens vocab"]]

    def __init__(
        self,
        keys: Mapping[str, Any],
        weights: WeightsAndTables,
        compute: Compute,
        main: Model,
        vocab: int | None = None,
    ) -> None:
        """`keys` and `weights` are those of a model of one layer, whose footprint is the head's.

        With `vocab`, `head` scores only the first so many ids, from a copy of those rows of the output matrix.
        """
        raise NotImplementedError

    def remember(self, carry: Any, cache: LayerCache, batch: Batch) -> LayerCache:
        """The cache that a call would return, without the attention and the experts. It must be on the device."""
        raise NotImplementedError
