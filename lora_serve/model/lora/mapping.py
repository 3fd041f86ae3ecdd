"""Which adapter each of a step's tokens uses: first on the host, and then for the kernels."""

import operator
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from lora_kernels.metadata import LoRAMapping, Segments
from lora_kernels.pool import Pool
from lora_serve.engine.plan import Ints
from lora_serve.model.lora.packing import AdapterLayout
from lora_serve.model.transfer import upload_all


class LoadedAdapter(NamedTuple):
    """An adapter that lies in this shard's pool."""

    descriptor_page: int
    """Its first page."""
    layout: AdapterLayout


class SiteMasks(NamedTuple):
    """The sites at which adapter kernels are launched, with a bit for each site's index."""

    low_rank: int = 0
    affine: int = 0

    @property
    def is_empty(self) -> bool:
        return not (self.low_rank or self.affine)

    def overlaps(self, mask: int) -> bool:
        return bool((self.low_rank | self.affine) & mask)

    def within(self, mask: int) -> "SiteMasks":
        return SiteMasks(self.low_rank & mask, self.affine & mask)

    def covers(self, other: "SiteMasks") -> bool:
        return not (other.low_rank & ~self.low_rank or other.affine & ~self.affine)


class LoRAMetadata(NamedTuple):
    """What the layers know of a step's adapters."""

    mapping: LoRAMapping
    sites: SiteMasks


class HostMapping(NamedTuple):
    """The tables of a `LoRAMapping`, before they go to the device."""

    loras: Ints
    token_lora_indices: Ints
    segment_rows: Ints
    segment_spans: Ints


class LoRABatch:
    """Some tokens and their adapters, on the host."""

    def __init__(
        self,
        token_lora_indices: Ints,
        adapters: Sequence[LoadedAdapter],
        pool: Pool,
        max_segment_len: int,
    ) -> None:
        self.token_lora_indices = token_lora_indices
        """[num_tokens] An index into `adapters`, or -1 for the base model."""
        self.adapters = adapters
        self.pool = pool
        self._max_segment_len = max_segment_len

        low_rank_sites = 0
        affine_sites = 0
        for adapter in adapters:
            low_rank_sites |= adapter.layout.low_rank_sites
            affine_sites |= adapter.layout.affine_sites
        self.sites = SiteMasks(low_rank_sites, affine_sites)
        self.max_rank = max((adapter.layout.max_rank for adapter in adapters), default=0)

    def matches(self, token_lora_indices: Ints, adapters: Sequence[LoadedAdapter]) -> bool:
        """Tell whether this is the batch of these tokens, with these very copies of adapters."""
        return (
            token_lora_indices.tobytes() == self.token_lora_indices.tobytes()
            and len(adapters) == len(self.adapters)
            and all(map(operator.is_, adapters, self.adapters))
        )

    def select(self, tokens: Ints) -> "LoRABatch":
        """Return the batch of only these tokens."""
        indices = self.token_lora_indices[tokens]
        return LoRABatch(indices, self.adapters, self.pool, self._max_segment_len)

    def by_adapter(
        self, is_wanted: Callable[[AdapterLayout], object]
    ) -> Iterator[tuple[LoadedAdapter, Ints]]:
        """Yield each wanted adapter that some tokens use, with the indices of those tokens.

        Only those with matrices that the host must find for the kernels are offered.
        """
        for lora_index, adapter in self._with_host_matrices:
            if is_wanted(adapter.layout):
                tokens = np.flatnonzero(self.token_lora_indices == lora_index)
                if len(tokens):
                    yield adapter, tokens.astype(np.int32)

    @cached_property
    def _with_host_matrices(self) -> list[tuple[int, LoadedAdapter]]:
        adapters = enumerate(self.adapters)
        return [(index, adapter) for index, adapter in adapters if adapter.layout.has_host_matrices]

    @cached_property
    def host_mapping(self) -> HostMapping:
        """The tokens, sorted by adapter and cut into the segments that SGMV works on."""
        # As an unsigned number -1 is the largest, so the base model's tokens come last.
        rows = self.token_lora_indices.view(np.uint32).argsort(kind="stable").astype(np.int32)
        tokens_per_lora = np.bincount(self.token_lora_indices + 1)[1:]
        ends = tokens_per_lora.cumsum()

        # Each adapter's tokens are cut from its first one on.
        row_loras = self.token_lora_indices[rows[: tokens_per_lora.sum()]]
        offsets = np.arange(len(row_loras)) - (ends - tokens_per_lora)[row_loras]
        firsts = np.flatnonzero(offsets % self._max_segment_len == 0)
        span_loras = row_loras[firsts]
        lengths = np.minimum(ends[span_loras] - firsts, self._max_segment_len)

        pages = np.array([adapter.descriptor_page for adapter in self.adapters], np.int32)
        site_shifts = np.zeros_like(pages)
        return HostMapping(
            loras=np.stack([pages, site_shifts], axis=1),
            token_lora_indices=self.token_lora_indices,
            segment_rows=rows,
            segment_spans=np.stack([span_loras, firsts, lengths], axis=1, dtype=np.int32),
        )

    @cached_property
    def metadata(self) -> LoRAMetadata | None:
        """The mapping on the device, for the embedding and the head. None if no token needs it."""
        if not len(self.host_mapping.segment_spans):
            return None
        loras, indices, rows, spans = upload_all(self.pool.bytes.device, *self.host_mapping)
        mapping = LoRAMapping(self.pool, loras, indices, Segments(rows, spans), self.max_rank)
        return LoRAMetadata(mapping, self.sites)
