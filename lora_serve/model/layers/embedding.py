"""The embedding, where an adapter may replace rows, add tokens or add a LoRA."""

import numpy as np
import torch
from torch import Tensor

from lora_kernels.interface import Backend
from lora_serve.checkpoint.spec import Role, Site
from lora_serve.engine.plan import Ints
from lora_serve.model.build_context import BuildContext
from lora_serve.model.forward_batch import InputIds
from lora_serve.model.lora.fused_sites import FusedSites
from lora_serve.model.lora.mapping import LoRABatch
from lora_serve.model.transfer import upload_all


class Embedding:
    """A token or position embedding. Every shard holds all of it."""

    def __init__(self, context: BuildContext, role: Role, multiplier: float = 1.0) -> None:
        device = context.backend.device
        weight = context.weights.dense(Site(role))
        self._role = role
        # Gemma was trained with its multiplier rounded like this.
        self._multiplier = torch.tensor(multiplier, dtype=context.dtypes.activations).item()
        self._weight = weight.to(device, context.dtypes.weights, copy=True)
        self._all_columns = torch.arange(weight.shape[1], device=device)
        self._sites = FusedSites(context.shard, [Site(role)])

    def __call__(self, ids: InputIds, loras: LoRABatch, backend: Backend) -> Tensor:
        base_ids = ids.on_device
        if ids.vocab_size > len(self._weight):
            # An added token reads the last row at first. Its adapter always replaces that.
            base_ids = base_ids.clamp(max=len(self._weight) - 1)
        y = self._weight.index_select(0, base_ids).to(backend.activation_dtype)
        self._replace_rows(y, ids.on_host, loras)
        self._add_lora(y, ids.on_host, loras, backend)
        if loras.sites.affine & self._sites.mask and loras.metadata:
            backend.affine(y, y, self._sites.projection, loras.metadata.mapping)
        if self._multiplier != 1:
            y *= self._multiplier
        return y

    def _replace_rows(self, y: Tensor, ids: Ints, loras: LoRABatch) -> None:
        """Put an adapter's own embedding in place of the base's, for the ids that it has one."""
        for adapter, tokens in loras.by_adapter(lambda layout: self._role in layout.replaced_rows):
            replaced = adapter.layout.replaced_rows[self._role]
            places = np.searchsorted(replaced.ids, ids[tokens]).astype(np.int32)
            places = places.clip(max=len(replaced.ids) - 1)
            is_replaced = replaced.ids[places] == ids[tokens]
            if not is_replaced.any():
                continue
            targets, rows = upload_all(y.device, tokens[is_replaced], places[is_replaced])
            values = loras.pool.gather(
                adapter.descriptor_page, replaced.values, rows[:, None], self._all_columns
            )
            y[targets] = values.to(y.dtype)

    def _add_lora(self, y: Tensor, ids: Ints, loras: LoRABatch, backend: Backend) -> None:
        """y[token] += scale * B @ A[:, id]"""
        for adapter, tokens in loras.by_adapter(lambda layout: self._role in layout.lookup_factors):
            factors = adapter.layout.lookup_factors[self._role]
            targets, columns = upload_all(y.device, tokens, ids[tokens])
            all_ranks = torch.arange(factors.a.num_rows, device=y.device)
            shrunk = loras.pool.gather(
                adapter.descriptor_page, factors.a, all_ranks, columns[:, None]
            )
            expanded = backend.paged_linear(
                shrunk.to(y.dtype), loras.pool, adapter.descriptor_page, factors.b
            )
            y[targets] += expanded * factors.scale
