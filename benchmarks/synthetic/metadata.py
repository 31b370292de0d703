"""The keys of a synthetic model."""

from benchmarks.synthetic.header import Value
from benchmarks.synthetic.shapes import Shape
from benchmarks.synthetic.vocabulary import CHAT_TEMPLATE, vocabulary


def metadata(s: Shape, seed: int) -> dict[str, Value]:
    tokens, token_types, merges = vocabulary(s.vocab)
    model: dict[str, Value] = {
        "block_count": s.layers,
        "context_length": 1048576,
        "embedding_length": s.embd,
        "vocab_size": s.vocab,
        "attention.head_count": s.heads,
        "attention.head_count_kv": 1,
        "attention.key_length": s.head_dim,
        "attention.value_length": s.head_dim,
        "attention.layer_norm_rms_epsilon": 1e-6,
        "attention.q_lora_rank": s.q_rank,
        "attention.output_lora_rank": s.out_rank,
        "attention.output_group_count": s.out_groups,
        "attention.sliding_window": s.window,
        "attention.compress_ratios": [*s.ratios, 0],  # The extra entry is the MTP block's.
        "attention.compress_rope_freq_base": 160000.0,
        "attention.indexer.head_count": s.index_heads,
        "attention.indexer.key_length": s.index_dim,
        "attention.indexer.top_k": s.index_top_k,
        "rope.dimension_count": s.rope_dim,
        "rope.freq_base": 10000.0,
        "rope.scaling.type": "yarn",
        "rope.scaling.factor": 16.0,
        "rope.scaling.original_context_length": 65536,
        "rope.scaling.yarn_beta_fast": 32.0,
        "rope.scaling.yarn_beta_slow": 1.0,
        "expert_count": s.experts,
        "expert_used_count": s.experts_used,
        "expert_shared_count": 1,
        "expert_feed_forward_length": s.expert_dim,
        "expert_gating_func": 4,
        "expert_weights_scale": float(s.route_scale),
        "expert_weights_norm": True,
        "hash_layer_count": s.hash_layers,
        "swiglu_clamp_exp": [10.0] * s.layers,
        "nextn_predict_layers": 1,
        "hyper_connection.count": s.streams,
        "hyper_connection.sinkhorn_iterations": 20,
        "hyper_connection.epsilon": 1e-6,
    }
    return {
        "general.architecture": "deepseek4",
        "general.type": "model",
        "general.name": f"Synthetic DeepSeek V4 (random weights, seed {seed})",
        "general.sampling.top_p": 1.0,
        "general.sampling.temp": 1.0,
        "general.size_label": "synthetic",
        "general.license": "mit",
        "general.file_type": 19,
        "general.quantization_version": 2,
        **{f"deepseek4.{key}": value for key, value in model.items()},
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "joyai-llm",
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.token_type": token_types,
        "tokenizer.ggml.merges": merges,
        "tokenizer.ggml.bos_token_id": 0,
        "tokenizer.ggml.eos_token_id": 1,
        "tokenizer.ggml.padding_token_id": 1,
        "tokenizer.ggml.add_bos_token": False,
        "tokenizer.ggml.add_eos_token": False,
        "tokenizer.chat_template": CHAT_TEMPLATE,
    }
