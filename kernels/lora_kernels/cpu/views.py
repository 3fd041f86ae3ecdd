"""The metadata of a step, as named tuples that a launch can take.

The backend fills a view with tensors, and the kernel gets the same view with pointers. A view that
many launches take is made and flattened once, since that costs as much as a small kernel.
"""

from collections.abc import Callable
from functools import cache, wraps
from itertools import accumulate
from typing import NamedTuple, TypeVar, cast
from weakref import WeakKeyDictionary

import torch

from lora_kernels.cpu.runtime.jit import routine
from lora_kernels.cpu.runtime.launch import Flattened
from lora_kernels.cpu.simd.memory import Pointer, widen
from lora_kernels.metadata import (
    COUNT,
    KEY,
    SPAN_WORDS,
    START,
    AttentionLayer,
    AttentionMetadata,
    DeltaNetLayer,
    Filters,
    LoRAMapping,
    PenaltyMetadata,
    Projection,
    Segments,
)
from lora_kernels.pool import Pool

T = TypeVar("T")

LINE_BYTES = 64
_MAX_SITES = 3


class SegmentsView(NamedTuple):
    """A kernel's view of `Segments`."""

    rows: Pointer
    spans: Pointer
    num_segments: int


class Segment(NamedTuple):
    """One of those segments."""

    key: int
    rows: Pointer
    num_rows: int


class Ranges(NamedTuple):
    """Stretches of memory that the next kernel will read."""

    origin: Pointer
    spans: Pointer
    """[num_ranges, 2] Where each starts after `origin`, and its length, in cache lines."""
    num_ranges: int


class PoolView(NamedTuple):
    """A kernel's view of the adapters in a `Pool`."""

    words: Pointer
    weights: Pointer
    page_words: int
    tiles_per_page: int
    page_list_word: int


class MappingView(NamedTuple):
    """A kernel's view of a `LoRAMapping`."""

    pool: PoolView
    loras: Pointer
    segments: SegmentsView


class ProjectionView(NamedTuple):
    """A kernel's view of a `Projection`."""

    first_site: int
    num_sites: int
    bounds: tuple[int, ...]
    """Site i has the columns from bounds[i] to bounds[i + 1]. There are always four bounds, so
    that one compiled kernel serves every projection."""


class LayerView(NamedTuple):
    """A kernel's view of an `AttentionLayer`, and of its `KVPlace`."""

    num_heads: int
    num_kv_heads: int
    head_dim: int
    num_stored_heads: int
    """How many key heads `qkv` has, and how many value heads: none if the KV is another layer's."""
    group: int
    pages_per_block: int
    page_in_block: int
    first_element: int
    """Where the layer's KV starts in its page."""


class DeltaNetView(NamedTuple):
    """A kernel's view of a `DeltaNetLayer`, and of its `StatePlace`."""

    num_key_heads: int
    num_value_heads: int
    key_dim: int
    value_dim: int
    conv_width: int
    conv_weight: Pointer
    decay_rate: Pointer
    dt_bias: Pointer
    group: int
    pages_per_block: int
    first_cell: int
    cells_per_page: int
    cell_size: int
    """In floats."""


class BatchView(NamedTuple):
    """A kernel's view of `AttentionMetadata`, and of the KV and the states in its pool."""

    kv: Pointer
    page_elements: int
    num_tokens: int
    num_seqs: int
    positions: Pointer
    rope_positions: Pointer
    token_seq_indices: Pointer
    query_start_loc: Pointer
    state_lens: Pointer
    block_tables: Pointer
    block_table_starts: Pointer


class PenaltiesView(NamedTuple):
    """A kernel's view of `PenaltyMetadata`."""

    num_rows: int
    rows: Pointer
    slots: Pointer
    seq_lens: Pointer
    prompt_lens: Pointer
    bias_starts: Pointer
    bias_counts: Pointer
    strengths: Pointer
    histories: Pointer
    history_stride: int
    biased_token_ids: Pointer
    biases: Pointer
    max_seq_len: int


class FiltersView(NamedTuple):
    """A kernel's view of `Filters`."""

    num_rows: int
    rows: Pointer
    top_k: Pointer
    top_p: Pointer
    min_p: Pointer


def _cache_weakly(view: Callable[[T], Flattened]) -> Callable[[T], Flattened]:
    """Cache each view only while its source lives, so that no step or pool is kept in memory."""
    views: WeakKeyDictionary[T, Flattened] = WeakKeyDictionary()

    @wraps(view)
    def cached(source: T) -> Flattened:
        found = views.get(source)
        if found is None:
            found = view(source)
            views[source] = found
        return found

    return cached


def view_penalties(penalties: PenaltyMetadata) -> PenaltiesView:
    return PenaltiesView(
        num_rows=penalties.rows.shape[0],
        rows=penalties.rows,
        slots=penalties.slots,
        seq_lens=penalties.seq_lens,
        prompt_lens=penalties.prompt_lens,
        bias_starts=penalties.bias_starts,
        bias_counts=penalties.bias_counts,
        strengths=penalties.strengths,
        histories=penalties.histories,
        history_stride=penalties.histories.shape[1],
        biased_token_ids=penalties.biased_token_ids,
        biases=penalties.biases,
        max_seq_len=penalties.max_seq_len,
    )


def view_filters(filters: Filters) -> FiltersView:
    return FiltersView(filters.rows.shape[0], *filters)


def view_segments(segments: Segments) -> SegmentsView:
    return SegmentsView(segments.rows, segments.spans, segments.spans.shape[0])


@_cache_weakly
def view_pool(pool: Pool) -> Flattened:
    view = PoolView(
        words=pool.words,
        weights=pool.weights,
        page_words=pool.layout.page_words,
        tiles_per_page=pool.layout.tiles_per_page,
        page_list_word=pool.layout.page_list_word,
    )
    return Flattened(view)


@_cache_weakly
def view_mapping(mapping: LoRAMapping) -> Flattened:
    pool = cast(PoolView, view_pool(mapping.pool))  # To a launch, the two are the same.
    return Flattened(MappingView(pool, mapping.loras, view_segments(mapping.segments)))


@cache
def view_projection(projection: Projection) -> Flattened:
    num_sites = len(projection.widths)
    assert num_sites <= _MAX_SITES
    widths = projection.widths + (0,) * (_MAX_SITES - num_sites)
    bounds = tuple(accumulate(widths, initial=0))
    return Flattened(ProjectionView(projection.first_site, num_sites, bounds))


@cache
def view_layer(layer: AttentionLayer) -> Flattened:
    view = LayerView(
        num_heads=layer.num_heads,
        num_kv_heads=layer.num_kv_heads,
        head_dim=layer.head_dim,
        num_stored_heads=0 if layer.shares_kv else layer.num_kv_heads,
        group=layer.place.group,
        pages_per_block=layer.place.pages_per_block,
        page_in_block=layer.place.page,
        first_element=layer.place.offset // torch.float32.itemsize,
    )
    return Flattened(view)


def view_delta_net(layer: DeltaNetLayer) -> DeltaNetView:
    return DeltaNetView(
        num_key_heads=layer.num_key_heads,
        num_value_heads=layer.num_value_heads,
        key_dim=layer.key_dim,
        value_dim=layer.value_dim,
        conv_width=layer.conv_weight.shape[0],
        conv_weight=layer.conv_weight,
        decay_rate=layer.decay_rate,
        dt_bias=layer.dt_bias,
        group=layer.place.group,
        pages_per_block=layer.place.pages_per_block,
        first_cell=layer.place.first_cell,
        cells_per_page=layer.place.cells_per_page,
        cell_size=layer.cell_bytes // torch.float32.itemsize,
    )


@_cache_weakly
def view_batch(batch: AttentionMetadata) -> Flattened:
    view = BatchView(
        kv=batch.pool.kv,
        page_elements=batch.pool.kv.shape[1],
        num_tokens=batch.positions.shape[0],
        num_seqs=batch.num_seqs,
        positions=batch.positions,
        rope_positions=batch.rope_positions,
        token_seq_indices=batch.token_seq_indices,
        query_start_loc=batch.query_start_loc,
        state_lens=batch.state_lens,
        block_tables=batch.block_tables,
        block_table_starts=batch.block_table_starts,
    )
    return Flattened(view)


@routine
def read_segment(segments: SegmentsView, number: int) -> Segment:
    span = segments.spans + SPAN_WORDS * number
    return Segment(widen(span[KEY]), segments.rows + span[START], widen(span[COUNT]))
