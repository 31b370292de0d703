"""DeepSeek V4 and Qwen3.8-Flash-Next models with random weights, in the real files' layout."""

from benchmarks.synthetic.shapes import QWEN_SHAPES, SHAPES, QwenShape, Shape
from benchmarks.synthetic.writer import write_draft, write_model

__all__ = ["QWEN_SHAPES", "SHAPES", "QwenShape", "Shape", "write_draft", "write_model"]
