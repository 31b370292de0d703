"""What `update_caches` takes and gives. In a *ring*, position p has row `p mod size`."""

from typing import NamedTuple

from jaxtyping import Array, Float, Float32

from pallas_kernels.matmul import Partial
from pallas_kernels.rows import Rows, Slots

SLACK = 8  # rows of a ring beyond those that one token reads


class Normed(NamedTuple):
    """Stands for `gain · rms(x)`."""

    x: Partial  # [batch, tokens, width]
    gain: Float32[Array, " width"]


class Compression(NamedTuple):
    """With two `groups`, a row pools first halves from the group before, and second halves from its own."""

    values: Partial  # [batch, tokens, groups · width]
    scores: Partial
    place_bias: Float32[Array, "ratio groups_by_width"]
    gain: Float32[Array, " width"]
    tail: Float32[Array, "slots reach_and_slack values_and_scores"]  # a ring; its scores have their bias
    rows: Rows  # [slots, rows, width]

    @property
    def ratio(self) -> int:
        return self.place_bias.shape[0]

    @property
    def width(self) -> int:
        return self.rows.shape[-1]

    @property
    def reach(self) -> int:
        """The tokens in a row."""
        return self.ratio * self.place_bias.shape[1] // self.width


class Updated(NamedTuple):
    latent: Float[Array, "batch tokens rank"]
    window: Float[Array, "slots window_and_slack width"]
    keys: Float[Array, "rings size width"]  # large enough for the windows of all these tokens
    key_slots: Slots  # of `keys`, which are the window itself only after a few tokens
    compressed: list[tuple[Array, Rows]]  # each compressor's tail and rows
