"""Keeps the sampler to the tokens that grammars and `min_tokens` allow."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from lora_kernels.pool import ceil_div
from lora_serve.engine.plan import GrammarMask, TokenBan
from lora_serve.model.transfer import upload, upload_all


def apply_grammar_masks(logits: Tensor, masks: Sequence[GrammarMask]) -> None:
    """Set the logits of the tokens that each grammar forbids to minus infinity, in place."""
    vocab_size = logits.shape[1]
    num_bytes = ceil_div(vocab_size, 8)
    rows = upload(logits.device, np.array([mask.logits_row for mask in masks]))
    bits, bitmasks = upload_all(
        logits.device,
        (1 << np.arange(8)).astype(np.uint8),
        np.stack([np.frombuffer(mask.bitmask, np.uint8, num_bytes) for mask in masks]),
    )
    is_forbidden = (bitmasks[:, :, None] & bits).flatten(1)[:, :vocab_size] == 0
    logits[rows] = logits[rows].masked_fill(is_forbidden, -torch.inf)


def apply_token_bans(logits: Tensor, bans: Sequence[TokenBan]) -> None:
    """Set the banned tokens' logits to minus infinity, in place.

    A row that would have no token left, as when its grammar is complete, stays as it was.
    """
    vocab_size = logits.shape[1]
    places = [
        (ban.logits_row, token_id)
        for ban in bans
        for token_id in ban.token_ids
        if 0 <= token_id < vocab_size
    ]
    if not places:
        return
    rows, token_ids = upload_all(logits.device, *np.array(places).T.copy())
    unbanned = logits[rows, token_ids]
    banned = torch.full_like(unbanned, -torch.inf)
    logits[rows, token_ids] = banned
    has_no_token = logits.amax(dim=-1).isneginf()
    logits[rows, token_ids] = torch.where(has_no_token[rows], unbanned, banned)
