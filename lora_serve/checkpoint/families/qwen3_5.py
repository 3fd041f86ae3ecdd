"""Qwen3.5 and its kin: gated delta nets, with a layer of gated attention after every few."""

from dataclasses import replace
from typing import Any

from lora_serve.checkpoint.families.assemble import assemble
from lora_serve.checkpoint.families.llama import WRAPPED_KEYS
from lora_serve.checkpoint.families.rope import read_rope
from lora_serve.checkpoint.families.settings import (
    SILUS,
    read_attention,
    require,
    require_layer_types,
)
from lora_serve.checkpoint.key_map import ExpertKeys, KeyMap
from lora_serve.checkpoint.layer_spec import (
    AttentionSpec,
    DeltaNetSpec,
    LayerSpec,
    MlpSpec,
    MoESpec,
    SharedExpertSpec,
)
from lora_serve.checkpoint.spec import ModelSpec, Role
from lora_serve.errors import ConfigError

QWEN3_5_KEYS = WRAPPED_KEYS.with_names(
    {
        Role.ATTENTION_GATE: "self_attn.q_proj",
        Role.DELTA_Q: "linear_attn.in_proj_qkv",
        Role.DELTA_K: "linear_attn.in_proj_qkv",
        Role.DELTA_V: "linear_attn.in_proj_qkv",
        Role.DELTA_Z: "linear_attn.in_proj_z",
        Role.DELTA_B: "linear_attn.in_proj_b",
        Role.DELTA_A: "linear_attn.in_proj_a",
        Role.DELTA_NORM: "linear_attn.norm",
        Role.DELTA_O: "linear_attn.out_proj",
        Role.DELTA_CONV: "linear_attn.conv1d.weight",
        Role.DELTA_A_LOG: "linear_attn.A_log",
        Role.DELTA_DT_BIAS: "linear_attn.dt_bias",
    }
)
QWEN3_5_MOE_KEYS = replace(QWEN3_5_KEYS, experts=ExpertKeys("mlp")).with_names(
    {
        Role.GATE: "mlp.shared_expert.gate_proj",
        Role.UP: "mlp.shared_expert.up_proj",
        Role.DOWN: "mlp.shared_expert.down_proj",
        Role.SHARED_EXPERT_GATE: "mlp.shared_expert_gate",
    }
)


def qwen3_5(config: Any) -> ModelSpec:
    return _hybrid(config, MlpSpec(config.intermediate_size, "swiglu"), QWEN3_5_KEYS)


def qwen3_5_moe(config: Any) -> ModelSpec:
    moe = MoESpec(
        num_experts=config.num_experts,
        top_k=config.num_experts_per_tok,
        renormalise=True,
        shared_expert=SharedExpertSpec(config.shared_expert_intermediate_size, "gated"),
    )
    mlp = MlpSpec(config.moe_intermediate_size, "swiglu", moe=moe)
    return _hybrid(config, mlp, QWEN3_5_MOE_KEYS)


def _hybrid(config: Any, mlp: MlpSpec, key_map: KeyMap) -> ModelSpec:
    require(config, "hidden_act", *SILUS)
    attention = read_attention(config, read_rope(config, partial=True))
    mixers: dict[str, AttentionSpec | DeltaNetSpec] = {
        "full_attention": replace(attention, has_qk_norm=True, has_output_gate=True),
        "linear_attention": DeltaNetSpec(
            num_heads=config.linear_num_value_heads,
            num_kv_heads=config.linear_num_key_heads,
            key_dim=config.linear_key_head_dim,
            value_dim=config.linear_value_head_dim,
            conv_width=config.linear_conv_kernel_dim,
        ),
    }
    require_layer_types(config.layer_types, mixers)
    if "full_attention" not in config.layer_types:
        raise ConfigError("the model's layer_types has no full_attention, which is not supported")
    layers = [LayerSpec(mixers[layer_type], mlp) for layer_type in config.layer_types]
    return assemble(config, layers, key_map, "rms_norm", config.rms_norm_eps, norm_weight_offset=1)
