"""The CPU backend: it allocates each operation's result, and launches its kernel."""

from collections.abc import Callable, Sequence
from functools import cache

import numpy as np
import torch
from torch import Tensor

from lora_kernels.cpu import attention, delta_net, elementwise, experts, lora, norms, sampling
from lora_kernels.cpu.linear.dense import Outputs
from lora_kernels.cpu.linear.parts import DensePart, QuantizedPart
from lora_kernels.cpu.runtime.launch import Flattened, Launcher
from lora_kernels.cpu.runtime.scratch import Scratch
from lora_kernels.cpu.simd.product import MAX_ROWS
from lora_kernels.cpu.simd.vector import LANES
from lora_kernels.cpu.views import (
    Ranges,
    SegmentsView,
    view_batch,
    view_delta_net,
    view_filters,
    view_layer,
    view_mapping,
    view_penalties,
    view_pool,
    view_projection,
    view_segments,
)
from lora_kernels.host import Arena
from lora_kernels.interface import Activation, Gate, LinearWeights, NormWeights, RecordingBackend
from lora_kernels.metadata import (
    LORA_WORDS,
    SPAN_WORDS,
    AttentionLayer,
    AttentionMetadata,
    DeltaNetLayer,
    Filters,
    LoRAMapping,
    PenaltyMetadata,
    Projection,
    Routing,
    Segments,
)
from lora_kernels.pool import TILE_ROWS, PagedMatrix, Pool, ceil_div
from lora_kernels.quantized import Weight, fuse

_NOTHING = torch.zeros(1, dtype=torch.int32)
_NO_RANGES = Ranges(_NOTHING, _NOTHING, 0)
_ROWS_THAT_FETCH_FACTORS = range(MAX_ROWS + 1, 65)
"""With fewer rows, the base's product itself waits for memory. With more, LoRA seldom does."""


class CpuBackend(RecordingBackend):
    """Computes in float32, on as many threads as numba has: every core, or NUMBA_NUM_THREADS."""

    max_segment_len = MAX_ROWS

    def __init__(self, device: torch.device, activation_dtype: torch.dtype) -> None:
        if activation_dtype != torch.float32:
            raise ValueError(f"the cpu backend computes in float32, not in {activation_dtype}")
        super().__init__(device, activation_dtype)
        self._launch = Launcher()
        self._arena = Arena()
        self._scratch = Scratch()
        self._empty: Callable[..., Tensor] = torch.empty

    def capture(self, work: Callable[[], Tensor]) -> Callable[[], Tensor]:
        """Record the launches of `work`, so that they can run with no Python between them.

        Python is slow there, since each kernel's weights have pushed it out of the caches.
        """
        self._empty = self._scratch.empty
        try:
            launches, result = self._launch.record(work)
        finally:
            self._empty = torch.empty

        def replay() -> Tensor:
            self._launch.run(launches)
            return result

        return replay

    def pack(self, parts: Sequence[Weight], bias: Tensor | None = None) -> LinearWeights:
        packed = tuple(
            DensePart(part, self._arena)
            if isinstance(part, Tensor)
            else QuantizedPart(part, self._arena)
            for part in fuse(parts)
        )
        if bias is not None:
            bias = bias.to(torch.float32, copy=True)
        return LinearWeights(packed, bias, sum(part.out_features for part in packed))

    def first_outputs(self, linear: LinearWeights, out_features: int) -> LinearWeights:
        return LinearWeights(linear.parts, None, out_features)

    def linear(self, x: Tensor, linear: LinearWeights) -> Tensor:
        return self._multiply(x, linear, _with_one_key(x.shape[0]))

    def linear_with_lora(
        self, x: Tensor, linear: LinearWeights, projection: Projection, mapping: LoRAMapping
    ) -> Tensor:
        """Fetch the adapters' factors during the base's product, where that hides their cost."""
        num_rows, in_features = x.shape
        upcoming = _NO_RANGES
        if num_rows in _ROWS_THAT_FETCH_FACTORS:
            num_segments = mapping.segments.spans.shape[0]
            spans = self._empty(num_segments, 2, dtype=torch.int32)
            upcoming = Ranges(mapping.pool.words, spans, num_segments)
            sites = view_projection(projection)
            self._launch(lora.list_factors, upcoming, in_features, sites, view_mapping(mapping))
        y = self._multiply(x, linear, _with_one_key(num_rows), upcoming)
        self.add_lora(y, x, projection, mapping)
        return y

    def add_lora(self, y: Tensor, x: Tensor, projection: Projection, mapping: LoRAMapping) -> None:
        sites = view_projection(projection)
        self._launch(lora.add_lora, y, x, x.shape[1], sites, view_mapping(mapping))

    def affine(self, y: Tensor, x: Tensor, projection: Projection, mapping: LoRAMapping) -> None:
        sites = view_projection(projection)
        self._launch(lora.affine, y, x, y.shape[1], sites, view_mapping(mapping))

    def paged_linear(self, x: Tensor, pool: Pool, descriptor: int, matrix: PagedMatrix) -> Tensor:
        """Return x @ matrix.T. It cannot be recorded, and only the model's two ends need it."""
        num_rows, in_features = x.shape
        num_strips = ceil_div(matrix.num_rows, TILE_ROWS)
        y = self._empty(num_rows, num_strips * TILE_ROWS)
        self._launch(
            lora.paged_linear,
            y,
            x,
            num_rows,
            in_features,
            num_strips,
            view_pool(pool),
            descriptor,
            matrix.first_tile,
        )
        return y[:, : matrix.num_rows].contiguous() if matrix.num_rows % TILE_ROWS else y

    def norm(self, x: Tensor, norm: NormWeights, add: Tensor | None = None) -> Tensor:
        num_rows, width = x.shape
        y = self._empty(num_rows, width)
        self._launch(
            norms.norm,
            y,
            x,
            add,
            num_rows,
            width,
            norm.weight,
            norm.bias,
            float(norm.eps),
            norm.subtracts_mean,
        )
        return y

    def norm_heads(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        num_rows, width = x.shape
        num_heads, head_dim = weight.shape
        y = self._empty(num_rows, width)
        self._launch(
            norms.norm_heads, y, x, num_rows, width, weight, num_heads, head_dim, float(eps)
        )
        return y

    def activate(self, x: Tensor, activation: Activation) -> Tensor:
        num_rows, in_width = x.shape
        if activation == "gelu_tanh":
            y = self._empty(num_rows, in_width)
            self._launch(elementwise.gelu_tanh, y, x, x.numel())
            return y
        width = in_width // 2
        y = self._empty(num_rows, width)
        function = elementwise.FUNCTIONS["silu" if activation == "swiglu" else "gelu_tanh"]
        self._launch(elementwise.gate_halves, y, x, num_rows, width, function)
        return y

    def gate(self, x: Tensor, gates: Tensor, function: Gate) -> Tensor:
        num_rows, width = x.shape
        y = self._empty(num_rows, width)
        number = elementwise.FUNCTIONS[function]
        self._launch(elementwise.gate, y, x, num_rows, width, gates, gates.shape[1], number)
        return y

    def scale(self, x: Tensor, factor: float) -> None:
        self._launch(elementwise.scale, x, x.numel(), float(factor))

    def softcap(self, x: Tensor, cap: float) -> None:
        self._launch(elementwise.softcap, x, x.numel(), float(cap))

    def add(self, x: Tensor, other: Tensor) -> None:
        self._launch(elementwise.add, x, other, x.numel())

    def store_kv(
        self, qkv: Tensor, cos_sin: Tensor | None, layer: AttentionLayer, batch: AttentionMetadata
    ) -> None:
        rotary_dim = 0 if cos_sin is None else cos_sin.shape[1]
        self._launch(
            attention.store_kv, qkv, cos_sin, rotary_dim, view_layer(layer), view_batch(batch)
        )

    def attend(self, qkv: Tensor, layer: AttentionLayer, batch: AttentionMetadata) -> Tensor:
        y = self._empty(qkv.shape[0], layer.num_heads * layer.head_dim)
        # The softmax stores whole vectors, from any position on.
        max_scores = (ceil_div(batch.max_seq_len, LANES) + 1) * LANES
        scores = self._empty(self._launch.num_threads * MAX_ROWS, max_scores)
        self._launch(
            attention.attend,
            y,
            qkv,
            scores,
            max_scores,
            float(layer.scale),
            float(layer.softcap or 0),
            layer.window or max_scores,
            view_layer(layer),
            view_batch(batch),
        )
        return y

    def delta_net(
        self, qkv: Tensor, zba: Tensor, layer: DeltaNetLayer, batch: AttentionMetadata
    ) -> Tensor:
        y = self._empty(qkv.shape[0], layer.num_value_heads * layer.value_dim)
        scratch = self._empty(self._launch.num_threads, delta_net.workspace_size(layer))
        self._launch(
            delta_net.delta_net,
            y,
            qkv,
            zba,
            zba.shape[1],
            scratch,
            scratch.shape[1],
            view_delta_net(layer),
            view_batch(batch),
        )
        return y

    def route(
        self,
        router_logits: Tensor,
        top_k: int,
        renormalise: bool,
        expert_scales: Tensor | None = None,
    ) -> Routing:
        num_tokens, num_experts = router_logits.shape
        expert_ids = self._empty(num_tokens, top_k, dtype=torch.int32)
        weights = self._empty(num_tokens, top_k)
        self._launch(
            experts.route,
            expert_ids,
            weights,
            router_logits,
            num_tokens,
            num_experts,
            top_k,
            renormalise,
            expert_scales,
        )
        return Routing(expert_ids, weights)

    def repeat_rows(self, x: Tensor, times: int) -> Tensor:
        num_rows, width = x.shape
        y = self._empty(num_rows * times, width)
        self._launch(experts.repeat_rows, y, x, num_rows * times, width, times)
        return y

    def group_rows(self, keys: Tensor, num_keys: int) -> Segments:
        num_rows = keys.numel()
        segments = Segments(
            self._empty(num_rows, dtype=torch.int32),
            self._empty(self.max_num_segments(num_rows, num_keys), SPAN_WORDS, dtype=torch.int32),
        )
        scratch = self._empty(num_keys + 1, dtype=torch.int32)
        self._launch(experts.group_rows, view_segments(segments), keys, num_rows, num_keys, scratch)
        return segments

    def grouped_linear(self, x: Tensor, linear: LinearWeights, experts: Segments) -> Tensor:
        return self._multiply(x, linear, view_segments(experts))

    def map_to_experts(
        self, mapping: LoRAMapping, expert_ids: Tensor, num_experts: int, sites_per_expert: int
    ) -> LoRAMapping:
        num_loras = mapping.loras.shape[0]
        pairs = self._empty(num_loras * num_experts, LORA_WORDS, dtype=torch.int32)
        self._launch(
            experts.pair_loras_with_experts,
            pairs,
            mapping.loras,
            num_loras,
            num_experts,
            sites_per_expert,
        )
        num_tokens, top_k = expert_ids.shape
        pair_indices = self._empty(num_tokens * top_k, dtype=torch.int32)
        self._launch(
            experts.find_pairs,
            pair_indices,
            mapping.token_lora_indices,
            expert_ids,
            num_tokens,
            top_k,
            num_experts,
        )
        segments = self.group_rows(pair_indices, num_loras * num_experts)
        return LoRAMapping(mapping.pool, pairs, pair_indices, segments, mapping.max_rank)

    def combine(self, x: Tensor, weights: Tensor) -> Tensor:
        num_tokens, top_k = weights.shape
        width = x.shape[1]
        y = self._empty(num_tokens, width)
        self._launch(experts.combine, y, x, weights, num_tokens, top_k, width)
        return y

    def argmax(self, x: Tensor) -> Tensor:
        # NumPy's is vectorised, and ten times as fast as torch's.
        return torch.from_numpy(x.numpy().argmax(axis=-1))

    def apply_penalties(self, logits: Tensor, penalties: PenaltyMetadata) -> None:
        vocab_size = logits.shape[1]
        counts = torch.zeros(self._launch.num_threads, vocab_size, dtype=torch.int32)
        values = torch.empty(self._launch.num_threads, penalties.max_seq_len)
        view = view_penalties(penalties)
        self._launch(sampling.apply_penalties, logits, vocab_size, view, counts, values)

    def truncate(self, probs: Tensor, filters: Filters) -> None:
        self._launch(sampling.truncate, probs, probs.shape[1], view_filters(filters))

    def draw(self, probs: Tensor, uniforms: Tensor) -> Tensor:
        num_rows, vocab_size = probs.shape
        token_ids = torch.empty(num_rows, dtype=torch.int32)
        num_vectors = ceil_div(vocab_size, LANES)
        scratch = torch.empty(self._launch.num_threads, num_vectors, dtype=torch.float64)
        self._launch(sampling.draw, token_ids, probs, num_rows, vocab_size, uniforms, scratch)
        return token_ids.long()

    def _multiply(
        self,
        x: Tensor,
        linear: LinearWeights,
        segments: SegmentsView | Flattened,
        upcoming: Ranges = _NO_RANGES,
    ) -> Tensor:
        """Multiply each segment's rows by the weight that its key names."""
        width = linear.out_features
        y = self._empty(x.shape[0], width)
        first_column = 0
        for part in linear.parts:
            num_columns = min(part.out_features, width - first_column)
            outputs = Outputs(y, width, first_column, num_columns, linear.bias)
            part.multiply(outputs, x, segments, upcoming, self._launch, self._empty)
            first_column += num_columns
        return y


@cache
def _with_one_key(num_rows: int) -> Flattened:
    """Return the segments of rows that all have the key 0.

    They are never dropped from the cache, since a recording may hold their address.
    """
    starts = np.arange(0, num_rows, MAX_ROWS, dtype=np.int32)
    counts = np.minimum(num_rows - starts, MAX_ROWS)
    spans = np.stack([np.zeros_like(starts), starts, counts], axis=1)
    rows = np.arange(num_rows, dtype=np.int32)
    return Flattened(view_segments(Segments(torch.from_numpy(rows), torch.from_numpy(spans))))
