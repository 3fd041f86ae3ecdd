"""Which part of each weight a shard holds. Adapters are cut by the same map."""

from typing import NamedTuple

from lora_serve.checkpoint.spec import ModelSpec, Sharding, Site
from lora_serve.errors import ConfigError


class ShardSlice(NamedTuple):
    outputs: slice
    inputs: slice
    adds_bias: bool
    """A row-parallel layer's shards are summed, so only one of them adds the bias."""


def share(total: int, parts: int, part: int) -> range:
    return range(total * part // parts, total * (part + 1) // parts)


class ShardMap:
    """Heads need not divide evenly. When shards outnumber KV heads, several hold a copy of the same one."""

    def __init__(self, spec: ModelSpec, rank: int, size: int) -> None:
        group = spec.num_heads // spec.num_kv_heads
        if size > spec.num_heads:
            raise ConfigError(
                f"tensor_parallel_size is {size}, but the model has only {spec.num_heads} heads"
            )
        self.spec, self.tp_rank, self.tp_size = spec, rank, size
        if size <= spec.num_kv_heads:
            self.kv_heads = share(spec.num_kv_heads, size, rank)
            self.heads = range(self.kv_heads.start * group, self.kv_heads.stop * group)
        else:
            teams = [share(size, spec.num_kv_heads, head) for head in range(spec.num_kv_heads)]
            head, team = next((head, team) for head, team in enumerate(teams) if rank in team)
            members = share(group, len(team), team.index(rank))
            self.kv_heads = range(head, head + 1)
            self.heads = range(head * group + members.start, head * group + members.stop)
        self.site_indices = {site: number for number, site in enumerate(spec.sites)}
        """Each site's place in a descriptor. Fused projections and a layer's experts are consecutive."""
        self.slices = {site: self._cut(site) for site in spec.sites}

    @property
    def max_num_kv_heads(self) -> int:
        """On any shard. All size their pages for it, so that page numbers mean the same everywhere."""
        return -(-self.spec.num_kv_heads // self.tp_size)

    def _cut(self, site: Site) -> ShardSlice:
        module, head_dim = self.spec.sites[site], self.spec.head_dim
        outputs, inputs = (
            slice(0, module.out_features),
            slice(0, module.in_features),
        )
        match module.sharding:
            case Sharding.COLUMN_BY_HEADS | Sharding.ROW_BY_HEADS:
                own = slice(self.heads.start * head_dim, self.heads.stop * head_dim)
            case Sharding.COLUMN_BY_KV_HEADS:
                own = slice(self.kv_heads.start * head_dim, self.kv_heads.stop * head_dim)
            case Sharding.COLUMN | Sharding.ROW:
                width = (
                    module.in_features if module.sharding.is_row_parallel else module.out_features
                )
                part = share(width, self.tp_size, self.tp_rank)
                own = slice(part.start, part.stop)
            case _:
                return ShardSlice(outputs, inputs, adds_bias=True)
        return (
            ShardSlice(outputs, own, self.tp_rank == 0)
            if module.sharding.is_row_parallel
            else ShardSlice(own, inputs, True)
        )
