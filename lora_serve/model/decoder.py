"""The decoder of every supported family, as its `LayerSpec`s describe it.

Everything here and in the layers it builds must be an operation of `batch.backend`. A CPU step
records those and plays them later, so a torch call between them would run on numbers that do not
exist yet. Warm-up refuses a decoder that makes one.
"""

from torch import Tensor

from lora_serve.checkpoint.spec import Role, Site
from lora_serve.model.build_context import BuildContext
from lora_serve.model.forward_batch import ForwardBatch
from lora_serve.model.layers.attention import Attention
from lora_serve.model.layers.mlp import MLP
from lora_serve.model.layers.moe import MoE
from lora_serve.model.layers.norm import AdaptedNorm


class DecoderLayer:
    """A pre-norm layer. Each norm first adds the update before it to `residual`, in place."""

    def __init__(self, context: BuildContext, layer: int) -> None:
        self._tp_group = context.tp_group
        self.attention_norm = AdaptedNorm(context, Site(Role.ATTENTION_NORM, layer))
        self.attention = Attention(context, layer)
        self.mlp_norm = AdaptedNorm(context, Site(Role.MLP_NORM, layer))
        has_experts = context.spec.layers[layer].mlp.moe is not None
        self.mlp = MoE(context, layer) if has_experts else MLP(context, layer)

    def __call__(self, residual: Tensor, update: Tensor | None, batch: ForwardBatch) -> Tensor:
        """Take the update of the layer before, and return this layer's last."""
        hidden_states = self.attention_norm(residual, update, batch)
        update = self._tp_group.all_reduce(self.attention(hidden_states, batch))
        hidden_states = self.mlp_norm(residual, update, batch)
        return self._tp_group.all_reduce(self.mlp(hidden_states, batch))


class Decoder:
    """All the layers, and the final norm."""

    def __init__(self, context: BuildContext) -> None:
        self.layers = [DecoderLayer(context, layer) for layer in range(context.spec.num_layers)]
        self.final_norm = AdaptedNorm(context, Site(Role.FINAL_NORM))

    def __call__(self, batch: ForwardBatch) -> Tensor:
        """Return the last hidden states, [num_tokens, hidden_size]."""
        residual = batch.inputs_embeds
        update = None
        for layer in self.layers:
            update = layer(residual, update, batch)
        return self.final_norm(residual, update, batch)
