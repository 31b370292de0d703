"""Real weights, quantised, on real text, through this machine's kernels: a slice of Granite of 45 MB.

For a machine that cannot download Granite, write the slice elsewhere, and name its folder in `GRANITE_SLICE`:

python -m tests.models.test_granite_slice FOLDER
"""

import json
import os
import re
import sys
import tempfile
from pathlib import Path

import ml_dtypes  # noqa: F401 (NumPy then knows bfloat16)
import numpy as np
import pytest
from huggingface_hub import snapshot_download
from safetensors.numpy import load_file, save_file

import ds4jax
from ds4jax.options import DEFAULT_MODEL
from tests.kernel_cases import ON_GPU

LAYERS, EXPERTS, ACTIVE, VOCAB = 2, 10, 4, 4096
TEXT, DECODED = Path(__file__).parents[1] / "reference" / "prose.txt", 64
pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("optimised")]


def write_slice(output):
    """The first layers, experts and tokens."""
    source, kept = Path(snapshot_download(DEFAULT_MODEL, allow_patterns=["*.json", "*.safetensors"])), {}
    for name, tensor in load_file(source / "model.safetensors").items():
        if int([*re.findall(r"layers\.(\d+)", name), 0][0]) < LAYERS:
            kept[name] = tensor[: EXPERTS if "moe" in name else VOCAB]
    config, tokenizer = (json.loads((source / f"{name}.json").read_bytes()) for name in ("config", "tokenizer"))
    config |= {"num_hidden_layers": LAYERS, "num_local_experts": EXPERTS, "num_experts_per_tok": ACTIVE}
    bpe = tokenizer["model"]
    bpe["vocab"] = {piece: number for piece, number in bpe["vocab"].items() if number < VOCAB}
    bpe["merges"] = [pair for pair in bpe["merges"] if "".join(pair).replace(" ", "") in bpe["vocab"]]
    tokenizer["added_tokens"] = [token for token in tokenizer["added_tokens"] if token["id"] < VOCAB]
    with tempfile.TemporaryDirectory() as folder:
        save_file(kept, Path(folder, "model.safetensors"))
        Path(folder, "config.json").write_text(json.dumps(config | {"vocab_size": VOCAB}))
        Path(folder, "tokenizer.json").write_text(json.dumps(tokenizer))
        ds4jax.convert(folder, output, quantize="q8_0")
    return output


def test_bfloat16_follows_float32(tmp_path):
    path = os.environ.get("GRANITE_SLICE") or write_slice(tmp_path / "slice")
    exact, fast = (ds4jax.load(path, context=512, prefill_chunk=512, dtype=dtype) for dtype in ("float32", "bfloat16"))
    assert ("Pallas kernels in" in str(fast)) == ON_GPU
    tokens, session = exact.tokenizer.encode(TEXT.read_text("utf-8"))[:512], fast.session()
    want = exact.logits(tokens)
    session.prefill(tokens[:-DECODED])
    for name, got in ("prefill", fast.logits(tokens)), ("decode", np.stack([*map(session.decode, tokens[-DECODED:])])):
        error = np.linalg.norm(got - want[-len(got) :], axis=1) / np.linalg.norm(want[-len(got) :], axis=1)
        median, most, worst = np.quantile(error, [0.5, 0.9, 1])
        print(f"{fast}\n{name}: relative error: median {median:.2g}, 90% {most:.2g}, worst {worst:.2g}")
        assert median <= 0.045 and most <= 0.12 and worst <= 0.5  # the limits of the DeepSeek fixture


if __name__ == "__main__":
    write_slice(Path(sys.argv[1]))
