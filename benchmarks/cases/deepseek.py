"""DeepSeek V4 Flash's kernels, at its shapes."""

import functools
from collections.abc import Iterator
from typing import Any

import jax.numpy as jnp
from jax import Array

from benchmarks.cases.operands import (
    SLOTS,
    Case,
    choices,
    experts_case,
    floats,
    in_parts,
    matmul_case,
    normal,
    random_matrix,
    random_rows,
    row_bytes,
)
from pallas_kernels.attention import windowed_attention
from pallas_kernels.caches import SLACK, Compression, Normed, update_caches
from pallas_kernels.hyper import HyperConfig, read_streams
from pallas_kernels.indexer import score_rows, top_rows
from pallas_kernels.matmul import Projection, project
from pallas_kernels.matmul.matvec import MAX_TOKENS
from pallas_kernels.quant import FORMATS
from pallas_kernels.router import route_by_score, route_by_token

EMBED, HIDDEN, EXPERTS, ACTIVE, HEADS, WIDTH, WINDOW, TOP, ROWS = 4096, 2048, 256, 6, 64, 512, 128, 512, 8192
FREQUENCIES = tuple(10000 ** (-i / 32) for i in range(32))
MATRICES = {  # name: format, rows, columns, groups
    "query": ("Q8_0", 32768, 1024, 1),
    "output a": ("Q8_0", 8192, 4096, 8),
    "output b": ("Q8_0", 4096, 8192, 1),
    "latents": ("Q8_0", 1536, 4096, 1),
    "shared": ("Q8_0", 4096, 4096, 1),
    "compressors": ("F16", 2624, 4096, 1),
    "hyper": ("F16", 24, 16384, 1),
}


def _positions(tokens: int) -> Array:
    """The last ends a group of every compressor."""
    return jnp.arange(4 * ROWS - tokens, 4 * ROWS)[None]


def _router_and_shared(tokens: int) -> Case:
    def operands() -> tuple[Any, ...]:
        shared = Projection(random_matrix("Q8_0", 2 * HIDDEN, EMBED), jnp.bfloat16, limit=10.0)
        return normal(tokens, EMBED), [Projection(random_matrix("F16", EXPERTS, EMBED)), shared]

    size_bytes = 2 * EXPERTS * EMBED + 2 * HIDDEN * FORMATS["Q8_0"].raw_bytes(EMBED)
    return Case("router and shared SwiGLU", project, operands, size_bytes, 2 * tokens * (EXPERTS + 2 * HIDDEN) * EMBED)


def _caches(ratio: int, groups: int, widths: tuple[int, ...], tokens: int, kv: str) -> Case:
    def compression(width: int) -> Compression:
        values, bias = in_parts(1, tokens, groups * width), floats(ratio, groups * width)
        tail, rows = floats(1, groups * ratio + SLACK, 2 * groups * width), random_rows(4 * ROWS // ratio, width, kv)
        return Compression(values, values, bias, floats(width), tail, rows)

    def operands() -> tuple[Any, ...]:
        latent, key = (Normed(in_parts(1, tokens, width), floats(width)) for width in (1024, WIDTH))
        return latent, key, normal(1, WINDOW + SLACK, WIDTH), list(map(compression, widths)), _positions(tokens), SLOTS

    operation = functools.partial(update_caches, frequencies=FREQUENCIES, epsilon=1e-6)
    size_bytes = 8 * max(tokens, ratio) * groups * sum(widths)
    in_place = 1 + (3 if kv == "int8" else 2) * len(widths)
    return Case(f"caches at ratio {ratio} {kv}", operation, operands, size_bytes, 0, in_place)


def _routers(tokens: int) -> Iterator[Case]:
    def hashed() -> tuple[Any, ...]:
        return in_parts(tokens, EXPERTS), choices(1024, EXPERTS, ACTIVE), jnp.arange(tokens) % 1024

    def scored() -> tuple[Any, ...]:
        return in_parts(tokens, EXPERTS), floats(EXPERTS)

    size_bytes = 4 * tokens * EXPERTS
    yield Case("route by score", functools.partial(route_by_score, active=ACTIVE, scale=1.5), scored, size_bytes, 0)
    yield Case("route by token", functools.partial(route_by_token, scale=1.5), hashed, size_bytes, 0)


def _top(tokens: int, rows: int) -> Case:
    def operands() -> tuple[Array, ...]:
        return floats(1, tokens, rows), jnp.full((1, tokens), rows)

    return Case(f"indexer top of {rows}", functools.partial(top_rows, top=TOP), operands, 4 * tokens * rows, 0)


def _on_rows(tokens: int, kv: str) -> Iterator[Case]:
    yield _caches(4, 2, (WIDTH, 128), tokens, kv)
    yield _caches(128, 1, (WIDTH,), tokens, kv)

    def counts(count: int) -> Array:
        return jnp.full((1, tokens), count)

    def attention_operands() -> tuple[Any, ...]:
        window = normal(1, WINDOW + tokens, WIDTH), _positions(tokens)
        rows = random_rows(ROWS, WIDTH, kv), counts(TOP), choices(tokens, ROWS, TOP)[None]
        return normal(1, tokens, HEADS, WIDTH), jnp.zeros(HEADS), *window, *rows, SLOTS, SLOTS

    def score_operands() -> tuple[Any, ...]:
        queries, weights = normal(1, tokens, HEADS, 128), in_parts(1, tokens, HEADS)
        return queries, _positions(tokens), weights, random_rows(ROWS, 128, kv), counts(ROWS), SLOTS

    attend = functools.partial(windowed_attention, window=WINDOW, frequencies=FREQUENCIES, epsilon=1e-6)
    size_bytes, flops = 2 * WINDOW * WIDTH + TOP * row_bytes(WIDTH, kv), 4 * tokens * HEADS * (WINDOW + TOP) * WIDTH
    yield Case(f"attention {kv}", attend, attention_operands, size_bytes, flops)
    score, size_bytes = functools.partial(score_rows, frequencies=FREQUENCIES), ROWS * row_bytes(128, kv)
    yield Case(f"indexer scores {kv}", score, score_operands, size_bytes, 2 * tokens * HEADS * ROWS * 128)


def cases(tokens: int) -> Iterator[Case]:
    """Attention and the indexer are at a context of 32,768."""
    yield from (matmul_case(name, *matrix, tokens) for name, matrix in MATRICES.items())
    yield experts_case("IQ2_XXS", "Q2_K", tokens, (EMBED, HIDDEN, EXPERTS, ACTIVE))
    yield experts_case("Q4_K", "Q4_K", tokens, (EMBED, HIDDEN, EXPERTS, ACTIVE))
    yield _router_and_shared(tokens)
    yield from _routers(tokens)
    yield from _on_rows(tokens, "bfloat16")
    yield from _on_rows(tokens, "int8")

    def hyper_operands() -> tuple[Any, ...]:
        return floats(tokens, 4, EMBED), in_parts(tokens, 24, splits=16), floats(3), floats(24), floats(EMBED)

    yield from (_top(tokens, rows) for rows in ((ROWS, 4 * ROWS, 32 * ROWS) if tokens <= MAX_TOKENS else (ROWS,)))
    hyper = functools.partial(read_streams, config=HyperConfig(20, 1e-6, 1e-6), dtype=jnp.bfloat16)
    yield Case("hyper-connection", hyper, hyper_operands, 16 * tokens * EMBED, 0)
