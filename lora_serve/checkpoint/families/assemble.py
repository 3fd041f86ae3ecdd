"""Completes a `ModelSpec` from a family's layers and key map, by deriving its sites and modules."""

from collections.abc import Mapping, Sequence
from typing import Any

from lora_serve.checkpoint.families.layer_sites import layer_constants, layer_sites, unused_sites
from lora_serve.checkpoint.key_map import KeyMap
from lora_serve.checkpoint.layer_spec import AttentionSpec, LayerSpec
from lora_serve.checkpoint.spec import ModelSpec, Module, NormType, Role, Sharding, Site, SiteSpec
from lora_serve.errors import ConfigError


def assemble(
    config: Any,
    layers: Sequence[LayerSpec],
    key_map: KeyMap,
    norm_type: NormType,
    norm_eps: float,
    norm_weight_offset: float = 0.0,
) -> ModelSpec:
    """Build the spec. Only settings that all transformers configs share are read from `config`."""
    if not getattr(config, "is_causal", True):
        raise ConfigError("the model's is_causal is off, and only causal attention is supported")
    if not layers:
        raise ConfigError("the model has no layers")
    hidden_size = config.hidden_size
    norm = SiteSpec(
        hidden_size,
        hidden_size,
        has_bias=norm_type == "layer_norm",
        weight_offset=norm_weight_offset,
    )

    sites = _input_sites(config, layers, key_map)
    constants: dict[Site, tuple[int, ...]] = {}
    unused: list[Site] = []
    for index, layer in enumerate(layers):
        sites.update(layer_sites(index, layer, norm))
        constants.update(layer_constants(index, layer, hidden_size))
        unused += unused_sites(index, layer)
    sites[Site(Role.FINAL_NORM)] = norm
    sites[Site(Role.HEAD)] = SiteSpec(hidden_size, config.vocab_size, Sharding.COLUMN)

    return ModelSpec(
        family=config.model_type,
        vocab_size=config.vocab_size,
        hidden_size=hidden_size,
        max_position_embeddings=config.max_position_embeddings,
        length_limit=_length_limit(layers, config.max_position_embeddings),
        layers=tuple(layers),
        norm_type=norm_type,
        norm_eps=norm_eps,
        # The decoder of a vision model may leave this to its wrapper.
        tie_word_embeddings=getattr(config, "tie_word_embeddings", False),
        dtype=str(config.dtype or "float32").removeprefix("torch."),
        sites=sites,
        modules=_group_into_modules(sites, layers, key_map),
        constants=constants,
        unused_modules=frozenset(map(key_map.path, unused)),
        key_map=key_map,
    )


def _input_sites(config: Any, layers: Sequence[LayerSpec], key_map: KeyMap) -> dict[Site, SiteSpec]:
    """Return the sites that come before the first layer."""
    hidden_size = config.hidden_size
    sites = {Site(Role.EMBEDDING): SiteSpec(config.vocab_size, hidden_size)}
    if Role.POSITIONS in key_map.names:
        sites[Site(Role.POSITIONS)] = SiteSpec(config.max_position_embeddings, hidden_size)
    if size := layers[0].per_layer_input_size:
        sites[Site(Role.PER_LAYER_EMBEDDING)] = SiteSpec(config.vocab_size, len(layers) * size)
        sites[Site(Role.PER_LAYER_INPUT)] = SiteSpec(hidden_size, len(layers) * size)
        sites[Site(Role.PER_LAYER_INPUT_NORM)] = SiteSpec(size, size)
    return sites


def _length_limit(layers: Sequence[LayerSpec], own_length: int) -> int:
    """Return the longest context. It is above the config's if every layer's rope is stretched."""
    lengths = []
    for layer in layers:
        rope = layer.mixer.rope if isinstance(layer.mixer, AttentionSpec) else None
        if rope and rope.kind == "linear":
            lengths.append(own_length * rope.factor)
        elif rope and rope.kind == "yarn":
            lengths.append(rope.original_length * rope.factor)
        elif rope:
            lengths.append(own_length)
    return max(own_length, int(min(lengths, default=0)))


def _group_into_modules(
    sites: Mapping[Site, SiteSpec], layers: Sequence[LayerSpec], key_map: KeyMap
) -> dict[str, Module]:
    """Make one module of the sites that the key map gives the same path."""
    sites_by_path: dict[str, list[Site]] = {}
    for site in sites:
        sites_by_path.setdefault(key_map.path(site), []).append(site)

    modules = {}
    for path, fused in sites_by_path.items():
        first = fused[0]
        roles = [site.role for site in fused]
        is_layer_linear = first.layer is not None and not first.role.is_norm
        num_interleaved_heads = 1
        if first.layer is not None and Role.ATTENTION_GATE in roles:
            num_interleaved_heads = layers[first.layer].mixer.num_heads
        modules[path] = Module(
            sites=tuple(fused),
            widths=tuple(sites[site].out_features for site in fused),
            in_features=sites[first].in_features,
            has_bias=sites[first].has_bias,
            is_transposed=is_layer_linear and key_map.has_transposed_linears,
            num_interleaved_heads=num_interleaved_heads,
            is_repeated=roles == [Role.K, Role.V],
        )
    return modules
