"""What the engine and the workers tell each other about a step.

A plan is whole: it has every position and block table, so a worker can check it alone. Only what is
large and changes little is sent once, as a `NewSeq`.
"""

import hashlib
import struct
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike, NDArray

from lora_serve.engine.cache.adapter_cache import AdapterHandle
from lora_serve.engine.cache.spec import BLOCK_SIZE, CacheGroup
from lora_serve.engine.capacity import Capacity
from lora_serve.engine.request import Request
from lora_serve.engine.sampling_params import SamplingParams

Ints = NDArray[np.int32]

PENDING = -1
"""Stands for a token that the step before is still sampling. The workers read it on the device."""

SAMPLING_DTYPE = np.dtype(
    [
        ("seed", "<u8"),
        ("temperature", "<f4"),
        ("top_p", "<f4"),
        ("min_p", "<f4"),
        ("top_k", "<i4"),
        ("num_logprobs", "<i4"),
    ]
)
"""One record of `StepPlan.sampling`. `num_logprobs` is -1 if nobody asked for any."""


def pack_sampling(request: Request) -> bytes:
    """Return a request's record of `SAMPLING_DTYPE`. Each choice gets a seed of its own."""
    params = request.params
    seed = hashlib.sha256(f"{request.seed}/{request.choice}".encode()).digest()[:8]
    top_k = min(max(params.top_k, 0), 2**31 - 1)
    asked = [num for num in (params.logprobs, params.prompt_logprobs) if num is not None]
    num_logprobs = max(asked, default=-1)
    return struct.pack(
        "<8sfffii", seed, params.temperature, params.top_p, params.min_p, top_k, num_logprobs
    )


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
        return cls(
            presence=params.presence_penalty,
            frequency=params.frequency_penalty,
            repetition=params.repetition_penalty,
            biased_token_ids=np.fromiter(params.logit_bias.keys(), np.int64),
            biases=np.fromiter(params.logit_bias.values(), np.float32),
        )


class NewSeq(NamedTuple):
    """A sequence with penalties that starts or resumes. The workers keep this in its slot."""

    slot: int
    penalties: Penalties
    token_ids: Ints
    num_prompt_tokens: int


class GrammarMask(NamedTuple):
    """The tokens that a grammar allows in one row of the logits."""

    logits_row: int
    bitmask: bytes


class TokenBan(NamedTuple):
    """The end tokens that one row of the logits may not sample, since `min_tokens` is not met."""

    logits_row: int
    token_ids: tuple[int, ...]


class Drafter(NamedTuple):
    """A sequence whose adapter has Medusa heads, and that wants new drafts from this step."""

    logits_row: int
    """The row of its last real token."""
    num_draft_tokens: int
    """How many rows follow that one, each for a draft that this step verifies."""


class ClassifiedRow(NamedTuple):
    """A row of logits that is the last of a classifier's prompt. Its sampled token is not used."""

    logits_row: int
    num_labels: int


@dataclass(frozen=True, slots=True)
class StepPlan:
    """One step's batch. Prefill chunks and decode tokens lie end to end, with no padding."""

    step_id: int | None
    """Counts the engine's steps from 0, so that a worker notices a gap. None in a warm-up."""

    input_ids: Ints
    """[num_tokens]"""
    pending_rows: Ints
    """For each `PENDING` among those, its row in the logits of the step before."""
    positions: Ints
    """[num_tokens]"""
    query_start_loc: Ints
    """[num_seqs + 1] Where each sequence's tokens start."""
    state_lens: Ints
    """[num_seqs] How many of those go into its recurrent state: all but the drafts."""
    rope_offsets: Ints
    """[num_seqs] What is added to its positions to find their rows of the rotary tables."""
    block_tables: Ints
    """The pages of every block table, end to end: by cache group, and then by sequence."""
    block_table_starts: Ints
    """[num_groups, num_seqs + 1] Where each block table starts."""

    adapters: tuple[AdapterHandle, ...]
    token_lora_indices: Ints
    """[num_tokens] Each token's place in `adapters`, or -1 for the base model."""

    logits_indices: Ints
    """[num_logits] The tokens whose logits are wanted."""
    logits_start_loc: Ints
    """[num_seqs + 1] Where each sequence's rows of the logits start."""
    target_token_ids: Ints
    """[num_logits] The prompt token to score, or -1 to sample one."""
    sampling: NDArray[np.void]
    """[num_logits] Records of `SAMPLING_DTYPE`."""

    slots: Ints
    """[num_seqs] -1 for a sequence without penalties."""
    new_seqs: tuple[NewSeq, ...]
    grammar_masks: tuple[GrammarMask, ...]
    drafters: tuple[Drafter, ...]
    classified_rows: tuple[ClassifiedRow, ...]
    token_bans: tuple[TokenBan, ...]

    def __post_init__(self) -> None:
        for field in self.__slots__:
            value = getattr(self, field)
            if isinstance(value, np.ndarray):
                value.flags.writeable = False

    def __reduce__(self) -> tuple[object, ...]:
        """Pickle the arrays as bytes. NumPy's own way is slow, and every step would wait for it."""
        arrays = {}
        others = {}
        for field in self.__slots__:
            value = getattr(self, field)
            if isinstance(value, np.ndarray):
                arrays[field] = value.shape, np.asarray(value, _dtype_of(field)).tobytes()
            else:
                others[field] = value
        return _unpickle_plan, (arrays, others)

    @property
    def query_lens(self) -> Ints:
        """[num_seqs] How many tokens each sequence feeds."""
        return self.query_start_loc[1:] - self.query_start_loc[:-1]

    @property
    def needs_all_logits(self) -> bool:
        """Whether every token's logits are wanted, as in decode."""
        return len(self.logits_indices) == len(self.input_ids)

    def validate(self, capacity: Capacity) -> None:
        """Check every index that a kernel will follow."""
        num_tokens = len(self.input_ids)
        query_lens = self.query_lens
        query_starts = self.query_start_loc[:-1]
        _check(num_tokens == len(self.positions) == len(self.token_lora_indices), "token counts")
        _check(self.query_start_loc[0] == 0 and (query_lens > 0).all(), "query_start_loc")
        _check(self.query_start_loc[-1] == num_tokens, "query_start_loc")
        _check(
            np.count_nonzero(self.input_ids == PENDING) == len(self.pending_rows), "pending_rows"
        )

        first_positions = self.positions[query_starts]
        consecutive = (first_positions - query_starts).repeat(query_lens) + np.arange(num_tokens)
        _check((self.positions == consecutive).all(), "positions")
        _check(_are_within(self.positions, 0, capacity.max_model_len), "positions")

        _check(len(self.state_lens) == len(query_lens), "state_lens")
        _check(((self.state_lens > 0) & (self.state_lens <= query_lens)).all(), "state_lens")
        self._validate_rope_offsets(first_positions + query_lens, capacity.long_rope_len)

        table_shape = (len(capacity.cache_groups), len(self.query_start_loc))
        _check(self.block_table_starts.shape == table_shape, "block_table_starts")
        for group, starts in zip(capacity.cache_groups, self.block_table_starts, strict=True):
            self._validate_block_tables(group, starts, first_positions, capacity.spare_page)

        _check(_are_within(self.token_lora_indices, -1, len(self.adapters)), "token_lora_indices")
        _check(_are_within(self.logits_indices, 0, num_tokens), "logits_indices")
        num_logits = len(self.logits_indices)
        _check(num_logits == len(self.target_token_ids) == len(self.sampling), "logits counts")
        _check(len(self.slots) == len(query_lens), "slots")

    def _validate_rope_offsets(self, seq_lens: Ints, long_rope_len: int | None) -> None:
        """Check that each sequence has one of the two tables, and stays within a short one."""
        _check(len(self.rope_offsets) == len(seq_lens), "rope_offsets")
        if long_rope_len is None:
            _check(not self.rope_offsets.any(), "rope_offsets")
            return
        is_short = self.rope_offsets == 0
        _check((is_short | (self.rope_offsets == long_rope_len)).all(), "rope_offsets")
        if self.step_id is not None:  # A warm-up may run on into the long table.
            _check((seq_lens[is_short] <= long_rope_len).all(), "rope_offsets")

    def _validate_block_tables(
        self, group: CacheGroup, starts: Ints, first_positions: Ints, spare_page: int
    ) -> None:
        """Check that one group has a real page for every position that is read or written."""
        _check(starts[0] >= 0 and starts[-1] <= len(self.block_tables), "block_table_starts")
        table_lens = starts[1:] - starts[:-1]
        if group.is_state:
            _check((table_lens == 2 * group.pages_per_block).all(), "block_table_starts")
        else:
            last_blocks = self.positions[self.query_start_loc[1:] - 1] // BLOCK_SIZE
            _check((last_blocks < table_lens // group.pages_per_block).all(), "block_table_starts")

        pages = self.block_tables[starts[0] : starts[-1]]
        if group.window is not None:
            first_live_blocks = np.maximum(first_positions - group.window + 1, 0) // BLOCK_SIZE
            live_starts = starts[:-1] + first_live_blocks * group.pages_per_block
            is_live = np.arange(starts[0], starts[-1]) >= live_starts.repeat(table_lens)
            pages = pages[is_live | (pages != spare_page)]
        _check(_are_within(pages, 0, spare_page), "block_tables")


class StepResult(NamedTuple):
    """What a step sampled and scored. The first four have an item for each row of logits."""

    token_ids: list[int]
    """-1 where the logits were not finite."""
    logprobs: list[float]
    """This and the next two are empty if nobody asked."""
    top_token_ids: list[list[int]]
    top_logprobs: list[list[float]]
    draft_token_ids: list[list[int]]
    """For each of the plan's drafters."""
    label_logits: dict[int, list[float]] = {}  # noqa: RUF012 (nobody writes to it)
    """For each of the plan's classified rows, by its number."""


def _dtype_of(field: str) -> DTypeLike:
    return SAMPLING_DTYPE if field == "sampling" else np.int32


def _unpickle_plan(
    pickled_arrays: dict[str, tuple[tuple[int, ...], bytes]], others: dict[str, Any]
) -> StepPlan:
    arrays: dict[str, Any] = {
        field: np.ndarray(shape, _dtype_of(field), data)
        for field, (shape, data) in pickled_arrays.items()
    }
    return StepPlan(**arrays, **others)


def _are_within(values: Ints, low: int, high: int) -> bool:
    return not len(values) or bool(low <= values.min() and values.max() < high)


def _check(holds: object, what: str) -> None:
    if not holds:
        raise InvalidPlanError(f"the step plan has inconsistent {what}")
