"""The metadata of a step, as named tuples that a launch can take.

The backend fills a view with tensors, and the kernel gets the same view with pointers.
"""

from itertools import accumulate
from typing import NamedTuple

from lora_kernels.cpu.runtime.jit import routine
from lora_kernels.cpu.simd.memory import Pointer, widen
from lora_kernels.metadata import (
    COUNT,
    KEY,
    SPAN_WORDS,
    START,
    AttentionLayer,
    AttentionMetadata,
    LoRAMapping,
    Projection,
    Segments,
)
from lora_kernels.pool import Pool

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
    """A kernel's view of an `AttentionLayer`, and of its place in the pool."""

    kv: Pointer
    page_elements: int
    first_element: int
    """Where the layer's KV starts in its page."""
    pages_per_block: int
    page_in_block: int
    num_heads: int
    num_kv_heads: int
    head_dim: int


class BatchView(NamedTuple):
    """A kernel's view of `AttentionMetadata`, with the block tables of one cache group."""

    num_tokens: int
    positions: Pointer
    token_seq_indices: Pointer
    query_start_loc: Pointer
    block_tables: Pointer
    block_table_starts: Pointer


def view_segments(segments: Segments) -> SegmentsView:
    return SegmentsView(segments.rows, segments.spans, segments.spans.shape[0])


def view_pool(pool: Pool) -> PoolView:
    layout = pool.layout
    return PoolView(
        pool.words, pool.weights, layout.page_words, layout.tiles_per_page, layout.page_list_word
    )


def view_mapping(mapping: LoRAMapping) -> MappingView:
    return MappingView(view_pool(mapping.pool), mapping.loras, view_segments(mapping.segments))


def view_projection(projection: Projection) -> ProjectionView:
    num_sites = len(projection.widths)
    assert num_sites <= _MAX_SITES
    widths = projection.widths + (0,) * (_MAX_SITES - num_sites)
    return ProjectionView(projection.first_site, num_sites, tuple(accumulate(widths, initial=0)))


def view_layer(layer: AttentionLayer, pool: Pool) -> LayerView:
    return LayerView(
        kv=pool.kv,
        page_elements=pool.kv.shape[1],
        first_element=layer.place.offset // pool.kv.element_size(),
        pages_per_block=layer.place.pages_per_block,
        page_in_block=layer.place.page,
        num_heads=layer.num_heads,
        num_kv_heads=layer.num_kv_heads,
        head_dim=layer.head_dim,
    )


def view_batch(batch: AttentionMetadata, group: int) -> BatchView:
    return BatchView(
        num_tokens=batch.positions.shape[0],
        positions=batch.positions,
        token_seq_indices=batch.token_seq_indices,
        query_start_loc=batch.query_start_loc,
        block_tables=batch.block_tables,
        block_table_starts=batch.block_table_starts[group],
    )


@routine
def read_segment(segments: SegmentsView, number: int) -> Segment:
    span = segments.spans + SPAN_WORDS * number
    return Segment(widen(span[KEY]), segments.rows + span[START], widen(span[COUNT]))
