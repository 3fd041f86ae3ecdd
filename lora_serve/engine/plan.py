"""The one description of a step that every shard gets, and the one function that builds it."""

from array import array
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from lora_serve.engine.cache.adapter_cache import Entry
from lora_serve.engine.capacity import BLOCK_TOKENS
from lora_serve.engine.request import SamplingParams
from lora_serve.engine.sequence import SAMPLING_FIELDS, Sequence

Ints = NDArray[np.int32]
Chunk = tuple[Sequence, int]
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
            params.presence_penalty, params.frequency_penalty, params.repetition_penalty, token_ids, biases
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

    tokens: Ints
    """[n]"""
    positions: Ints
    """[n]"""
    row_starts: Ints
    """[s + 1]"""
    pages: Ints
    """The KV page tables, end to end."""
    page_starts: Ints
    """[s + 1]"""
    entries: tuple[Entry, ...]
    row_entries: Ints
    """[n] The index table: a place in `entries`, or -1 for the base model."""
    logit_rows: Ints
    """[m] The rows whose logits are wanted."""
    logit_starts: Ints
    """[s + 1]"""
    targets: Ints
    """[m] The prompt token to score, or -1 to sample one."""
    sampling: NDArray[np.void]
    """[m]"""
    slots: Ints
    """[s] -1 for a sequence without penalties."""
    new_seqs: tuple[NewSeq, ...]
    masks: tuple[GrammarMask, ...]
    drafters: tuple[tuple[int, int], ...]
    """For each sequence that wants drafts: the logit of its last real token, and how many drafts follow."""

    def __post_init__(self) -> None:
        for field in self.__slots__:
            if isinstance(value := getattr(self, field), np.ndarray):
                value.flags.writeable = False

    @property
    def row_counts(self) -> Ints:
        """[s]"""
        return self.row_starts[1:] - self.row_starts[:-1]

    def validate(self, pool_pages: int, max_length: int) -> None:
        """Check every index that a kernel will follow."""
        rows, counts = len(self.tokens), self.row_counts
        _check(rows == len(self.positions) == len(self.row_entries) == self.row_starts[-1], "row counts")
        _check(self.row_starts[0] == 0 and (counts > 0).all(), "row_starts")
        offsets = (self.positions[self.row_starts[:-1]] - self.row_starts[:-1]).repeat(counts)
        _check((self.positions == offsets + np.arange(rows)).all(), "positions")
        _check(_within(self.positions, 0, max_length), "positions")
        _check(_within(self.page_starts, 0, len(self.pages) + 1), "page_starts")
        last_blocks = self.positions[self.row_starts[1:] - 1] // BLOCK_TOKENS
        _check((last_blocks < self.page_starts[1:] - self.page_starts[:-1]).all(), "page_starts")
        _check(_within(self.pages, 0, pool_pages), "pages")
        _check(_within(self.row_entries, -1, len(self.entries)), "row_entries")
        _check(_within(self.logit_rows, 0, rows), "logit_rows")
        _check(len(self.logit_rows) == len(self.targets) == len(self.sampling), "logit counts")
        _check(len(self.slots) == len(counts), "slots")


class StepResult(NamedTuple):
    """Lists with an item for each of the plan's logits, but for `drafts`."""

    tokens: list[int]
    """-1 where the logits were not finite."""
    logprobs: list[float]
    """This and the next two are empty if nobody asked."""
    top_tokens: list[list[int]]
    top_logprobs: list[list[float]]
    drafts: list[list[int]]
    """For each of the plan's drafters."""


def build_plan(chunks: list[Chunk]) -> StepPlan:
    tokens, firsts, logit_counts, targets = array("i"), [], [], array("i")
    entries: dict[Entry, int] = {}
    sequence_entries, logit_rows = [], array("i")
    new_seqs = []
    masks: list[GrammarMask] = []
    drafters = []

    for sequence, count in chunks:
        start, length, resident = sequence.computed, len(sequence.tokens), sequence.resident
        firsts.append(start)
        sequence_entries.append(entries.setdefault(resident.entry, len(entries)) if resident else -1)
        if sequence.has_penalties and not sequence.is_in_slot:
            new_seqs.append(_describe(sequence))
        has_heads = resident and resident.draft_heads
        if start + 1 == length and count == 1 and not sequence.masks and not has_heads:
            # Plain decoding, kept short because it is most of what a large step does.
            logit_rows.append(len(tokens))
            tokens.append(sequence.tokens[start])
            targets.append(-1)
            logit_counts.append(1)
            continue

        end = start + count
        known = sequence.tokens + array("i", sequence.drafts)
        scored = range(max(start, sequence.first_needed_logits), min(end, length - 1))
        sampled = range(length - 1, end)
        logit_rows.extend(len(tokens) + position - start for position in (*scored, *sampled))
        tokens += known[start:end]
        targets += known[scored.start + 1 : scored.stop + 1]
        if sampled and has_heads:
            drafters.append((len(targets), len(sampled) - 1))
        if sequence.masks:
            masks += (GrammarMask(len(targets) + i, sequence.masks[i]) for i in range(len(sampled)))
        targets.extend([-1] * len(sampled))
        logit_counts.append(len(scored) + len(sampled))

    counts = _ints([count for _, count in chunks])
    row_starts = _starts(counts)
    sampling = np.frombuffer(b"".join([sequence.sampling for sequence, _ in chunks]), _SAMPLING)
    return StepPlan(
        tokens=_ints(tokens),
        positions=np.repeat(_ints(firsts) - row_starts[:-1], counts) + np.arange(len(tokens), dtype=np.int32),
        row_starts=row_starts,
        pages=np.frombuffer(b"".join([sequence.pages for sequence, _ in chunks]), np.int32),
        page_starts=_starts([len(sequence.pages) for sequence, _ in chunks]),
        entries=tuple(entries),
        row_entries=np.repeat(_ints(sequence_entries), counts),
        logit_rows=_ints(logit_rows),
        logit_starts=_starts(logit_counts),
        targets=_ints(targets),
        sampling=np.repeat(sampling, logit_counts),
        slots=_ints([sequence.slot if sequence.has_penalties else -1 for sequence, _ in chunks]),
        new_seqs=tuple(new_seqs),
        masks=tuple(masks),
        drafters=tuple(drafters),
    )


_SAMPLING = np.dtype(SAMPLING_FIELDS)


def _describe(sequence: Sequence) -> NewSeq:
    request = sequence.request
    return NewSeq(sequence.slot, Penalties.of(request.params), _ints(sequence.tokens), len(request.prompt))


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
