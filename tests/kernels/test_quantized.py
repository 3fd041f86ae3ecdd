"""Quantised weights and their products, against the formula and at awkward sizes."""

import pytest
import torch

from lora_kernels import load_backend
from lora_kernels.cpu.linear import quantized_panels
from lora_kernels.quantized import stack_experts
from tests.kernels.harness import CPU, assert_close, ints
from tests.kernels.quantized_weights import KINDS, random_quantized

every_kind = pytest.mark.parametrize("kind", KINDS)


@pytest.fixture
def cpu():
    torch.manual_seed(0)
    return load_backend("cpu", CPU, torch.float32)


@every_kind
@pytest.mark.parametrize("group_size", [32, 128, 200])
def test_slices_and_smaller_groups_keep_the_values(kind, group_size):
    weight, values = random_quantized(kind, (9, 200), group_size)
    whole = weight.dequantize()
    assert_close(whole, values)
    for outputs in slice(2, 7), torch.tensor([8, 0, 3]):
        assert torch.equal(weight.rows(outputs).dequantize(), whole[outputs])
    for inputs in slice(0, 48), slice(48, 200), slice(128, 200), slice(130, 140):
        assert torch.equal(weight.columns(inputs).dequantize(), whole[:, inputs])


@every_kind
@pytest.mark.parametrize(
    ("num_rows", "in_features", "out_features", "group_size"),
    [(1, 8, 5, 8), (2, 96, 64, 32), (5, 200, 47, 128), (20, 72, 130, 72), (3, 60, 9, 20)],
)
def test_linear(backend, kind, num_rows, in_features, out_features, group_size):
    x = torch.randn(num_rows, in_features)
    weight, values = random_quantized(kind, (out_features, in_features), group_size)
    bias = torch.randn(out_features)
    assert_close(backend.linear(x, backend.pack([weight], bias)), x.double() @ values.T + bias)


def test_parts_may_differ_in_kind(backend):
    x = torch.randn(3, 64)
    kinds = ["int4", "int4", "table", "int8"]
    parts, values = zip(*[random_quantized(kind, (21, 64), 32) for kind in kinds], strict=True)
    plain = torch.randn(10, 64)
    bias = torch.randn(94)
    linear = backend.pack([*parts[:3], plain, parts[3]], bias)
    whole = torch.cat([*values[:3], plain.double(), values[3]])
    assert len(linear.parts) == 4
    assert_close(backend.linear(x, linear), x.double() @ whole.T + bias)


def test_the_cpu_packs_a_large_weight_in_pieces(cpu, monkeypatch):
    monkeypatch.setattr(quantized_panels, "_CODES_AT_ONCE", 10_000)
    x = torch.randn(2, 64)
    weight, values = random_quantized("int4", (300, 64), 32)
    assert_close(cpu.linear(x, cpu.pack([weight])), x.double() @ values.T)


def test_first_outputs(backend):
    x = torch.randn(2, 64)
    weight, values = random_quantized("int8", (150, 64), 32)
    linear = backend.first_outputs(backend.pack([weight]), 70)
    assert_close(backend.linear(x, linear), x.double() @ values[:70].T)


@pytest.mark.parametrize("kind", ["int4 with zeros", "table"])
def test_packing_copies(backend, kind):
    x = torch.randn(2, 64)
    weight, values = random_quantized(kind, (20, 64), 32)
    linear = backend.pack([weight])
    for tensor in weight.codes, weight.scales, weight.zeros, weight.table:
        if isinstance(tensor, torch.Tensor):
            tensor.zero_()
    assert_close(backend.linear(x, linear), x.double() @ values.T)


@pytest.mark.parametrize(
    "kinds", [["int4 with zeros"] * 5, ["float8"] * 5, ["table"] * 5, ["int8"] * 4 + ["int4"]]
)
def test_grouped_linear(backend, kinds):
    expert_ids = ints([2, 0, 2, 4] + [1] * 80)
    x = torch.randn(len(expert_ids), 96)
    experts, values = zip(*[random_quantized(kind, (70, 96), 32) for kind in kinds], strict=True)
    stack = stack_experts(experts)
    linear = backend.pack([stack, stack])
    y = backend.grouped_linear(x, linear, backend.group_rows(expert_ids, 5))
    expected = torch.einsum("ri,roi->ro", x.double(), torch.stack(values)[expert_ids])
    assert_close(y, expected.repeat(1, 2))


@every_kind
def test_on_the_cpu_a_row_has_the_same_bits_in_any_batch(cpu, kind):
    x = torch.randn(163, 328)
    linear = cpu.pack([random_quantized(kind, (1100, 328), 32)[0]], torch.randn(1100))
    together = cpu.linear(x, linear)
    for num_rows in range(1, 15):
        cpu._launch.num_threads = num_rows % 5 + 1
        assert torch.equal(cpu.linear(x[-num_rows:], linear), together[-num_rows:])
    assert torch.equal(cpu.capture(lambda: cpu.linear(x, linear))(), together)


@every_kind
def test_the_cpu_widens_every_code_exactly(cpu, kind):
    weight, _ = random_quantized(kind, (256, 64), 32)
    weight.scales.fill_(1)
    assert torch.equal(cpu.linear(torch.eye(64), cpu.pack([weight])).T, weight.dequantize())


@pytest.mark.parametrize(
    ("kind", "group_size", "most"),
    [
        ("int8", 32, 0.57),
        ("uint8 with zeros", 32, 0.57),
        ("float8", 128, 0.57),
        ("int4", 32, 0.35),
        ("int4 with zeros", 32, 0.35),
        ("table", 64, 0.35),
    ],
)
def test_the_cpu_keeps_little_beside_the_codes(cpu, kind, group_size, most):
    weight, values = random_quantized(kind, (1600, 960), group_size)
    cpu.pack([torch.zeros(1, 1)])  # so that the arena has memory
    num_free = len(cpu._arena._free)
    cpu.pack([weight])
    assert weight.nbytes <= num_free - len(cpu._arena._free) <= most * 2 * values.numel()
