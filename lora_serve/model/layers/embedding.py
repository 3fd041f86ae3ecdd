"""The two ends of the model, where an adapter may replace rows or add tokens."""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from lora_kernels.metadata import Projection
from lora_serve.checkpoint.spec import Role, Site
from lora_serve.engine.plan import Ints
from lora_serve.model.forward_batch import LoRABatch, upload
from lora_serve.model.layers.linear import AdaptedLinear, BuildContext
from lora_serve.model.sharding import share

COMMON_TOKENS = 8192
"""Drafts choose among so many, or a sixth of the vocabulary if that is more."""


class Embedding:
    """A token or position embedding. Every shard holds all of it."""

    def __init__(self, parts: BuildContext, role: Role) -> None:
        backend = self._backend = parts.backend
        self._role = role
        self._table = parts.weights.stored(Site(role)).to(
            backend.device, backend.weight_dtype, copy=True
        )
        self._columns = torch.arange(self._table.shape[1], device=backend.device)
        self._projection = Projection(parts.shard.site_indices[Site(role)], (len(self._columns),))

    def __call__(self, ids: Ints, rows: LoRABatch) -> Tensor:
        backend, pool, role = self._backend, rows.pool, self._role
        (known,) = upload(
            backend.device, np.minimum(ids, len(self._table) - 1)
        )  # added tokens are replaced
        y = self._table.index_select(0, known).to(backend.dtype)

        for adapter, own in rows.by_adapter(lambda contents: role in contents.replaced_rows):
            replaced, values = adapter.contents.replaced_rows[role]
            places = (
                np.searchsorted(replaced.numpy(), ids[own])
                .clip(max=len(replaced) - 1)
                .astype(np.int32)
            )
            if (hit := replaced.numpy()[places] == ids[own]).any():
                targets, sources = upload(backend.device, own[hit], places[hit])
                found = pool.gather(adapter.descriptor, values, sources[:, None], self._columns)
                y[targets] = found.to(y.dtype)

        for adapter, own in rows.by_adapter(lambda contents: role in contents.lookup_factors):
            a, b, scale = adapter.contents.lookup_factors[role]
            targets, columns = upload(backend.device, own, ids[own])
            ranks = torch.arange(a.num_rows, device=backend.device)
            shrunk = pool.gather(adapter.descriptor, a, ranks, columns[:, None]).to(y.dtype)
            y[targets] += backend.paged_linear(shrunk, pool, adapter.descriptor, b) * scale

        if rows.affine_sites >> self._projection.first_site & 1 and (table := rows.adapters.table):
            backend.affine(y, y, self._projection, table)
        return y


class LMHead:
    """Each shard computes the logits of its share of the vocabulary."""

    def __init__(self, parts: BuildContext) -> None:
        self._backend = parts.backend
        self._collective = parts.tp_group
        self._linear = AdaptedLinear(parts, [Role.HEAD], None)
        self._vocab_size = parts.shard.spec.vocab_size
        common = min(max(COMMON_TOKENS, self._vocab_size // 6), self._linear.base.outputs)
        self._common = parts.backend.first_outputs(self._linear.base, common)

    def __call__(self, hidden: Tensor, rows: LoRABatch) -> Tensor:
        """Float32 logits, at least as wide as each row's vocabulary. What lies past that is meaningless."""
        backend = self._backend
        local = backend.linear(hidden, self._linear.base)
        for adapter, own in rows.by_adapter(lambda contents: Role.HEAD in contents.replaced_rows):
            replaced, values = adapter.contents.replaced_rows[Role.HEAD]
            targets, columns = upload(backend.device, own, replaced.int().numpy())
            own_logits = backend.paged_linear(
                hidden[targets], rows.pool, adapter.descriptor, values
            )
            local[targets[:, None], columns] = own_logits
        if rows.acts_at(self._linear.sites):
            self._linear.adapt(local, hidden, rows.adapters)
        logits = self.gather(local).float()

        for adapter, own in rows.by_adapter(lambda contents: contents.added_head_rows):
            added, width = adapter.contents.added_head_rows, adapter.contents.vocab_size
            assert added
            (targets,) = upload(backend.device, own)
            logits = pad(logits, (0, max(0, width - logits.shape[1])))
            extra = backend.paged_linear(hidden[targets], rows.pool, adapter.descriptor, added)
            logits[targets, self._vocab_size : width] = extra.float()
        return logits

    def draft_logits(self, hidden: Tensor, latest_token: int) -> Tensor:
        """The base's, cut short to spare most of a second pass over the weight.

        Tokenizers number common tokens first. A rare `latest_token` may mean another language, and gets all.
        """
        if self._collective.tp_size == 1 and latest_token < self._common.outputs:
            return self._backend.linear(hidden, self._common)
        return self.gather(self._backend.linear(hidden, self._linear.base))

    def gather(self, local: Tensor) -> Tensor:
        """The shards' shares, side by side."""
        if (size := self._collective.tp_size) == 1:
            return local
        widths = [len(share(self._vocab_size, size, rank)) for rank in range(size)]
        parts = self._collective.all_gather(pad(local, (0, max(widths) - local.shape[1])))
        return torch.cat(
            [part[:, :width] for part, width in zip(parts, widths, strict=True)], dim=1
        )
