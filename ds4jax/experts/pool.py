"""The device's experts, as a step sees them."""

import dataclasses
import math

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int32

from ds4jax.experts.pager import Pager
from pallas_kernels import Backend
from pallas_kernels.moe import run_experts
from pallas_kernels.quant import ExpertLayout


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Pool:
    """Slots for the experts of the layers that share a layout. With no pager it holds them all, in order."""

    words: Int32[Array, "slots record"]
    layout: ExpertLayout = dataclasses.field(metadata={"static": True})
    layers: tuple[int, ...] = dataclasses.field(metadata={"static": True})
    experts: int = dataclasses.field(metadata={"static": True})  # in each layer
    backend: Backend = dataclasses.field(metadata={"static": True})
    pager: Pager | None = dataclasses.field(metadata={"static": True})

    @jax.named_scope("experts")
    def run(
        self,
        layer: Int32[Array, ""],
        x: Float[Array, "tokens embed"],
        chosen: Int32[Array, "tokens active"],
        limit: float,
    ) -> tuple["Pool", Float[Array, "tokens active embed"]]:
        """Each token through each chosen expert. Where that is −1, the output is undefined."""

        def compute(words: Array, slots: Array) -> Array:
            options = {"layout": self.layout, "limit": limit, "experts": self.experts, "backend": self.backend}
            return run_experts(x, words, slots, **options)

        if (pager := self.pager) is None:
            first = (jnp.array(self.layers) < layer).sum() * self.experts
            return self, compute(self.words, jnp.where(chosen >= 0, first + chosen, -1))

        def wave(_: Array | int, carry: tuple[Array, Array, Array | None]) -> tuple[Array, Array, Array]:
            words, waiting, out = carry
            words, table = pager.page_in(words, layer, (waiting[..., None] == jnp.arange(self.experts)).any((0, 1)))
            slots = jnp.where(waiting >= 0, table[waiting], -1)
            new = compute(words, slots)
            out = new if out is None else jnp.where(slots[..., None] >= 0, new, out)
            return words, jnp.where(slots >= 0, -1, waiting), out

        # A pool too small for the layer's choices takes them in several waves.
        waves = math.ceil(min(self.experts, chosen.size) / len(self.words))
        if waves == 1:
            words, _, out = wave(0, (self.words, chosen, None))
        else:
            zeros = jnp.zeros((*chosen.shape, x.shape[1]), x.dtype)
            words, _, out = lax.fori_loop(0, waves, wave, (self.words, chosen, zeros))
        return dataclasses.replace(self, words=words), out
