"""The stream mixer and the router at Qwen3.8-Flash-Next's shapes."""

import functools
from collections.abc import Iterator
from typing import Any

import jax.numpy as jnp

from benchmarks.kernel_cases import Case, _floats, _matrix, _partial
from pallas_kernels.matmul.matvec import MAX_TOKENS
from pallas_kernels.mixer import Written, mix_streams
from pallas_kernels.quant import FORMATS
from pallas_kernels.router import route_beside_shared, route_by_softmax

STREAMS, EMBED, RANK, EXPERTS, ACTIVE, SHARED = 4, 2560, 320, 512, 10, 640
WIDTH = STREAMS * EMBED


def _mixer(tokens: int, format_name: str, *, writes: bool) -> Case:
    def operands() -> tuple[Any, ...]:
        written = Written(_partial(tokens, EMBED, splits=1), _floats(tokens, STREAMS)) if writes else None
        matrices = [_matrix(format_name, RANK + STREAMS, WIDTH)], _matrix(format_name, WIDTH, RANK)
        return _floats(tokens, STREAMS, EMBED), written, _floats(WIDTH), *matrices

    name, weights = f"mixer {format_name}{' after a write' * writes}", (2 * RANK + STREAMS) * WIDTH
    size_bytes = FORMATS[format_name].raw_bytes(weights) + 4 * tokens * (WIDTH + writes * EMBED)
    operation = functools.partial(mix_streams, epsilon=1e-6, dtype=jnp.bfloat16)
    return Case(name, operation, operands, size_bytes, 2 * tokens * weights)


def _beside(tokens: int, format_name: str) -> Case:
    def operands() -> tuple[Any, ...]:
        products = (_partial(tokens, width, splits=1) for width in (EXPERTS, SHARED, SHARED))
        return *products, _matrix(format_name, EMBED, SHARED)

    operation = functools.partial(route_beside_shared, active=ACTIVE, dtype=jnp.bfloat16)
    size_bytes = EMBED * FORMATS[format_name].raw_bytes(SHARED)
    return Case(f"route beside shared {format_name}", operation, operands, size_bytes, 2 * tokens * EMBED * SHARED)


def mixer_cases(tokens: int) -> Iterator[Case]:
    yield _mixer(tokens, "BF16", writes=False)
    yield _mixer(tokens, "BF16", writes=True)
    if tokens <= MAX_TOKENS:
        yield _beside(tokens, "IQ4_NL")
    else:
        route = functools.partial(route_by_softmax, active=ACTIVE)
        yield Case("route by softmax", route, lambda: (_partial(tokens, EXPERTS),), 4 * tokens * EXPERTS, 0)
