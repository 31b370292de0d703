"""The dimensions of a synthetic model."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class Shape:
    """Model dimensions. The defaults are DeepSeek V4 Flash."""

    layers: int = 43
    hash_layers: int = 3
    vocab: int = 129280
    embd: int = 4096
    heads: int = 64
    head_dim: int = 512
    rope_dim: int = 64
    q_rank: int = 1024
    out_groups: int = 8
    out_rank: int = 1024
    window: int = 128
    index_heads: int = 64
    index_dim: int = 128
    index_top_k: int = 512
    experts: int = 256
    experts_used: int = 6
    expert_dim: int = 2048
    streams: int = 4
    lead_ratio: int = 0  # Of the first two layers: window only in Flash, 128 in Pro.
    route_scale: float = 1.5

    @property
    def ratios(self) -> list[int]:
        """Compress ratio per layer: two leading layers, then 4 and 128 in turn."""
        return [self.lead_ratio if i < 2 else 128 if i % 2 else 4 for i in range(self.layers)]


SHAPES = {
    "full": Shape(),
    "tiny": Shape(
        layers=5, vocab=384, embd=256, heads=8, head_dim=256, q_rank=128, out_groups=2,
        out_rank=64, index_heads=8, index_top_k=32, experts=10, expert_dim=512,
    ),
}  # fmt: skip


@dataclasses.dataclass(frozen=True)
class V41Shape(Shape):
    """The defaults are DeepSeek V4.1 Flash. Its first two layers have a window alone."""

    layers: int = 40
    hash_layers: int = 0
    embd: int = 5120
    q_rank: int = 1280
    index_heads: int = 32
    experts: int = 384
    expert_dim: int = 2304
    sources: tuple[int, ...] = (2, 8, 14, 20)  # From the last on, the ratio is 1, and before that 2.
    selectors: tuple[int, ...] = (2, 8, 14, 20, 24, 28, 32, 36)
    candidate_blocks: int = 2048
    block_rows: int = 8
    engram_layers: tuple[int, ...] = (1, 14)
    engram_heads: int = 8  # For each length of n-gram.
    engram_dim: int = 256
    ngram_rows: int = 16_000_000  # Each head has a prime number of rows, from this on.

    @property
    def ratios(self) -> list[int]:
        return [0 if i < self.sources[0] else 2 if i < self.sources[-1] else 1 for i in range(self.layers)]


V41_SHAPES = {
    "full": V41Shape(),
    "tiny": V41Shape(
        layers=5, vocab=384, embd=256, heads=2, head_dim=128, q_rank=128, out_groups=2, out_rank=64, window=8,
        index_heads=8, index_top_k=8, experts=4, experts_used=2, expert_dim=256, sources=(1, 2), selectors=(1, 2, 4),
        candidate_blocks=4, block_rows=4, engram_layers=(0, 1), engram_heads=2, engram_dim=64, ngram_rows=50,
    ),
}  # fmt: skip


@dataclasses.dataclass(frozen=True)
class QwenShape:
    """The defaults are Qwen3.8-Flash-Next."""

    layers: int = 48
    interval: int = 4  # One layer in so many is attention.
    period: int = 48  # Layers so far apart have the same types, and so can share a compiled program.
    expert_period: int = 0  # If not 0, the routed experts have this period instead.
    floats: int = 0  # If not 0, every tensor is F32.
    vocab: int = 248320
    embd: int = 2560
    streams: int = 4
    mixer_rank: int = 320
    heads: int = 24
    key_heads: int = 2
    head_dim: int = 256
    rope_dim: int = 64
    index_heads: int = 4
    index_dim: int = 128
    index_top_k: int = 2048
    delta_heads: int = 48
    delta_key_heads: int = 16
    delta_dim: int = 128
    experts: int = 512
    experts_used: int = 10
    expert_dim: int = 640
    shared_dim: int = 640
    ngram_heads: int = 8  # For each length of n-gram.
    ngram_rows: int = 20_000_000  # Each head has a prime number of rows, from this on.
    ngram_taps: int = 4


QWEN_SHAPES = {
    "full": QwenShape(),
    "tiny": QwenShape(
        layers=4, vocab=384, embd=256, mixer_rank=64, heads=4, index_top_k=64, delta_heads=6, delta_key_heads=2,
        experts=16, experts_used=3, expert_dim=128, shared_dim=128, ngram_heads=4, ngram_rows=100,
    ),
}  # fmt: skip
