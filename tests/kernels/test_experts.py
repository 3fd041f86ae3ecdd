"""Routing tokens to experts, grouping their rows and summing the results."""

import math

import pytest
import torch

from tests.kernels.harness import Pages, assert_close, ints

either_softmax = pytest.mark.parametrize("renormalise", [False, True], ids=["all", "chosen"])


def route_by_formula(logits, top_k, renormalise):
    """Return one token's experts and their weights."""
    ranking = sorted(range(len(logits)), key=lambda expert: -logits[expert])
    chosen = ranking[:top_k]
    terms = [math.exp(logit - max(logits)) for logit in logits]
    total = sum(terms[expert] for expert in (chosen if renormalise else ranking))
    return chosen, [terms[expert] / total for expert in chosen]


def check_route(backend, logits, top_k, renormalise):
    routing = backend.route(logits, top_k, renormalise)
    expected = [route_by_formula(row, top_k, renormalise) for row in logits.tolist()]
    assert_close(routing.expert_ids, ints([chosen for chosen, _ in expected]))
    assert_close(routing.weights, torch.tensor([weights for _, weights in expected]))


def check_segments(backend, segments, keys, num_keys):
    """Check that each key's rows are in order, and cut into as few segments as can be."""
    max_len = backend.max_segment_len
    expected = []
    for key in range(num_keys):
        rows = [row for row, own_key in enumerate(keys) if own_key == key]
        expected += [(key, rows[i : i + max_len]) for i in range(0, len(rows), max_len)]

    rows = segments.rows.tolist()
    spans = segments.spans.tolist()
    assert [(key, rows[start : start + count]) for key, start, count in spans if count] == expected
    assert sorted(rows) == list(range(len(keys)))
    assert len(spans) == backend.max_num_segments(len(keys), num_keys)
    assert segments.rows.dtype == segments.spans.dtype == torch.int32


@either_softmax
@pytest.mark.parametrize(
    ("num_tokens", "num_experts", "top_k"),
    [(1, 1, 1), (3, 5, 5), (131, 8, 2), (19, 60, 4), (9, 128, 8)],
)
def test_route(backend, num_tokens, num_experts, top_k, renormalise):
    check_route(backend, 3 * torch.randn(num_tokens, num_experts), top_k, renormalise)


@either_softmax
def test_expert_scales_change_the_weights_but_not_the_choice(backend, renormalise):
    logits = torch.randn(7, 11)
    scales = 3 * torch.randn(11)
    routing = backend.route(logits, 3, renormalise, scales)
    for token, row in enumerate(logits.tolist()):
        chosen, weights = route_by_formula(row, 3, renormalise)
        assert routing.expert_ids[token].tolist() == chosen
        assert_close(routing.weights[token], torch.tensor(weights) * scales[chosen])


@either_softmax
def test_the_first_of_equal_logits_wins(backend, renormalise):
    logits = torch.randint(3, (20, 37)).float()
    logits[0] = 0.0
    logits[0, ::2] = -0.0
    check_route(backend, logits, 4, renormalise)


@either_softmax
def test_extreme_logits(backend, renormalise):
    logits = torch.tensor([[900, -900, 899], [-900, -901, -902], [-math.inf, 2, -math.inf]])
    check_route(backend, logits, 2, renormalise)


@either_softmax
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_nan_spoils_only_its_tokens_weights_and_names_real_experts(backend, renormalise):
    logits = torch.tensor([[1, 3, math.nan], [math.nan] * 3, [-math.inf] * 3, [1, 3, 2]])
    routing = backend.route(logits, 2, renormalise)
    assert routing.expert_ids.tolist() == [[2, 1], [0, 1], [0, 1], [1, 2]]
    assert routing.weights[:3].isnan().all()
    assert routing.weights[3].isfinite().all()


@pytest.mark.parametrize(("num_rows", "width", "times"), [(1, 5, 3), (4, 37, 1), (3, 64, 8)])
def test_repeat_rows(backend, num_rows, width, times):
    x = torch.randn(num_rows, width)
    y = backend.repeat_rows(x, times)
    assert torch.equal(y, x.repeat_interleave(times, dim=0))
    assert y.is_contiguous()


@pytest.mark.parametrize(
    "keys",
    [[3], [-1, -1], [4, 3, 2, 1, 0], [2, -1, 0, 2, 0, -1], [1] * 192, [0, 1, 2, 3, 4, -1] * 193],
    ids=["one", "none", "distinct", "mixed", "whole-segments", "one-row-over"],
)
def test_group_rows(backend, keys):
    check_segments(backend, backend.group_rows(ints(keys), 5), keys, 5)


def test_map_to_experts(backend):
    pages = Pages.full_of_nan(num_pages=1)
    of_tokens = pages.mapping(backend, [70, 40], [1, -1, 0, 1], max_rank=9)
    expert_ids = ints([[2, 0], [1, 2], [0, 1], [1, 2]])
    of_rows = backend.map_to_experts(of_tokens, expert_ids, num_experts=3, sites_per_expert=4)

    lora_indices = [5, 3, -1, -1, 0, 1, 4, 5]
    assert_close(of_rows.loras, ints([[70, 0], [70, 4], [70, 8], [40, 0], [40, 4], [40, 8]]))
    assert_close(of_rows.token_lora_indices, ints(lora_indices))
    check_segments(backend, of_rows.segments, lora_indices, 6)
    assert of_rows.max_rank == 9


@pytest.mark.parametrize(("num_tokens", "top_k", "width"), [(1, 1, 5), (3, 2, 37), (2, 7, 1100)])
def test_combine(backend, num_tokens, top_k, width):
    x = torch.randn(num_tokens, top_k, width)
    weights = torch.rand(num_tokens, top_k)
    y = backend.combine(x.flatten(0, 1), weights)
    assert_close(y, torch.einsum("tk,tkw->tw", weights, x))
