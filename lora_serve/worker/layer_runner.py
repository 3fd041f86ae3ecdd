"""The one place that runs the decoder layers, and that chooses how."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
from torch import Tensor

from lora_kernels.interface import Backend
from lora_kernels.pool import Pool
from lora_serve.engine.capacity import Capacity
from lora_serve.engine.plan import StepPlan
from lora_serve.model.causal_lm import CausalLM
from lora_serve.model.forward_batch import Embeddings
from lora_serve.model.lora.mapping import LoRABatch
from lora_serve.model.transfer import staged, upload
from lora_serve.worker.graphs import GraphBuffers, GraphConfig, Replay
from lora_serve.worker.input_batch import BatchShape, exact_shape, fill_tables, view_batch


class LayerRunner:
    """Replays a graph if one fits the step, and otherwise runs the layers for that step alone.

    A graph is captured on first use. On a GPU, start-up has used them all.
    """

    def __init__(
        self,
        model: CausalLM,
        backend: Backend,
        pool: Pool,
        capacity: Capacity,
        graph_config: GraphConfig | None,
    ) -> None:
        self._decoder = model.decoder
        self._backend = backend
        self._pool = pool
        self.graph_config = graph_config
        self.buffers = None
        if graph_config:
            self.buffers = GraphBuffers(graph_config, model.shard, capacity, pool, backend)
        self._graphs: dict[BatchShape, Replay] = {}

    def __call__(self, embeddings: Embeddings, plan: StepPlan, loras: LoRABatch) -> Tensor:
        """Return the last hidden states at `plan.logits_indices`, valid until the next step."""
        graph_shape = self.buffers.shape_for(plan, loras) if self.buffers else None
        if not graph_shape:
            return self._run_once(embeddings, plan, loras)
        hidden_states = self._replay(graph_shape, embeddings, plan, loras)
        if plan.needs_all_logits:
            return hidden_states
        return hidden_states[upload(self._backend.device, plan.logits_indices)]

    def _replay(
        self, shape: BatchShape, embeddings: Embeddings, plan: StepPlan, loras: LoRABatch
    ) -> Tensor:
        assert self.buffers and self.graph_config
        if shape not in self._graphs:
            # A capture may run the layers. That must not advance a recurrent state a second time.
            spare_pages = np.full_like(plan.block_tables, self._pool.spare_page)
            self.buffers.load(shape, embeddings, replace(plan, block_tables=spare_pages), loras)
            run_layers = partial(self._decoder, self.buffers.view(shape))
            self._graphs[shape] = self.graph_config.capture(run_layers)
        self.buffers.load(shape, embeddings, plan, loras)
        return self._graphs[shape]()[: len(plan.input_ids)]

    def _run_once(self, embeddings: Embeddings, plan: StepPlan, loras: LoRABatch) -> Tensor:
        device = self._backend.device
        shape = exact_shape(plan, loras)
        words = staged(fill_tables(shape, plan, loras), device).to(device, non_blocking=True)
        batch = view_batch(shape, words, embeddings, self._pool, self._backend)
        if plan.needs_all_logits:
            return self._run(partial(self._decoder, batch))

        # Most of a prompt is run only for its KV, which the last MLP does not change.
        update = self._run(partial(self._decoder.through_last_mixer, batch))
        if not len(plan.logits_indices):
            return update[:0]
        tokens = upload(device, plan.logits_indices)
        selection = batch.select(tokens, loras.select(plan.logits_indices).metadata)
        return self._decoder.after_last_mixer(update[tokens], selection)

    def _run(self, run_layers: Callable[[], Tensor]) -> Tensor:
        if self.graph_config and self.graph_config.captures_every_step:
            # On the CPU even one play pays: the kernels then never wait for the interpreter.
            replay = self.graph_config.capture(run_layers)
            return replay()
        return run_layers()
