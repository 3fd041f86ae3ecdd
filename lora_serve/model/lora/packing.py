"""One shard's slice of an adapter, as a pool image and a map of what lies in it."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from lora_kernels.packed_adapter import AdapterPacker, PackedAdapter
from lora_kernels.pool import PagedMatrix, PoolLayout
from lora_serve.adapters.canonical import Adapter, MedusaHead, Update
from lora_serve.checkpoint.spec import ModelSpec, Role, Site
from lora_serve.engine.capacity import PoolFormat
from lora_serve.errors import AdapterError
from lora_serve.model.sharding import ShardMap


class PagedRows(NamedTuple):
    ids: Tensor
    """Ascending, on the host."""
    values: PagedMatrix


class PagedFactors(NamedTuple):
    a: PagedMatrix
    b: PagedMatrix
    scale: float


class PagedMedusaHead(NamedTuple):
    blocks: tuple[PagedMatrix, ...]
    """Each weight, followed by BIAS_COLUMNS: its bias, then zeros."""
    output: PagedMatrix | None


@dataclass
class AdapterLayout:
    """What the host must know of an image. The kernels find the rest through its descriptor."""

    vocab_size: int
    max_rank: int = 0
    low_rank_sites: int = 0
    """A bit for each site number. All of a layer's experts share the first one's bits."""
    affine_sites: int = 0
    replaced_rows: dict[Role, PagedRows] = field(default_factory=dict)
    lookup_factors: dict[Role, PagedFactors] = field(default_factory=dict)
    added_head_rows: PagedMatrix | None = None
    """For tokens beyond the base's vocabulary. Every shard has them all."""
    medusa_heads: list[PagedMedusaHead] = field(default_factory=list)


class Packed(NamedTuple):
    image: PackedAdapter
    contents: AdapterLayout


def pack(adapter: Adapter, shard: ShardMap, layout: PoolLayout) -> Packed:
    """Slice an adapter for one shard, and copy it into an image."""
    with _refusing_overflow():
        packer = _lay_out(adapter, shard, layout)
        return Packed(packer.builder.build(), packer.contents)


def num_pages_needed(adapter: Adapter, spec: ModelSpec, tp_size: int, layout: PoolLayout) -> int:
    """Count the pages that an adapter takes in a replica's pools, without copying any of its weights."""
    shards = (ShardMap(spec, rank, tp_size) for rank in range(tp_size))
    with _refusing_overflow():
        return max(_lay_out(adapter, shard, layout).builder.num_pages for shard in shards)


def layout_of(pool_format: PoolFormat) -> PoolLayout:
    """Rebuild the layout that a shard described with `format_of`."""
    weight_dtype = getattr(torch, pool_format.adapter_dtype)
    kv_dtype = getattr(torch, pool_format.kv_dtype)
    return PoolLayout(pool_format.num_sites, pool_format.page_bytes, weight_dtype, kv_dtype)


def format_of(layout: PoolLayout) -> PoolFormat:
    """Describe a layout for processes that do not import torch."""
    weight_dtype = str(layout.adapter_dtype).removeprefix("torch.")
    kv_dtype = str(layout.kv_dtype).removeprefix("torch.")
    return PoolFormat(layout.num_sites, layout.page_bytes, weight_dtype, kv_dtype)


@contextmanager
def _refusing_overflow() -> Iterator[None]:
    try:
        yield
    except OverflowError as error:
        raise AdapterError(f"the adapter cannot be served: {error}") from error


def _lay_out(adapter: Adapter, shard: ShardMap, layout: PoolLayout) -> "_Packer":
    """Give every tensor its place. An adapter of many pages takes a second pass, with a longer page list."""
    packer = _Packer(adapter, shard, AdapterPacker(layout))
    num_pages = packer.builder.num_pages
    if num_pages > packer.builder.num_listed_pages:
        packer = _Packer(adapter, shard, AdapterPacker(layout, num_pages))
    return packer


class _Packer:
    def __init__(self, adapter: Adapter, shard: ShardMap, builder: AdapterPacker) -> None:
        self.builder = builder
        self.contents = AdapterLayout(adapter.vocab_size)
        self._shard = shard
        # In the order that a step reads them.
        for site in sorted(adapter.updates, key=shard.site_indices.__getitem__):
            self._add_update(site, adapter.updates[site])
        for head in adapter.medusa_heads:
            self._add_medusa_head(head)

    def _add_update(self, site: Site, update: Update) -> None:
        builder, contents, shard = self.builder, self.contents, self._shard
        cut, bit = (
            shard.slices[site],
            1 << shard.site_indices[site._replace(expert=0) if site.expert else site],
        )
        if (factors := update.factors) and site.role.is_lookup:
            matrices = builder.add_matrix(factors.a), builder.add_matrix(factors.b)
            contents.lookup_factors[site.role] = PagedFactors(*matrices, factors.scale)
        elif factors:
            a, b = factors.a, factors.b
            if shard.tp_size > 1:
                a, b = a[:, cut.inputs], b[cut.outputs]
            builder.add_factors(shard.site_indices[site], a, b, factors.scale)
            contents.max_rank = max(contents.max_rank, a.shape[0])
            contents.low_rank_sites |= bit
        if update.gain is not None or update.bias is not None:
            builder.add_affine(shard.site_indices[site], *self._affine(site, update))
            contents.affine_sites |= bit
        if (rows := update.rows) and site.role == Role.HEAD:
            self._add_head_rows(rows.ids, rows.values)
        elif rows:
            contents.replaced_rows[site.role] = PagedRows(rows.ids, builder.add_matrix(rows.values))

    def _add_medusa_head(self, head: MedusaHead) -> None:
        blocks = tuple(self.builder.add_biased_matrix(weight, bias) for weight, bias in head.blocks)
        output = None
        if head.output is not None:
            own_tokens = self._shard.slices[Site(Role.HEAD)].outputs
            output = self.builder.add_matrix(head.output[own_tokens])
        self.contents.medusa_heads.append(PagedMedusaHead(blocks, output))

    def _affine(self, site: Site, update: Update) -> tuple[Tensor, Tensor]:
        cut = self._shard.slices[site]
        width = cut.outputs.stop - cut.outputs.start
        gain = torch.ones(width) if update.gain is None else update.gain[cut.outputs]
        bias = (
            update.bias[cut.outputs]
            if update.bias is not None and cut.adds_bias
            else torch.zeros(width)
        )
        # The norms of q and k apply to each head in turn.
        heads = {Role.Q_NORM: self._shard.heads, Role.K_NORM: self._shard.kv_heads}
        repeats = len(heads[site.role]) if site.role in heads else 1
        return gain.repeat(repeats), bias.repeat(repeats)

    def _add_head_rows(self, ids: Tensor, values: Tensor) -> None:
        own = self._shard.slices[Site(Role.HEAD)].outputs
        bounds = torch.tensor([own.start, own.stop, self._shard.spec.vocab_size])
        start, stop, added = torch.searchsorted(ids, bounds).tolist()
        if start < stop:
            rows = PagedRows(
                ids[start:stop] - own.start, self.builder.add_matrix(values[start:stop])
            )
            self.contents.replaced_rows[Role.HEAD] = rows
        if added < len(ids):
            self.contents.added_head_rows = self.builder.add_matrix(values[added:])
