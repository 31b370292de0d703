"""Every kernel at DeepSeek V4 Flash's shapes."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.attention import windowed_attention
from pallas_kernels.hyper import HyperConfig, read_streams
from pallas_kernels.indexer import score_rows, top_rows
from pallas_kernels.matmul import matmul
from pallas_kernels.moe import run_experts
from pallas_kernels.quant import FORMATS, ExpertLayout, QuantMatrix

EMBED, HIDDEN, EXPERTS, ACTIVE, HEADS, WIDTH, WINDOW, TOP, ROWS = 4096, 2048, 256, 6, 64, 512, 128, 512, 8192
MATRICES = {  # name: format, rows, columns, groups
    "query": ("Q8_0", 32768, 1024, 1),
    "output a": ("Q8_0", 8192, 4096, 8),
    "output b": ("Q8_0", 4096, 8192, 1),
    "latents": ("Q8_0", 1536, 4096, 1),
    "shared": ("Q8_0", 4096, 4096, 1),
    "compressors": ("F16", 2624, 4096, 1),
    "hyper": ("F16", 24, 16384, 1),
}


class Case(NamedTuple):
    name: str
    operation: Callable[..., Any]  # (*operands, backend)
    operands: Callable[[], tuple[Any, ...]]
    size_bytes: float  # the least that must be read
    flops: float


def _normal(*shape: int, dtype: Any = jnp.bfloat16) -> Array:
    return jax.random.normal(jax.random.key(len(shape)), shape, dtype)


def _words(*shape: int) -> Array:
    """Random bits, but for one that keeps every float16 finite."""
    return lax.bitcast_convert_type(jax.random.bits(jax.random.key(0), shape), jnp.int32) & ~0x40004000


def _choices(tokens: int, options: int, count: int) -> Array:
    return jnp.argsort(_normal(tokens, options, dtype=jnp.float32))[:, :count]


def _matmul(name: str, tokens: int) -> Case:
    format_name, rows, columns, groups = MATRICES[name]
    kind = FORMATS[format_name]
    return Case(
        f"{name} {format_name} {rows}x{columns}",
        functools.partial(matmul, groups=groups, dtype=jnp.bfloat16),
        lambda: (_normal(tokens, groups * columns), QuantMatrix(_words(rows, kind.row_words(columns)), kind, columns)),
        rows * kind.raw_bytes(columns),
        2 * tokens * rows * columns,
    )


def _experts(gate: str, down: str, tokens: int) -> Case:
    layout = ExpertLayout.of(FORMATS[gate], FORMATS[gate], FORMATS[down], embed=EMBED, hidden=HIDDEN)
    return Case(
        f"{ACTIVE} of {EXPERTS} experts {gate} {down}",
        functools.partial(run_experts, layout=layout, limit=10.0, experts=EXPERTS),
        lambda: (_normal(tokens, EMBED), _words(EXPERTS, layout.record_words), _choices(tokens, EXPERTS, ACTIVE)),
        min(EXPERTS, tokens * ACTIVE) * layout.record_bytes,
        6 * tokens * ACTIVE * EMBED * HIDDEN,
    )


def cases(tokens: int) -> Iterator[Case]:
    """Attention and the indexer are at a context of 32,768."""
    yield from (_matmul(name, tokens) for name in MATRICES)
    yield _experts("IQ2_XXS", "Q2_K", tokens)
    yield _experts("Q4_K", "Q4_K", tokens)

    def counts(count: int) -> Array:
        return jnp.full((1, tokens), count)

    def attention_operands() -> tuple[Array, ...]:
        window = _normal(1, WINDOW + tokens, WIDTH), counts(WINDOW)
        rows = _normal(1, ROWS, WIDTH), counts(TOP), _choices(tokens, ROWS, TOP)[None]
        return _normal(1, tokens, HEADS, WIDTH), jnp.zeros(HEADS), *window, *rows

    def score_operands() -> tuple[Array, ...]:
        weights = _normal(1, tokens, HEADS, dtype=jnp.float32)
        return _normal(1, tokens, HEADS, 128), weights, _normal(1, ROWS, 128), counts(ROWS)

    def hyper_operands() -> tuple[Array, ...]:
        shapes = (tokens, 4, EMBED), (tokens, 24), (3,), (24,), (EMBED,)
        return tuple(_normal(*shape, dtype=jnp.float32) for shape in shapes)

    keys = WINDOW + TOP
    yield Case("attention", windowed_attention, attention_operands, 2 * keys * WIDTH, 4 * tokens * HEADS * keys * WIDTH)
    yield Case("indexer scores", score_rows, score_operands, 2 * ROWS * 128, 2 * tokens * HEADS * ROWS * 128)
    top = functools.partial(top_rows, top=TOP)
    yield Case(
        "indexer top", top, lambda: (_normal(1, tokens, ROWS, dtype=jnp.float32), counts(ROWS)), 4 * tokens * ROWS, 0
    )
    hyper = functools.partial(read_streams, config=HyperConfig(20, 1e-6, 1e-6), dtype=jnp.bfloat16)
    yield Case("hyper-connection", hyper, hyper_operands, 16 * tokens * EMBED, 0)
