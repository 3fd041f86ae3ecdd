"""Merges the results of a context's splits."""

import triton.language as tl
from torch import Tensor

from lora_kernels.pool import ceil_div
from lora_kernels.triton.jit import kernel, power_of_two

FLOOR = tl.constexpr(-1e30)
"""Below every score, but finite: a lane that has seen nothing yet must not compute inf - inf."""
_OUTPUTS_PER_PROGRAM = 512
_SPLITS_AT_ONCE = tl.constexpr(8)


def merge(y: Tensor, partials: Tensor, log_totals: Tensor, token_partials: Tensor) -> None:
    """Launch `merge_splits`, with a program for each token and few heads."""
    _, num_heads, head_dim = partials.shape
    columns = power_of_two(head_dim)
    heads_per_program = ceil_div(_OUTPUTS_PER_PROGRAM, columns)
    merge_splits[len(y), ceil_div(num_heads, heads_per_program)](
        y,
        partials,
        log_totals,
        token_partials,
        NUM_HEADS=num_heads,
        HEAD_DIM=head_dim,
        HEADS=heads_per_program,
        COLUMNS=columns,
    )


@kernel("y", "partials")
def merge_splits(
    y: tl.tensor,
    partials: tl.tensor,
    log_totals: tl.tensor,
    token_partials: tl.tensor,
    NUM_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    HEADS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """y[token, head] = the mean of its splits' partials, weighted by their softmax totals."""
    token = tl.program_id(0).to(tl.int64)
    first_partial = tl.load(token_partials + 2 * token).to(tl.int64)
    num_splits = tl.load(token_partials + 2 * token + 1)
    if num_splits == 0:
        return
    heads = tl.program_id(1) * HEADS + tl.arange(0, HEADS)[:, None]
    columns = tl.arange(0, COLUMNS)[None, :]
    is_inside = (heads < NUM_HEADS) & (columns < HEAD_DIM)

    peak = tl.full((HEADS, 1), FLOOR, tl.float32)
    total = tl.zeros((HEADS, 1), tl.float32)
    output = tl.zeros((HEADS, COLUMNS), tl.float32)
    for first in range(0, num_splits, _SPLITS_AT_ONCE):
        splits = first + tl.arange(0, _SPLITS_AT_ONCE)[:, None, None]
        rows = (first_partial + splits) * NUM_HEADS + heads[None, :, :]
        is_split = (splits < num_splits) & (heads < NUM_HEADS)[None, :, :]
        logs = tl.load(log_totals + rows, mask=is_split, other=FLOOR)
        sources = partials + rows * HEAD_DIM + columns[None, :, :]
        outputs = tl.load(sources, mask=is_split & is_inside[None, :, :], other=0.0)

        new_peak = tl.maximum(peak, tl.max(logs, axis=0))
        weights = tl.exp2(logs - new_peak[None, :, :])
        decay = tl.exp2(peak - new_peak)
        total = total * decay + tl.sum(weights, axis=0)
        output = output * decay + tl.sum(outputs * weights, axis=0)
        peak = new_peak
    tl.store(y + (token * NUM_HEADS + heads) * HEAD_DIM + columns, output / total, mask=is_inside)
