"""From logits to tokens. A row's result depends on that row alone."""

from collections.abc import Sequence
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lora_kernels.interface import Backend
from lora_kernels.metadata import Filters
from lora_serve.engine.capacity import Capacity
from lora_serve.engine.plan import GrammarMask, Ints, StepPlan, TokenBan
from lora_serve.engine.sampling_params import MAX_TOP_LOGPROBS
from lora_serve.model.transfer import upload, upload_all
from lora_serve.worker.sample.masks import apply_grammar_masks, apply_token_bans
from lora_serve.worker.sample.output import max_num_logprobs, num_sample_columns
from lora_serve.worker.sample.seq_slots import SeqSlots

_MIN_TEMPERATURE = 1e-5
"""Below this, sampling is greedy."""

_PerRow = TypeVar("_PerRow", GrammarMask, TokenBan)


class SamplingMetadata(NamedTuple):
    """What to do with each row of logits. `StepPlan` describes the arrays."""

    sampling: NDArray[np.void]
    positions: Ints
    target_token_ids: Ints
    slots: Ints
    """Where a row's penalties are, or `NO_SLOT`."""
    grammar_masks: Sequence[GrammarMask]
    token_bans: Sequence[TokenBan]
    max_num_logprobs: int

    @classmethod
    def of(cls, plan: StepPlan, slots: Ints) -> "SamplingMetadata":
        return cls(
            sampling=plan.sampling,
            positions=plan.positions[plan.logits_indices],
            target_token_ids=plan.target_token_ids,
            slots=slots,
            grammar_masks=plan.grammar_masks,
            token_bans=plan.token_bans,
            max_num_logprobs=max_num_logprobs(plan),
        )

    def select(self, rows: NDArray[np.intp]) -> "SamplingMetadata":
        """Return the metadata of only these rows."""
        new_rows = {row: new_row for new_row, row in enumerate(rows.tolist())}

        def renumbered(items: Sequence[_PerRow]) -> list[_PerRow]:
            kept = [item for item in items if item.logits_row in new_rows]
            return [item._replace(logits_row=new_rows[item.logits_row]) for item in kept]

        return self._replace(
            sampling=self.sampling[rows],
            positions=self.positions[rows],
            target_token_ids=self.target_token_ids[rows],
            slots=self.slots[rows],
            grammar_masks=renumbered(self.grammar_masks),
            token_bans=renumbered(self.token_bans),
        )


class Sampler:
    """Samples on the device, and never waits for it."""

    def __init__(self, backend: Backend, capacity: Capacity) -> None:
        self.backend = backend
        """The self-check replaces it if its kernels for sampling are wrong."""
        self.slots = SeqSlots(capacity, backend.device)
        self._reports_processed = capacity.processed_logprobs

    def __call__(
        self, logits: Tensor, vocab_sizes: np.ndarray, metadata: SamplingMetadata
    ) -> Tensor:
        """Return the rows of samples that `output.py` describes. `logits` is overwritten.

        Each row is sampled from exactly its own vocabulary, which its adapter may have resized.
        """
        if (vocab_sizes == logits.shape[1]).all():
            return self._sample(logits, metadata)
        num_columns = num_sample_columns(metadata.max_num_logprobs)
        samples = logits.new_empty((len(logits), num_columns), dtype=torch.float64)
        for vocab_size in np.unique(vocab_sizes):
            rows = np.flatnonzero(vocab_sizes == vocab_size)
            device_rows = upload(logits.device, rows)
            own_logits = logits[device_rows, :vocab_size]
            samples[device_rows] = self._sample(own_logits, metadata.select(rows))
        return samples

    def _sample(self, logits: Tensor, metadata: SamplingMetadata) -> Tensor:
        """Sample rows that have one vocabulary. A row whose logits are not finite gets -1.

        Raw log-probabilities come before penalties, masks, temperature and truncation, and
        processed ones after. None of those touches a row that scores the prompt.
        """
        is_broken = logits.sum(dim=-1).mul_(0).isnan()  # `isfinite` alone is four launches.
        wants_logprobs = metadata.max_num_logprobs >= 0
        wants_processed = wants_logprobs and self._reports_processed
        logprobs = logits.log_softmax(dim=-1) if wants_logprobs and not wants_processed else None
        if penalties := self.slots.penalties_of(metadata.slots, metadata.positions):
            self.backend.apply_penalties(logits, penalties)
        if metadata.grammar_masks:
            apply_grammar_masks(logits, metadata.grammar_masks)
        if metadata.token_bans:
            apply_token_bans(logits, metadata.token_bans)
        token_ids = self._choose_tokens(logits, metadata, keep_processed=wants_processed)
        if wants_processed:
            logprobs = logits.log_softmax(dim=-1)

        token_column = token_ids.double().masked_fill_(is_broken, -1)[:, None]
        if logprobs is None:
            return token_column
        token_logprobs = logprobs.gather(1, token_ids[:, None])
        top_token_ids, top_logprobs = _top_logprobs(logprobs, metadata.max_num_logprobs)
        return torch.cat([token_column, token_logprobs, top_token_ids, top_logprobs], dim=1)

    def _choose_tokens(
        self, logits: Tensor, metadata: SamplingMetadata, *, keep_processed: bool
    ) -> Tensor:
        """Return each row's token: the likeliest, a random one, or the prompt's that it scores.

        With `keep_processed`, a random row is left with the logits that its token was drawn from.
        """
        is_scored = metadata.target_token_ids >= 0
        is_random = (metadata.sampling["temperature"] >= _MIN_TEMPERATURE) & ~is_scored
        if is_random.all():
            return self._random_sample(
                logits, metadata.sampling, metadata.positions, keep_processed
            )

        token_ids = self.backend.argmax(logits)
        if is_random.any():
            rows = upload(logits.device, np.flatnonzero(is_random))
            random_logits = logits[rows]
            token_ids[rows] = self._random_sample(
                random_logits,
                metadata.sampling[is_random],
                metadata.positions[is_random],
                keep_processed,
            )
            if keep_processed:
                logits[rows] = random_logits
        if is_scored.any():
            targets = upload(logits.device, metadata.target_token_ids)
            token_ids = torch.where(targets >= 0, targets, token_ids)
        return token_ids

    def _random_sample(
        self, logits: Tensor, sampling: NDArray[np.void], positions: Ints, keep_processed: bool
    ) -> Tensor:
        """Draw a token from each row, by finding a uniform number in its running sum."""
        temperatures, uniforms = upload_all(
            logits.device, sampling["temperature"][:, None], uniform(sampling["seed"], positions)
        )
        probs = logits.div_(temperatures).softmax(dim=-1)
        if filters := _filters_of(sampling, logits.shape[1], logits.device):
            self.backend.truncate(probs, filters)
            if keep_processed:
                _drop_truncated(logits, probs, filters.rows)
        return self.backend.draw(probs, uniforms)


def uniform(seeds: NDArray[np.uint64], positions: Ints) -> NDArray[np.float32]:
    """Return a number in [0, 1) for each seed and position, by SplitMix64, which needs no state."""
    z = seeds + (positions.astype(np.uint64) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    z = (z ^ (z >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    z = z ^ (z >> np.uint64(31))
    return (z >> np.uint64(40)).astype(np.float32) / np.float32(2**24)


def _filters_of(
    sampling: NDArray[np.void], vocab_size: int, device: torch.device
) -> Filters | None:
    """List the rows that ask for top-k, top-p or min-p, if any does."""
    top_k = np.where(sampling["top_k"] > 0, np.minimum(sampling["top_k"], vocab_size), vocab_size)
    asks = (top_k < vocab_size) | (sampling["top_p"] < 1) | (sampling["min_p"] > 0)
    if not asks.any():
        return None
    rows, top_ks = upload_all(device, np.flatnonzero(asks).astype(np.int32), top_k[asks])
    top_ps, min_ps = upload_all(device, sampling["top_p"][asks], sampling["min_p"][asks])
    return Filters(rows, top_ks, top_ps, min_ps)


def _drop_truncated(logits: Tensor, probs: Tensor, rows: Tensor) -> None:
    """Set to minus infinity the logits of what was truncated in these rows.

    In any other row a zero is only an underflow, and its log-probability stays finite.
    """
    is_truncated_row = probs.new_zeros(len(probs), 1, dtype=torch.bool)
    is_truncated_row.index_fill_(0, rows.long(), True)
    logits.masked_fill_((probs == 0).logical_and_(is_truncated_row), -torch.inf)


def _top_logprobs(logprobs: Tensor, num_logprobs: int) -> tuple[Tensor, Tensor]:
    """Return the likeliest token ids of each row, and their log-probabilities."""
    # Always the same k, or the order of ties would depend on what the other rows asked for.
    k = min(MAX_TOP_LOGPROBS, logprobs.shape[1]) if num_logprobs else 0
    values, token_ids = logprobs.topk(k)
    return token_ids[:, :num_logprobs], values[:, :num_logprobs]
