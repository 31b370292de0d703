"""The stream mixer and the router at Qwen3.8-Flash-Next's shapes."""

import functools
from collections.abc import Iterator
from typing import Any

import jax.numpy as jnp

from benchmarks.kernel_cases import Case, _floats, _matrix, _partial
from pallas_kernels.mixer import Written, mix_streams
from pallas_kernels.quant import FORMATS
from pallas_kernels.router import route_by_softmax

STREAMS, EMBED, RANK, EXPERTS, ACTIVE = 4, 2560, 320, 512, 10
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


def mixer_cases(tokens: int) -> Iterator[Case]:
    yield _mixer(tokens, "BF16", writes=False)
    yield _mixer(tokens, "BF16", writes=True)
    route = functools.partial(route_by_softmax, active=ACTIVE)
    yield Case("route by softmax", route, lambda: (_partial(tokens, EXPERTS, splits=1),), 4 * tokens * EXPERTS, 0)
