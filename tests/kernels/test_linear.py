"""Base linears, against their formula and at awkward sizes."""

import pytest
import torch

from tests.kernels.harness import assert_close, every_weight_dtype, ints, random_weight

pytestmark = every_weight_dtype


@pytest.mark.parametrize(
    ("num_rows", "in_features", "out_features"),
    [(1, 7, 5), (2, 64, 96), (3, 33, 47), (17, 70, 130)],
)
def test_linear(backend, dtype, num_rows, in_features, out_features):
    x = torch.randn(num_rows, in_features)
    weight = random_weight(dtype, out_features, in_features)
    bias = torch.randn(out_features)
    parts = [weight.to(dtype)]
    assert_close(backend.linear(x, backend.pack(parts)), x @ weight.T)
    assert_close(backend.linear(x, backend.pack(parts, bias)), x @ weight.T + bias)


def test_parts_lie_side_by_side(backend, dtype):
    x = torch.randn(3, 20)
    weight = random_weight(dtype, 75, 20)
    linear = backend.pack(weight.to(dtype).split([41, 17, 17]))
    assert_close(backend.linear(x, linear), x @ weight.T)
    assert_close(backend.linear(x, backend.first_outputs(linear, 37)), x @ weight[:37].T)


def test_packing_copies_even_a_transposed_weight(backend, dtype):
    x = torch.randn(3, 20)
    stored = random_weight(dtype, 20, 35).to(dtype)
    bias = torch.randn(35)
    expected = x @ stored.float() + bias
    linear = backend.pack([stored.T], bias)
    stored.zero_()
    bias.zero_()
    assert_close(backend.linear(x, linear), expected)


def test_grouped_linear(backend, dtype):
    expert_ids = ints([2, 0, 2, 4] + [1] * 70)
    x = torch.randn(len(expert_ids), 37)
    weight = random_weight(dtype, 5, 45, 37)
    linear = backend.pack(weight.to(dtype).split([20, 25], dim=1))
    y = backend.grouped_linear(x, linear, backend.group_rows(expert_ids, 5))
    assert_close(y, torch.einsum("ri,roi->ro", x, weight[expert_ids]))
