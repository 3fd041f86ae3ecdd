"""From the scheduler's batch to the arrays of a `StepPlan`."""

import numpy as np
from numpy.typing import ArrayLike

from lora_serve.engine.cache.adapter_cache import AdapterHandle, CachedAdapter
from lora_serve.engine.plan import (
    PENDING,
    SAMPLING_DTYPE,
    ClassifiedRow,
    Drafter,
    GrammarMask,
    Ints,
    NewSeq,
    Penalties,
    StepPlan,
    TokenBan,
)
from lora_serve.engine.sequence import ScheduledSeq, Sequence

Seqs = tuple[Sequence, ...]

_SAMPLE = -1
"""The target of a row of logits from which a token is sampled."""


def build_plan(batch: list[ScheduledSeq], step_id: int | None) -> StepPlan:
    """Describe a batch for the workers. This changes no sequence."""
    seqs, nums_tokens = zip(*batch, strict=True)
    starts = [seq.num_computed_tokens + seq.num_in_flight_tokens for seq in seqs]
    query_lens = _ints(nums_tokens)
    query_start_loc = _start_loc(query_lens)

    inputs = _TokensAndLogits(seqs, starts, nums_tokens)
    logits_start_loc = _start_loc(inputs.nums_logits)
    # A sequence's rows of the logits are those of its last tokens.
    first_logits_indices = query_start_loc[1:] - inputs.nums_logits
    sampling = np.frombuffer(b"".join([seq.packed_sampling for seq in seqs]), SAMPLING_DTYPE)

    block_tables, block_table_starts = _join_block_tables(seqs)
    adapters, seq_lora_indices = _index_adapters(seqs)
    new_seqs = [_new_seq(seq) for seq in seqs if seq.has_penalties and not seq.is_slot_filled]
    token_bans = [
        ban
        for index, seq in enumerate(seqs)
        if seq.min_len
        for ban in _token_bans(seq, starts[index] + nums_tokens[index], logits_start_loc[index + 1])
    ]
    return StepPlan(
        step_id=step_id,
        input_ids=_ints(inputs.input_ids),
        pending_rows=_ints(inputs.pending_rows),
        positions=_ranges(_ints(starts), query_lens, query_start_loc),
        query_start_loc=query_start_loc,
        state_lens=query_lens - inputs.nums_draft_tokens,
        rope_offsets=_ints([seq.rope_offset for seq in seqs]),
        block_tables=block_tables,
        block_table_starts=block_table_starts,
        adapters=adapters,
        token_lora_indices=seq_lora_indices.repeat(query_lens),
        logits_indices=_ranges(first_logits_indices, inputs.nums_logits, logits_start_loc),
        logits_start_loc=logits_start_loc,
        target_token_ids=_ints(inputs.target_token_ids),
        sampling=sampling.repeat(inputs.nums_logits),
        slots=_ints([seq.slot if seq.has_penalties else -1 for seq in seqs]),
        new_seqs=tuple(new_seqs),
        grammar_masks=tuple(inputs.grammar_masks),
        drafters=tuple(inputs.drafters),
        classified_rows=tuple(inputs.classified_rows),
        token_bans=tuple(token_bans),
    )


class _TokensAndLogits:
    """Collects the tokens that each sequence feeds, and the logits that it wants back."""

    def __init__(self, seqs: Seqs, starts: list[int], nums_tokens: tuple[int, ...]) -> None:
        self.input_ids: list[int] = []
        self.pending_rows: list[int] = []
        self.target_token_ids: list[int] = []
        self.nums_logits = np.ones(len(seqs), np.int32)
        self.nums_draft_tokens = np.zeros(len(seqs), np.int32)
        self.grammar_masks: list[GrammarMask] = []
        self.drafters: list[Drafter] = []
        self.classified_rows: list[ClassifiedRow] = []

        # Plain decoding has two short ways, because it is most of what a large step does.
        for index, seq in enumerate(seqs):
            num_known_tokens = len(seq.token_ids) - starts[index]
            if not num_known_tokens:
                self.input_ids.append(PENDING)
                self.pending_rows.append(seq.pending_row)
                self.target_token_ids.append(_SAMPLE)
            elif num_known_tokens == nums_tokens[index] == 1 and not (
                seq.needs_tokens_on_host or seq.num_labels
            ):
                self.input_ids.append(seq.token_ids[-1])
                self.target_token_ids.append(_SAMPLE)
            else:
                self._add_chunk(index, seq, starts[index], nums_tokens[index])

    def _add_chunk(self, index: int, seq: Sequence, start: int, num_tokens: int) -> None:
        end = start + num_tokens
        last_position = len(seq.token_ids) - 1
        scored = range(max(start, seq.first_needed_logits), min(end, last_position))
        sampled = range(last_position, end)  # the last token, and then the drafts
        num_draft_tokens = max(0, len(sampled) - 1)
        self.nums_logits[index] = len(scored) + len(sampled)
        self.nums_draft_tokens[index] = num_draft_tokens

        self.input_ids += seq.token_ids[start:end]
        self.input_ids += seq.draft_token_ids[:num_draft_tokens]

        # The logits at one position score the token at the next.
        self.target_token_ids += seq.token_ids[scored.start + 1 : scored.stop + 1]
        first_sampled_row = len(self.target_token_ids)
        self.target_token_ids += [_SAMPLE] * len(sampled)

        if sampled and seq.adapter and seq.adapter.num_draft_heads:
            self.drafters.append(Drafter(first_sampled_row, num_draft_tokens))
        if sampled and seq.num_labels:
            self.classified_rows.append(ClassifiedRow(first_sampled_row, seq.num_labels))
        if seq.grammar_masks:
            for offset in range(len(sampled)):
                mask = GrammarMask(first_sampled_row + offset, seq.grammar_masks[offset])
                self.grammar_masks.append(mask)


def _token_bans(seq: Sequence, end: int, end_row: int) -> list[TokenBan]:
    """Ban the end tokens where a sequence samples too early to end. It feeds tokens up to `end`.

    The position alone decides, so this also holds for a draft's row and after a pending token.
    """
    request = seq.request
    # As in vLLM, `ignore_eos` does not lift the ban.
    token_ids = tuple(request.eos_token_ids.union(request.params.stop_token_ids))
    first_sampled = len(seq.token_ids) - 1
    first_fed = seq.num_computed_tokens + seq.num_in_flight_tokens
    positions = range(max(first_sampled, first_fed), min(end, seq.min_len - 1))
    return [TokenBan(int(end_row) - end + position, token_ids) for position in positions]


def _join_block_tables(seqs: Seqs) -> tuple[Ints, Ints]:
    """Return the plan's `block_tables` and `block_table_starts`."""
    pages = bytearray()
    starts = []
    for tables in zip(*[seq.block_tables for seq in seqs], strict=True):
        table_lens = _ints(list(map(len, tables)))
        starts.append(_start_loc(table_lens) + len(pages) // table_lens.itemsize)
        pages += b"".join(tables)
    return np.frombuffer(pages, np.int32), np.stack(starts)


def _index_adapters(seqs: Seqs) -> tuple[tuple[AdapterHandle, ...], Ints]:
    """Return the batch's distinct adapters, and each sequence's place among them or -1."""
    places: dict[CachedAdapter, int] = {}
    indices = [places.setdefault(seq.adapter, len(places)) if seq.adapter else -1 for seq in seqs]
    return tuple([adapter.handle for adapter in places]), _ints(indices)


def _new_seq(seq: Sequence) -> NewSeq:
    return NewSeq(
        slot=seq.slot,
        penalties=Penalties.of(seq.request.params),
        token_ids=_ints(seq.token_ids),
        num_prompt_tokens=len(seq.request.prompt_token_ids),
    )


def _ints(values: ArrayLike) -> Ints:
    return np.array(values, np.int32)


def _start_loc(lengths: Ints) -> Ints:
    """Return where each of some runs starts when they lie end to end, and where the last ends."""
    start_loc = np.zeros(len(lengths) + 1, np.int32)
    lengths.cumsum(out=start_loc[1:])
    return start_loc


def _ranges(firsts: Ints, lengths: Ints, start_loc: Ints) -> Ints:
    """Return runs of consecutive numbers from each of `firsts`, end to end."""
    return np.arange(start_loc[-1], dtype=np.int32) + (firsts - start_loc[:-1]).repeat(lengths)
