"""From logits to tokens. A row's result depends on that row alone, and nothing here waits for the device."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lora_kernels.interface import Backend
from lora_serve.engine.plan import Adjustment, Ints
from lora_serve.engine.request import MAX_TOP_LOGPROBS
from lora_serve.model.batch import upload

_MIN_TEMPERATURE = 1e-5
"""Below this, sampling is greedy."""


class Draws(NamedTuple):
    """What to do with each row of logits."""

    sampling: NDArray[np.void]
    positions: Ints
    targets: Ints
    adjustments: Sequence[Adjustment]

    def select(self, rows: NDArray[np.intp]) -> "Draws":
        places = {row: place for place, row in enumerate(rows.tolist())}
        adjustments = [a._replace(logit=places[a.logit]) for a in self.adjustments if a.logit in places]
        return Draws(self.sampling[rows], self.positions[rows], self.targets[rows], adjustments)


def sample(logits: Tensor, draws: Draws, top: int, backend: Backend) -> Tensor:
    """Float64 rows of: the token, or -1 for logits that are not finite; then, unless `top` is -1, its
    log-probability, the `top` likeliest tokens and theirs. `logits` is overwritten."""
    finite = logits.sum(dim=-1).isfinite()
    logprobs = logits.log_softmax(dim=-1) if top >= 0 else None
    if draws.adjustments:
        _adjust(logits, draws.adjustments)

    tokens = backend.argmax(logits)
    random = np.flatnonzero((draws.sampling["temperature"] >= _MIN_TEMPERATURE) & (draws.targets < 0))
    if len(random):
        (rows,) = upload(logits.device, random)
        tokens[rows] = _draw(logits[rows], draws.sampling[random], draws.positions[random], backend)
    if (draws.targets >= 0).any():
        (targets,) = upload(logits.device, draws.targets)
        tokens = torch.where(targets >= 0, targets, tokens)

    picks = torch.where(finite, tokens, -1)[:, None].double()
    if logprobs is None:
        return picks
    return torch.cat([picks, logprobs.gather(1, tokens[:, None]), *_likeliest(logprobs, top)], dim=1)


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


def _draw(logits: Tensor, sampling: NDArray[np.void], positions: Ints, backend: Backend) -> Tensor:
    settings = [sampling[name] for name in ("temperature", "top_p", "min_p")]
    settings.append(uniform(sampling["stream"], positions))
    temperature, top_p, min_p, luck = (column[:, None] for column in upload(logits.device, *settings))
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
    return torch.searchsorted(mass, luck * mass[:, -1:], right=True)[:, 0].clamp(max=vocab_size - 1)


def _adjust(logits: Tensor, adjustments: Sequence[Adjustment]) -> None:
    """Apply penalties, biases and grammar masks, touching only the logits that they name."""
    edits = [_edits(adjustment) for adjustment in adjustments]
    counts = [len(tokens) for tokens, _, _ in edits]
    rows = np.repeat([adjustment.logit for adjustment in adjustments], counts)
    if len(rows):
        tokens, penalties, shifts = map(np.concatenate, zip(*edits, strict=True))
        where = tuple(upload(logits.device, rows, tokens))
        penalty, shift = upload(logits.device, penalties, shifts)
        old = logits[where]
        logits[where] = torch.where(old > 0, old / penalty, old * penalty) + shift

    if masked := [(adjustment.logit, adjustment.mask) for adjustment in adjustments if adjustment.mask]:
        width = -(-logits.shape[1] // 8)
        (targets,) = upload(logits.device, np.array([logit for logit, _ in masked]))
        bits, masks = upload(
            logits.device,
            (1 << np.arange(8)).astype(np.uint8),
            np.stack([np.frombuffer(mask, np.uint8, width) for _, mask in masked]),
        )
        forbidden = (masks[:, :, None] & bits).flatten(1)[:, : logits.shape[1]] == 0
        logits[targets] = logits[targets].masked_fill(forbidden, -torch.inf)


def _edits(adjustment: Adjustment) -> tuple[NDArray[np.int64], NDArray[np.float32], NDArray[np.float32]]:
    """The tokens that one row changes, each with its repetition penalty and what is then added."""
    _, params, history, prompt_length, _ = adjustment
    seen = history if params.repetition_penalty != 1 else history[:0]
    output = history[prompt_length:] if params.presence_penalty or params.frequency_penalty else history[:0]
    biased = np.fromiter(params.logit_bias, np.int64)
    tokens = np.unique(np.concatenate([seen, output, biased]))

    penalties = np.ones(len(tokens), np.float32)
    penalties[np.searchsorted(tokens, seen)] = params.repetition_penalty
    counts = np.bincount(np.searchsorted(tokens, output), minlength=len(tokens))
    shifts = -params.frequency_penalty * counts - params.presence_penalty * (counts > 0)
    shifts = shifts.astype(np.float32)
    shifts[np.searchsorted(tokens, biased)] += np.fromiter(params.logit_bias.values(), np.float32)
    return tokens, penalties, shifts
