"""GPT-2: learned positions, LayerNorm, biases everywhere, and one fused module for q, k and v."""

from typing import Any

from lora_serve.checkpoint.families.assemble import assemble
from lora_serve.checkpoint.families.settings import TANH_GELUS, require
from lora_serve.checkpoint.key_map import KeyMap
from lora_serve.checkpoint.layer_spec import AttentionSpec, LayerSpec, MlpSpec
from lora_serve.checkpoint.spec import ModelSpec, Role

GPT2_KEYS = KeyMap(
    trunk="transformer",
    layers="h",
    names={
        Role.EMBEDDING: "wte",
        Role.POSITIONS: "wpe",
        Role.ATTENTION_NORM: "ln_1",
        Role.Q: "attn.c_attn",
        Role.K: "attn.c_attn",
        Role.V: "attn.c_attn",
        Role.O: "attn.c_proj",
        Role.MLP_NORM: "ln_2",
        Role.UP: "mlp.c_fc",
        Role.DOWN: "mlp.c_proj",
        Role.FINAL_NORM: "ln_f",
    },
    has_transposed_linears=True,
)


def gpt2(config: Any) -> ModelSpec:
    require(config, "activation_function", *TANH_GELUS)
    require(config, "scale_attn_weights", True)
    require(config, "scale_attn_by_inverse_layer_idx", False)
    require(config, "add_cross_attention", False)
    head_dim = config.n_embd // config.n_head
    attention = AttentionSpec(
        num_heads=config.n_head,
        num_kv_heads=config.n_head,
        head_dim=head_dim,
        scale=head_dim**-0.5,
        rope=None,
        has_qkv_bias=True,
        has_output_bias=True,
    )
    mlp = MlpSpec(config.n_inner or 4 * config.n_embd, "gelu_tanh", has_bias=True)
    layers = [LayerSpec(attention, mlp)] * config.n_layer
    return assemble(config, layers, GPT2_KEYS, "layer_norm", config.layer_norm_epsilon)
