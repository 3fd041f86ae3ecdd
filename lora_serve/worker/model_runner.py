"""One step on one shard: a plan goes in, and sampled tokens come out."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor

from lora_kernels.interface import Backend
from lora_serve.engine.capacity import Capacity
from lora_serve.engine.plan import StepPlan, StepResult
from lora_serve.model.causal_lm import CausalLM
from lora_serve.model.layers.score_head import score_labels
from lora_serve.model.lora.mapping import LoRABatch
from lora_serve.model.transfer import upload
from lora_serve.worker.cuda.device import Cuda
from lora_serve.worker.graphs import GraphConfig
from lora_serve.worker.input_ids import InputIdsBuilder
from lora_serve.worker.layer_runner import LayerRunner
from lora_serve.worker.lora_manager import WorkerLoRAManager
from lora_serve.worker.sample import medusa
from lora_serve.worker.sample.output import TOKEN_COLUMN, append, max_num_labels, read_result
from lora_serve.worker.sample.sampler import Sampler, SamplingMetadata

LaunchedStep = Callable[[], StepResult]
"""Waits for a step, but not for any later one, and returns its result. Any thread may call it."""


class ModelRunner:
    """Runs plans. Between steps it keeps its graphs, the slots, and what the last step used."""

    def __init__(
        self,
        model: CausalLM,
        backend: Backend,
        lora_manager: WorkerLoRAManager,
        capacity: Capacity,
        graph_config: GraphConfig | None,
    ) -> None:
        self.model = model
        self.backend = backend
        self.lora_manager = lora_manager
        self.capacity = capacity
        self.layers = LayerRunner(model, backend, lora_manager.pool, capacity, graph_config)
        self.sampler = Sampler(backend, capacity)
        self._input_ids = InputIdsBuilder(model.tp_group, backend.device)
        self._last_loras: LoRABatch | None = None

    def step(self, plan: StepPlan) -> StepResult:
        """Run a step, and wait for its result."""
        return read_result(plan, self.execute_model(plan))

    def launch(self, plan: StepPlan, cuda: Cuda | None) -> LaunchedStep:
        """Launch a step, and the copy of its result to the host."""
        output = self.execute_model(plan)
        if cuda is None:
            return partial(read_result, plan, output)
        wait_for_output = cuda.download(output)
        return lambda: read_result(plan, wait_for_output())

    @torch.inference_mode()
    def execute_model(self, plan: StepPlan) -> Tensor | None:
        """Launch a step without waiting for the device, and return what `read_result` needs."""
        plan.validate(self.capacity)
        loras = self._loras_of(plan)
        vocab_sizes = self._vocab_sizes(loras)
        input_ids = self._input_ids.build(plan, loras, vocab_sizes)

        embeddings = self.model.embed(input_ids, plan.positions, loras, self.backend)
        hidden_states = self.layers(embeddings, plan, loras)
        row_slots = self.sampler.slots.advance(plan, input_ids.on_device)
        if not len(plan.logits_indices):
            self._input_ids.last_sampled = None
            return None

        if not plan.needs_all_logits:
            loras = loras.select(plan.logits_indices)
            vocab_sizes = vocab_sizes[plan.logits_indices]
        if plan.classified_rows:
            return self._classify_and_sample(plan, hidden_states, loras, vocab_sizes, row_slots)
        return self._sample(plan, hidden_states, loras, vocab_sizes, row_slots)

    def _loras_of(self, plan: StepPlan) -> LoRABatch:
        """Return a plan's adapters. Decode steps mostly have the last one's, and so its tables."""
        adapters = [self.lora_manager.look_up(handle) for handle in plan.adapters]
        indices = plan.token_lora_indices
        if not (self._last_loras and self._last_loras.matches(indices, adapters)):
            pool = self.lora_manager.pool
            self._last_loras = LoRABatch(indices, adapters, pool, self.backend.max_segment_len)
        return self._last_loras

    def _classify_and_sample(
        self,
        plan: StepPlan,
        hidden_states: Tensor,
        loras: LoRABatch,
        vocab_sizes: np.ndarray,
        row_slots: np.ndarray,
    ) -> Tensor:
        """Score the classifiers' rows, and sample only if the step has other rows too."""
        rows = np.array([row.logits_row for row in plan.classified_rows], np.int32)
        own_states = hidden_states[upload(self.backend.device, rows)]
        logits = score_labels(own_states, loras.select(rows), max_num_labels(plan), self.backend)
        if len(rows) == len(hidden_states):  # Nothing is sampled, which spares the largest weight.
            self._input_ids.last_sampled = None
            return append(logits.new_zeros(len(rows), dtype=torch.float64), logits)
        # A classifier has no head for the tokens that it adds.
        vocab_sizes[rows] = self.model.shard.spec.vocab_size
        return append(self._sample(plan, hidden_states, loras, vocab_sizes, row_slots), logits)

    def _sample(
        self,
        plan: StepPlan,
        hidden_states: Tensor,
        loras: LoRABatch,
        vocab_sizes: np.ndarray,
        row_slots: np.ndarray,
    ) -> Tensor:
        """Sample a token from each row of the hidden states, and draft the tokens after some."""
        logits = self.model.lm_head(hidden_states, loras, self.backend)
        samples = self.sampler(logits, vocab_sizes, SamplingMetadata.of(plan, row_slots))
        sampled_token_ids = samples[:, TOKEN_COLUMN]
        self._input_ids.last_sampled = sampled_token_ids
        if not plan.drafters:
            return samples

        drafts = medusa.propose(
            plan, hidden_states, sampled_token_ids, loras, self.model.lm_head, self.backend
        )
        return append(samples, drafts)

    def _vocab_sizes(self, loras: LoRABatch) -> np.ndarray:
        """Return the size of each token's vocabulary, which its adapter may have changed."""
        sizes = [adapter.layout.vocab_size for adapter in loras.adapters]
        sizes.append(self.model.shard.spec.vocab_size)  # The base model's index is -1.
        return np.array(sizes)[loras.token_lora_indices]
