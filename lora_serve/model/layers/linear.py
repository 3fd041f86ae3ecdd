"""Linears that add each token's own LoRA to the base's product."""

import logging
from collections.abc import Sequence

from torch import Tensor

from lora_kernels.metadata import Segments
from lora_kernels.quantized import Weight, stack_experts
from lora_serve.checkpoint.spec import Role, Site
from lora_serve.model.build_context import BuildContext
from lora_serve.model.forward_batch import ForwardBatch
from lora_serve.model.lora.fused_sites import FusedSites

logger = logging.getLogger(__name__)


class AdaptedLinear:
    """The shard's slice of one linear, or of several that share an input, as q, k and v do."""

    def __init__(self, context: BuildContext, roles: Sequence[Role], layer: int | None) -> None:
        sites = [Site(role, layer) for role in roles]
        parts = [context.linear_weight(site) for site in sites]
        self.base = context.backend.pack(parts, context.linear_bias(sites))
        self.sites = FusedSites(context.shard, sites)

    def __call__(self, x: Tensor, batch: ForwardBatch) -> Tensor:
        return self.sites.linear(x, self.base, batch.lora, batch.backend)


class ExpertLinear:
    """An `AdaptedLinear` for each of a layer's experts, all run at once."""

    def __init__(
        self, context: BuildContext, roles: Sequence[Role], layer: int, num_experts: int
    ) -> None:
        parts = []
        for role in roles:
            sites = [Site(role, layer, expert) for expert in range(num_experts)]
            parts.append(_stack(context, sites))
        self.base = context.backend.pack(parts)
        # The LoRA mapping shifts these to the sites of each row's own expert.
        self.sites = FusedSites(context.shard, [Site(role, layer, expert=0) for role in roles])

    def __call__(self, x: Tensor, experts: Segments, batch: ForwardBatch) -> Tensor:
        y = batch.backend.grouped_linear(x, self.base, experts)
        self.sites.adapt_linear(y, x, batch.lora, batch.backend)
        return y


def _stack(context: BuildContext, sites: Sequence[Site]) -> Weight:
    """Stack one projection of all experts. One product serves them, so they must be of one kind."""
    experts = [context.linear_weight(site) for site in sites]
    stack = stack_experts(experts)
    if not isinstance(stack, Tensor):
        return stack
    if not all(isinstance(expert, Tensor) for expert in experts):
        path = context.spec.key_map.path(sites[0])
        logger.warning("%s and the other experts are not quantised alike, so all are widened", path)
    return stack.to(context.dtypes.weights)
