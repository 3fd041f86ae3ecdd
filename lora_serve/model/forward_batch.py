"""The one input of the decoder layers, whether a step is eager, recorded or captured."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from torch import Tensor

from lora_kernels.interface import Backend
from lora_kernels.metadata import AttentionMetadata
from lora_serve.engine.plan import Ints
from lora_serve.model.lora.mapping import LoRAMetadata


class InputIds(NamedTuple):
    """The rows that a step looks up in an embedding."""

    on_host: Ints
    """[num_tokens] It may have `PENDING`, but not for an adapter that changes the embedding."""
    on_device: Tensor
    """[num_tokens]"""
    vocab_size: int
    """All are below this."""


class Embeddings(NamedTuple):
    """What the decoder is given of a step's tokens."""

    inputs_embeds: Tensor
    """[num_tokens, hidden_size]"""
    per_layer_inputs: Tensor | None = None
    """[num_layers, num_tokens, per_layer_input_size] Only Gemma 4 has them."""


@dataclass(frozen=True, slots=True)
class ForwardBatch:
    """A step's tokens on the device. `worker/input_batch.py` builds it from a `StepPlan`."""

    inputs_embeds: Tensor
    """[num_tokens, hidden_size] The layers overwrite it: it becomes the residual stream."""
    per_layer_inputs: Sequence[Tensor]
    """[num_tokens, per_layer_input_size] for each layer, if the model has such inputs."""
    attn_metadata: AttentionMetadata
    lora: LoRAMetadata | None
    """None if no token has an adapter that acts in the layers."""
    backend: Backend
    """Runs every operation. It travels with the batch, so that a self-check can swap it."""

    def select(self, tokens: Tensor, lora: LoRAMetadata | None) -> "ForwardBatch":
        """Return a copy of some tokens, with their `lora`. It is of no use to a mixer."""
        return replace(
            self,
            inputs_embeds=self.inputs_embeds[tokens],
            per_layer_inputs=[inputs[tokens] for inputs in self.per_layer_inputs],
            lora=lora,
        )
