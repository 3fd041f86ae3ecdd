"""Norms, activations and the sampler's two operations, against their formulas."""

import pytest
import torch
from torch.nn import functional

from lora_kernels.interface import NormWeights
from tests.kernels.harness import assert_close


@pytest.mark.parametrize("width", [5, 64, 83])
def test_rms_norm_after_adding_in_place(backend, width):
    x, add = torch.randn(2, 3, width)
    weight = torch.randn(width)
    summed = x + add
    y = backend.norm(x, NormWeights(weight, None, 1e-5, subtracts_mean=False), add)
    assert_close(y, functional.rms_norm(summed, [width], weight, 1e-5))
    assert torch.equal(x, summed)


@pytest.mark.parametrize("width", [5, 64, 83])
def test_layer_norm(backend, width):
    x = torch.randn(3, width) + 2
    weight, bias = torch.randn(2, width)
    y = backend.norm(x, NormWeights(weight, bias, 1e-5, subtracts_mean=True))
    assert_close(y, functional.layer_norm(x, [width], weight, bias, 1e-5))


@pytest.mark.parametrize(
    ("num_normed_heads", "num_other_heads", "head_dim"),
    [(1, 0, 5), (3, 1, 16), (7, 2, 40), (10, 3, 128), (5, 1, 256)],
)
def test_norm_heads(backend, num_normed_heads, num_other_heads, head_dim):
    heads = torch.randn(3, num_normed_heads + num_other_heads, head_dim)
    heads[1] *= 0.01  # Here eps matters.
    weight = torch.randn(num_normed_heads, head_dim)
    normed, others = heads.clone().split([num_normed_heads, num_other_heads], dim=1)

    y = backend.norm_heads(heads.flatten(1), weight, 1e-4).view_as(heads)
    mean_squares = normed.square().mean(dim=-1, keepdim=True)
    assert_close(y[:, :num_normed_heads], normed / (mean_squares + 1e-4).sqrt() * weight)
    assert torch.equal(y[:, num_normed_heads:], others)
    assert torch.equal(heads[:, :num_normed_heads], normed)


def test_activate(backend):
    x = torch.randn(3, 74) * torch.tensor([[1], [10], [100]])
    assert_close(backend.activate(x, "swiglu"), functional.silu(x[:, :37]) * x[:, 37:])
    assert_close(backend.activate(x, "gelu_tanh"), functional.gelu(x, approximate="tanh"))


def test_argmax_and_sort(backend):
    x = torch.tensor([[1.0, 3.0, 3.0, -1.0], [0.0, 9.0, torch.nan, 2.0]])
    assert backend.argmax(x).tolist() == [1, 2]
    assert backend.sort_descending(x[:1]).tolist() == [[3, 3, 1, -1]]
