"""Medusa heads: guesses at the tokens after the next one. The model checks them in the following step."""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import silu

from lora_kernels.interface import Backend
from lora_kernels.pool import Pool
from lora_serve.engine.plan import StepPlan
from lora_serve.model.batch import Installed, Rows, upload
from lora_serve.model.vocabulary import Head


def draft(plan: StepPlan, hidden: Tensor, picks: Tensor, rows: Rows, head: Head, backend: Backend) -> Tensor:
    """[drafters, the most heads], padded with -1. `hidden`, `picks` and `rows` are those of the logits."""
    states = hidden[_last_accepted(plan, picks)]
    entries = rows.entries[[logit for logit, _ in plan.drafters]]
    adapters = {entry: rows.installed[entry] for entry in entries.tolist()}
    most_heads = max(len(adapter.contents.medusa_heads) for adapter in adapters.values())
    drafts = torch.full((len(entries), most_heads), -1, device=hidden.device)
    for entry, adapter in adapters.items():
        (own,) = upload(hidden.device, np.flatnonzero(entries == entry))
        logits = head.gather(_head_logits(states[own], adapter, rows.pool, head, backend))
        guesses = backend.argmax(logits[:, : adapter.contents.vocab_size]).view(-1, len(own))
        drafts[own, : len(guesses)] = guesses.T
    return drafts


def _last_accepted(plan: StepPlan, picks: Tensor) -> Tensor:
    """For each drafter, the logit of the last row whose token was right."""
    firsts, counts = np.array(plan.drafters).T
    offsets = np.arange(counts.max())
    logits = np.minimum(firsts[:, None] + offsets, len(plan.logit_rows) - 1)
    following = plan.tokens[np.minimum(plan.logit_rows[logits] + 1, len(plan.tokens) - 1)]
    first, checked, fed = upload(
        picks.device, firsts, logits, np.where(offsets < counts[:, None], following, -2)
    )
    return first + (picks[checked] == fed).cumprod(dim=1).sum(dim=1)


def _head_logits(states: Tensor, adapter: Installed, pool: Pool, head: Head, backend: Backend) -> Tensor:
    """This shard's share of each head's logits, one head after another."""
    descriptor, heads = adapter.descriptor, adapter.contents.medusa_heads
    columns = torch.arange(states.shape[1], device=states.device)
    ends = []
    for blocks, _ in heads:
        x = states
        for weight, bias in blocks:
            inner = backend.paged_linear(x, pool, descriptor, weight)
            x = x + silu(inner + pool.gather(descriptor, bias, columns[:1], columns).to(x.dtype))
        ends.append(x)
    if not any(output for _, output in heads):
        return head.base_share(torch.cat(ends))  # one pass over the model's head serves them all
    return torch.cat(
        [
            backend.paged_linear(x, pool, descriptor, output) if output else head.base_share(x)
            for x, (_, output) in zip(ends, heads, strict=True)
        ]
    )
