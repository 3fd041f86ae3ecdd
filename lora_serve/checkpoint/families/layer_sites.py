"""The weights that a `LayerSpec` implies, with their shapes and their sharding."""

from collections.abc import Iterator
from dataclasses import replace

from lora_serve.checkpoint.layer_spec import AttentionSpec, DeltaNetSpec, LayerSpec, MlpSpec
from lora_serve.checkpoint.spec import Role, Sharding, Site, SiteSpec, mlp_input_roles

_RoleSpecs = Iterator[tuple[Role, SiteSpec]]


def layer_sites(index: int, layer: LayerSpec, norm: SiteSpec) -> Iterator[tuple[Site, SiteSpec]]:
    """Yield one layer's sites, in the order that `ModelSpec.sites` promises.

    `norm` describes the model's norms of the hidden state.
    """
    for role, site_spec in _sites_before_experts(layer, norm):
        yield Site(role, index), site_spec
    if layer.mlp.moe:
        projections = list(_mlp_sites(layer.mlp, norm.in_features))
        for expert in range(layer.mlp.moe.num_experts):
            for role, site_spec in projections:
                yield Site(role, index, expert), site_spec
    for role, site_spec in _sites_after_experts(layer, norm):
        yield Site(role, index), site_spec


def layer_constants(index: int, layer: LayerSpec, hidden_size: int) -> dict[Site, tuple[int, ...]]:
    """Return the shapes of one layer's part of `ModelSpec.constants`."""
    shapes: dict[Role, tuple[int, ...]] = {}
    if isinstance(net := layer.mixer, DeltaNetSpec):
        num_channels = 2 * net.num_kv_heads * net.key_dim + net.num_heads * net.value_dim
        shapes[Role.DELTA_CONV] = (num_channels, 1, net.conv_width)
        shapes[Role.DELTA_A_LOG] = (net.num_heads,)
        shapes[Role.DELTA_DT_BIAS] = (net.num_heads,)
    if layer.mlp.moe and layer.mlp.moe.has_branch_norms:
        shapes[Role.ROUTER_SCALE] = (hidden_size,)
        shapes[Role.EXPERT_SCALES] = (layer.mlp.moe.num_experts,)
    if layer.has_output_scale:
        shapes[Role.LAYER_SCALE] = (1,)
    return {Site(role, index): shape for role, shape in shapes.items()}


def unused_sites(index: int, layer: LayerSpec) -> list[Site]:
    """List what older files hold for a layer that reads another's keys and values."""
    if isinstance(layer.mixer, AttentionSpec) and layer.mixer.kv_source_layer is not None:
        return [Site(role, index) for role in (Role.K, Role.V, Role.K_NORM)]
    return []


def _sites_before_experts(layer: LayerSpec, norm: SiteSpec) -> _RoleSpecs:
    hidden_size = norm.in_features
    yield Role.ATTENTION_NORM, norm
    if isinstance(layer.mixer, AttentionSpec):
        yield from _attention_sites(layer.mixer, norm)
    else:
        yield from _delta_net_sites(layer.mixer, hidden_size)
    if layer.has_output_norms:
        yield Role.ATTENTION_OUTPUT_NORM, norm

    yield Role.MLP_NORM, norm
    moe = layer.mlp.moe
    if not moe:
        yield from _mlp_sites(layer.mlp, hidden_size)
        return
    if moe.shared_expert:
        shared = replace(layer.mlp, intermediate_size=moe.shared_expert.intermediate_size)
        yield from _mlp_sites(shared, hidden_size)
        if moe.has_branch_norms:
            yield Role.SHARED_EXPERT_OUTPUT_NORM, norm
            yield Role.EXPERTS_NORM, norm
        else:
            yield Role.SHARED_EXPERT_GATE, SiteSpec(hidden_size, 1)
    yield Role.ROUTER, SiteSpec(hidden_size, moe.num_experts)


def _sites_after_experts(layer: LayerSpec, norm: SiteSpec) -> _RoleSpecs:
    if layer.mlp.moe and layer.mlp.moe.has_branch_norms:
        yield Role.EXPERTS_OUTPUT_NORM, norm
    if layer.has_output_norms:
        yield Role.MLP_OUTPUT_NORM, norm
    if size := layer.per_layer_input_size:
        yield Role.PER_LAYER_GATE, SiteSpec(norm.in_features, size)
        yield Role.PER_LAYER_OUTPUT, SiteSpec(size, norm.in_features)
        yield Role.PER_LAYER_OUTPUT_NORM, norm


def _attention_sites(attention: AttentionSpec, norm: SiteSpec) -> _RoleSpecs:
    hidden_size = norm.in_features
    head_dim = attention.head_dim
    q_size = attention.num_heads * head_dim
    kv_size = attention.num_kv_heads * head_dim
    has_own_kv = attention.kv_source_layer is None

    q = SiteSpec(hidden_size, q_size, Sharding.COLUMN_BY_HEADS, attention.has_qkv_bias)
    yield Role.Q, q
    if has_own_kv:
        kv = SiteSpec(hidden_size, kv_size, Sharding.COLUMN_BY_KV_HEADS, attention.has_qkv_bias)
        yield Role.K, kv
        yield Role.V, kv
    if attention.has_qk_norm:
        head_norm = replace(norm, in_features=head_dim, out_features=head_dim)
        yield Role.Q_NORM, head_norm
        if has_own_kv:
            yield Role.K_NORM, head_norm
    if attention.has_output_gate:
        yield Role.ATTENTION_GATE, q
    yield Role.O, SiteSpec(q_size, hidden_size, Sharding.ROW_BY_HEADS, attention.has_output_bias)


def _delta_net_sites(net: DeltaNetSpec, hidden_size: int) -> _RoleSpecs:
    value_size = net.num_heads * net.value_dim
    keys = SiteSpec(hidden_size, net.num_kv_heads * net.key_dim, Sharding.COLUMN_BY_KV_HEADS)
    values = SiteSpec(hidden_size, value_size, Sharding.COLUMN_BY_HEADS)
    one_for_each_head = SiteSpec(hidden_size, net.num_heads, Sharding.COLUMN_BY_HEADS)
    yield Role.DELTA_Q, keys
    yield Role.DELTA_K, keys
    yield Role.DELTA_V, values
    yield Role.DELTA_Z, values
    yield Role.DELTA_B, one_for_each_head
    yield Role.DELTA_A, one_for_each_head
    # Unlike the model's other norms, this one has a plain weight.
    yield Role.DELTA_NORM, SiteSpec(net.value_dim, net.value_dim)
    yield Role.DELTA_O, SiteSpec(value_size, hidden_size, Sharding.ROW_BY_HEADS)


def _mlp_sites(mlp: MlpSpec, hidden_size: int) -> _RoleSpecs:
    up = SiteSpec(hidden_size, mlp.intermediate_size, Sharding.COLUMN, mlp.has_bias)
    for role in mlp_input_roles(mlp):
        yield role, up
    yield Role.DOWN, SiteSpec(mlp.intermediate_size, hidden_size, Sharding.ROW, mlp.has_bias)
