"""The dense MLP, which is also a mixture's shared expert."""

from torch import Tensor

from lora_serve.checkpoint.spec import Role, mlp_input_roles
from lora_serve.model.build_context import BuildContext
from lora_serve.model.forward_batch import ForwardBatch
from lora_serve.model.layers.linear import AdaptedLinear


class MLP:
    """The shard's slice of one layer's MLP. The caller sums the shards' results."""

    def __init__(self, context: BuildContext, layer: int) -> None:
        spec = context.spec.layers[layer].mlp
        self._activation = spec.activation
        self.gate_up_proj = AdaptedLinear(context, mlp_input_roles(spec), layer)
        self.down_proj = AdaptedLinear(context, [Role.DOWN], layer)

    def __call__(self, hidden_states: Tensor, batch: ForwardBatch) -> Tensor:
        gate_up = self.gate_up_proj(hidden_states, batch)
        return self.down_proj(batch.backend.activate(gate_up, self._activation), batch)
