"""The configs of tiny models, with every multiplier, cap and window moved off its default."""

# No two sizes are equal and none fills a kernel tile, so a swapped axis or a missing mask shows.
_LLAMA = {
    "model_type": "llama",
    "hidden_size": 42,
    "intermediate_size": 76,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 3,
    "head_dim": 10,
    "max_position_embeddings": 512,
    "tie_word_embeddings": False,
}
_LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
_YARN_ROPE = {
    "rope_type": "yarn",
    "rope_theta": 500.0,
    "factor": 4.0,
    "original_max_position_embeddings": 128,
    "beta_fast": 12.0,
    "beta_slow": 2.0,
}
_GRANITE = _LLAMA | {
    "model_type": "granite",
    "rms_norm_eps": 0.003,
    "attention_multiplier": 0.21,
    "embedding_multiplier": 2.5,
    "residual_multiplier": 0.7,
    "logits_scaling": 1.3,
}
_PHI3 = {key: value for key, value in _LLAMA.items() if key != "head_dim"} | {
    "model_type": "phi3",
    "rms_norm_eps": 0.003,
    "hidden_size": 60,
    "partial_rotary_factor": 0.6,
    "pad_token_id": None,
}
_GEMMA = _LLAMA | {
    "model_type": "gemma",
    "rms_norm_eps": 0.003,
    "tie_word_embeddings": True,
    "pad_token_id": 258,
}
_GEMMA2 = _GEMMA | {
    "model_type": "gemma2",
    "sliding_window": 7,
    "query_pre_attn_scalar": 13,
    "attn_logit_softcapping": 3.0,
    "final_logit_softcapping": 7.0,
}
_GEMMA3 = _GEMMA2 | {
    "model_type": "gemma3_text",
    "num_hidden_layers": 3,
    "sliding_window_pattern": 3,
    "rope_parameters": {
        "sliding_attention": {"rope_type": "default", "rope_theta": 300.0},
        "full_attention": {"rope_type": "linear", "rope_theta": 5000.0, "factor": 2.0},
    },
}
_GEMMA4_UNIFIED = _GEMMA | {
    "model_type": "gemma4_unified_text",
    "layer_types": ["sliding_attention", "full_attention"],
    "sliding_window": 7,
    "global_head_dim": 20,
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 2,
    "final_logit_softcapping": 7.0,
    "rope_parameters": {
        "sliding_attention": {"rope_type": "default", "rope_theta": 300.0},
        "full_attention": {
            "rope_type": "proportional",
            "rope_theta": 5000.0,
            "partial_rotary_factor": 0.4,
        },
    },
}
_GEMMA4 = _GEMMA4_UNIFIED | {
    "model_type": "gemma4_text",
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "attention_k_eq_v": False,
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "hidden_size_per_layer_input": 14,
    "vocab_size_per_layer_input": 259,
}
_QWEN3_5 = _LLAMA | {
    "model_type": "qwen3_5_text",
    # A random delta net's output can be near zero, and its norm would then magnify rounding.
    "rms_norm_eps": 0.003,
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 500.0,
        "partial_rotary_factor": 0.6,
        "mrope_section": [1, 1, 1],
    },
    "linear_num_key_heads": 3,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 12,
    "linear_value_head_dim": 18,
}
_QWEN3_5_MOE = _QWEN3_5 | {
    "model_type": "qwen3_5_moe_text",
    "num_hidden_layers": 2,
    "layer_types": ["linear_attention", "full_attention"],
    "num_experts": 5,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 26,
    "shared_expert_intermediate_size": 34,
}

FAMILIES = {
    "llama": _LLAMA,
    "llama3": _LLAMA | {"rope_parameters": _LLAMA3_ROPE, "tie_word_embeddings": True},
    "mistral": _LLAMA | {"model_type": "mistral", "sliding_window": 7},
    "qwen2": _LLAMA | {"model_type": "qwen2", "tie_word_embeddings": True},
    "qwen3": _LLAMA | {"model_type": "qwen3"},
    "gpt2": {
        "model_type": "gpt2",
        "n_embd": 60,
        "n_inner": 76,
        "n_layer": 2,
        "n_head": 6,
        "n_positions": 512,
    },
    "mixtral": _LLAMA | {"model_type": "mixtral", "num_local_experts": 5, "num_experts_per_tok": 2},
    "qwen3_moe": _LLAMA
    | {
        "model_type": "qwen3_moe",
        "num_experts": 5,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 26,
    },
    "granite": _GRANITE | {"rope_parameters": _YARN_ROPE},
    "granitemoehybrid": _GRANITE
    | {
        "model_type": "granitemoehybrid",
        "layer_types": ["attention"] * 2,
        "num_local_experts": 0,
        "shared_intermediate_size": 68,
        "position_embedding_type": "rope",
        "mamba_n_heads": 2,
        "tie_word_embeddings": True,
    },
    "smollm3": _LLAMA
    | {
        "model_type": "smollm3",
        "rms_norm_eps": 0.003,
        "no_rope_layer_interval": 2,
        "use_sliding_window": True,
        "sliding_window": 7,
        "pad_token_id": None,
    },
    "phi3": _PHI3 | {"sliding_window": 9},
    "gemma": _GEMMA,
    "gemma2": _GEMMA2,
    "gemma3_text": _GEMMA3,
    "qwen3_5_text": _QWEN3_5,
    "qwen3_5_moe_text": _QWEN3_5_MOE,
    "gemma4_text": _GEMMA4,
    "gemma4_moe": _GEMMA4_UNIFIED
    | {
        "model_type": "gemma4_text",
        "hidden_size_per_layer_input": 0,
        "enable_moe_block": True,
        "num_experts": 5,
        "top_k_experts": 2,
        "moe_intermediate_size": 26,
    },
}
"""One of each decoder. Tests of every feature run through these."""

LONG_ROPE_LEN = 32
SPECIAL_CASES = {
    "phi3_longrope": _PHI3
    | {
        "original_max_position_embeddings": LONG_ROPE_LEN,
        "rope_scaling": {
            "type": "longrope",
            "short_factor": [1.1, 1.3, 1.7],
            "long_factor": [1.5, 4.0, 9.0],
        },
    },
    "ministral3": _LLAMA
    | {
        "model_type": "ministral3",
        "rope_parameters": _YARN_ROPE
        | {"mscale": 1.0, "mscale_all_dim": 0.5, "llama_4_scaling_beta": 0.1},
    },
    "gemma4_unified_text": _GEMMA4_UNIFIED,
}

_TOWER = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1}
_TOWER |= {"num_attention_heads": 2, "image_size": 28, "patch_size": 14}
_QWEN_TOWER = {"depth": 1, "hidden_size": 16, "intermediate_size": 24, "num_heads": 2}
_QWEN_TOWER |= {"out_hidden_size": 42, "num_position_embeddings": 16}
_QWEN_VL = {key: value for key, value in _LLAMA.items() if key not in ("model_type", "head_dim")}
_QWEN_VL |= {
    "hidden_size": 60,
    "rope_parameters": {"rope_type": "default", "rope_theta": 500.0, "mrope_section": [1, 2, 2]},
}


def _wrapper(model_type, text_config, vision_config):
    return {
        "model_type": model_type,
        "text_config": text_config,
        "vision_config": vision_config,
        "tie_word_embeddings": text_config["tie_word_embeddings"],
    }


WRAPPERS = {
    "qwen2_vl": _wrapper(
        "qwen2_vl", _QWEN_VL, {"depth": 1, "embed_dim": 16, "num_heads": 2, "hidden_size": 60}
    ),
    "qwen2_5_vl": _wrapper("qwen2_5_vl", _QWEN_VL, _QWEN_TOWER | {"fullatt_block_indexes": [0]}),
    "qwen3_vl": _wrapper(
        "qwen3_vl",
        _QWEN_VL
        | {
            "head_dim": 10,
            "rope_parameters": _QWEN_VL["rope_parameters"] | {"mrope_section": [3, 1, 1]},
        },
        _QWEN_TOWER | {"deepstack_visual_indexes": [0]},
    ),
    "qwen3_5": _wrapper("qwen3_5", _QWEN3_5, _QWEN_TOWER),
    "qwen3_5_moe": _wrapper("qwen3_5_moe", _QWEN3_5_MOE, _QWEN_TOWER),
    "gemma3": _wrapper("gemma3", _GEMMA3, _TOWER) | {"mm_tokens_per_image": 4},
    "gemma4": _wrapper(
        "gemma4",
        _GEMMA4,
        _TOWER | {"num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 16},
    ),
    "gemma4_unified": _wrapper("gemma4_unified", _GEMMA4_UNIFIED, None),
    "mistral3": _wrapper("mistral3", FAMILIES["mistral"], _TOWER | {"head_dim": 8})
    | {"image_token_index": 258},
}
"""Vision models, each with a tower that text never passes through."""

CONFIGS = FAMILIES | SPECIAL_CASES | WRAPPERS
