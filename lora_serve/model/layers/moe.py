"""The mixtures of experts."""

from dataclasses import replace

from torch import Tensor

from lora_kernels.interface import NormWeights
from lora_serve.checkpoint.spec import Role, Site, mlp_input_roles
from lora_serve.model.build_context import BuildContext
from lora_serve.model.forward_batch import ForwardBatch
from lora_serve.model.layers.linear import AdaptedLinear, ExpertLinear
from lora_serve.model.layers.mlp import MLP
from lora_serve.model.layers.norm import AdaptedNorm


class RoutedExperts:
    """One layer's router and experts. Every shard holds a slice of each expert."""

    def __init__(self, context: BuildContext, layer: int) -> None:
        spec = context.spec.layers[layer].mlp
        assert spec.moe
        self._moe = spec.moe
        self._activation = spec.activation
        input_roles = mlp_input_roles(spec)
        self._sites_per_expert = len(input_roles) + 1
        self.router = AdaptedLinear(context, [Role.ROUTER], layer)
        self.gate_up_proj = ExpertLinear(context, input_roles, layer, spec.moe.num_experts)
        self.down_proj = ExpertLinear(context, [Role.DOWN], layer, spec.moe.num_experts)
        self._expert_sites = self.gate_up_proj.sites.mask | self.down_proj.sites.mask
        self._expert_scales = None
        if (scales := Site(Role.EXPERT_SCALES, layer)) in context.spec.constants:
            self._expert_scales = context.to_device(context.weights.constant(scales))

    def __call__(self, hidden_states: Tensor, router_input: Tensor, batch: ForwardBatch) -> Tensor:
        backend = batch.backend
        moe = self._moe
        router_logits = self.router(router_input, batch)
        routing = backend.route(router_logits, moe.top_k, moe.renormalise, self._expert_scales)

        # From here on there is a row for each pair of a token and one of its experts.
        rows = backend.repeat_rows(hidden_states, moe.top_k)
        experts = backend.group_rows(routing.expert_ids, moe.num_experts)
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


class MoE:
    """The experts, and any shared expert behind its gate. The caller sums the shards' results."""

    def __init__(self, context: BuildContext, layer: int) -> None:
        self.experts = RoutedExperts(context, layer)
        self.shared_expert = None
        if Site(Role.SHARED_EXPERT_GATE, layer) in context.spec.sites:
            self.shared_expert = MLP(context, layer)
            self.shared_expert_gate = AdaptedLinear(context, [Role.SHARED_EXPERT_GATE], layer)

    def __call__(self, hidden_states: Tensor, batch: ForwardBatch) -> Tensor:
        output = self.experts(hidden_states, hidden_states, batch)
        if self.shared_expert:
            shared = self.shared_expert(hidden_states, batch)
            gates = self.shared_expert_gate(hidden_states, batch)
            batch.backend.add(output, batch.backend.gate(shared, gates, "sigmoid"))
        return output


class NormedMoE:
    """Gemma 4's dense MLP and experts, side by side, each between norms of its own.

    A norm needs whole sums, so this adds up the shards' results itself.
    """

    def __init__(self, context: BuildContext, layer: int) -> None:
        self._tp_group = context.tp_group
        self.shared_expert = MLP(context, layer)
        self.shared_output_norm = AdaptedNorm(context, Site(Role.SHARED_EXPERT_OUTPUT_NORM, layer))
        self.experts_norm = AdaptedNorm(context, Site(Role.EXPERTS_NORM, layer))
        self.experts = RoutedExperts(context, layer)
        self.experts_output_norm = AdaptedNorm(context, Site(Role.EXPERTS_OUTPUT_NORM, layer))
        router_scale = context.to_device(context.weights.constant(Site(Role.ROUTER_SCALE, layer)))
        self._router_norm = NormWeights(
            weight=router_scale * context.spec.hidden_size**-0.5,
            bias=None,
            eps=context.spec.norm_eps,
            subtracts_mean=False,
        )

    def __call__(self, hidden_states: Tensor, residual: Tensor, batch: ForwardBatch) -> Tensor:
        """`hidden_states` is the dense MLP's norm of `residual`."""
        shared = self._tp_group.all_reduce(self.shared_expert(hidden_states, batch))
        output = self.shared_output_norm(shared, None, batch)

        router_input = batch.backend.norm(residual, self._router_norm)
        routed = self.experts(self.experts_norm(residual, None, batch), router_input, batch)
        routed = self.experts_output_norm(self._tp_group.all_reduce(routed), None, batch)
        batch.backend.add(output, routed)
        return output
