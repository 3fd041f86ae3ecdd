"""From the scheduler's batch to the arrays of a `StepPlan`."""

from array import array
from collections.abc import Iterable
from itertools import accumulate

import numpy as np

from lora_serve.engine.cache.adapter_cache import AdapterHandle
from lora_serve.engine.plan import (
    PENDING,
    SAMPLING_DTYPE,
    Drafter,
    GrammarMask,
    Ints,
    NewSeq,
    Penalties,
    StepPlan,
)
from lora_serve.engine.sequence import ScheduledSeq, Sequence

_SAMPLE = -1
"""The target of a row of logits from which a token is sampled."""


def build_plan(batch: list[ScheduledSeq], step_id: int | None) -> StepPlan:
    """Describe a batch for the workers. This changes no sequence."""
    seqs = [scheduled.seq for scheduled in batch]
    query_lens = _ints([scheduled.num_tokens for scheduled in batch])
    query_start_loc = _start_loc(query_lens.tolist())
    starts = [seq.num_computed_tokens + seq.num_in_flight_tokens for seq in seqs]
    token_indices = np.arange(query_start_loc[-1], dtype=np.int32)
    positions = token_indices + (_ints(starts) - query_start_loc[:-1]).repeat(query_lens)

    inputs = _TokensAndLogits(len(batch))
    for (seq, num_tokens), start in zip(batch, starts, strict=True):
        inputs.add(seq, start, num_tokens)
    sampling = np.frombuffer(b"".join([seq.packed_sampling for seq in seqs]), SAMPLING_DTYPE)

    block_tables, block_table_starts = _join_block_tables(seqs)
    adapters, seq_lora_indices = _index_adapters(seqs)
    new_seqs = [_new_seq(seq) for seq in seqs if seq.has_penalties and not seq.is_slot_filled]
    return StepPlan(
        step_id=step_id,
        input_ids=_ints(inputs.input_ids),
        pending_rows=_ints(inputs.pending_rows),
        positions=positions,
        query_start_loc=query_start_loc,
        state_lens=query_lens - inputs.nums_draft_tokens,
        rope_offsets=_ints([seq.rope_offset for seq in seqs]),
        block_tables=block_tables,
        block_table_starts=block_table_starts,
        adapters=adapters,
        token_lora_indices=seq_lora_indices.repeat(query_lens),
        logits_indices=_ints(inputs.logits_indices),
        logits_start_loc=_start_loc(inputs.nums_logits),
        target_token_ids=_ints(inputs.target_token_ids),
        sampling=sampling.repeat(inputs.nums_logits),
        slots=_ints([seq.slot if seq.has_penalties else -1 for seq in seqs]),
        new_seqs=tuple(new_seqs),
        grammar_masks=tuple(inputs.grammar_masks),
        drafters=tuple(inputs.drafters),
    )


class _TokensAndLogits:
    """Collects the tokens that each sequence feeds, and the logits that it wants back."""

    def __init__(self, num_seqs: int) -> None:
        self.input_ids = array("i")
        self.pending_rows = array("i")
        self.logits_indices = array("i")
        self.target_token_ids = array("i")
        self.nums_logits: list[int] = []
        self.nums_draft_tokens = np.zeros(num_seqs, np.int32)
        self.grammar_masks: list[GrammarMask] = []
        self.drafters: list[Drafter] = []

    def add(self, seq: Sequence, start: int, num_tokens: int) -> None:
        if start == len(seq.token_ids):
            self.pending_rows.append(seq.pending_row)
            self._add_decode(PENDING)
            return

        has_draft_heads = seq.adapter is not None and seq.adapter.num_draft_heads > 0
        is_decode = num_tokens == 1 and start == len(seq.token_ids) - 1
        if has_draft_heads or seq.grammar_masks or not is_decode:
            self._add_chunk(seq, start, num_tokens, has_draft_heads)
        else:
            self._add_decode(seq.token_ids[-1])

    def _add_decode(self, token_id: int) -> None:
        """Plain decoding has this short way, because it is most of what a large step does."""
        self.logits_indices.append(len(self.input_ids))
        self.input_ids.append(token_id)
        self.target_token_ids.append(_SAMPLE)
        self.nums_logits.append(1)

    def _add_chunk(self, seq: Sequence, start: int, num_tokens: int, has_draft_heads: bool) -> None:
        end = start + num_tokens
        last_position = len(seq.token_ids) - 1
        scored = range(max(start, seq.first_needed_logits), min(end, last_position))
        sampled = range(last_position, end)  # the last token, and then the drafts
        num_draft_tokens = max(0, len(sampled) - 1)
        self.nums_draft_tokens[len(self.nums_logits)] = num_draft_tokens

        position_to_index = len(self.input_ids) - start
        self.logits_indices.extend(position + position_to_index for position in scored)
        self.logits_indices.extend(position + position_to_index for position in sampled)
        self.nums_logits.append(len(scored) + len(sampled))

        self.input_ids.extend(seq.token_ids[start:end])
        self.input_ids.extend(seq.draft_token_ids[:num_draft_tokens])

        # The logits at one position score the token at the next.
        self.target_token_ids.extend(seq.token_ids[scored.start + 1 : scored.stop + 1])
        first_sampled_row = len(self.target_token_ids)
        self.target_token_ids.extend([_SAMPLE] * len(sampled))

        if sampled and has_draft_heads:
            self.drafters.append(Drafter(first_sampled_row, num_draft_tokens))
        if seq.grammar_masks:
            for index in range(len(sampled)):
                mask = GrammarMask(first_sampled_row + index, seq.grammar_masks[index])
                self.grammar_masks.append(mask)


def _join_block_tables(seqs: list[Sequence]) -> tuple[Ints, Ints]:
    """Return the plan's `block_tables` and `block_table_starts`."""
    pages = bytearray()
    starts = []
    for tables in zip(*[seq.block_tables for seq in seqs], strict=True):
        starts.append(_start_loc(map(len, tables), first=len(pages) // np.int32().itemsize))
        pages += b"".join(tables)
    return np.frombuffer(pages, np.int32), np.stack(starts)


def _index_adapters(seqs: list[Sequence]) -> tuple[tuple[AdapterHandle, ...], Ints]:
    """Return the batch's distinct adapters, and each sequence's place among them or -1."""
    places: dict[AdapterHandle, int] = {}
    indices = [
        places.setdefault(seq.adapter.handle, len(places)) if seq.adapter else -1 for seq in seqs
    ]
    return tuple(places), _ints(indices)


def _new_seq(seq: Sequence) -> NewSeq:
    return NewSeq(
        slot=seq.slot,
        penalties=Penalties.of(seq.request.params),
        token_ids=_ints(seq.token_ids),
        num_prompt_tokens=len(seq.request.prompt_token_ids),
    )


def _ints(values: "list[int] | array[int]") -> Ints:
    return np.array(values, np.int32)


def _start_loc(lengths: Iterable[int], first: int = 0) -> Ints:
    """Return where each of some runs starts when they lie end to end, and where the last ends."""
    return np.fromiter(accumulate(lengths, initial=first), np.int32)
