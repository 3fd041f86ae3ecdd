"""Completes a `ModelSpec` from a family's layers and key map, by deriving its sites and modules."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from lora_serve.checkpoint.key_map import KeyMap
from lora_serve.checkpoint.spec import (
    AttentionSpec,
    LayerSpec,
    MlpSpec,
    ModelSpec,
    Module,
    NormType,
    Role,
    Sharding,
    Site,
    SiteSpec,
)
from lora_serve.errors import ConfigError

_RoleSpecs = Iterator[tuple[Role, SiteSpec]]


def assemble(
    config: Any, layers: Sequence[LayerSpec], key_map: KeyMap, norm_type: NormType, norm_eps: float
) -> ModelSpec:
    """Build the spec. Only settings that all transformers configs share are read from `config`."""
    if not getattr(config, "is_causal", True):
        raise ConfigError("the model's is_causal is off, and only causal attention is supported")
    if not layers:
        raise ConfigError("the model has no layers")
    hidden_size = config.hidden_size
    norm = SiteSpec(hidden_size, hidden_size, has_bias=norm_type == "layer_norm")

    sites = {Site(Role.EMBEDDING): SiteSpec(config.vocab_size, hidden_size)}
    if Role.POSITIONS in key_map.names:
        sites[Site(Role.POSITIONS)] = SiteSpec(config.max_position_embeddings, hidden_size)
    for index, layer in enumerate(layers):
        sites.update(_layer_sites(index, layer, hidden_size, norm))
    sites[Site(Role.FINAL_NORM)] = norm
    sites[Site(Role.HEAD)] = SiteSpec(hidden_size, config.vocab_size, Sharding.COLUMN)

    return ModelSpec(
        family=config.model_type,
        vocab_size=config.vocab_size,
        hidden_size=hidden_size,
        max_position_embeddings=config.max_position_embeddings,
        layers=tuple(layers),
        norm_type=norm_type,
        norm_eps=norm_eps,
        tie_word_embeddings=config.tie_word_embeddings,
        dtype=str(config.dtype or "float32").removeprefix("torch."),
        sites=sites,
        modules=_group_into_modules(sites, key_map),
        key_map=key_map,
    )


def _layer_sites(
    index: int, layer: LayerSpec, hidden_size: int, norm: SiteSpec
) -> Iterator[tuple[Site, SiteSpec]]:
    """Yield one layer's sites, in the order that `ModelSpec.sites` promises."""
    yield Site(Role.ATTENTION_NORM, index), norm
    for role, site_spec in _attention_sites(layer.mixer, hidden_size):
        yield Site(role, index), site_spec

    yield Site(Role.MLP_NORM, index), norm
    moe = layer.mlp.moe
    if moe:
        yield Site(Role.ROUTER, index), SiteSpec(hidden_size, moe.num_experts)
    projections = list(_mlp_sites(layer.mlp, hidden_size))
    for expert in range(moe.num_experts) if moe else [None]:
        for role, site_spec in projections:
            yield Site(role, index, expert), site_spec


def _attention_sites(attention: AttentionSpec, hidden_size: int) -> _RoleSpecs:
    q_size = attention.num_heads * attention.head_dim
    kv_size = attention.num_kv_heads * attention.head_dim
    yield Role.Q, SiteSpec(hidden_size, q_size, Sharding.COLUMN_BY_HEADS, attention.has_qkv_bias)
    kv = SiteSpec(hidden_size, kv_size, Sharding.COLUMN_BY_KV_HEADS, attention.has_qkv_bias)
    yield Role.K, kv
    yield Role.V, kv
    if attention.has_qk_norm:
        head_norm = SiteSpec(attention.head_dim, attention.head_dim)
        yield Role.Q_NORM, head_norm
        yield Role.K_NORM, head_norm
    yield Role.O, SiteSpec(q_size, hidden_size, Sharding.ROW_BY_HEADS, attention.has_output_bias)


def _mlp_sites(mlp: MlpSpec, hidden_size: int) -> _RoleSpecs:
    up = SiteSpec(hidden_size, mlp.intermediate_size, Sharding.COLUMN, mlp.has_bias)
    for role in mlp.input_roles:
        yield role, up
    yield Role.DOWN, SiteSpec(mlp.intermediate_size, hidden_size, Sharding.ROW, mlp.has_bias)


def _group_into_modules(sites: Mapping[Site, SiteSpec], key_map: KeyMap) -> dict[str, Module]:
    """Make one module of the sites that the key map gives the same path."""
    sites_by_path: dict[str, list[Site]] = {}
    for site in sites:
        sites_by_path.setdefault(key_map.path(site), []).append(site)

    modules = {}
    for path, fused in sites_by_path.items():
        first = fused[0]
        is_layer_linear = first.layer is not None and not first.role.is_norm
        modules[path] = Module(
            sites=tuple(fused),
            widths=tuple(sites[site].out_features for site in fused),
            in_features=sites[first].in_features,
            has_bias=sites[first].has_bias,
            is_transposed=is_layer_linear and key_map.has_transposed_linears,
        )
    return modules
