"""Recordings of the decoder layers, for steps in which every sequence is decoding.

On a GPU they are CUDA graphs. The `cpu` backend records its own launches.
"""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

from torch import Tensor

from lora_kernels.pool import Pool
from lora_serve.checkpoint.spec import Role, Site
from lora_serve.engine.capacity import Capacity
from lora_serve.engine.plan import StepPlan
from lora_serve.model.decoder import Decoder
from lora_serve.model.forward_batch import LoRABatch, LoRAMetadata
from lora_serve.model.layers.linear import BuildContext
from lora_serve.worker.input_batch import MAX_ROWS_PER_SEQUENCE, InputBuffers

ATTENTION_ROLES = (Role.Q, Role.K, Role.V, Role.O)
GPU_SIZES = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 160, 192, 224, 256, 320, 384, 448, 512)
CPU_SIZES = range(1, 65)
"""Here a padding row costs as much as a real one, and a capture very little."""

Replay = Callable[[], Tensor]
Capture = Callable[[Replay], Replay]


class GraphVariant(NamedTuple):
    """The sites at which a graph launches adapter kernels, as bits."""

    low_rank: int
    affine: int


class DecodeGraphs:
    """Stands in for the `Decoder`, in the steps that it `holds`.

    There is a graph for each size and each of four reaches: no adapters, LoRA on attention, LoRA everywhere,
    and that with gains and biases. Which adapters, and of what ranks, is data.
    """

    def __init__(
        self,
        decoder: Decoder,
        parts: BuildContext,
        pool: Pool,
        capacity: Capacity,
        capture: Capture,
        sizes: Sequence[int] = GPU_SIZES,
    ) -> None:
        self.mode: Literal["capture", "replay", "imitate"] = "capture"
        """Capturing makes each missing graph on first use. To imitate is to replay launch by launch."""
        most_rows = min(
            max(capacity.max_num_seqs, MAX_ROWS_PER_SEQUENCE), capacity.max_num_batched_tokens
        )
        self.sizes = sizes[: bisect_left(sizes, most_rows) + 1]
        self._decoder, self._capture = decoder, capture
        width = parts.shard.spec.hidden_size
        self._buffers = InputBuffers(self.sizes[-1], width, parts.backend.dtype, pool, capacity)
        self._graphs: dict[tuple[int, GraphVariant], Replay] = {}

        def bits(wanted: Callable[[Site], bool]) -> int:
            return sum(
                1 << number for site, number in parts.shard.site_indices.items() if wanted(site)
            )

        attention = bits(lambda site: site.role in ATTENTION_ROLES)
        every = self._sites = bits(lambda site: site.role != Role.HEAD and not site.role.is_lookup)
        self._reaches = [
            GraphVariant(0, 0),
            GraphVariant(attention, 0),
            GraphVariant(every, 0),
            GraphVariant(every, every),
        ]

    def holds(self, plan: StepPlan, rows: LoRABatch) -> bool:
        return self._buffers.holds(plan, rows)

    def __call__(self, x: Tensor, plan: StepPlan, rows: LoRABatch) -> Tensor:
        used = len(plan.input_ids)
        key = size, reach = self.sizes[bisect_left(self.sizes, used)], self._least_reach(rows)
        inputs = size, x, plan, rows if any(reach) else None
        if self.mode == "capture" and key not in self._graphs:
            self._buffers.fill(*inputs)
            self._graphs[key] = self._capture(lambda: self._run_on_buffers(size, reach))
        self._buffers.fill(*inputs)  # again after a capture, which may change the rows
        hidden = (
            self._run_on_buffers(size, reach) if self.mode == "imitate" else self._graphs[key]()
        )
        return hidden[:used]

    def _least_reach(self, rows: LoRABatch) -> GraphVariant:
        low_rank, affine = rows.low_rank_sites & self._sites, rows.affine_sites & self._sites
        return next(
            reach
            for reach in self._reaches
            if not (low_rank & ~reach.low_rank or affine & ~reach.affine)
        )

    def _run_on_buffers(self, size: int, reach: GraphVariant) -> Tensor:
        x, sequences, table = self._buffers.view(size)
        return self._decoder(
            x, sequences, LoRAMetadata(table, *reach) if any(reach) else LoRAMetadata()
        )
