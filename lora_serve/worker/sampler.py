"""From logits to tokens. A row's result depends on that row alone, and nothing here waits for the device."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lora_kernels.interface import Backend
from lora_serve.engine.plan import GrammarMask, Ints, Penalties
from lora_serve.engine.sampling_params import MAX_TOP_LOGPROBS
from lora_serve.model.forward_batch import upload

_MIN_TEMPERATURE = 1e-5
"""Below this, sampling is greedy."""


class LogitsProcessorInput(NamedTuple):
    """The penalties of one row of logits, and the tokens that they count."""

    logit: int
    penalties: Penalties
    history: Ints
    """Every token up to the row's own."""
    num_prompt_tokens: int


class SamplingMetadata(NamedTuple):
    """What to do with each row of logits."""

    sampling: NDArray[np.void]
    positions: Ints
    targets: Ints
    adjustments: Sequence[LogitsProcessorInput]
    masks: Sequence[GrammarMask]

    def select(self, rows: NDArray[np.intp]) -> "SamplingMetadata":
        places = {row: place for place, row in enumerate(rows.tolist())}
        adjustments = [
            a._replace(logit=places[a.logit]) for a in self.adjustments if a.logit in places
        ]
        masks = [
            mask._replace(logits_row=places[mask.logits_row])
            for mask in self.masks
            if mask.logits_row in places
        ]
        return SamplingMetadata(
            self.sampling[rows], self.positions[rows], self.targets[rows], adjustments, masks
        )


def sample(logits: Tensor, draws: SamplingMetadata, top: int, backend: Backend) -> Tensor:
    """Float64 rows of: the token, or -1 for logits that are not finite; then, unless `top` is -1, its
    log-probability, the `top` likeliest tokens and theirs. `logits` is overwritten."""
    finite = logits.sum(dim=-1).isfinite()
    logprobs = logits.log_softmax(dim=-1) if top >= 0 else None
    if draws.adjustments:
        _apply_penalties(logits, draws.adjustments)
    if draws.masks:
        _apply_masks(logits, draws.masks)

    tokens = backend.argmax(logits)
    random = np.flatnonzero(
        (draws.sampling["temperature"] >= _MIN_TEMPERATURE) & (draws.targets < 0)
    )
    if len(random):
        (rows,) = upload(logits.device, random)
        tokens[rows] = _draw(
            logits[rows], tokens[rows], draws.sampling[random], draws.positions[random], backend
        )
    if (draws.targets >= 0).any():
        (targets,) = upload(logits.device, draws.targets)
        tokens = torch.where(targets >= 0, targets, tokens)

    picks = torch.where(finite, tokens, -1)[:, None].double()
    if logprobs is None:
        return picks
    return torch.cat(
        [picks, logprobs.gather(1, tokens[:, None]), *_likeliest(logprobs, top)], dim=1
    )


def uniform(streams: NDArray[np.uint64], positions: Ints) -> NDArray[np.float32]:
    """A number in [0, 1) for each position of each stream: SplitMix64, which can jump to any place."""
    z = streams + (positions.astype(np.uint64) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    z = (z ^ z >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ z >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return ((z ^ z >> np.uint64(31)) >> np.uint64(40)).astype(np.float32) / np.float32(2**24)


def _likeliest(logprobs: Tensor, top: int) -> tuple[Tensor, Tensor]:
    # Always the same number, or the order of ties would depend on what the batch's other rows asked for.
    values, tokens = logprobs.topk(min(MAX_TOP_LOGPROBS if top else 0, logprobs.shape[1]))
    return tokens[:, :top], values[:, :top]


def _draw(
    logits: Tensor, likeliest: Tensor, sampling: NDArray[np.void], positions: Ints, backend: Backend
) -> Tensor:
    settings = [sampling[name] for name in ("temperature", "top_p", "min_p")]
    settings.append(uniform(sampling["seed"], positions))
    temperature, top_p, min_p, luck = (
        column[:, None] for column in upload(logits.device, *settings)
    )
    weights = (logits / temperature).softmax(dim=-1)

    vocab_size = logits.shape[1]
    top_k = np.where(sampling["top_k"] > 0, np.minimum(sampling["top_k"], vocab_size), vocab_size)
    if (top_k < vocab_size).any() or (sampling["top_p"] < 1).any() or sampling["min_p"].any():
        (last,) = upload(logits.device, top_k.astype(np.int64)[:, None] - 1)
        ordered = backend.sort_descending(weights)
        mass = ordered.cumsum(dim=-1)
        nucleus = torch.searchsorted(mass, top_p * mass.gather(1, last))
        least = ordered.gather(1, torch.where(top_p < 1, nucleus.minimum(last), last))
        weights = weights.masked_fill_(weights < least.maximum(min_p * ordered[:, :1]), 0)

    mass = weights.cumsum(dim=-1)
    drawn = torch.searchsorted(mass, luck * mass[:, -1:], right=True).clamp(max=vocab_size - 1)
    # A GPU's parallel scan can rise by a rounding error over a token of no weight, such as a masked one.
    return torch.where(weights.gather(1, drawn)[:, 0] > 0, drawn[:, 0], likeliest)


def _apply_penalties(logits: Tensor, adjustments: Sequence[LogitsProcessorInput]) -> None:
    """Apply penalties and biases, touching only the logits that they name."""
    edits = [_edits(adjustment) for adjustment in adjustments]
    counts = [len(tokens) for tokens, _, _ in edits]
    rows = np.repeat([adjustment.logit for adjustment in adjustments], counts)
    if len(rows):
        tokens, penalties, shifts = map(np.concatenate, zip(*edits, strict=True))
        where = tuple(upload(logits.device, rows, tokens))
        penalty, shift = upload(logits.device, penalties, shifts)
        old = logits[where]
        logits[where] = torch.where(old > 0, old / penalty, old * penalty) + shift


def _apply_masks(logits: Tensor, masks: Sequence[GrammarMask]) -> None:
    width = -(-logits.shape[1] // 8)
    (rows,) = upload(logits.device, np.array([mask.logits_row for mask in masks]))
    bits, allowed = upload(
        logits.device,
        (1 << np.arange(8)).astype(np.uint8),
        np.stack([np.frombuffer(mask.bitmask, np.uint8, width) for mask in masks]),
    )
    forbidden = (allowed[:, :, None] & bits).flatten(1)[:, : logits.shape[1]] == 0
    logits[rows] = logits[rows].masked_fill(forbidden, -torch.inf)


def _edits(
    adjustment: LogitsProcessorInput,
) -> tuple[NDArray[np.int64], NDArray[np.float32], NDArray[np.float32]]:
    """The tokens that one row changes, each with its repetition penalty and what is then added."""
    penalties, history = adjustment.penalties, adjustment.history
    seen = history if penalties.repetition != 1 else history[:0]
    counts_output = penalties.presence or penalties.frequency
    output = history[adjustment.num_prompt_tokens :] if counts_output else history[:0]
    tokens = np.unique(np.concatenate([seen, output, penalties.biased_token_ids]))

    factors = np.ones(len(tokens), np.float32)
    factors[np.searchsorted(tokens, seen)] = penalties.repetition
    counts = np.bincount(np.searchsorted(tokens, output), minlength=len(tokens))
    shifts = -penalties.frequency * counts - penalties.presence * (counts > 0)
    shifts = shifts.astype(np.float32)
    shifts[np.searchsorted(tokens, penalties.biased_token_ids)] += penalties.biases
    return tokens, factors, shifts
