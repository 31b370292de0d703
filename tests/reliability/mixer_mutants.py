"""Faults for the stream mixer and the softmax router, in the form of those in `mutants`."""

OFF_BY_ONE = {
    "matmul/small.py": [
        ("small: one row too many", "mixer [1-", "matrix.rows - 1", "matrix.rows"),
        ("small: one token too many", "mixer [1-", "x_smem.shape[0] - 1", "x_smem.shape[0]"),
    ],
    "mixer/gpu.py": [("norm: mean of one too many", "mixer [9-", "(1 / embed)", "(1 / (embed + 128))")],
    "mixer/products_gpu.py": [
        ("down: one token too many", "mixer [1-", "(token < tokens)", "(token <= tokens)"),
        ("up: one token too many", "mixer [1-", "(wanted < tokens)", "(wanted <= tokens)"),
        ("first share lost", "mixer [1-", "places >= rank", "places > rank"),
        ("one share too many", "mixer [1-", "places < rank + count", "places <= rank + count"),
    ],
    "router/shared_gpu.py": [("shared: one token too many", "router beside", "token < tokens", "token <= tokens")],
}
WAITING = {"mixer/products_gpu.py": "mixer [1-", "router/shared_gpu.py": "router beside"}
