"""One step on one shard: a plan goes in, and sampled tokens come out."""

import numpy as np
import torch
from torch import Tensor

from lora_kernels.interface import Backend
from lora_serve.engine.capacity import Capacity
from lora_serve.engine.plan import InvalidPlanError, StepPlan, StepResult
from lora_serve.model.causal_lm import CausalLM
from lora_serve.model.lora.mapping import LoRABatch
from lora_serve.model.transfer import upload
from lora_serve.worker.graphs import GraphConfig
from lora_serve.worker.layer_runner import LayerRunner
from lora_serve.worker.lora_manager import WorkerLoRAManager
from lora_serve.worker.sample import medusa
from lora_serve.worker.sample.output import TOKEN_COLUMN, append_drafts, read_result
from lora_serve.worker.sample.sampler import Sampler, SamplingMetadata


class ModelRunner:
    """Runs plans. Between steps it keeps only its graphs and the sequences' slots."""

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

    def step(self, plan: StepPlan) -> StepResult:
        """Run a step, and wait for its result."""
        return read_result(plan, self.execute_model(plan))

    @torch.inference_mode()
    def execute_model(self, plan: StepPlan) -> Tensor | None:
        """Launch a step without waiting for the device, and return what `read_result` needs."""
        plan.validate(self.capacity)
        adapters = [self.lora_manager.look_up(handle) for handle in plan.adapters]
        loras = LoRABatch(
            plan.token_lora_indices, adapters, self.lora_manager.pool, self.backend.max_segment_len
        )
        vocab_sizes = self._vocab_sizes(loras)
        if plan.input_ids.min() < 0 or (plan.input_ids >= vocab_sizes).any():
            raise InvalidPlanError("the step plan has a token outside its own vocabulary")

        embeddings = self.model.embed(plan.input_ids, plan.positions, loras, self.backend)
        hidden_states = self.layers(embeddings, plan, loras)
        row_slots = self.sampler.slots.advance(plan)
        if not len(plan.logits_indices):
            return None

        if len(plan.logits_indices) < len(plan.input_ids):
            hidden_states = hidden_states[upload(self.backend.device, plan.logits_indices)]
            loras = loras.select(plan.logits_indices)
            vocab_sizes = vocab_sizes[plan.logits_indices]
        logits = self.model.lm_head(hidden_states, loras, self.backend)
        samples = self.sampler(logits, vocab_sizes, SamplingMetadata.of(plan, row_slots))
        if not plan.drafters:
            return samples

        sampled_token_ids = samples[:, TOKEN_COLUMN]
        drafts = medusa.propose(
            plan, hidden_states, sampled_token_ids, loras, self.model.lm_head, self.backend
        )
        return append_drafts(samples, drafts)

    def _vocab_sizes(self, loras: LoRABatch) -> np.ndarray:
        """Return the size of each token's vocabulary, which its adapter may have changed."""
        sizes = [adapter.layout.vocab_size for adapter in loras.adapters]
        sizes.append(self.model.shard.spec.vocab_size)  # The base model's index is -1.
        return np.array(sizes)[loras.token_lora_indices]
