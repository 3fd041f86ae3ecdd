"""Penalties, filters and draws, against their formulas."""

from collections import Counter

import pytest
import torch

from lora_kernels.metadata import Filters, PenaltyMetadata
from tests.kernels.harness import assert_close, ints

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def test_penalties_follow_their_formula(backend):
    vocab_size = 1100
    logits = torch.randn(4, vocab_size)
    histories = torch.randint(vocab_size, (3, 1300), dtype=torch.int32)
    histories[:, 1::4] = 7
    histories[2, 2:4] = ints([-1, vocab_size])
    biased_token_ids = [7, vocab_size - 1, *range(1050)]
    biases = torch.randn(len(biased_token_ids))
    # The row, slot, length, prompt's length, first bias and number of biases; and the strengths.
    cases = [
        ((3, 1, 1300, 1100, 0, 2), (1.3, 0.1, 0.4)),
        ((0, 2, 9, 4, 2, 1050), (1.0, -0.7, 0.0)),
        ((1, 2, 10, 10, 0, 0), (0.5, 2.0, 2.0)),
    ]

    expected = logits.double()
    for (row, slot, seq_len, prompt_len, first, count), (repetition, frequency, presence) in cases:
        history = histories[slot, :seq_len].tolist()
        counts = Counter(history[prompt_len:])
        for token in set(history) & set(range(vocab_size)):
            expected[row, token] *= 1 / repetition if expected[row, token] > 0 else repetition
            expected[row, token] -= frequency * counts[token] + presence * min(counts[token], 1)
        expected[row, biased_token_ids[first : first + count]] += biases[first : first + count]

    tables, strengths = zip(*cases, strict=True)
    penalties = PenaltyMetadata(
        *map(ints, zip(*tables, strict=True)),
        torch.tensor(strengths, dtype=torch.float64),
        histories,
        ints(biased_token_ids),
        biases,
        max_seq_len=1300,
        max_bias_count=1050,
    )
    backend.apply_penalties(logits, penalties)
    assert_close(logits, expected)


def distributions(vocab_size):
    """Peaked, flat, uniform, with many ties, nearly all forbidden, and certain."""
    noise = torch.randn(vocab_size)
    allowed = torch.arange(vocab_size) % 31 == 5
    masked = noise.masked_fill(~allowed, -torch.inf)
    return torch.stack([6 * noise, noise / 9, 0 * noise, noise.round(), masked, 9e3 * noise])


def least_kept(probs, top_k, top_p, min_p):
    ordered = probs.sort(descending=True).values
    sums = ordered.double().cumsum(0).float()
    bounds = [ordered[top_k - 1], min_p * ordered[0]]
    if top_p < 1:
        bounds.append(ordered[sums >= top_p * sums[top_k - 1]][0])
    return max(bounds)


def truncated(backend, probs, top_k, top_p, min_p):
    """Filter all the rows but the first."""
    rows = range(1, len(probs))
    settings = [torch.full([len(rows)], float(value)) for value in (top_p, min_p)]
    found = probs.clone()
    backend.truncate(found, Filters(ints(rows), ints([top_k] * len(rows)), *settings))
    return found


FILTERS = [(1, 1, 0), (200, 1, 0), (0, 0.9, 0), (0, 0, 0), (0, 1, 0.1), (0, 1, 1), (50, 0.7, 0.01)]


@pytest.mark.parametrize(("top_k", "top_p", "min_p"), FILTERS)
def test_filters_follow_their_formula(backend, top_k, top_p, min_p):
    """The probabilities are whole multiples of 2^-23, so that every order of summation agrees."""
    vocab_size = 4100
    probs = (distributions(vocab_size).softmax(-1) * 2**23).floor() / 2**23
    probs = torch.cat([probs[:1], probs])
    settings = (top_k or vocab_size, top_p, min_p)
    expected = probs.clone()
    for row in expected[1:]:
        row[row < least_kept(row, *settings)] = 0
    assert torch.equal(truncated(backend, probs, *settings), expected)


@pytest.mark.parametrize("backend", ["cpu"], indirect=True)
@pytest.mark.parametrize("vocab_size", [37, 49152])
def test_the_cpu_draws_the_very_tokens_that_sorting_and_summing_in_torch_do(backend, vocab_size):
    """Seeded replies of the first release came from that sort."""
    probs = torch.cat([distributions(vocab_size) for _ in range(2)]).softmax(-1)
    for top_k, top_p, min_p in [*FILTERS, (0, 1, 0), (0, 0.999999, 0), (30, 0.5, 0)]:
        settings = (min(top_k or vocab_size, vocab_size), top_p, min_p)
        found = truncated(backend, probs, *settings)
        for row, found_row in zip(probs[1:], found[1:], strict=True):
            assert torch.equal(found_row, row * (row >= least_kept(row, *settings)))

        uniforms = torch.rand(len(probs))
        uniforms[1:3] = torch.tensor([0, 1 - 2**-24])
        sums = found.cumsum(-1)
        expected = torch.searchsorted(sums, uniforms[:, None] * sums[:, -1:], right=True)[:, 0]
        assert torch.equal(backend.draw(found, uniforms), expected)


def test_a_row_of_nan_draws_some_token_and_harms_no_other_row(backend):
    probs = torch.tensor([[0.5, 0.5, 0.0], [torch.nan] * 3, [-torch.nan] * 3, [0.1, 0.2, 0.7]])
    token_ids = backend.draw(truncated(backend, probs, 2, 0.5, 0.1), torch.full([4], 0.2))
    assert set(token_ids.tolist()) <= {0, 1, 2}
    assert token_ids[[0, 3]].tolist() == [0, 2]
