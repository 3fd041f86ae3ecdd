"""Which steps are replayed from a graph, and the fixed buffers from which graphs read them.

A graph covers the decoder layers. On a GPU it is a CUDA graph. On the CPU it is a recording of the
`cpu` backend's own launches.

A *decode* graph serves steps in which each sequence has only a token and its drafts. A *mixed*
graph serves any step of its size, at the cost of one more launch of attention in each layer.
"""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from lora_kernels.interface import Backend
from lora_kernels.pool import Pool
from lora_serve.adapters import limits
from lora_serve.checkpoint.spec import Role
from lora_serve.engine.capacity import Capacity
from lora_serve.engine.plan import StepPlan
from lora_serve.model.forward_batch import Embeddings, ForwardBatch
from lora_serve.model.lora.mapping import LoRABatch, SiteMasks
from lora_serve.model.sharding import ShardMap
from lora_serve.model.transfer import staged
from lora_serve.worker.input_batch import BatchShape, fill_tables, num_table_words, view_batch

ATTENTION_ROLES = (Role.Q, Role.K, Role.V, Role.ATTENTION_GATE, Role.O)
GPU_SIZES = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 160, 192, 224, 256, 320, 384, 448, 512)
GPU_MIXED_SIZES = (16, 32, 64, 96, 128, 160, 192, 256, 320, 384, 448, 512)
"""A larger step needs no graph: it keeps a GPU busy about as long as Python takes to launch it."""
CPU_SIZES = range(1, 65)
"""Every size, since on the CPU padding costs as much as real tokens, and a capture very little."""
MAX_QUERY_LEN = 8
"""The most tokens of one sequence in a decode graph: a token and its drafts."""
MAX_RANK = limits.RANK
"""The highest rank for which a graph has scratch memory. Only a weighted sum can exceed it."""

Replay = Callable[[], Tensor]
Capture = Callable[[Replay], Replay]


class GraphConfig(NamedTuple):
    """How a worker captures its layers."""

    capture: Capture
    sizes: Sequence[int]
    """The numbers of tokens to which decode steps are padded."""
    mixed_sizes: Sequence[int] = ()
    """Likewise for other steps."""
    captures_every_step: bool = False
    """Whether a step that fits no graph is captured too, and played once."""


class GraphBuffers:
    """The inputs of all graphs, at fixed addresses.

    There is a graph for each size and each of four variants: no adapters, LoRA on attention, LoRA
    everywhere, and that with gains and biases. Which adapters, and of what ranks, is data.
    """

    def __init__(
        self,
        config: GraphConfig,
        shard: ShardMap,
        capacity: Capacity,
        pool: Pool,
        backend: Backend,
    ) -> None:
        self._capacity = capacity
        self._pool = pool
        self._backend = backend
        max_decode_tokens = max(capacity.max_num_seqs, MAX_QUERY_LEN)
        max_decode_tokens = min(max_decode_tokens, capacity.max_num_batched_tokens)
        self.sizes = _enough_for(max_decode_tokens, config.sizes)
        self.mixed_sizes: Sequence[int] = ()
        """Start-up may leave some out, to save time or because their replays are wrong."""
        if capacity.max_num_batched_tokens > MAX_QUERY_LEN:
            self.mixed_sizes = _enough_for(capacity.max_num_batched_tokens, config.mixed_sizes)

        sites = shard.spec.sites
        attention = shard.mask_of(site for site in sites if site.role in ATTENTION_ROLES)
        self._decoder_sites = shard.mask_of(
            site for site in sites if site.role != Role.HEAD and not site.role.is_lookup
        )
        self.variants = [
            SiteMasks(),
            SiteMasks(low_rank=attention),
            SiteMasks(low_rank=self._decoder_sites),
            SiteMasks(low_rank=self._decoder_sites, affine=self._decoder_sites),
        ]

        max_size = max([*self.sizes, *self.mixed_sizes])
        groups = capacity.cache_groups
        max_table_len = sum(group.table_len(capacity.max_model_len) for group in groups)
        self._max_num_pages = max_size * max_table_len
        self._num_padding_pages = max(group.table_len(1) for group in groups)
        num_words = num_table_words(self.shape(max_size, SiteMasks()), self._max_num_pages)
        self._words = torch.zeros(num_words, dtype=torch.int32, device=backend.device)
        self._inputs_embeds = torch.zeros(
            max_size, shard.spec.hidden_size, dtype=backend.activation_dtype, device=backend.device
        )
        self._zeros = torch.zeros_like(self._inputs_embeds)
        self._per_layer_inputs = None
        if input_size := shard.spec.layers[0].per_layer_input_size:
            num_layers = shard.spec.num_layers
            self._per_layer_inputs = self._inputs_embeds.new_zeros(num_layers, max_size, input_size)

    def shape(self, size: int, variant: SiteMasks, *, is_mixed: bool = False) -> BatchShape:
        """Return the loosest bounds for `size` tokens: a graph keeps those it was captured with."""
        return BatchShape(
            num_tokens=size,
            num_seqs=size,
            num_cache_groups=len(self._capacity.cache_groups),
            num_padding_pages=self._num_padding_pages,
            num_loras=size,
            num_segments=size,
            max_query_len=size if is_mixed else min(size, MAX_QUERY_LEN),
            max_seq_len=self._capacity.max_model_len,
            max_rank=MAX_RANK,
            sites=variant,
        )

    def shape_for(self, plan: StepPlan, loras: LoRABatch) -> BatchShape | None:
        """Return the shape of the cheapest graph that can run a step, if any can."""
        num_tokens = len(plan.input_ids)
        is_mixed = num_tokens > self.sizes[-1] or bool(plan.query_lens.max() > MAX_QUERY_LEN)
        sizes = self.mixed_sizes if is_mixed else self.sizes
        if not sizes or num_tokens > sizes[-1]:
            return None
        if len(plan.block_tables) > self._max_num_pages or loras.max_rank > MAX_RANK:
            return None
        size = sizes[bisect_left(sizes, num_tokens)]
        needed = loras.sites.within(self._decoder_sites)
        variant = next(variant for variant in self.variants if variant.covers(needed))
        return self.shape(size, variant, is_mixed=is_mixed)

    def load(
        self, shape: BatchShape, embeddings: Embeddings, plan: StepPlan, loras: LoRABatch
    ) -> None:
        """Copy a step into the buffers."""
        words = staged(fill_tables(shape, plan, loras), self._backend.device)
        self._words[: len(words)].copy_(words, non_blocking=True)
        num_tokens = len(plan.input_ids)
        padding = self._zeros[num_tokens : shape.num_tokens]
        torch.cat([embeddings.inputs_embeds, padding], out=self._inputs_embeds[: shape.num_tokens])
        if self._per_layer_inputs is not None and embeddings.per_layer_inputs is not None:
            self._per_layer_inputs[:, :num_tokens] = embeddings.per_layer_inputs

    def view(self, shape: BatchShape) -> ForwardBatch:
        """Return the batch that the graph of this shape reads."""
        by_layer = self._per_layer_inputs
        embeddings = Embeddings(
            inputs_embeds=self._inputs_embeds[: shape.num_tokens],
            per_layer_inputs=None if by_layer is None else by_layer[:, : shape.num_tokens],
        )
        return view_batch(shape, self._words, embeddings, self._pool, self._backend)


def _enough_for(num_tokens: int, sizes: Sequence[int]) -> Sequence[int]:
    """Return the sizes up to the first that holds so many tokens."""
    return sizes[: bisect_left(sizes, num_tokens) + 1]
