"""Llama, and the families that differ from it only in biases, head norms, windows and experts."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from lora_serve.checkpoint.families.assemble import assemble
from lora_serve.checkpoint.families.rope import read_rope
from lora_serve.checkpoint.families.settings import (
    SILUS,
    declared,
    read_attention,
    read_windows,
    require,
)
from lora_serve.checkpoint.key_map import ExpertKeys, KeyMap
from lora_serve.checkpoint.layer_spec import AttentionSpec, LayerSpec, MlpSpec, MoESpec
from lora_serve.checkpoint.spec import ModelSpec, Role

LLAMA_KEYS = KeyMap(
    trunk="model",
    layers="layers",
    names={
        Role.EMBEDDING: "embed_tokens",
        Role.ATTENTION_NORM: "input_layernorm",
        Role.Q: "self_attn.q_proj",
        Role.K: "self_attn.k_proj",
        Role.V: "self_attn.v_proj",
        Role.Q_NORM: "self_attn.q_norm",
        Role.K_NORM: "self_attn.k_norm",
        Role.O: "self_attn.o_proj",
        Role.MLP_NORM: "post_attention_layernorm",
        Role.GATE: "mlp.gate_proj",
        Role.UP: "mlp.up_proj",
        Role.DOWN: "mlp.down_proj",
        Role.FINAL_NORM: "norm",
    },
)
# For the decoders of vision models, whose adapters also fit a text-only export.
WRAPPED_KEYS = replace(LLAMA_KEYS, can_be_wrapped=True)
MIXTRAL_KEYS = replace(
    LLAMA_KEYS,
    experts=ExpertKeys("block_sparse_moe", {Role.GATE: "w1", Role.UP: "w3", Role.DOWN: "w2"}),
)
QWEN3_MOE_KEYS = replace(LLAMA_KEYS, experts=ExpertKeys("mlp"))


def llama(config: Any) -> ModelSpec:
    return _llama_like(config, _attention(config), windows=[None] * config.num_hidden_layers)


def mistral(config: Any) -> ModelSpec:
    # transformers runs a Mistral that has `layer_types` as a Ministral, which heeds them.
    windows = read_windows(config, getattr(config, "layer_types", None))
    return _llama_like(config, _attention(config), windows, key_map=WRAPPED_KEYS)


def ministral3(config: Any) -> ModelSpec:
    spec = _llama_like(config, _attention(config), read_windows(config), key_map=WRAPPED_KEYS)
    # Its queries grow with their position, but not before this one.
    limit = config.rope_parameters["original_max_position_embeddings"]
    if not config.rope_parameters.get("llama_4_scaling_beta") or spec.length_limit <= limit:
        return spec
    return replace(
        spec,
        max_position_embeddings=min(limit, spec.max_position_embeddings),
        length_limit=limit,
        length_limit_reason="its llama_4_scaling_beta acts beyond that, and is not supported",
    )


def smollm3(config: Any) -> ModelSpec:
    require(config, "hidden_act", *SILUS)
    attention = _attention(config)
    layers = []
    for index, window in enumerate(_windows(config)):
        # In spite of the setting's name, a 1 marks a layer that has rope.
        rope = attention.rope if config.no_rope_layers[index] else None
        layers.append(LayerSpec(replace(attention, rope=rope, window=window), _dense_mlp(config)))
    return assemble(config, layers, LLAMA_KEYS, "rms_norm", config.rms_norm_eps)


def qwen2(config: Any) -> ModelSpec:
    attention = replace(_attention(config), has_qkv_bias=True)
    return _llama_like(config, attention, _windows(config), key_map=WRAPPED_KEYS)


def qwen3(config: Any) -> ModelSpec:
    attention = replace(_attention(config), has_qk_norm=True)
    return _llama_like(config, attention, _windows(config), key_map=WRAPPED_KEYS)


def mixtral(config: Any) -> ModelSpec:
    mlps = [_experts(config, config.intermediate_size, renormalise=True)] * config.num_hidden_layers
    return _llama_like(config, _attention(config), _windows(config), mlps, MIXTRAL_KEYS)


def qwen3_moe(config: Any) -> ModelSpec:
    attention = replace(_attention(config), has_qk_norm=True)
    experts = _experts(config, config.moe_intermediate_size, config.norm_topk_prob)
    mlps = []
    for index in range(config.num_hidden_layers):
        is_listed_dense = index in (config.mlp_only_layers or ())
        is_sparse = not is_listed_dense and (index + 1) % config.decoder_sparse_step == 0
        mlps.append(experts if is_sparse else _dense_mlp(config))
    return _llama_like(config, attention, _windows(config), mlps, QWEN3_MOE_KEYS)


def _llama_like(
    config: Any,
    attention: AttentionSpec,
    windows: Sequence[int | None],
    mlps: Sequence[MlpSpec] | None = None,
    key_map: KeyMap = LLAMA_KEYS,
) -> ModelSpec:
    """Build a decoder whose layers have `attention`, each with its own window and MLP."""
    require(config, "hidden_act", *SILUS)
    mlps = mlps or [_dense_mlp(config)] * config.num_hidden_layers
    layers = [
        LayerSpec(replace(attention, window=windows[index]), mlp) for index, mlp in enumerate(mlps)
    ]
    return assemble(config, layers, key_map, "rms_norm", config.rms_norm_eps)


def _attention(config: Any) -> AttentionSpec:
    return read_attention(config, read_rope(config))


def _windows(config: Any) -> list[int | None]:
    return read_windows(config, declared(config, "layer_types", None))


def _dense_mlp(config: Any) -> MlpSpec:
    return MlpSpec(config.intermediate_size, "swiglu", has_bias=declared(config, "mlp_bias", False))


def _experts(config: Any, intermediate_size: int, renormalise: bool) -> MlpSpec:
    if not config.num_experts:
        return _dense_mlp(config)
    moe = MoESpec(config.num_experts, config.num_experts_per_tok, renormalise)
    return MlpSpec(intermediate_size, "swiglu", moe=moe)
