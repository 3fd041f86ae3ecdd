"""Which part of each weight a shard holds. Adapters are cut by the same map."""

from collections.abc import Iterable
from typing import NamedTuple

from lora_serve.checkpoint.layer_spec import AttentionSpec, DeltaNetSpec
from lora_serve.checkpoint.spec import ModelSpec, Role, Sharding, Site
from lora_serve.errors import ConfigError

MLP_ALIGNMENT = 32
"""An MLP is cut at multiples of this, so that a quantised one keeps groups at least so large."""


class ShardSlice(NamedTuple):
    """One shard's part of one site's weight."""

    outputs: slice
    inputs: slice
    adds_bias: bool
    """A row-parallel layer's shards are summed, so only one of them adds the bias."""

    @property
    def out_features(self) -> int:
        return self.outputs.stop - self.outputs.start


class ShardHeads(NamedTuple):
    """The heads of one layer that a shard computes. A delta net's are its value and key heads."""

    query: range
    kv: range


def even_part(total: int, num_parts: int, part: int) -> range:
    """Cut `range(total)` as evenly as it goes, and return one part."""
    return range(total * part // num_parts, total * (part + 1) // num_parts)


class ShardMap:
    """Says what one rank of a tensor-parallel group holds."""

    def __init__(self, spec: ModelSpec, tp_rank: int, tp_size: int) -> None:
        if tp_size > spec.max_tp_size:
            raise ConfigError(
                f"tensor_parallel_size is {tp_size}, but the model has {spec.max_tp_size} heads"
            )
        self.spec = spec
        self.tp_rank = tp_rank
        self.tp_size = tp_size
        self.heads = [self._own_heads(layer.mixer) for layer in spec.layers]
        self.site_indices = {site: index for index, site in enumerate(spec.sites)}
        """Each site's place in an adapter's descriptor."""
        self.slices = {site: self._own_slice(site) for site in spec.sites}

    def mask_of(self, sites: Iterable[Site]) -> int:
        """Return a bit for each site's index. A layer's experts all have the first one's bits."""
        mask = 0
        for site in sites:
            representative = site._replace(expert=0) if site.expert else site
            mask |= 1 << self.site_indices[representative]
        return mask

    def num_repeats(self, site: Site) -> int:
        """Count how often a site's weight applies along a row: a head's norm does once a head."""
        if site.role is Role.PER_LAYER_INPUT_NORM:
            return self.spec.num_layers
        if site.layer is None or site.role not in (Role.Q_NORM, Role.K_NORM, Role.DELTA_NORM):
            return 1
        heads = self.heads[site.layer]
        return len(heads.kv if site.role is Role.K_NORM else heads.query)

    def output_width(self, site: Site) -> int:
        """Count the columns that a site writes on this shard."""
        return self.slices[site].out_features * self.num_repeats(site)

    def _own_heads(self, mixer: AttentionSpec | DeltaNetSpec) -> ShardHeads:
        """Deal out the KV heads, each with its query heads. They need not divide evenly."""
        num_kv_heads = mixer.num_kv_heads
        group_size = mixer.num_heads // num_kv_heads
        if self.tp_size <= num_kv_heads:
            kv = even_part(num_kv_heads, self.tp_size, self.tp_rank)
            return ShardHeads(range(kv.start * group_size, kv.stop * group_size), kv)

        # Several ranks hold a copy of each KV head, and split its query heads.
        holders = [even_part(self.tp_size, num_kv_heads, head) for head in range(num_kv_heads)]
        kv_head = next(head for head, ranks in enumerate(holders) if self.tp_rank in ranks)
        ranks = holders[kv_head]
        in_group = even_part(group_size, len(ranks), ranks.index(self.tp_rank))
        first = kv_head * group_size
        query = range(first + in_group.start, first + in_group.stop)
        return ShardHeads(query, range(kv_head, kv_head + 1))

    def _own_slice(self, site: Site) -> ShardSlice:
        site_spec = self.spec.sites[site]
        all_outputs = slice(0, site_spec.out_features)
        all_inputs = slice(0, site_spec.in_features)
        if site_spec.sharding == Sharding.REPLICATED:
            return ShardSlice(all_outputs, all_inputs, adds_bias=True)
        if site_spec.sharding.is_row_parallel:
            inputs = self._own_features(site, site_spec.in_features)
            return ShardSlice(all_outputs, inputs, adds_bias=self.tp_rank == 0)
        outputs = self._own_features(site, site_spec.out_features)
        return ShardSlice(outputs, all_inputs, adds_bias=True)

    def _own_features(self, site: Site, num_features: int) -> slice:
        """Return the shard's range of the axis along which a site is cut."""
        sharding = self.spec.sites[site].sharding
        if sharding in (Sharding.COLUMN, Sharding.ROW):
            unit = 1 if site.role is Role.HEAD else self._mlp_unit(num_features)
            units = even_part(num_features // unit, self.tp_size, self.tp_rank)
            return slice(units.start * unit, units.stop * unit)
        assert site.layer is not None
        mixer = self.spec.layers[site.layer].mixer
        heads = self.heads[site.layer]
        if sharding == Sharding.COLUMN_BY_KV_HEADS:
            own, head_width = heads.kv, num_features // mixer.num_kv_heads
        else:
            own, head_width = heads.query, num_features // mixer.num_heads
        return slice(own.start * head_width, own.stop * head_width)

    def _mlp_unit(self, num_features: int) -> int:
        """Return how many of an MLP's features are dealt out together."""
        num_units, left_over = divmod(num_features, MLP_ALIGNMENT)
        return 1 if left_over or num_units < self.tp_size else MLP_ALIGNMENT
