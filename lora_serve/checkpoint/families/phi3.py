"""Phi-3 and Phi-4: Llama with fused modules, and a rope that may be partial or LongRoPE."""

from dataclasses import replace
from typing import Any

from lora_serve.checkpoint.families.assemble import assemble
from lora_serve.checkpoint.families.llama import LLAMA_KEYS
from lora_serve.checkpoint.families.rope import read_rope
from lora_serve.checkpoint.families.settings import SILUS, read_attention, require
from lora_serve.checkpoint.layer_spec import LayerSpec, MlpSpec
from lora_serve.checkpoint.spec import ModelSpec, Role

PHI3_KEYS = LLAMA_KEYS.with_names(
    {
        Role.Q: "self_attn.qkv_proj",
        Role.K: "self_attn.qkv_proj",
        Role.V: "self_attn.qkv_proj",
        Role.GATE: "mlp.gate_up_proj",
        Role.UP: "mlp.gate_up_proj",
    }
)


def phi3(config: Any) -> ModelSpec:
    require(config, "hidden_act", *SILUS)
    attention = read_attention(config, read_rope(config, partial=True))
    layer = LayerSpec(
        mixer=replace(attention, window=config.sliding_window),
        mlp=MlpSpec(config.intermediate_size, "swiglu"),
    )
    layers = [layer] * config.num_hidden_layers
    return assemble(config, layers, PHI3_KEYS, "rms_norm", config.rms_norm_eps)
