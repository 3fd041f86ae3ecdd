"""The mixture of experts."""

from dataclasses import replace

from torch import Tensor

from lora_serve.checkpoint.spec import Role
from lora_serve.model.build_context import BuildContext
from lora_serve.model.forward_batch import ForwardBatch
from lora_serve.model.layers.linear import AdaptedLinear, ExpertLinear


class MoE:
    """One layer's experts. Every shard holds a slice of each, and the caller sums their results."""

    def __init__(self, context: BuildContext, layer: int) -> None:
        spec = context.spec.layers[layer].mlp
        assert spec.moe
        self._moe = spec.moe
        self._activation = spec.activation
        self._sites_per_expert = len(spec.input_roles) + 1
        self.router = AdaptedLinear(context, [Role.ROUTER], layer)
        self.gate_up_proj = ExpertLinear(context, spec.input_roles, layer, spec.moe.num_experts)
        self.down_proj = ExpertLinear(context, [Role.DOWN], layer, spec.moe.num_experts)
        self._expert_sites = self.gate_up_proj.sites.mask | self.down_proj.sites.mask

    def __call__(self, hidden_states: Tensor, batch: ForwardBatch) -> Tensor:
        backend = batch.backend
        router_logits = self.router(hidden_states, batch)
        routing = backend.route(router_logits, self._moe.top_k, self._moe.renormalise)

        # From here on there is a row for each pair of a token and one of its experts.
        rows = backend.repeat_rows(hidden_states, self._moe.top_k)
        experts = backend.group_rows(routing.expert_ids, self._moe.num_experts)
        expert_batch = self._map_adapters_to_experts(batch, routing.expert_ids)
        gate_up = self.gate_up_proj(rows, experts, expert_batch)
        outputs = self.down_proj(backend.activate(gate_up, self._activation), experts, expert_batch)
        return backend.combine(outputs, routing.weights)

    def _map_adapters_to_experts(self, batch: ForwardBatch, expert_ids: Tensor) -> ForwardBatch:
        """Return the batch with a LoRA mapping for the experts' rows, if any adapter needs one."""
        lora = batch.lora
        if not lora or not lora.sites.overlaps(self._expert_sites):
            return batch
        mapping = batch.backend.map_to_experts(
            lora.mapping, expert_ids, self._moe.num_experts, self._sites_per_expert
        )
        return replace(batch, lora=lora._replace(mapping=mapping))
