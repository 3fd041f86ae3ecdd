"""Slices an adapter for one shard, and packs it into the tiles that the pool will hold."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from lora_kernels.packed_adapter import AdapterPacker, PackedAdapter
from lora_kernels.pool import PagedMatrix, PoolLayout
from lora_serve.adapters.canonical import Adapter, Factors, MedusaHead, ReplacedRows, Update
from lora_serve.checkpoint.spec import ModelSpec, Role, Site
from lora_serve.engine.capacity import PoolFormat
from lora_serve.engine.plan import Ints
from lora_serve.errors import AdapterError
from lora_serve.model.sharding import ShardMap


class PagedRows(NamedTuple):
    """The rows that an adapter replaces in an embedding or in the head."""

    ids: Ints
    """Ascending, and on the host."""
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
    """What the host knows of a packed adapter. The kernels find the rest through its descriptor."""

    vocab_size: int
    max_rank: int = 0
    low_rank_sites: int = 0
    """A bit for each site's index, as `ShardMap.mask_of` gives them."""
    affine_sites: int = 0
    replaced_rows: dict[Role, PagedRows] = field(default_factory=dict)
    lookup_factors: dict[Role, PagedFactors] = field(default_factory=dict)
    added_head_rows: PagedMatrix | None = None
    """For tokens beyond the base's vocabulary. Every shard has them all."""
    medusa_heads: list[PagedMedusaHead] = field(default_factory=list)
    score: PagedMatrix | None = None
    """A classifier's head. Every shard has all of it."""

    @cached_property
    def has_host_matrices(self) -> bool:
        """Whether it has weights for the embeddings or the heads that no descriptor lists."""
        return bool(self.replaced_rows or self.lookup_factors or self.added_head_rows or self.score)

    @cached_property
    def adapts_embedding(self) -> bool:
        """Whether it has rows or factors that the host looks up by token."""
        roles = {*self.replaced_rows, *self.lookup_factors}
        return bool(roles & {Role.EMBEDDING, Role.PER_LAYER_EMBEDDING})


class HostAdapter(NamedTuple):
    """One shard's slice of an adapter, ready to be copied into any pages."""

    packed: PackedAdapter
    layout: AdapterLayout


def pack(adapter: Adapter, shard: ShardMap, pool_layout: PoolLayout) -> HostAdapter:
    """Slice an adapter for one shard, and copy it into tiles."""
    with _refusing_overflow():
        slicer = _lay_out(adapter, shard, pool_layout)
        return HostAdapter(slicer.packer.build(), slicer.layout)


def num_pages_needed(
    adapter: Adapter, spec: ModelSpec, tp_size: int, pool_layout: PoolLayout
) -> int:
    """Count the pages that an adapter takes in a replica's pools, without copying its weights."""
    shards = (ShardMap(spec, tp_rank, tp_size) for tp_rank in range(tp_size))
    with _refusing_overflow():
        return max(_lay_out(adapter, shard, pool_layout).packer.num_pages for shard in shards)


def layout_of(pool_format: PoolFormat) -> PoolLayout:
    """Rebuild the layout that a worker described with `format_of`."""
    adapter_dtype = getattr(torch, pool_format.adapter_dtype)
    kv_dtype = getattr(torch, pool_format.kv_dtype)
    return PoolLayout(pool_format.num_sites, pool_format.page_bytes, adapter_dtype, kv_dtype)


def format_of(pool_layout: PoolLayout) -> PoolFormat:
    """Describe a layout for processes that do not import torch."""
    adapter_dtype = str(pool_layout.adapter_dtype).removeprefix("torch.")
    kv_dtype = str(pool_layout.kv_dtype).removeprefix("torch.")
    return PoolFormat(pool_layout.num_sites, pool_layout.page_bytes, adapter_dtype, kv_dtype)


@contextmanager
def _refusing_overflow() -> Iterator[None]:
    try:
        yield
    except OverflowError as error:
        raise AdapterError(f"the adapter cannot be served: {error}") from error


def _lay_out(adapter: Adapter, shard: ShardMap, pool_layout: PoolLayout) -> "_Slicer":
    """Give every tensor its place. A large adapter takes a second pass, with a longer page list."""
    slicer = _Slicer(adapter, shard, AdapterPacker(pool_layout))
    num_pages = slicer.packer.num_pages
    if num_pages > slicer.packer.num_listed_pages:
        slicer = _Slicer(adapter, shard, AdapterPacker(pool_layout, num_pages))
    return slicer


class _Slicer:
    """Hands the shard's slice of each tensor to `packer`, and notes in `layout` where it went."""

    def __init__(self, adapter: Adapter, shard: ShardMap, packer: AdapterPacker) -> None:
        self.packer = packer
        self.layout = AdapterLayout(adapter.vocab_size)
        self._shard = shard
        # In the order in which a step reads them.
        for site in sorted(adapter.updates, key=shard.site_indices.__getitem__):
            self._add_update(site, adapter.updates[site])
        for head in adapter.medusa_heads:
            self._add_medusa_head(head)
        if adapter.score is not None:
            self.layout.score = packer.add_matrix(adapter.score)

    def _add_update(self, site: Site, update: Update) -> None:
        if update.factors and site.role.is_lookup:
            self._add_lookup_factors(site, update.factors)
        elif update.factors:
            self._add_linear_factors(site, update.factors)

        if update.gain is not None or update.bias is not None:
            self._add_affine(site, update.gain, update.bias)

        if update.rows and site.role == Role.HEAD:
            self._add_head_rows(update.rows)
        elif update.rows:
            self._add_replaced_rows(site.role, update.rows.ids, update.rows.values)

    def _add_lookup_factors(self, site: Site, factors: Factors) -> None:
        a = self.packer.add_matrix(factors.a)
        b = self.packer.add_matrix(factors.b)
        self.layout.lookup_factors[site.role] = PagedFactors(a, b, factors.scale)

    def _add_linear_factors(self, site: Site, factors: Factors) -> None:
        a = factors.a
        b = factors.b
        if self._shard.tp_size > 1:  # Even a slice of everything costs a torch call.
            own = self._shard.slices[site]
            a = a[:, own.inputs]
            b = b[own.outputs]
        self.packer.add_factors(self._shard.site_indices[site], a, b, factors.scale)
        self.layout.max_rank = max(self.layout.max_rank, a.shape[0])
        self.layout.low_rank_sites |= self._shard.mask_of([site])

    def _add_affine(self, site: Site, gain: Tensor | None, bias: Tensor | None) -> None:
        own = self._shard.slices[site]
        gain = torch.ones(own.out_features) if gain is None else gain[own.outputs]
        if not own.adds_bias:
            bias = None
        bias = torch.zeros(own.out_features) if bias is None else bias[own.outputs]
        num_repeats = self._shard.num_repeats(site)
        site_index = self._shard.site_indices[site]
        self.packer.add_affine(site_index, gain.repeat(num_repeats), bias.repeat(num_repeats))
        self.layout.affine_sites |= self._shard.mask_of([site])

    def _add_head_rows(self, rows: ReplacedRows) -> None:
        """Add the rows in the shard's share of the vocabulary, and those of all added tokens."""
        own = self._shard.slices[Site(Role.HEAD)].outputs
        bounds = torch.tensor([own.start, own.stop, self._shard.spec.vocab_size])
        start, stop, first_added = torch.searchsorted(rows.ids, bounds).tolist()
        if start < stop:
            local_ids = rows.ids[start:stop] - own.start
            self._add_replaced_rows(Role.HEAD, local_ids, rows.values[start:stop])
        if first_added < len(rows.ids):
            self.layout.added_head_rows = self.packer.add_matrix(rows.values[first_added:])

    def _add_replaced_rows(self, role: Role, ids: Tensor, values: Tensor) -> None:
        matrix = self.packer.add_matrix(values)
        self.layout.replaced_rows[role] = PagedRows(ids.int().numpy(), matrix)

    def _add_medusa_head(self, head: MedusaHead) -> None:
        blocks = tuple(self.packer.add_biased_matrix(weight, bias) for weight, bias in head.blocks)
        output = None
        if head.output is not None:
            own_tokens = self._shard.slices[Site(Role.HEAD)].outputs
            output = self.packer.add_matrix(head.output[own_tokens])
        self.layout.medusa_heads.append(PagedMedusaHead(blocks, output))
