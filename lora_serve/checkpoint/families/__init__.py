"""Each supported architecture, as a translation from its transformers config to a `ModelSpec`."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from lora_serve.checkpoint.spec import ModelSpec, Module, MoESpec, Role, RopeSpec, Site
from lora_serve.errors import ConfigError

Modules = Iterator[tuple[str, Module]]


@dataclass(frozen=True)
class LlamaLike:
    """How a family differs from Llama."""

    qkv_bias: bool = False
    qk_norm: bool = False
    windowed: bool = False
    expert_block: str | None = None
    mlp_names: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj")

    def __call__(self, config: Any, end_tokens: frozenset[int]) -> ModelSpec:
        _require(config, "hidden_act", "silu", "swish")
        head_dim = (
            getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        )
        experts = _experts(config) if self.expert_block else None
        return ModelSpec(
            **_common(config, end_tokens),
            num_kv_heads=config.num_key_value_heads,
            head_dim=head_dim,
            norm_eps=config.rms_norm_eps,
            centred_norm=False,
            activation="swiglu",
            rope=_rotary(config.rope_parameters),
            windows=_windows(config) if self.windowed else (None,) * config.num_hidden_layers,
            moe=experts,
            modules=dict(self._modules(config, head_dim, experts)),
        )

    def _modules(self, config: Any, head_dim: int, experts: MoESpec | None) -> Modules:
        hidden = config.hidden_size
        yield "model.embed_tokens", Module((Site(Role.EMBEDDING),), config.vocab_size, hidden)
        for layer in range(config.num_hidden_layers):
            for name, module in self._layer(config, layer, head_dim, experts):
                yield f"model.layers.{layer}.{name}", module
        yield "model.norm", Module((Site(Role.FINAL_NORM),), hidden, hidden)
        yield "lm_head", Module((Site(Role.HEAD),), hidden, config.vocab_size)

    def _layer(self, config: Any, layer: int, head_dim: int, experts: MoESpec | None) -> Modules:
        hidden = config.hidden_size
        queries, keys = config.num_attention_heads * head_dim, config.num_key_value_heads * head_dim
        bias = _option(config, "attention_bias", False)

        def module(role: Role, inputs: int, outputs: int, bias: bool = False) -> Module:
            return Module((Site(role, layer),), inputs, outputs, bias)

        def mlp(path: str, width: int, expert: int | None = None) -> Modules:
            shapes = (
                (Role.GATE, hidden, width),
                (Role.UP, hidden, width),
                (Role.DOWN, width, hidden),
            )
            for name, (role, inputs, outputs) in zip(self.mlp_names, shapes, strict=True):
                sites = (Site(role, layer, expert),)
                yield (
                    f"{path}.{name}",
                    Module(sites, inputs, outputs, _option(config, "mlp_bias", False)),
                )

        yield "input_layernorm", module(Role.ATTENTION_NORM, hidden, hidden)
        for role, outputs in (Role.Q, queries), (Role.K, keys), (Role.V, keys):
            yield f"self_attn.{role}_proj", module(role, hidden, outputs, bias or self.qkv_bias)
        if self.qk_norm:
            yield "self_attn.q_norm", module(Role.Q_NORM, head_dim, head_dim)
            yield "self_attn.k_norm", module(Role.K_NORM, head_dim, head_dim)
        yield "self_attn.o_proj", module(Role.O, queries, hidden, bias)
        yield "post_attention_layernorm", module(Role.MLP_NORM, hidden, hidden)
        if experts and _is_sparse(config, layer):
            yield f"{self.expert_block}.gate", module(Role.ROUTER, hidden, experts.num_experts)
            for expert in range(experts.num_experts):
                yield from mlp(
                    f"{self.expert_block}.experts.{expert}", experts.intermediate_size, expert
                )
        else:
            yield from mlp("mlp", config.intermediate_size)


def _gpt2(config: Any, end_tokens: frozenset[int]) -> ModelSpec:
    _require(config, "activation_function", "gelu_new", "gelu_pytorch_tanh", "gelu_fast")
    _require(config, "scale_attn_weights", True)
    _require(config, "scale_attn_by_inverse_layer_idx", False)
    _require(config, "add_cross_attention", False)
    return ModelSpec(
        **_common(config, end_tokens),
        num_kv_heads=config.n_head,
        head_dim=config.n_embd // config.n_head,
        norm_eps=config.layer_norm_epsilon,
        centred_norm=True,
        activation="gelu_tanh",
        rope=None,
        windows=(None,) * config.n_layer,
        moe=None,
        modules=dict(_gpt2_modules(config)),
    )


def _gpt2_modules(config: Any) -> Modules:
    hidden, width = config.n_embd, config.n_inner or 4 * config.n_embd
    yield "transformer.wte", Module((Site(Role.EMBEDDING),), config.vocab_size, hidden)
    yield "transformer.wpe", Module((Site(Role.POSITIONS),), config.n_positions, hidden)
    for layer in range(config.n_layer):
        for name, roles, inputs, outputs in (
            ("ln_1", [Role.ATTENTION_NORM], hidden, hidden),
            ("attn.c_attn", [Role.Q, Role.K, Role.V], hidden, 3 * hidden),
            ("attn.c_proj", [Role.O], hidden, hidden),
            ("ln_2", [Role.MLP_NORM], hidden, hidden),
            ("mlp.c_fc", [Role.UP], hidden, width),
            ("mlp.c_proj", [Role.DOWN], width, hidden),
        ):
            sites = tuple(Site(role, layer) for role in roles)
            module = Module(sites, inputs, outputs, has_bias=True, transposed=not roles[0].is_norm)
            yield f"transformer.h.{layer}.{name}", module
    yield "transformer.ln_f", Module((Site(Role.FINAL_NORM),), hidden, hidden, has_bias=True)
    yield "lm_head", Module((Site(Role.HEAD),), hidden, config.vocab_size)


FAMILIES: dict[str, Callable[[Any, frozenset[int]], ModelSpec]] = {
    "llama": LlamaLike(),
    "mistral": LlamaLike(windowed=True),
    "mixtral": LlamaLike(
        windowed=True, expert_block="block_sparse_moe", mlp_names=("w1", "w3", "w2")
    ),
    "qwen2": LlamaLike(windowed=True, qkv_bias=True),
    "qwen3": LlamaLike(windowed=True, qk_norm=True),
    "qwen3_moe": LlamaLike(windowed=True, qk_norm=True, expert_block="mlp"),
    "gpt2": _gpt2,
}


def _common(config: Any, end_tokens: frozenset[int]) -> dict[str, Any]:
    if not getattr(config, "is_causal", True):
        raise ConfigError("the model's is_causal is off, and only causal attention is supported")
    return {
        "family": config.model_type,
        "vocab_size": config.vocab_size,
        "hidden_size": config.hidden_size,
        "num_layers": config.num_hidden_layers,
        "num_heads": config.num_attention_heads,
        "max_position_embeddings": config.max_position_embeddings,
        "tie_word_embeddings": config.tie_word_embeddings,
        "dtype": str(config.dtype or "float32").removeprefix("torch."),
        "eos_token_ids": end_tokens,
        "configured_eos_token_ids": end_tokens,
    }


def _option(config: Any, setting: str, default: Any) -> Any:
    """A setting that only some families have. The others' configs keep a stray key, and never act on it."""
    return getattr(config, setting) if hasattr(type(config), setting) else default


def _require(config: Any, setting: str, *supported: object) -> None:
    if (value := getattr(config, setting)) not in supported:
        choices = " or ".join(map(repr, supported))
        raise ConfigError(f"the model's {setting}={value!r} is not supported, only {choices}")


def _rotary(rope: dict[str, Any]) -> RopeSpec:
    kind, theta = rope.get("rope_type", "default"), rope["rope_theta"]
    if rope.get("partial_rotary_factor", 1.0) != 1.0:
        raise ConfigError("the model's partial_rotary_factor is not supported")
    match kind:
        case "default":
            return RopeSpec(theta)
        case "linear":
            return RopeSpec(theta, kind, rope["factor"])
        case "llama3":
            bands = rope["low_freq_factor"], rope["high_freq_factor"]
            return RopeSpec(
                theta, kind, rope["factor"], *bands, rope["original_max_position_embeddings"]
            )
    raise ConfigError(f"rope type {kind!r} is not supported; default, linear and llama3 are")


def _windows(config: Any) -> tuple[int | None, ...]:
    # transformers runs a Mistral that has `layer_types` as a Ministral, which heeds them.
    is_mistral = config.model_type == "mistral"
    kinds = (
        getattr(config, "layer_types", None) if is_mistral else _option(config, "layer_types", None)
    )
    kinds = kinds or ["sliding_attention"] * config.num_hidden_layers
    if others := set(kinds) - {"sliding_attention", "full_attention"}:
        raise ConfigError(f"the model's layer_types holds {min(others)!r}, which is not supported")
    return tuple(config.sliding_window if kind == "sliding_attention" else None for kind in kinds)


def _experts(config: Any) -> MoESpec | None:
    if not config.num_experts:
        return None
    return MoESpec(
        num_experts=config.num_experts,
        top_k=config.num_experts_per_tok,
        intermediate_size=_option(config, "moe_intermediate_size", config.intermediate_size),
        renormalise=_option(config, "norm_topk_prob", True),
    )


def _is_sparse(config: Any, layer: int) -> bool:
    dense = _option(config, "mlp_only_layers", None) or ()
    return layer not in dense and (layer + 1) % _option(config, "decoder_sparse_step", 1) == 0
