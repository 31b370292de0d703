"""Qwen3.8-Flash-Next, in the layout of its published IQ3_XXS file. Names and shapes come from the name map."""

import collections
import dataclasses
import itertools
import math
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from benchmarks.synthetic.header import Value
from benchmarks.synthetic.shapes import QwenShape
from benchmarks.synthetic.tensors import KEY_GAIN, Tensor
from benchmarks.synthetic.vocabulary import QWEN_TEMPLATE, qwen_vocabulary
from converters.architectures import qwen4exp
from converters.architectures.expected import Expected, Role
from pallas_kernels.quant import FORMATS

HASH_MULTIPLIERS = (23703573157769, 20109073645365, 8052911324071)
TABLE_ROW_MULTIPLE = 128
SWIGLU_RMS = 0.6  # of the hidden vector, from gate and up outputs of RMS 1

# Shares of the layers. Those of `MIXED` are not published: these give the file's size.
MIXED = {"IQ3_S": 1, "IQ4_XS": 2, "Q4_K": 2, "Q5_K": 2, "Q6_K": 3}
GATE_AND_UP = {"IQ2_XXS": 9, "IQ2_XS": 10, "IQ2_S": 10, "IQ3_XXS": 6, "IQ3_S": 13}
SHARES = {
    "ffn_gate_exps": GATE_AND_UP, "ffn_up_exps": GATE_AND_UP, "ffn_down_exps": {"Q2_0": 30, "IQ4_NL": 18},
    "ffn_down_shexp": {"IQ4_NL": 40, "Q2_0": 8},
}  # fmt: skip
TYPES = {
    "token_embd": "IQ3_S", "output": "Q5_K", qwen4exp.TABLE: "IQ4_NL", "ple_key": "BF16", "ple_value": "BF16",
    "ple_conv1d": "F16", "ssm_conv1d": "F32",
}  # fmt: skip


def primes_from(least: int) -> Iterator[int]:
    return (n for n in itertools.count(max(2, least)) if all(n % d for d in range(2, math.isqrt(n) + 1)))


def model_keys(s: QwenShape) -> dict[str, Any]:
    """Without their prefix."""
    heads = (len(HASH_MULTIPLIERS) - 1) * s.ngram_heads
    sizes = list(itertools.islice(primes_from(s.ngram_rows), heads))
    return {
        "block_count": s.layers,
        "context_length": 262144,
        "embedding_length": s.embd,
        "full_attention_interval": s.interval,
        "attention.head_count": s.heads,
        "attention.head_count_kv": s.key_heads,
        "attention.key_length": s.head_dim,
        "attention.value_length": s.head_dim,
        "attention.layer_norm_rms_epsilon": 1e-6,
        "attention.compress_ratios": [0 if (layer + 1) % s.interval else 4 for layer in range(s.layers)],
        "attention.indexer.head_count": s.index_heads,
        "attention.indexer.key_length": s.index_dim,
        "attention.indexer.top_k": s.index_top_k,
        "rope.dimension_count": s.rope_dim,
        "rope.freq_base": 1e7,
        "expert_count": s.experts,
        "expert_used_count": s.experts_used,
        "expert_feed_forward_length": s.expert_dim,
        "expert_shared_feed_forward_length": s.shared_dim,
        "hyper_connection.count": s.streams,
        "hyper_connection.low_rank": s.mixer_rank,
        "ssm.conv_kernel": 4,
        "ssm.state_size": s.delta_dim,
        "ssm.group_count": s.delta_key_heads,
        "ssm.time_step_rank": s.delta_heads,
        "ssm.inner_size": s.delta_heads * s.delta_dim,
        "embedding_length_per_layer_input": s.embd // heads,
        "ple.layers": [max(0, min(1, s.interval - 2, s.layers - 1))],
        "ple.ngram_size": len(HASH_MULTIPLIERS),
        "ple.heads_per_ngram": s.ngram_heads,
        "ple.conv_kernel": s.ngram_taps,
        "ple.eos_token_id": qwen_vocabulary(s.vocab)[0].index("<|endoftext|>"),
        "ple.layer_multipliers": list(map(np.uint64, HASH_MULTIPLIERS)),
        "ple.head_vocab_sizes": list(map(np.uint64, sizes)),
        "ple.head_offsets": list(map(np.uint64, [0, *itertools.accumulate(sizes[:-1])])),
    }


def metadata(s: QwenShape, seed: int) -> dict[str, Value]:
    tokens, token_types, merges = qwen_vocabulary(s.vocab)
    return {
        "general.architecture": "qwen4exp",
        "general.name": f"Synthetic Qwen3.8-Flash-Next (random weights, seed {seed})",
        **{f"qwen4exp.{key}": value for key, value in model_keys(s).items()},
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "qwen35",
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.token_type": token_types,
        "tokenizer.ggml.merges": merges,
        "tokenizer.ggml.eos_token_id": tokens.index("<|im_end|>"),
        "tokenizer.chat_template": QWEN_TEMPLATE,
    }


def _config(s: QwenShape) -> dict[str, Any]:
    """With what a reader derives."""
    keys = model_keys(s)
    return keys | {
        "vocab_size": s.vocab,
        "attention.recurrent_layers": [not ratio for ratio in keys["attention.compress_ratios"]],
        "ple.rows": math.ceil(sum(keys["ple.head_vocab_sizes"]) / TABLE_ROW_MULTIPLE) * TABLE_ROW_MULTIPLE,
    }


def _dealt(shares: Mapping[str, int], count: int, seed: int, label: str) -> list[str]:
    """`count` types in these proportions, shuffled."""
    deck = [name for name, share in shares.items() for _ in range(share)]
    order = np.argsort(np.random.PCG64([seed, zlib.crc32(label.encode())]).random_raw(count))
    return [deck[int((place + 0.5) * len(deck) / count)] for place in order]


def _kind(name: str) -> str:
    return name.split(".", 2)[2] if name.startswith("blk.") else name


def layer_of(name: str) -> int:
    return int(name.split(".")[1]) if name.startswith("blk.") else 0


def _types(s: QwenShape, seed: int, tensors: list[Expected]) -> Iterator[str]:
    def place(name: str) -> int:
        return layer_of(name) % (s.expert_period if s.expert_period and "_exps" in name else s.period)

    turns = collections.defaultdict[str, set[int]](set)  # the places in the period at which each kind of tensor comes
    for name, _, _ in tensors:
        turns[_kind(name)].add(place(name))
    for name, shape, role in tensors:
        if (kind := _kind(name)) in TYPES or role is Role.EXACT:
            yield TYPES.get(kind, "F32" if len(shape) == 1 else "BF16")
            continue
        deal = _dealt(SHARES.get(kind, MIXED), len(turns[kind]), seed, kind.replace("up_exps", "gate_exps"))
        yield deal[sorted(turns[kind]).index(place(name))]


def _spread(s: QwenShape, kind: str, columns: int) -> tuple[float, float]:
    """The standard deviation and mean that keep sublayers' inputs, and the streams at any depth, near 1."""
    if "norm" in kind:
        gain = KEY_GAIN if kind == "attn_k_norm" else 2.0 if "hc_" in kind else 1.0  # a mixer's gates halve its input
        return 0.2 * gain, gain
    own = {"token_embd": (1.0, 0.0), qwen4exp.TABLE: (1.0, 0.0), "ssm_a": (0.1, -0.5), "ssm_dt.bias": (1.5, -2.0)}
    branch = math.sqrt(2 / s.layers)
    gains = {"output": 3.0, "ffn_gate_inp": 1.5, "ssm_out": branch, "attn_output": 2 * branch, "ple_conv1d": 0.3}
    gains |= dict.fromkeys(("ffn_down_exps", "ffn_down_shexp"), branch / SWIGLU_RMS)
    return own.get(kind, (gains.get(kind, 2.0 if "hc_" in kind else 1.0) / math.sqrt(columns), 0.0))


def _tensor(s: QwenShape, expected: Expected, type: str) -> Tensor:
    kind, (name, shape, _) = _kind(expected.name), expected
    dims = shape[1:] if kind == "ffn_gate_inp_shexp" else shape[::-1]
    spelt = name if kind in ("ssm_a", "ssm_dt.bias") else f"{name}.weight"
    return Tensor(spelt, FORMATS["F32" if s.floats else type], dims, *_spread(s, kind, shape[-1]))


def model_tensors(s: QwenShape, seed: int) -> list[Tensor]:
    expected = list(qwen4exp.expected_tensors(_config(s), ()))
    return [_tensor(s, *pair) for pair in zip(expected, _types(s, seed, expected), strict=True)]


def draft_tensors(s: QwenShape) -> Iterator[Tensor]:
    """In Q8_0, without the embedding and the output matrix."""
    for expected in qwen4exp.expected_tensors(qwen4exp.draft_config(_config(s)), ()):
        exact = "F32" if len(expected.shape) == 1 else "BF16"
        tensor = _tensor(s, expected, exact if expected.role is Role.EXACT else "Q8_0")
        yield dataclasses.replace(tensor, name=qwen4exp.draft_name(tensor.name, s.layers))
