"""The device's experts, as a step sees them."""

import dataclasses
import math

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int32

from ds4jax.experts.pager import Contents, Pager
from pallas_kernels import Backend
from pallas_kernels.moe import run_experts
from pallas_kernels.quant import ExpertLayout


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Pool:
    """Slots for the experts of the layers that share a layout. With no pager it holds them all, in order."""

    contents: Contents
    layout: ExpertLayout = dataclasses.field(metadata={"static": True})
    layers: tuple[int, ...] = dataclasses.field(metadata={"static": True})
    experts: int = dataclasses.field(metadata={"static": True})  # in each layer
    backend: Backend = dataclasses.field(metadata={"static": True})
    pager: Pager | None = dataclasses.field(metadata={"static": True})

    @property
    def words(self) -> Int32[Array, "slots record"]:
        return self.contents.words

    @jax.named_scope("experts")
    def run(
        self,
        layer: Int32[Array, ""],
        x: Float[Array, "tokens embed"],
        chosen: Int32[Array, "tokens active"],
        limit: float,
    ) -> tuple["Pool", Float[Array, "tokens active embed"]]:
        """Each token through each chosen expert. Where that is −1, the output is undefined.

        An expert that could not be read gives NaN.
        """

        def compute(words: Array, slots: Array) -> Array:
            return run_experts(
                x, words, slots, layout=self.layout, limit=limit, experts=self.experts, backend=self.backend
            )

        if (pager := self.pager) is None:
            first = (jnp.array(self.layers) < layer).sum() * self.experts
            return self, compute(self.words, jnp.where(chosen >= 0, first + chosen, -1))

        def wave(_: Array | int, carry: tuple[Contents, Array, Array]) -> tuple[Contents, Array, Array]:
            contents, waiting, out = carry
            wanted = (waiting[..., None] == jnp.arange(self.experts)).any((0, 1))
            contents, table = pager.page_in(contents, layer, wanted)
            slots = jnp.where(waiting >= 0, table[waiting], -1)
            out = jnp.where(slots[..., None] >= 0, compute(contents.words, slots), out)
            return contents, jnp.where(slots >= 0, -1, waiting), out

        # A pool too small for the layer's choices takes them in several waves.
        waves = math.ceil(min(self.experts, chosen.size) / len(self.words))
        start = self.contents, chosen, jnp.full((*chosen.shape, x.shape[1]), jnp.nan, x.dtype)
        contents, _, out = wave(0, start) if waves == 1 else lax.fori_loop(0, waves, wave, start)
        return dataclasses.replace(self, contents=contents), out
