"""Lays a step's plan out as a `ForwardBatch`.

All the tables of a step lie in one int32 array, so they reach the device in one copy. An eager step
gets a new array of its own shape. A graph has a padded shape, and always reads the same array.
"""

from math import prod
from typing import Generic, NamedTuple, TypeVar

import numpy as np
from torch import Tensor

from lora_kernels.interface import Backend
from lora_kernels.metadata import LORA_WORDS, SPAN_WORDS, AttentionMetadata, LoRAMapping, Segments
from lora_kernels.pool import Pool
from lora_serve.engine.plan import Ints, StepPlan
from lora_serve.model.forward_batch import Embeddings, ForwardBatch
from lora_serve.model.lora.mapping import LoRABatch, LoRAMetadata, SiteMasks
from lora_serve.model.transfer import aligned

Array = TypeVar("Array", Ints, Tensor)


class BatchShape(NamedTuple):
    """All that decides which kernels a step launches, and with what Python numbers.

    Each is a bound: a graph of this shape serves any step that stays within them all.
    """

    num_tokens: int
    num_seqs: int
    num_cache_groups: int
    num_padding_pages: int
    """The block tables start with so many of the spare page, as every padding token's table."""
    num_loras: int
    num_segments: int
    max_query_len: int
    max_seq_len: int
    max_rank: int
    sites: SiteMasks


class _Tables(NamedTuple, Generic[Array]):
    """The parts of the array, on the host or on the device. `lora_kernels.metadata` has each."""

    positions: Array
    rope_positions: Array
    token_seq_indices: Array
    query_start_loc: Array
    state_lens: Array
    block_table_starts: Array
    loras: Array
    token_lora_indices: Array
    segment_rows: Array
    segment_spans: Array
    block_tables: Array
    """It comes last, and takes the rest, since only its length changes between replays."""


def exact_shape(plan: StepPlan, loras: LoRABatch) -> BatchShape:
    """Return the shape that holds a step with no padding."""
    query_lens = plan.query_lens
    has_loras = not loras.sites.is_empty
    return BatchShape(
        num_tokens=len(plan.input_ids),
        num_seqs=len(query_lens),
        num_cache_groups=len(plan.block_table_starts),
        num_padding_pages=0,
        num_loras=len(loras.adapters),
        num_segments=len(loras.host_mapping.segment_spans) if has_loras else 0,
        max_query_len=int(query_lens.max()),
        max_seq_len=int(plan.positions.max()) + 1,
        max_rank=loras.max_rank,
        sites=loras.sites,
    )


def num_table_words(shape: BatchShape, num_pages: int) -> int:
    """Return the length of the array, if the block tables name `num_pages` pages in all."""
    num_fixed_words = sum(aligned(prod(dims)) for dims in _fixed_dims(shape))
    return num_fixed_words + shape.num_padding_pages + num_pages


def fill_tables(shape: BatchShape, plan: StepPlan, loras: LoRABatch) -> Ints:
    """Write a step's tables on the host, padded to `shape`.

    A padding token is a sequence of its own, of the base model, at position 0. The sequences and
    segments that are left over have no tokens.
    """
    words = np.zeros(num_table_words(shape, len(plan.block_tables)), np.int32)
    tables = _split(shape, words)
    num_tokens = len(plan.input_ids)
    num_seqs = len(plan.query_start_loc) - 1
    num_padding_tokens = shape.num_tokens - num_tokens

    query_lens = np.zeros(shape.num_seqs, np.int32)
    query_lens[:num_seqs] = plan.query_lens
    query_lens[num_seqs : num_seqs + num_padding_tokens] = 1
    tables.positions[:num_tokens] = plan.positions
    tables.token_seq_indices[:] = np.arange(shape.num_seqs).repeat(query_lens)
    tables.query_start_loc[1:] = query_lens.cumsum()
    tables.rope_positions[:num_tokens] = plan.positions + plan.rope_offsets.repeat(plan.query_lens)
    tables.state_lens[:] = query_lens
    tables.state_lens[:num_seqs] = plan.state_lens

    num_padding_pages = shape.num_padding_pages
    tables.block_tables[:num_padding_pages] = loras.pool.spare_page
    tables.block_tables[num_padding_pages:] = plan.block_tables
    tables.block_table_starts[:, :num_seqs] = plan.block_table_starts[:, :-1] + num_padding_pages

    if not shape.sites.is_empty:
        mapping = loras.host_mapping
        tables.loras[: len(mapping.loras)] = mapping.loras
        tables.token_lora_indices[:num_tokens] = mapping.token_lora_indices
        tables.token_lora_indices[num_tokens:] = -1
        tables.segment_rows[:num_tokens] = mapping.segment_rows
        tables.segment_spans[: len(mapping.segment_spans)] = mapping.segment_spans
    return words


def view_batch(
    shape: BatchShape, words: Tensor, embeddings: Embeddings, pool: Pool, backend: Backend
) -> ForwardBatch:
    """Return the batch whose tables are views of `words`, the device's copy of the array."""
    tables = _split(shape, words)
    attn_metadata = AttentionMetadata(
        pool=pool,
        positions=tables.positions,
        rope_positions=tables.rope_positions,
        token_seq_indices=tables.token_seq_indices,
        query_start_loc=tables.query_start_loc,
        state_lens=tables.state_lens,
        block_tables=tables.block_tables,
        block_table_starts=tables.block_table_starts,
        max_query_len=shape.max_query_len,
        max_seq_len=shape.max_seq_len,
    )
    lora = None
    if not shape.sites.is_empty:
        mapping = LoRAMapping(
            pool=pool,
            loras=tables.loras,
            token_lora_indices=tables.token_lora_indices,
            segments=Segments(tables.segment_rows, tables.segment_spans),
            max_rank=shape.max_rank,
        )
        lora = LoRAMetadata(mapping, shape.sites)
    inputs_embeds, by_layer = embeddings
    per_layer_inputs = [] if by_layer is None else [inputs.contiguous() for inputs in by_layer]
    return ForwardBatch(inputs_embeds, per_layer_inputs, attn_metadata, lora, backend)


def _fixed_dims(shape: BatchShape) -> list[tuple[int, ...]]:
    """List the dimensions of each of the `_Tables` but the last."""
    return [
        (shape.num_tokens,),
        (shape.num_tokens,),
        (shape.num_tokens,),
        (shape.num_seqs + 1,),
        (shape.num_seqs,),
        (shape.num_cache_groups, shape.num_seqs),
        (shape.num_loras, LORA_WORDS),
        (shape.num_tokens,),
        (shape.num_tokens,),
        (shape.num_segments, SPAN_WORDS),
    ]


def _split(shape: BatchShape, words: Array) -> _Tables[Array]:
    parts = []
    start = 0
    for dims in _fixed_dims(shape):
        size = prod(dims)
        parts.append(words[start : start + size].reshape(dims))
        start += aligned(size)
    parts.append(words[start:])
    return _Tables(*parts)
