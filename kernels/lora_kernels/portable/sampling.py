"""Penalties and filters in plain torch, as their formulas state them."""

import torch
from torch import Tensor

from lora_kernels.metadata import FREQUENCY, PRESENCE, REPETITION, Filters, PenaltyMetadata


def apply_penalties(logits: Tensor, penalties: PenaltyMetadata) -> None:
    """Count each row's tokens over the whole vocabulary, and rewrite the row."""
    old = logits[penalties.rows]
    positions = torch.arange(penalties.max_seq_len, device=logits.device)
    token_ids = penalties.histories[penalties.slots, : penalties.max_seq_len]
    is_seen = positions < penalties.seq_lens[:, None]
    is_output = is_seen & (positions >= penalties.prompt_lens[:, None])
    seen_counts = _sum_by_token(old, token_ids, is_seen)
    output_counts = _sum_by_token(old, token_ids, is_output)

    repetition = penalties.strengths[:, REPETITION, None].float()
    frequency = penalties.strengths[:, FREQUENCY, None].float()
    presence = penalties.strengths[:, PRESENCE, None].float()
    repeated = torch.where(old > 0, old / repetition, old * repetition)
    shifts = -frequency * output_counts - presence * (output_counts > 0)

    offsets = torch.arange(penalties.max_bias_count, device=logits.device)
    is_own = offsets < penalties.bias_counts[:, None]
    places = (penalties.bias_starts[:, None] + offsets) * is_own
    biases = penalties.biases[places] * is_own
    shifts += _sum_by_token(old, penalties.biased_token_ids[places], biases)
    logits[penalties.rows] = torch.where(seen_counts > 0, repeated, old) + shifts


def truncate(probs: Tensor, filters: Filters) -> None:
    """Sort the rows that ask, and read the least probability to keep from their running sums."""
    own_probs = probs[filters.rows]
    top_p = filters.top_p[:, None]
    sorted_probs = own_probs.sort(dim=-1, descending=True).values
    cumulative = sorted_probs.cumsum(dim=-1)

    last_in_top_k = filters.top_k[:, None].long() - 1
    last_in_top_p = torch.searchsorted(cumulative, top_p * cumulative.gather(1, last_in_top_k))
    last_kept = torch.where(top_p < 1, last_in_top_p.minimum(last_in_top_k), last_in_top_k)
    least = sorted_probs.gather(1, last_kept).maximum(filters.min_p[:, None] * sorted_probs[:, :1])
    probs[filters.rows] = own_probs.masked_fill_(own_probs < least, 0)


def _sum_by_token(like: Tensor, token_ids: Tensor, weights: Tensor) -> Tensor:
    """Add up each row's weights in the columns of their tokens, if `like` has such columns."""
    is_inside = (token_ids >= 0) & (token_ids < like.shape[1])
    columns = (token_ids * is_inside).long()
    return torch.zeros_like(like).scatter_add_(1, columns, weights.float() * is_inside)
