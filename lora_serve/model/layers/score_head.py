"""The classifiers' head. It has no base weight: each adapter's `score` lies in its own pages."""

import torch
from torch import Tensor

from lora_kernels.interface import Backend
from lora_serve.model.lora.mapping import LoRABatch
from lora_serve.model.transfer import upload


def score_labels(
    hidden_states: Tensor, loras: LoRABatch, max_num_labels: int, backend: Backend
) -> Tensor:
    """Return float32 [num_rows, max_num_labels]. Past a row's own labels are zeros.

    Every shard has each `score` whole, so none waits for another.
    """
    logits = torch.zeros(len(hidden_states), max_num_labels, device=hidden_states.device)
    for adapter, tokens in loras.by_adapter(lambda layout: layout.score):
        weight = adapter.layout.score
        assert weight
        rows = upload(backend.device, tokens)
        own = backend.paged_linear(hidden_states[rows], loras.pool, adapter.descriptor_page, weight)
        logits[rows, : own.shape[1]] = own.float()
    return logits
