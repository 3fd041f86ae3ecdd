"""The one description of a step that every shard gets, and the one function that builds it."""

from array import array
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from lora_serve.engine.cache.adapter_cache import AdapterHandle
from lora_serve.engine.capacity import BLOCK_SIZE
from lora_serve.engine.request import SamplingParams
from lora_serve.engine.sched.sequence import SAMPLING_FIELDS, Sequence

Ints = NDArray[np.int32]
ScheduledSeq = tuple[Sequence, int]
"""A sequence, and how many rows it feeds: tokens from `computed` on, then drafts."""


class InvalidPlanError(Exception):
    """A bug, caught before a kernel could turn it into wrong text."""


class Penalties(NamedTuple):
    """What changes a sequence's logits before they are sampled."""

    presence: float
    frequency: float
    repetition: float
    biased_token_ids: NDArray[np.int64]
    biases: NDArray[np.float32]

    @classmethod
    def of(cls, params: SamplingParams) -> "Penalties":
        token_ids = np.fromiter(params.logit_bias, np.int64)
        biases = np.fromiter(params.logit_bias.values(), np.float32)
        return cls(
            params.presence_penalty,
            params.frequency_penalty,
            params.repetition_penalty,
            token_ids,
            biases,
        )


class NewSeq(NamedTuple):
    """A sequence with penalties that starts or resumes. The shards keep this in its slot."""

    slot: int
    penalties: Penalties
    token_ids: Ints
    num_prompt_tokens: int


class GrammarMask(NamedTuple):
    logit: int
    bits: bytes


@dataclass(frozen=True, slots=True)
class StepPlan:
    """n rows, of s sequences, of which m get logits."""

    input_ids: Ints
    """[n]"""
    positions: Ints
    """[n]"""
    query_start_loc: Ints
    """[s + 1]"""
    block_tables: Ints
    """The KV page tables, end to end."""
    block_table_starts: Ints
    """[s + 1]"""
    adapters: tuple[AdapterHandle, ...]
    token_lora_indices: Ints
    """[n] The index table: a place in `entries`, or -1 for the base model."""
    logits_indices: Ints
    """[m] The rows whose logits are wanted."""
    logits_start_loc: Ints
    """[s + 1]"""
    target_token_ids: Ints
    """[m] The prompt token to score, or -1 to sample one."""
    sampling: NDArray[np.void]
    """[m]"""
    slots: Ints
    """[s] -1 for a sequence without penalties."""
    new_seqs: tuple[NewSeq, ...]
    grammar_masks: tuple[GrammarMask, ...]
    drafters: tuple[tuple[int, int], ...]
    """For each sequence that wants drafts: the logit of its last real token, and how many drafts follow."""

    def __post_init__(self) -> None:
        for field in self.__slots__:
            if isinstance(value := getattr(self, field), np.ndarray):
                value.flags.writeable = False

    @property
    def query_lens(self) -> Ints:
        """[s]"""
        return self.query_start_loc[1:] - self.query_start_loc[:-1]

    def validate(self, pool_pages: int, max_length: int) -> None:
        """Check every index that a kernel will follow."""
        rows, counts = len(self.input_ids), self.query_lens
        _check(
            rows == len(self.positions) == len(self.token_lora_indices) == self.query_start_loc[-1],
            "row counts",
        )
        _check(self.query_start_loc[0] == 0 and (counts > 0).all(), "row_starts")
        offsets = (self.positions[self.query_start_loc[:-1]] - self.query_start_loc[:-1]).repeat(
            counts
        )
        _check((self.positions == offsets + np.arange(rows)).all(), "positions")
        _check(_within(self.positions, 0, max_length), "positions")
        _check(_within(self.block_table_starts, 0, len(self.block_tables) + 1), "page_starts")
        last_blocks = self.positions[self.query_start_loc[1:] - 1] // BLOCK_SIZE
        _check(
            (last_blocks < self.block_table_starts[1:] - self.block_table_starts[:-1]).all(),
            "page_starts",
        )
        _check(_within(self.block_tables, 0, pool_pages), "pages")
        _check(_within(self.token_lora_indices, -1, len(self.adapters)), "row_entries")
        _check(_within(self.logits_indices, 0, rows), "logit_rows")
        _check(
            len(self.logits_indices) == len(self.target_token_ids) == len(self.sampling),
            "logit counts",
        )
        _check(len(self.slots) == len(counts), "slots")


class StepResult(NamedTuple):
    """Lists with an item for each of the plan's logits, but for `drafts`."""

    token_ids: list[int]
    """-1 where the logits were not finite."""
    logprobs: list[float]
    """This and the next two are empty if nobody asked."""
    top_token_ids: list[list[int]]
    top_logprobs: list[list[float]]
    draft_token_ids: list[list[int]]
    """For each of the plan's drafters."""


def build_plan(chunks: list[ScheduledSeq]) -> StepPlan:
    tokens, firsts, logit_counts, targets = array("i"), [], [], array("i")
    entries: dict[AdapterHandle, int] = {}
    sequence_entries, logit_rows = [], array("i")
    new_seqs = []
    masks: list[GrammarMask] = []
    drafters = []

    for sequence, count in chunks:
        start, length, resident = (
            sequence.num_computed_tokens,
            len(sequence.token_ids),
            sequence.adapter,
        )
        firsts.append(start)
        sequence_entries.append(
            entries.setdefault(resident.handle, len(entries)) if resident else -1
        )
        if sequence.has_penalties and not sequence.is_in_slot:
            new_seqs.append(_describe(sequence))
        has_heads = resident and resident.num_draft_heads
        if start + 1 == length and count == 1 and not sequence.grammar_masks and not has_heads:
            # Plain decoding, kept short because it is most of what a large step does.
            logit_rows.append(len(tokens))
            tokens.append(sequence.token_ids[start])
            targets.append(-1)
            logit_counts.append(1)
            continue

        end = start + count
        known = sequence.token_ids + array("i", sequence.draft_token_ids)
        scored = range(max(start, sequence.first_needed_logits), min(end, length - 1))
        sampled = range(length - 1, end)
        logit_rows.extend(len(tokens) + position - start for position in (*scored, *sampled))
        tokens += known[start:end]
        targets += known[scored.start + 1 : scored.stop + 1]
        if sampled and has_heads:
            drafters.append((len(targets), len(sampled) - 1))
        if sequence.grammar_masks:
            masks += (
                GrammarMask(len(targets) + i, sequence.grammar_masks[i])
                for i in range(len(sampled))
            )
        targets.extend([-1] * len(sampled))
        logit_counts.append(len(scored) + len(sampled))

    counts = _ints([count for _, count in chunks])
    row_starts = _starts(counts)
    sampling = np.frombuffer(b"".join([sequence.sampling for sequence, _ in chunks]), _SAMPLING)
    return StepPlan(
        input_ids=_ints(tokens),
        positions=np.repeat(_ints(firsts) - row_starts[:-1], counts)
        + np.arange(len(tokens), dtype=np.int32),
        query_start_loc=row_starts,
        block_tables=np.frombuffer(
            b"".join([sequence.block_table for sequence, _ in chunks]), np.int32
        ),
        block_table_starts=_starts([len(sequence.block_table) for sequence, _ in chunks]),
        adapters=tuple(entries),
        token_lora_indices=np.repeat(_ints(sequence_entries), counts),
        logits_indices=_ints(logit_rows),
        logits_start_loc=_starts(logit_counts),
        target_token_ids=_ints(targets),
        sampling=np.repeat(sampling, logit_counts),
        slots=_ints([sequence.slot if sequence.has_penalties else -1 for sequence, _ in chunks]),
        new_seqs=tuple(new_seqs),
        grammar_masks=tuple(masks),
        drafters=tuple(drafters),
    )


_SAMPLING = np.dtype(SAMPLING_FIELDS)


def _describe(sequence: Sequence) -> NewSeq:
    request = sequence.request
    return NewSeq(
        sequence.slot,
        Penalties.of(request.params),
        _ints(sequence.token_ids),
        len(request.prompt_token_ids),
    )


def _ints(values: "list[int] | array[int]") -> Ints:
    return np.array(values, np.int32)


def _starts(counts: Ints | list[int]) -> Ints:
    starts = np.zeros(len(counts) + 1, np.int32)
    np.cumsum(counts, out=starts[1:])
    return starts


def _within(values: Ints, low: int, high: int) -> bool:
    return not len(values) or bool(low <= values.min() and values.max() < high)


def _check(holds: object, what: str) -> None:
    if not holds:
        raise InvalidPlanError(f"the step plan has inconsistent {what}")
