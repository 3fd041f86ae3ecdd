"""From logits to tokens. A row's result depends on that row alone."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lora_kernels.interface import Backend
from lora_serve.engine.plan import GrammarMask, Ints, StepPlan
from lora_serve.engine.sampling_params import MAX_TOP_LOGPROBS
from lora_serve.model.transfer import upload, upload_all
from lora_serve.worker.sample.logits_processors import (
    PenaltyInput,
    apply_grammar_masks,
    apply_penalties,
)
from lora_serve.worker.sample.output import max_num_logprobs, num_sample_columns

_MIN_TEMPERATURE = 1e-5
"""Below this, sampling is greedy."""


class SamplingMetadata(NamedTuple):
    """What to do with each row of logits. `StepPlan` describes the arrays."""

    sampling: NDArray[np.void]
    positions: Ints
    target_token_ids: Ints
    penalty_inputs: Sequence[PenaltyInput]
    grammar_masks: Sequence[GrammarMask]
    max_num_logprobs: int

    @classmethod
    def of(cls, plan: StepPlan, penalty_inputs: Sequence[PenaltyInput]) -> "SamplingMetadata":
        return cls(
            sampling=plan.sampling,
            positions=plan.positions[plan.logits_indices],
            target_token_ids=plan.target_token_ids,
            penalty_inputs=penalty_inputs,
            grammar_masks=plan.grammar_masks,
            max_num_logprobs=max_num_logprobs(plan),
        )

    def select(self, rows: NDArray[np.intp]) -> "SamplingMetadata":
        """Return the metadata of only these rows."""
        new_rows = {row: new_row for new_row, row in enumerate(rows.tolist())}
        return self._replace(
            sampling=self.sampling[rows],
            positions=self.positions[rows],
            target_token_ids=self.target_token_ids[rows],
            penalty_inputs=[
                penalty_input._replace(logits_row=new_rows[penalty_input.logits_row])
                for penalty_input in self.penalty_inputs
                if penalty_input.logits_row in new_rows
            ],
            grammar_masks=[
                mask._replace(logits_row=new_rows[mask.logits_row])
                for mask in self.grammar_masks
                if mask.logits_row in new_rows
            ],
        )


def sample_by_vocabulary(
    logits: Tensor, vocab_sizes: np.ndarray, metadata: SamplingMetadata, backend: Backend
) -> Tensor:
    """Sample each row from exactly its own vocabulary, which its adapter may have resized."""
    if (vocab_sizes == logits.shape[1]).all():
        return sample(logits, metadata, backend)
    num_columns = num_sample_columns(metadata.max_num_logprobs)
    samples = logits.new_empty((len(logits), num_columns), dtype=torch.float64)
    for vocab_size in np.unique(vocab_sizes):
        rows = np.flatnonzero(vocab_sizes == vocab_size)
        device_rows = upload(logits.device, rows)
        own_logits = logits[device_rows, :vocab_size]
        samples[device_rows] = sample(own_logits, metadata.select(rows), backend)
    return samples


def sample(logits: Tensor, metadata: SamplingMetadata, backend: Backend) -> Tensor:
    """Return the rows of samples that `output` describes. `logits` is overwritten.

    A row whose logits are not finite gets the token -1. Log-probabilities are the model's own:
    they come before penalties, grammars and the temperature.
    """
    is_finite = logits.sum(dim=-1).isfinite()
    logprobs = logits.log_softmax(dim=-1) if metadata.max_num_logprobs >= 0 else None
    if metadata.penalty_inputs:
        apply_penalties(logits, metadata.penalty_inputs)
    if metadata.grammar_masks:
        apply_grammar_masks(logits, metadata.grammar_masks)
    token_ids = _choose_tokens(logits, metadata, backend)

    token_column = torch.where(is_finite, token_ids, -1)[:, None].double()
    if logprobs is None:
        return token_column
    token_logprobs = logprobs.gather(1, token_ids[:, None])
    top_token_ids, top_logprobs = _top_logprobs(logprobs, metadata.max_num_logprobs)
    return torch.cat([token_column, token_logprobs, top_token_ids, top_logprobs], dim=1)


def uniform(seeds: NDArray[np.uint64], positions: Ints) -> NDArray[np.float32]:
    """Return a number in [0, 1) for each seed and position, by SplitMix64, which needs no state."""
    z = seeds + (positions.astype(np.uint64) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    z = (z ^ (z >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    z = z ^ (z >> np.uint64(31))
    return (z >> np.uint64(40)).astype(np.float32) / np.float32(2**24)


def _choose_tokens(logits: Tensor, metadata: SamplingMetadata, backend: Backend) -> Tensor:
    """Return each row's token: the likeliest, a random one, or the prompt token that it scores."""
    token_ids = backend.argmax(logits)
    is_scored = metadata.target_token_ids >= 0
    is_random = (metadata.sampling["temperature"] >= _MIN_TEMPERATURE) & ~is_scored
    if is_random.any():
        rows = upload(logits.device, np.flatnonzero(is_random))
        token_ids[rows] = _random_sample(
            logits[rows],
            token_ids[rows],
            metadata.sampling[is_random],
            metadata.positions[is_random],
            backend,
        )
    if is_scored.any():
        targets = upload(logits.device, metadata.target_token_ids)
        token_ids = torch.where(targets >= 0, targets, token_ids)
    return token_ids


def _top_logprobs(logprobs: Tensor, num_logprobs: int) -> tuple[Tensor, Tensor]:
    """Return the likeliest token ids of each row, and their log-probabilities."""
    # Always the same k, or the order of ties would depend on what the other rows asked for.
    k = min(MAX_TOP_LOGPROBS, logprobs.shape[1]) if num_logprobs else 0
    values, token_ids = logprobs.topk(k)
    return token_ids[:, :num_logprobs], values[:, :num_logprobs]


def _random_sample(
    logits: Tensor,
    greedy_token_ids: Tensor,
    sampling: NDArray[np.void],
    positions: Ints,
    backend: Backend,
) -> Tensor:
    """Draw a token from each row, by finding a uniform number in its cumulative distribution."""
    vocab_size = logits.shape[1]
    temperature, top_p, min_p, u = upload_all(
        logits.device,
        sampling["temperature"][:, None],
        sampling["top_p"][:, None],
        sampling["min_p"][:, None],
        uniform(sampling["seed"], positions)[:, None],
    )
    probs = (logits / temperature).softmax(dim=-1)

    top_k = np.where(sampling["top_k"] > 0, np.minimum(sampling["top_k"], vocab_size), vocab_size)
    if (top_k < vocab_size).any() or (sampling["top_p"] < 1).any() or sampling["min_p"].any():
        last_in_top_k = upload(logits.device, top_k.astype(np.int64)[:, None] - 1)
        threshold = _least_kept_prob(backend.sort_descending(probs), last_in_top_k, top_p, min_p)
        probs.masked_fill_(probs < threshold, 0)

    cumulative = probs.cumsum(dim=-1)
    total = cumulative[:, -1:]
    drawn = torch.searchsorted(cumulative, u * total, right=True).clamp(max=vocab_size - 1)
    # A GPU's parallel scan can rise by a rounding error over a token that has no probability.
    is_possible = probs.gather(1, drawn)[:, 0] > 0
    return torch.where(is_possible, drawn[:, 0], greedy_token_ids)


def _least_kept_prob(
    sorted_probs: Tensor, last_in_top_k: Tensor, top_p: Tensor, min_p: Tensor
) -> Tensor:
    """Return each row's least probability that passes top-k, then top-p, and then min-p."""
    cumulative = sorted_probs.cumsum(dim=-1)
    top_k_mass = cumulative.gather(1, last_in_top_k)
    last_in_top_p = torch.searchsorted(cumulative, top_p * top_k_mass)
    last_kept = torch.where(top_p < 1, last_in_top_p.minimum(last_in_top_k), last_in_top_k)
    return sorted_probs.gather(1, last_kept).maximum(min_p * sorted_probs[:, :1])
