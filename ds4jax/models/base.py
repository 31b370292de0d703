"""What an architecture is given, and what it gives the engine."""

import dataclasses
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Float32, Int32, Int64, Shaped

from converters import Ds4jaxError
from pallas_kernels import Backend
from pallas_kernels.quant import QuantMatrix

# After a step of at most one token more than this, lowering a position by up to this undoes those tokens exactly.
# The step's first token must stay.
MAX_ROLLBACK = 7


@dataclasses.dataclass(frozen=True)
class Compute:
    backend: Backend
    dtype: DTypeLike  # of products' inputs and of caches; sums, norms and residuals are always float32
    kv: DTypeLike | None = None  # of `LayerCache.kv`, if that is not `dtype`: "int8"


type Tokens = Sequence[int] | Int32[np.ndarray, " tokens"]
type Keys = Int32[np.ndarray, "some key"]
type RowsOf = Callable[[Keys], Int64[np.ndarray, "some count"]]


class TableLine(NamedTuple):
    """Lets a step of the decode loop ask for rows with no callback, once from each table."""

    addresses: Int32[Array, "tables 2"]  # of their mailboxes
    step: Int32[Array, ""]


class Table(Protocol):
    """A matrix that stays on disk."""

    def look_up(
        self, keys: Int32[Array, "*tokens key"], rows_of: RowsOf, *, count: int,
        line: TableLine | None = None, after: Array | None = None,
    ) -> Float32[Array, "*tokens count width"]:  # fmt: skip
        """The rows that `rows_of` gives for each key, on the host. Nothing is read for a key that starts with −1.

        With a `line`, the device waits for them only once it has computed `after`.
        """

    def prefetch(self, keys: Keys, rows_of: RowsOf, after: int) -> None:
        """These will be looked up `after` so many others. A wrong forecast only costs time."""


class Weights(Protocol):
    """A model's tensors, by their GGUF names."""

    def __contains__(self, name: str) -> bool: ...

    def array(self, name: str) -> Shaped[Array, "..."]:
        """A small tensor, decoded."""

    def matrices(self, *names: str) -> tuple[tuple[QuantMatrix, ...], tuple[int, ...]]:
        """These matrices, with neighbours of one format joined into one; and the number of rows under each name."""

    def table(self, name: str) -> Table:
        """A matrix that is not loaded."""


def places[Tree](tree: Tree, first: Int32[Array, ""] | int, count: int) -> Tree:
    """So many tokens of each `[batch, tokens, ...]` leaf. Past the end, the last is repeated."""
    return jax.tree.map(lambda x: jnp.take(x, first + jnp.arange(count), axis=1, mode="clip"), tree)


def tree_bytes(tree: Any) -> int:
    """Of arrays, or of `jax.ShapeDtypeStruct`."""
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


class Embeddings(NamedTuple):
    """They stand in for the embedding table's rows where `given` holds, as an image's do."""

    values: Float32[Array, "batch tokens embed"]
    given: Bool[Array, "batch tokens"]


class Batch(NamedTuple):
    """The next tokens of each sequence. Those past its length are padding, and leave no trace in the caches.

    Prefill, decode and the check of drafts differ only in its shape.
    """

    tokens: Int32[Array, "batch tokens"]
    starts: Int32[Array, " batch"]
    lengths: Int32[Array, " batch"]
    slots: Int32[Array, " batch"] | None = None  # each sequence's row of the caches, all different; None is in order
    rope_positions: Int32[Array, "batch tokens 3"] | None = None  # time, height and width, if not `positions`
    embeddings: Embeddings | None = None
    # Those of the tokens just before, back to the start of the unfinished block. None counts back by one, as in text.
    earlier_rope_positions: Int32[Array, "batch earlier 3"] | None = None
    table_line: TableLine | None = None

    @property
    def rows(self) -> Int32[Array, " batch"]:
        return jnp.arange(len(self.tokens)) if self.slots is None else self.slots

    @property
    def positions(self) -> Int32[Array, "batch tokens"]:
        return self.starts[:, None] + jnp.arange(self.tokens.shape[1])

    @property
    def valid(self) -> Bool[Array, "batch tokens"]:
        return jnp.arange(self.tokens.shape[1]) < self.lengths[:, None]

    @property
    def places(self) -> Int32[Array, "batch tokens"]:
        """The positions, with −1 for padding."""
        return jnp.where(self.valid, self.positions, -1)

    @property
    def rope_times(self) -> Int32[Array, "batch tokens"] | None:
        """For a model whose RoPE has one axis."""
        return None if self.rope_positions is None else self.rope_positions[..., 0]

    def rope_history(self, earlier: int) -> Int32[Array, "batch earlier_and_tokens 3"] | None:
        """`rope_positions`, after those of so many earlier tokens."""
        if (known := self.rope_positions) is None:
            return None
        if self.earlier_rope_positions is not None:
            known = jnp.concatenate([self.earlier_rope_positions, known], axis=1)
        counted = known[:, :1] + jnp.arange(-earlier, 0)[:, None]
        return jnp.concatenate([counted, known], axis=1)[:, known.shape[1] - self.tokens.shape[1] :]

    def part(self, first: Int32[Array, ""] | int, size: int) -> "Batch":
        """For the layers, so with no embeddings. Past the end it is padding."""
        tokens = places(self.tokens, first, size)
        part = Batch(tokens, self.starts + first, (self.lengths - first).clip(0, size), self.slots)
        if self.earlier_rope_positions is None:
            return part
        earlier = self.earlier_rope_positions.shape[1]
        known = places(self.rope_history(earlier), first, earlier + size)
        assert known is not None
        return part._replace(rope_positions=known[:, earlier:], earlier_rope_positions=known[:, :earlier])


class LayerCache(NamedTuple):
    """Two pytrees of arrays, each with a leading batch axis."""

    recurrent: Any  # forgets, so going back by more than `MAX_ROLLBACK` needs a copy
    kv: Any  # only written at the position, and never read past it; each leaf is [batch, rows, ...]


class Routes(NamedTuple):
    experts: Int32[Array, "batch tokens active"]
    weights: Float32[Array, "batch tokens active"]


# (input, routes, the SwiGLU limit) -> the weighted sum of the chosen experts' outputs
type Experts = Callable[[Float[Array, "batch tokens embed"], Routes, float], Float32[Array, "batch tokens embed"]]


class Upper(NamedTuple):
    """Last layers that write no `kv`, and that most of a prompt can therefore leave out."""

    first: int
    reach: int  # so many tokens decide their `recurrent`, and their output for the last of them, whatever came before


class Footprint(NamedTuple):
    """What the engine must know before any weight is loaded. A model gives `state`, `carry` and the last three."""

    state: tuple[LayerCache, ...]  # each layer's, of `jax.ShapeDtypeStruct`
    scratch_bytes_per_token: int = 0  # an upper bound on a prefill step's temporaries
    kernel_widths: tuple[int, ...] = ()  # the sizes that kernels cut into tiles
    carry: Any = ()  # for one token: a pytree of `jax.ShapeDtypeStruct`
    ram_bytes: tuple[int, ...] = ()  # of a sequence's keys and values in each layer, if they are in RAM
    encoder_bytes: tuple[int, int] = (0, 0)  # of RAM for an image encoder, and of scratch while it runs
    held_bytes_per_token: int = 0  # those of the scratch that last for a whole chunk, such as a drafter's taps
    sparse: bool = False  # each `kv` is empty, or keys, values and the keys of their blocks: `kv_resident` suits it
    owners: tuple[int, ...] = ()  # of each layer's `kv`; empty if each has its own
    upper: Upper | None = None

    @property
    def state_bytes(self) -> int:
        return tree_bytes(self.state)

    @property
    def carry_bytes(self) -> int:
        return tree_bytes(self.carry)

    def holding(self, size_bytes: int) -> "Footprint":
        """With so much more for each token of a chunk."""
        scratch, held = self.scratch_bytes_per_token + size_bytes, self.held_bytes_per_token + size_bytes
        return self._replace(scratch_bytes_per_token=scratch, held_bytes_per_token=held)

    def of_layers(self, layers: range) -> "Footprint":
        own = slice(layers.start, layers.stop)
        encoder_bytes = (0, 0) if layers.start else self.encoder_bytes
        return self._replace(state=self.state[own], ram_bytes=self.ram_bytes[own], encoder_bytes=encoder_bytes)


@dataclasses.dataclass(frozen=True)
class Blueprint:
    """What a model was built from, but for its weights."""

    architecture: str
    keys: Mapping[str, Any] = dataclasses.field(hash=False, repr=False)
    compute: Compute


class Model(nnx.Module):
    """`head(blocks(embed(batch)))`, with nothing kept in the module from one step to the next.

    - `embed(batch)` gives the *carry*: any pytree of `[batch, tokens, ...]`, whose shapes no block changes.
    - `block(carry, cache, batch, experts)` gives the next carry and the updated `LayerCache`. It calls `experts` once.
      However a sequence is cut into batches, the results are the same, and padding changes no cache.
    - `block.route(x, tokens)` gives the `Routes` for an input to the block's experts, so that they can be prefetched.
    - `head(carry)` gives each token's logits. A drafter may *tap* the carry after any block.
    - Layer i is given its own `recurrent`, and the `kv` of layer `owners[i]` as the layers before it have left it. In
      the footprint, a layer that is not its own owner has no `kv`.
    """

    embed: Callable[[Batch], Any]
    blocks: nnx.List
    head: Callable[[Any], Float32[Array, "batch tokens vocab"]]
    owners: tuple[int, ...] = ()  # the footprint's. The loader sets these two.
    blueprint: Blueprint

    def __init__(self, keys: Mapping[str, Any], weights: Weights, compute: Compute) -> None:
        raise NotImplementedError

    def prefetch(self, tokens: Tokens, following: Tokens) -> None:
        """Tells any tables of the `following` chunk. The next to run is `tokens`, unless that is empty."""

    @staticmethod
    def footprint(keys: Mapping[str, Any], compute: Compute, batch: int, context: int) -> Footprint:
        raise NotImplementedError


def checked_model(model: Any) -> Model:
    if not isinstance(model, Model):
        raise Ds4jaxError(f"model must be an engine's model, or one made from it, not {type(model).__name__}")
    return model


def key(name: str | Callable[[Mapping[str, Any]], Any]) -> Any:
    """A config field that `read_config` fills from this GGUF key, or with this function of all the keys."""
    return dataclasses.field(metadata={"read": operator.itemgetter(name) if isinstance(name, str) else name})


def read_config[Config](kind: type[Config], keys: Mapping[str, Any]) -> Config:
    values = (field.metadata["read"](keys) for field in dataclasses.fields(kind))  # type: ignore[arg-type]
    return kind(*(tuple(value) if isinstance(value, list) else value for value in values))
