"""Every kernel at DeepSeek V4 Flash's shapes, and the other weight types at Qwen3.8-Flash-Next's."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.attention import windowed_attention
from pallas_kernels.caches import SLACK, Compression, Normed, update_caches
from pallas_kernels.delta import FEW_TOKENS, Parameters, gated_delta, recurrence_shapes
from pallas_kernels.delta import Inputs as DeltaInputs
from pallas_kernels.hyper import HyperConfig, read_streams
from pallas_kernels.indexer import score_rows, top_rows
from pallas_kernels.matmul import Partial, Projection, matmul, project
from pallas_kernels.matmul.matvec import MAX_TOKENS
from pallas_kernels.moe import run_experts
from pallas_kernels.paging import fetch, fetch_ahead, place
from pallas_kernels.paging.directory import TALLY_SIZE, Directory, Landed
from pallas_kernels.quant import FORMATS, ExpertLayout, QuantMatrix
from pallas_kernels.router import route_by_score, route_by_token
from pallas_kernels.rows import Rows, encode, row_shapes
from pallas_kernels.sparse import Caches, Inputs, attend_blocks, masked_gpu, score_blocks, update_blocks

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
OTHER_DENSE = ("IQ3_S", "IQ4_XS", "Q5_K", "Q6_K", "Q3_K", "Q4_0", "Q4_1", "Q5_0")
OTHER_EXPERTS = (("IQ3_S", "Q2_0"), ("IQ2_S", "IQ4_NL"), ("IQ2_XS", "Q2_0"), ("IQ3_XXS", "MXFP4"))


class Case(NamedTuple):
    name: str
    operation: Callable[..., Any]  # (*operands, backend)
    operands: Callable[[], tuple[Any, ...]]
    size_bytes: float  # the least that must be read
    flops: float
    in_place: int = 0  # operands that the kernel updates


def _normal(*shape: int, dtype: Any = jnp.bfloat16) -> Array:
    return jax.random.normal(jax.random.key(len(shape)), shape, dtype)


def _words(*shape: int) -> Array:
    """Random bits, but for one that keeps every float16 finite."""
    return lax.bitcast_convert_type(jax.random.bits(jax.random.key(0), shape), jnp.int32) & ~0x40004000


def _floats(*shape: int) -> Array:
    return _normal(*shape, dtype=jnp.float32)


def _rows(count: int, width: int, kv: str) -> Rows:
    return encode(_normal(1, count, width), row_shapes(1, count, width, dtype=kv))


def _row_bytes(width: int, kv: str) -> int:
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(row_shapes(width, dtype=kv)))


def _partial(*shape: int, splits: int = 4) -> Partial:
    """Only decode splits its products."""
    tokens = math.prod(shape[:-1])
    return Partial(_floats(tokens * (splits if tokens <= MAX_TOKENS else 1), shape[-1]), shape)


def _positions(tokens: int) -> Array:
    """The last ends a group of every compressor."""
    return jnp.arange(4 * ROWS - tokens, 4 * ROWS)[None]


def _matrix(format_name: str, rows: int, columns: int) -> QuantMatrix:
    return QuantMatrix(_words(rows, FORMATS[format_name].row_words(columns)), FORMATS[format_name], columns)


def _choices(tokens: int, options: int, count: int) -> Array:
    return jnp.argsort(_normal(tokens, options, dtype=jnp.float32))[:, :count]


def _matmul(name: str, format_name: str, rows: int, columns: int, groups: int, tokens: int) -> Case:
    kind = FORMATS[format_name]
    return Case(
        f"{name} {format_name} {rows}x{columns}",
        functools.partial(matmul, groups=groups, dtype=jnp.bfloat16),
        lambda: (_normal(tokens, groups * columns), _matrix(format_name, rows, columns)),
        rows * kind.raw_bytes(columns),
        2 * tokens * rows * columns,
    )


def _experts(gate: str, down: str, tokens: int, shape: tuple[int, ...] = (EMBED, HIDDEN, EXPERTS, ACTIVE)) -> Case:
    embed, hidden, experts, active = shape
    layout = ExpertLayout.of(FORMATS[gate], FORMATS[gate], FORMATS[down], embed=embed, hidden=hidden)
    return Case(
        f"{active} of {experts} experts {gate} {down}",
        functools.partial(run_experts, layout=layout, limit=10.0, experts=experts),
        lambda: (_normal(tokens, embed), _words(experts, layout.record_words), _choices(tokens, experts, active)),
        min(experts, tokens * active) * layout.record_bytes,
        6 * tokens * active * embed * hidden,
    )


def _router_and_shared(tokens: int) -> Case:
    def operands() -> tuple[Any, ...]:
        shared = Projection(_matrix("Q8_0", 2 * HIDDEN, EMBED), jnp.bfloat16, limit=10.0)
        return _normal(tokens, EMBED), [Projection(_matrix("F16", EXPERTS, EMBED)), shared]

    size_bytes = 2 * EXPERTS * EMBED + 2 * HIDDEN * FORMATS["Q8_0"].raw_bytes(EMBED)
    return Case("router and shared SwiGLU", project, operands, size_bytes, 2 * tokens * (EXPERTS + 2 * HIDDEN) * EMBED)


def _caches(ratio: int, groups: int, widths: tuple[int, ...], tokens: int, kv: str) -> Case:
    def compression(width: int) -> Compression:
        values, bias = _partial(1, tokens, groups * width), _floats(ratio, groups * width)
        tail, rows = _floats(1, groups * ratio + SLACK, 2 * groups * width), _rows(4 * ROWS // ratio, width, kv)
        return Compression(values, values, bias, _floats(width), tail, rows)

    def operands() -> tuple[Any, ...]:
        latent, key = (Normed(_partial(1, tokens, width), _floats(width)) for width in (1024, WIDTH))
        return latent, key, _normal(1, WINDOW + SLACK, WIDTH), [compression(w) for w in widths], _positions(tokens)

    operation = functools.partial(update_caches, frequencies=FREQUENCIES, epsilon=1e-6)
    size_bytes = 8 * max(tokens, ratio) * groups * sum(widths)
    in_place = 1 + (3 if kv == "int8" else 2) * len(widths)
    return Case(f"caches at ratio {ratio} {kv}", operation, operands, size_bytes, 0, in_place)


def _delta(tokens: int, heads: int = 48, key_heads: int = 16, width: int = 128) -> Case:
    shapes = recurrence_shapes(1, heads=heads, key_heads=key_heads, width=width, taps=4)
    channels, values = shapes.history.shape[-1], heads * width

    def operands() -> tuple[Any, ...]:
        wide, gates = _partial(1, tokens, channels + values, splits=1), _partial(1, tokens, 2 * heads)
        inputs = DeltaInputs(*wide.cut([channels, values]), *gates.cut([heads, heads]))
        parameters = Parameters(_floats(channels, 4), -jnp.abs(_floats(heads)), _floats(heads), _floats(width))
        state = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), shapes)
        return inputs, parameters, state, jnp.zeros(1, jnp.int32), jnp.full(1, tokens)

    operation = functools.partial(gated_delta, epsilon=1e-6, dtype=jnp.bfloat16)
    size_bytes, flops = 4 * (values * width + tokens * (channels + values)), 6 * tokens * values * width
    return Case("delta net", operation, operands, size_bytes, flops, len(shapes) * (tokens <= FEW_TOKENS))


def _routers(tokens: int) -> Iterator[Case]:
    def hashed() -> tuple[Any, ...]:
        return _partial(tokens, EXPERTS), _choices(1024, EXPERTS, ACTIVE), jnp.arange(tokens) % 1024

    def scored() -> tuple[Any, ...]:
        return _partial(tokens, EXPERTS), _floats(EXPERTS)

    size_bytes = 4 * tokens * EXPERTS
    yield Case("route by score", functools.partial(route_by_score, active=ACTIVE, scale=1.5), scored, size_bytes, 0)
    yield Case("route by token", functools.partial(route_by_token, scale=1.5), hashed, size_bytes, 0)


def _top(tokens: int, rows: int) -> Case:
    def operands() -> tuple[Array, ...]:
        return _floats(1, tokens, rows), jnp.full((1, tokens), rows)

    return Case(f"indexer top of {rows}", functools.partial(top_rows, top=TOP), operands, 4 * tokens * rows, 0)


def _on_rows(tokens: int, kv: str) -> Iterator[Case]:
    yield _caches(4, 2, (WIDTH, 128), tokens, kv)
    yield _caches(128, 1, (WIDTH,), tokens, kv)

    def counts(count: int) -> Array:
        return jnp.full((1, tokens), count)

    def attention_operands() -> tuple[Any, ...]:
        window = _normal(1, WINDOW + tokens, WIDTH), _positions(tokens)
        rows = _rows(ROWS, WIDTH, kv), counts(TOP), _choices(tokens, ROWS, TOP)[None]
        return _normal(1, tokens, HEADS, WIDTH), jnp.zeros(HEADS), *window, *rows

    def score_operands() -> tuple[Any, ...]:
        queries, weights = _normal(1, tokens, HEADS, 128), _partial(1, tokens, HEADS)
        return queries, _positions(tokens), weights, _rows(ROWS, 128, kv), counts(ROWS)

    attend = functools.partial(windowed_attention, window=WINDOW, frequencies=FREQUENCIES, epsilon=1e-6)
    size_bytes, flops = 2 * WINDOW * WIDTH + TOP * _row_bytes(WIDTH, kv), 4 * tokens * HEADS * (WINDOW + TOP) * WIDTH
    yield Case(f"attention {kv}", attend, attention_operands, size_bytes, flops)
    score, size_bytes = functools.partial(score_rows, frequencies=FREQUENCIES), ROWS * _row_bytes(128, kv)
    yield Case(f"indexer scores {kv}", score, score_operands, size_bytes, 2 * tokens * HEADS * ROWS * 128)


def _sparse(tokens: int, kv: str) -> Iterator[Case]:
    """Qwen's. A chunk that is `early` starts at position 0."""
    context, row_bytes = 4 * ROWS, 4 * _row_bytes(256, kv)

    def cache(context: int = context) -> Rows:
        return encode(_normal(1, context, 2, 256), row_shapes(1, context, 2, 256, dtype=kv))

    def normed(columns: int, width: int) -> Normed:
        return Normed(_partial(1, tokens, columns, splits=1 if columns > 512 else 4), _floats(width))

    def updated() -> tuple[Any, ...]:
        inputs = Inputs(normed(12288, 256), normed(512, 256), normed(512, 256).x, normed(512, 128), normed(128, 128))
        caches = Caches(_floats(1, 4 + SLACK, 128), cache(), cache(), _normal(1, ROWS, 128))
        return inputs, caches, _positions(tokens)[:, 0], jnp.array([tokens])

    def attended(start: int) -> tuple[Any, ...]:
        positions = start + jnp.arange(tokens)[None]
        selected = top_rows(_floats(1, tokens, ROWS), (positions + 1) // 4, top=TOP, backend="reference")
        return _normal(1, tokens, 24, 256), normed(12288, 256).x, positions, selected, *[cache(start + tokens)] * 2

    def scored() -> tuple[Any, ...]:
        return _normal(1, tokens, 4, 128), jnp.full((1, tokens), ROWS), _normal(1, ROWS, 128)

    update = functools.partial(update_blocks, frequencies=FREQUENCIES, epsilon=1e-6)
    yield Case(f"sparse update {kv}", update, updated, 4 * tokens * 7808, 0, in_place=6 if kv == "int8" else 4)
    long, attend = tokens >= masked_gpu.MIN_TOKENS, functools.partial(attend_blocks, ratio=4)
    for name, start in {"late": context - tokens, "early": 0}.items():
        seen = [min(position + 1, 4 * TOP) for position in range(start, start + tokens)]
        if start or long:
            operands, flops = functools.partial(attended, start), 4 * 24 * 256 * sum(seen)
            yield Case(f"sparse attention {name} {kv}", attend, operands, seen[-1] * row_bytes, flops, int(long))
    if kv != "int8":
        yield Case("sparse scores", score_blocks, scored, ROWS * 256, 2 * tokens * 4 * ROWS * 128)


def cases(tokens: int) -> Iterator[Case]:
    """Attention and the indexer are at a context of 32,768."""
    yield from (_matmul(name, *matrix, tokens) for name, matrix in MATRICES.items())
    yield _experts("IQ2_XXS", "Q2_K", tokens)
    yield _experts("Q4_K", "Q4_K", tokens)
    yield _router_and_shared(tokens)
    yield from _routers(tokens)
    yield _delta(tokens)
    yield from _on_rows(tokens, "bfloat16")
    yield from _on_rows(tokens, "int8")
    yield from (case for kv in ("bfloat16", "int8") for case in _sparse(tokens, kv))

    def hyper_operands() -> tuple[Any, ...]:
        return _floats(tokens, 4, EMBED), _partial(tokens, 24, splits=16), _floats(3), _floats(24), _floats(EMBED)

    yield from (_top(tokens, rows) for rows in ((ROWS, 4 * ROWS, 32 * ROWS) if tokens <= MAX_TOKENS else (ROWS,)))
    hyper = functools.partial(read_streams, config=HyperConfig(20, 1e-6, 1e-6), dtype=jnp.bfloat16)
    yield Case("hyper-connection", hyper, hyper_operands, 16 * tokens * EMBED, 0)
    yield from (_matmul("mixed", name, 10240, 2560, 1, tokens) for name in OTHER_DENSE)
    yield from (_experts(*names, tokens, shape=(2560, 640, 512, 10)) for names in OTHER_EXPERTS)


def paging_cases(tokens: int) -> Iterator[Case]:
    """Only for lowering and compiling: their operands name no memory of the host."""
    layers, slots, words = 43, 1024, 7_077_888 // 4

    def ints(*shape: int) -> Array:
        return jnp.zeros(shape, jnp.int32)

    def placed() -> tuple[Any, ...]:
        return Directory(ints(layers, EXPERTS), ints(slots), _floats(2, layers, EXPERTS)), ints(), ints(tokens, ACTIVE)

    def fetched() -> tuple[Any, ...]:
        return ints(slots, words), ints(TALLY_SIZE), ints(1 + ACTIVE, 2), ints(2), Landed(ints(1), ints(1, words))

    yield Case("place", functools.partial(place, decays=(0.99, 0.999)), placed, 0, 0, in_place=3)
    if tokens == 1:
        yield Case("fetch", fetch, fetched, 0, 0, in_place=2)
        ahead = functools.partial(fetch_ahead, record_words=words)
        yield Case("fetch ahead", ahead, lambda: (ints(1), ints(2), ints(TALLY_SIZE)), 0, 0)
