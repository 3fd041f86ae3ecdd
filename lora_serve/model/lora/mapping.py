"""Which adapter each of a step's tokens uses: first on the host, and then for the kernels."""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from lora_kernels.metadata import LORA_WORDS, SPAN_WORDS, LoRAMapping, Segments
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

    def select(self, tokens: Ints) -> "LoRABatch":
        """Return the batch of only these tokens."""
        indices = self.token_lora_indices[tokens]
        return LoRABatch(indices, self.adapters, self.pool, self._max_segment_len)

    def by_adapter(
        self, is_wanted: Callable[[AdapterLayout], object]
    ) -> Iterator[tuple[LoadedAdapter, Ints]]:
        """Yield each wanted adapter that some tokens use, with the indices of those tokens."""
        for lora_index, adapter in enumerate(self.adapters):
            if is_wanted(adapter.layout):
                tokens = np.flatnonzero(self.token_lora_indices == lora_index)
                if len(tokens):
                    yield adapter, tokens.astype(np.int32)

    @cached_property
    def host_mapping(self) -> HostMapping:
        """The tokens, sorted by adapter and cut into the segments that SGMV works on."""
        # As an unsigned number -1 is the largest, so the base model's tokens come last.
        rows = self.token_lora_indices.view(np.uint32).argsort(kind="stable").astype(np.int32)
        tokens_per_lora = np.bincount(self.token_lora_indices + 1)[1:].tolist()

        spans = []
        start = 0
        for lora_index, num_tokens in enumerate(tokens_per_lora):
            end = start + num_tokens
            for first in range(start, end, self._max_segment_len):
                spans.append((lora_index, first, min(self._max_segment_len, end - first)))
            start = end

        site_shift = 0
        loras = [(adapter.descriptor_page, site_shift) for adapter in self.adapters]
        return HostMapping(
            loras=np.array(loras, np.int32).reshape(-1, LORA_WORDS),
            token_lora_indices=self.token_lora_indices,
            segment_rows=rows,
            segment_spans=np.array(spans, np.int32).reshape(-1, SPAN_WORDS),
        )

    @cached_property
    def metadata(self) -> LoRAMetadata | None:
        """The mapping on the device, for the embedding and the head. None if no token needs it."""
        if not len(self.host_mapping.segment_spans):
            return None
        loras, indices, rows, spans = upload_all(self.pool.bytes.device, *self.host_mapping)
        mapping = LoRAMapping(self.pool, loras, indices, Segments(rows, spans), self.max_rank)
        return LoRAMetadata(mapping, self.sites)
