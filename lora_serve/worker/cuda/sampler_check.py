"""Checks the sampler's kernels on a GPU. If they are wrong, plain PyTorch takes their place."""

import logging
from collections.abc import Callable

import torch
from torch import Tensor

from lora_kernels.interface import Backend
from lora_kernels.metadata import Filters, PenaltyMetadata
from lora_kernels.portable import PortableBackend
from lora_serve.worker.sample.sampler import Sampler
from lora_serve.worker.startup.memory import is_out_of_memory

logger = logging.getLogger(__name__)

_NUM_ROWS = 5
_HISTORY_LEN = 1500
"""Long enough that several programs tally one history."""


def check_sampler(sampler: Sampler, vocab_size: int) -> None:
    """Compare the sampler's kernels with plain PyTorch, and use that instead if they differ."""
    backend = sampler.backend
    reference = PortableBackend(backend.device, backend.activation_dtype)
    checks: dict[str, Callable[[Backend, int], Tensor]] = {
        "apply_penalties": penalised_logits,
        "truncate": truncated_probs,
    }
    for operation, run in checks.items():
        expected = run(reference, vocab_size)
        try:
            if torch.allclose(run(backend, vocab_size), expected, rtol=1e-4, atol=1e-4):
                continue
            reason = "disagrees with plain PyTorch"
        except Exception as error:
            if is_out_of_memory(error):
                raise
            reason = f"failed ({type(error).__name__}: {error})"
        logger.warning("Sampling without kernels, which is slower: %s %s.", operation, reason)
        sampler.backend = reference
        return


def penalised_logits(backend: Backend, vocab_size: int) -> Tensor:
    """Apply each kind of penalty to random logits, and leave some rows alone."""
    generator = torch.Generator().manual_seed(0)
    device = backend.device
    logits = torch.randn(_NUM_ROWS, vocab_size, generator=generator).to(device)
    histories = torch.randint(vocab_size, (3, _HISTORY_LEN), generator=generator)
    histories[:, ::3] = histories[:, :1]  # Many threads count one token at once.
    strengths = [[1.3, 0.0, 0.0], [1.0, 0.01, -0.5], [0.7, -0.02, 1.0]]
    penalties = PenaltyMetadata(
        rows=_ints([4, 0, 2], device),
        slots=_ints([1, 2, 0], device),
        seq_lens=_ints([_HISTORY_LEN, _HISTORY_LEN - 1, 9], device),
        prompt_lens=_ints([700, 3, 5], device),
        bias_starts=_ints([0, 2, 0], device),
        bias_counts=_ints([0, 1, 2], device),
        strengths=torch.tensor(strengths, dtype=torch.float64, device=device),
        histories=histories.int().to(device),
        biased_token_ids=_ints([0, vocab_size - 1, 1], device),
        biases=torch.tensor([3.0, -100.0, 0.5], device=device),
        max_seq_len=_HISTORY_LEN,
        max_bias_count=2,
    )
    backend.apply_penalties(logits, penalties)
    return logits


def truncated_probs(backend: Backend, vocab_size: int) -> Tensor:
    """Apply each kind of filter to random probabilities, and return them in units of 2^-23.

    They are whole numbers of that unit, so that their sums are exact in any order.
    """
    generator = torch.Generator().manual_seed(0)
    device = backend.device
    unit = 2.0**-23
    logits = 3 * torch.randn(_NUM_ROWS, vocab_size, generator=generator)
    probs = ((logits.softmax(dim=-1) / unit).floor() * unit).to(device)
    filters = Filters(
        rows=_ints([3, 0, 4, 1], device),
        top_k=_ints([min(40, vocab_size), vocab_size, vocab_size, vocab_size // 2], device),
        top_p=torch.tensor([1.0, 0.9, 1.0, 0.95], device=device),
        min_p=torch.tensor([0.0, 0.0, 0.05, 1e-4], device=device),
    )
    backend.truncate(probs, filters)
    return probs / unit


def _ints(values: list[int], device: torch.device) -> Tensor:
    return torch.tensor(values, dtype=torch.int32, device=device)
