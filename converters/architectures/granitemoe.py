"""Granite MoE, with its names in GGUF and in safetensors."""

import dataclasses
from collections.abc import Container, Iterator, Mapping
from pathlib import Path
from typing import Any

from converters.architectures.expected import Expected, Stored, axis_size, matrix, routed_experts
from converters.errors import Ds4jaxError
from converters.keys import Keys
from converters.limits import MAX_EXPERTS, MAX_LAYERS, MAX_TOKENS
from converters.stored import StoredTensor

CONFIG_JSON_KEYS = {
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.scale": "attention_multiplier",
    "rope.freq_base": "rope_theta",
    "rope.scaling.type": "rope_scaling",
    "expert_count": "num_local_experts",
    "expert_used_count": "num_experts_per_tok",
    "feed_forward_length": "intermediate_size",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
}
SAFETENSORS_LAYER_NAMES = {
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_output": "self_attn.o_proj",
    "ffn_norm": "post_attention_layernorm",
    "ffn_gate_inp": "block_sparse_moe.router.layer",
    "ffn_down_exps": "block_sparse_moe.output_linear",
}


def read_config(keys: Keys, stored: Stored) -> dict[str, Any]:
    for name, tensor in stored.items():
        if name.endswith((".bias", "_shexp")) or ".shared_mlp." in name:
            raise Ds4jaxError(f"{keys.path}: tensor {tensor.name!r}: biases and shared experts are not supported")

    keys.integer("block_count", most=MAX_LAYERS)
    keys.integer("context_length")
    keys.integer("vocab_size", axis_size(stored, "token_embd", 0), most=MAX_TOKENS)
    embed = keys.integer("embedding_length", axis_size(stored, "token_embd", 1))
    heads = keys.integer("attention.head_count")
    if embed % (2 * heads):
        raise keys.refuse("attention.head_count", heads, f"a count that splits {embed} into heads of even width")
    width, key_rows = embed // heads, axis_size(stored, ".attn_k", 0)
    keys.divisor("attention.head_count_kv", heads, key_rows // width if key_rows else heads)
    keys.fixed("rope.dimension_count", width)
    keys.fixed("rope.scaling.type", "none")
    experts = keys.integer("expert_count", axis_size(stored, ".ffn_gate_exps", 0), most=MAX_EXPERTS)
    keys.integer("expert_used_count", most=experts)
    hidden = keys.integer("feed_forward_length", axis_size(stored, ".ffn_gate_exps", 1))
    keys.fixed("expert_feed_forward_length", hidden)
    for key in ("rope.freq_base", "attention.layer_norm_rms_epsilon", "attention.scale"):
        keys.real(key)
    for key in ("embedding_scale", "residual_scale", "logit_scale"):
        keys.real(key)
    return keys.taken


def expected_tensors(config: Mapping[str, Any], present: Container[str]) -> Iterator[Expected]:
    vocab, embed, experts = config["vocab_size"], config["embedding_length"], config["expert_count"]
    key_rows = config["attention.head_count_kv"] * config["rope.dimension_count"]
    yield matrix("token_embd", vocab, embed)
    for layer in range(config["block_count"]):
        block = f"blk.{layer}"
        yield Expected(f"{block}.attn_norm", (embed,))
        yield matrix(f"{block}.attn_q", embed, embed)
        yield matrix(f"{block}.attn_k", key_rows, embed)
        yield matrix(f"{block}.attn_v", key_rows, embed)
        yield matrix(f"{block}.attn_output", embed, embed)
        yield Expected(f"{block}.ffn_norm", (embed,))
        yield Expected(f"{block}.ffn_gate_inp", (experts, embed))
        yield from routed_experts(layer, experts, embed=embed, hidden=config["feed_forward_length"])
    yield Expected("output_norm", (embed,))
    if "output" in present:
        yield matrix("output", vocab, embed)


def from_safetensors(config_path: Path, settings: Mapping[str, Any], stored: Stored) -> tuple[dict[str, Any], Stored]:
    """Translates `config.json` and the tensors' names to GGUF's."""
    if isinstance(rope := settings.get("rope_parameters"), dict):  # the spelling of transformers 5
        scaling = None if rope.get("rope_type", "default") == "default" else rope["rope_type"]
        settings = {"rope_theta": rope.get("rope_theta"), **settings, "rope_scaling": scaling}
    keys = Keys(config_path, settings, spellings=CONFIG_JSON_KEYS)
    Keys(config_path, settings).fixed("hidden_act", "silu")
    config = read_config(keys, stored)

    def find(name: str) -> StoredTensor:
        if name not in stored:
            raise Ds4jaxError(f"{config_path.parent}: tensor '{name}.weight' is missing")
        return stored[name]

    renamed = {"token_embd": find("model.embed_tokens"), "output_norm": find("model.norm")}
    if not settings.get("tie_word_embeddings", "lm_head" not in stored):
        renamed["output"] = find("lm_head")
    shape = config["expert_count"], config["feed_forward_length"], config["embedding_length"]
    for layer in range(config["block_count"]):
        tensors = {ours: find(f"model.layers.{layer}.{theirs}") for ours, theirs in SAFETENSORS_LAYER_NAMES.items()}
        for name in ("attn_q", "attn_k"):
            tensors[name] = dataclasses.replace(tensors[name], rotary_width=config["rope.dimension_count"])
        fused = find(f"model.layers.{layer}.block_sparse_moe.input_linear")
        tensors["ffn_gate_exps"], tensors["ffn_up_exps"] = fused.cut(shape, shape)
        renamed |= {f"blk.{layer}.{name}": tensor for name, tensor in tensors.items()}
    return config, renamed
