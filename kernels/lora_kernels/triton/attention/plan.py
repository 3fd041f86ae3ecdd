"""Cuts a step's attention into *tasks* of about equal length, on the device.

A task is a *chunk*, a few tokens of one sequence, with one *split* of the context that they see.
Each is run by one program for each KV head. A launch's work is counted in *steps*, the turns of
those programs' loops. It is divided into equal *shares*, and a context that is longer than a share
is split. So one long context cannot hold up a batch of short ones, and a small batch still occupies
the chip.

The lengths are read from device memory, so a graph plans anew at each replay.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from lora_kernels.metadata import AttentionMetadata
from lora_kernels.pool import ceil_div
from lora_kernels.triton.jit import kernel

MAX_SPLITS = 64
_TASK_WORDS = tl.constexpr(8)
_BLOCK = tl.constexpr(128)
"""The sequences, tasks or tokens that the planner handles at once."""


class Task(NamedTuple):
    """One row of a launch's table of tasks, as a kernel sees it."""

    seq: tl.tensor
    first_token: tl.tensor
    num_tokens: tl.tensor
    """0 in the rows that are left over."""
    first_position: tl.tensor
    start: tl.tensor
    end: tl.tensor
    """The split's positions. There may be none."""
    num_splits: tl.tensor
    first_partial: tl.tensor
    """Where the first token's result goes if there are several splits. The next token's lies
    `num_splits` rows on."""


class Cut(NamedTuple):
    """How the work of one launch is cut."""

    query_lens: range
    """The launch takes the sequences that have so many tokens in the step."""
    chunk_len: int
    step_len: int
    window: int | None
    min_share: int
    """In steps. Below this, merging would cost more than splitting saves."""
    min_shares: int
    max_shares: int
    """Between these bounds there is a share for each chunk, so a share is a mean chunk's work."""
    max_splits: int


class Plan(NamedTuple):
    """The tables of one kind of layer, for one step."""

    tasks: list[Tensor]
    """[most tasks, 8] for each launch."""
    token_partials: Tensor
    """[num_tokens, 2] Each token's first row of partial results and their number, or zeros if its
    context is not split."""
    num_partials: int
    """A bound on those rows. It is 0 if no context can be split."""


def make_plan(cuts: tuple[Cut, ...], batch: AttentionMetadata) -> Plan:
    """Launch `plan_tasks` for each cut."""
    num_tokens = len(batch.positions)
    token_partials = batch.positions.new_zeros(num_tokens, 2)
    tasks = []
    num_partials = 0
    for cut in cuts:
        max_tasks, max_partials = _bounds(cut, batch)
        tasks.append(batch.positions.new_zeros(max_tasks, _TASK_WORDS.value))
        plan_tasks[batch.num_seqs,](
            tasks[-1],
            token_partials,
            batch.query_start_loc,
            batch.positions,
            batch.num_seqs,
            first_partial=num_partials,
            min_query_len=cut.query_lens.start,
            max_query_len=cut.query_lens.stop - 1,
            chunk_len=cut.chunk_len,
            step_len=cut.step_len,
            window=cut.window or batch.max_seq_len,
            min_share=cut.min_share,
            min_shares=cut.min_shares,
            max_shares=cut.max_shares,
            max_splits=cut.max_splits,
        )
        num_partials += max_partials
    return Plan(tasks, token_partials, num_partials)


def _bounds(cut: Cut, batch: AttentionMetadata) -> tuple[int, int]:
    """Return the most tasks, and the most rows of partial results, that any lengths could need."""
    num_tokens = len(batch.positions)
    longest_query = cut.query_lens.stop - 1
    longest_chunk = min(longest_query, cut.chunk_len)
    num_chunks = min(batch.num_seqs, num_tokens // cut.query_lens.start)
    if longest_query > cut.chunk_len:
        num_chunks += (num_tokens - num_chunks) // cut.chunk_len

    longest_context = min(batch.max_seq_len, (cut.window or batch.max_seq_len) + longest_chunk - 1)
    num_splits = min(ceil_div(longest_context, cut.min_share * cut.step_len), cut.max_splits)
    if num_splits == 1:
        return num_chunks, 0
    # Rounding up costs a chunk less than one split, and only a chunk of over a share is split.
    num_shares = min(max(num_chunks, cut.min_shares), cut.max_shares)
    max_tasks = min(num_chunks + num_shares, num_chunks * num_splits)
    return max_tasks, min(2 * num_shares * longest_chunk, num_tokens * num_splits)


class _Lengths(NamedTuple):
    """What the planner needs to measure any sequence."""

    query_start_loc: tl.tensor
    positions: tl.tensor
    num_seqs: tl.tensor
    min_query_len: tl.tensor
    max_query_len: tl.tensor
    chunk_len: tl.tensor
    step_len: tl.tensor
    window: tl.tensor


@kernel()
def plan_tasks(
    tasks: tl.tensor,
    token_partials: tl.tensor,
    query_start_loc: tl.tensor,
    positions: tl.tensor,
    num_seqs: tl.int32,
    first_partial: tl.int32,
    min_query_len: tl.int32,
    max_query_len: tl.int32,
    chunk_len: tl.int32,
    step_len: tl.int32,
    window: tl.int32,
    min_share: tl.int32,
    min_shares: tl.int32,
    max_shares: tl.int32,
    max_splits: tl.int32,
) -> None:
    """Write one sequence's tasks, after those of the sequences before it."""
    lengths = _Lengths(
        query_start_loc,
        positions,
        num_seqs,
        min_query_len,
        max_query_len,
        chunk_len,
        step_len,
        window,
    )
    seq = tl.program_id(0)
    query_len, num_chunks, num_steps = _measure(lengths, seq)
    if query_len == 0:
        return
    share = tl.maximum(_find_share(lengths, min_shares, max_shares), min_share)
    first_task, num_earlier_partials = _count_earlier(lengths, seq, share, max_splits)
    first_partial += num_earlier_partials
    num_splits = _count_splits(num_steps, share, max_splits)
    first_token = tl.load(query_start_loc + seq)
    first_position = tl.load(positions + first_token)

    for first in range(0, num_chunks * num_splits, _BLOCK):
        numbers = first + tl.arange(0, _BLOCK)
        # A prompt's last chunk sees the most, so it starts first.
        offsets = (num_chunks - 1 - numbers // num_splits) * chunk_len
        splits = numbers % num_splits
        num_tokens = tl.minimum(query_len - offsets, chunk_len)
        starts = tl.maximum(first_position + offsets - window + 1, 0)
        ends = first_position + offsets + num_tokens
        chunk_steps = _ceil_div(ends - starts, step_len)
        task = Task(
            seq,
            first_token + offsets,
            num_tokens,
            first_position + offsets,
            starts + chunk_steps * splits // num_splits * step_len,
            tl.minimum(starts + chunk_steps * (splits + 1) // num_splits * step_len, ends),
            num_splits,
            first_partial + offsets * num_splits + splits,
        )
        rows = tasks + (first_task + numbers) * _TASK_WORDS
        for word in tl.static_range(_TASK_WORDS):
            tl.store(rows + word, task[word], mask=numbers < num_chunks * num_splits)

    if num_splits > 1:
        for first in range(0, query_len, _BLOCK):
            tokens = first + tl.arange(0, _BLOCK)
            targets = token_partials + 2 * (first_token + tokens)
            tl.store(targets, first_partial + tokens * num_splits, mask=tokens < query_len)
            tl.store(targets + 1, num_splits, mask=tokens < query_len)


@triton.jit
def read_task(tasks: tl.tensor, number: tl.tensor) -> Task:
    """Load one row of a table of tasks."""
    row = tasks + number * _TASK_WORDS
    return Task(
        tl.load(row),
        tl.load(row + 1),
        tl.load(row + 2),
        tl.load(row + 3),
        tl.load(row + 4),
        tl.load(row + 5),
        tl.load(row + 6),
        tl.load(row + 7),
    )


@triton.jit
def _measure(lengths: _Lengths, seqs: tl.tensor) -> tuple:
    """Return the tokens and chunks of `seqs`, and the steps of each one's longest chunk.

    A sequence that is another launch's, or that does not exist, has no tokens and no chunks.
    """
    exists = seqs < lengths.num_seqs
    starts = tl.load(lengths.query_start_loc + seqs, mask=exists, other=0)
    query_lens = tl.load(lengths.query_start_loc + seqs + 1, mask=exists, other=0) - starts
    is_taken = (query_lens >= lengths.min_query_len) & (query_lens <= lengths.max_query_len)
    query_lens = tl.where(is_taken, query_lens, 0)
    seq_lens = tl.load(lengths.positions + starts, mask=is_taken, other=0) + query_lens
    num_seen = tl.minimum(seq_lens, lengths.window + tl.minimum(query_lens, lengths.chunk_len) - 1)
    num_chunks = _ceil_div(query_lens, lengths.chunk_len)
    return query_lens, num_chunks, _ceil_div(num_seen, lengths.step_len)


@triton.jit
def _find_share(lengths: _Lengths, min_shares: tl.tensor, max_shares: tl.tensor) -> tl.tensor:
    """Return how many steps one task should take at most."""
    all_chunks = tl.full((), 0, tl.int32)
    all_steps = tl.full((), 0, tl.int32)
    for first in range(0, lengths.num_seqs, _BLOCK):
        _, num_chunks, num_steps = _measure(lengths, first + tl.arange(0, _BLOCK))
        all_chunks += tl.sum(num_chunks, axis=0)
        all_steps += tl.sum(num_chunks * num_steps, axis=0)
    return _ceil_div(all_steps, tl.minimum(tl.maximum(all_chunks, min_shares), max_shares))


@triton.jit
def _count_earlier(
    lengths: _Lengths, seq: tl.tensor, share: tl.tensor, max_splits: tl.tensor
) -> tuple:
    """Count the tasks, and the rows of partial results, of the sequences before `seq`."""
    num_tasks = tl.full((), 0, tl.int32)
    num_partials = tl.full((), 0, tl.int32)
    for first in range(0, seq, _BLOCK):
        seqs = first + tl.arange(0, _BLOCK)
        query_lens, num_chunks, num_steps = _measure(lengths, seqs)
        num_splits = tl.where(seqs < seq, _count_splits(num_steps, share, max_splits), 0)
        num_tasks += tl.sum(num_chunks * num_splits, axis=0)
        num_partials += tl.sum(tl.where(num_splits > 1, query_lens * num_splits, 0), axis=0)
    return num_tasks, num_partials


@triton.jit
def _count_splits(num_steps: tl.tensor, share: tl.tensor, max_splits: tl.tensor) -> tl.tensor:
    return tl.minimum(_ceil_div(num_steps, share), max_splits)


@triton.jit
def _ceil_div(numerator: tl.tensor, denominator: tl.tensor) -> tl.tensor:
    return (numerator + denominator - 1) // denominator
