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
