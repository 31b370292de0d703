"""What a multi-token-prediction head gives the engine: one more layer, which looks one token further ahead."""

from collections.abc import Callable, Mapping
from typing import Any, ClassVar

from flax import nnx
from jaxtyping import Array, Float32, Shaped

from ds4jax.models.base import Compute, Model, Weights, WeightsAndTables
from ds4jax.models.layers import Linear
from pallas_kernels.quant import QuantMatrix


class DraftModel(nnx.Module):
    """It is called as a block is: from the hidden state at position t and, in the chunk, the token at t + 1, to a
    hidden state from which `head` predicts t + 2.
    """

    cost: ClassVar[float]  # in decode steps: the share of the model's bytes that the layer and the output matrix are

    reach: int | None  # how many earlier positions it sees, if not all
    head: Callable[[Float32[Array, "batch tokens ..."]], Float32[Array, "batch tokens vocab"]]

    def __init__(self, keys: Mapping[str, Any], weights: WeightsAndTables, compute: Compute, main: Model) -> None:
        """`keys` and `weights` are those of a model of one layer, whose footprint is the head's."""
        raise NotImplementedError


class WithOutput:
    """A draft file's weights, and the output matrix that the main model has already loaded."""

    def __init__(self, weights: Weights, output: Linear) -> None:
        self._weights, self._output = weights, output

    def __contains__(self, name: str) -> bool:
        return name == "output" or name in self._weights

    def array(self, name: str) -> Shaped[Array, "..."]:
        return self._weights.array(name)

    def matrices(self, *names: str) -> tuple[tuple[QuantMatrix, ...], tuple[int, ...]]:
        if names == ("output",):
            return self._output.matrices.get_value(), self._output.sizes
        return self._weights.matrices(*names)
