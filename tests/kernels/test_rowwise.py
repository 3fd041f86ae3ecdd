"""Norms, activations, gates and the sampler's two operations, against their formulas."""

import math

import pytest
import torch
from torch.nn import functional

from lora_kernels.interface import NormWeights
from tests.kernels.harness import assert_close

pytestmark = pytest.mark.filterwarnings("ignore:overflow encountered in exp")

GATES = {
    "sigmoid": lambda x: 1 / (1 + (-x).exp()),
    "silu": lambda x: x / (1 + (-x).exp()),
    "gelu_tanh": lambda x: x / 2 * (1 + (math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)).tanh()),
}
ROW_SCALES = torch.tensor([[1], [10], [100]])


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
    x = torch.randn(3, 74) * ROW_SCALES
    assert_close(backend.activate(x, "swiglu"), functional.silu(x[:, :37]) * x[:, 37:])
    assert_close(backend.activate(x, "gelu_tanh"), functional.gelu(x, approximate="tanh"))


@pytest.mark.parametrize("width", [1, 37, 1100])
def test_geglu(backend, width):
    x = torch.randn(3, 2 * width) * ROW_SCALES
    gates, up = x.double().chunk(2, dim=1)
    assert_close(backend.activate(x, "geglu_tanh"), GATES["gelu_tanh"](gates) * up)


@pytest.mark.parametrize("function", GATES)
@pytest.mark.parametrize(
    ("width", "num_gates"),
    [(37, 37), (37, 1), (1100, 1), (1100, 1107)],
    ids=["each", "one", "one-for-many", "spare-columns"],
)
def test_gate(backend, function, width, num_gates):
    x = torch.randn(3, width)
    gates = torch.randn(3, num_gates) * ROW_SCALES
    gates[:, width:] = torch.nan
    expected = x.double() * GATES[function](gates[:, :width].double())
    before = x.clone()
    assert_close(backend.gate(x, gates, function), expected)
    assert torch.equal(x, before)


@pytest.mark.parametrize("shape", [(1, 1), (3, 37), (2, 4099)])
def test_scale_and_add_work_in_place_and_no_further(backend, shape):
    memory = torch.randn(3, *shape)
    other = torch.randn(shape)
    expected = memory.clone()
    expected[1] = expected[1] * 0.3 + other

    backend.scale(memory[1], 0.3)
    backend.add(memory[1], other)
    assert torch.equal(memory, expected)


def test_softcap(backend):
    x = torch.randn(4, 1100) * torch.tensor([[0.01], [1], [30], [1e4]])
    expected = 30 * (x.double() / 30).tanh()
    backend.softcap(x, 30)
    torch.testing.assert_close(x.double(), expected, rtol=1e-6, atol=1e-5)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_softcap_keeps_a_nan_and_bounds_an_infinity(backend):
    x = torch.tensor([[math.nan, math.inf, -math.inf, 0]])
    backend.softcap(x, 30.0)
    assert x[0, 0].isnan()
    assert x[0, 1:].tolist() == [30, -30, 0]


def test_argmax_takes_the_first_largest_or_nan(backend):
    x = torch.tensor([[1.0, 3.0, 3.0, -1.0], [0.0, 9.0, torch.nan, 2.0]])
    assert backend.argmax(x).tolist() == [1, 2]
