"""What only the triton backend does with quantised weights: 16 bits, splits and writing out.

These run in the interpreter, or on the GPU if there is one. The reference is the formula.
"""

import pytest
import torch

from lora_kernels.triton import TritonBackend
from lora_kernels.triton.chip import H100, L4
from lora_kernels.triton.quantized import layout
from lora_kernels.triton.quantized import linear as product
from tests.gpu.test_triton_kernels import assert_close, kernel_names, random
from tests.interpreter import DEVICE
from tests.kernels.quantized_weights import KINDS, random_quantized

pytestmark = pytest.mark.usefixtures("launches")

every_kind = pytest.mark.parametrize("kind", KINDS)
in_16_bits = pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)


def triton_backend(dtype=torch.float16, chip=H100):
    torch.manual_seed(0)
    return TritonBackend(DEVICE, dtype, None if DEVICE.type == "cuda" else chip)


def check_linear(backend, kind, num_rows, shape, group_size):
    weight, values = random_quantized(kind, shape, group_size)
    x = random(backend, num_rows, shape[1])
    bias = random(backend, shape[0])
    y = backend.linear(x, backend.pack([weight], bias))
    assert y.is_contiguous()
    assert_close(y, x.float() @ values.float().T.to(DEVICE) + bias)


def check_experts(backend, kind, expert_ids, num_experts, in_features):
    stack, values = random_quantized(kind, (num_experts, 20, in_features), 64)
    x = random(backend, len(expert_ids), in_features)
    segments = backend.group_rows(torch.tensor(expert_ids, device=DEVICE), num_experts)
    y = backend.grouped_linear(x, backend.pack([stack]), segments)
    assert_close(y, torch.einsum("ri,roi->ro", x.float(), values[expert_ids].float().to(DEVICE)))


@every_kind
@in_16_bits
def test_every_code_gives_its_value_to_the_last_bit(kind, dtype):
    backend = triton_backend(dtype)
    weight, _ = random_quantized(kind, (40, 128), 32)
    weight.scales.fill_(0.5)
    assert len(weight.unpack().view(torch.uint8).unique()) >= 2**weight.bits - 2
    y = backend.linear(torch.eye(128).to(DEVICE, dtype), backend.pack([weight]))
    assert torch.equal(y.T.cpu(), weight.dequantize().to(dtype))


@pytest.mark.parametrize(
    ("kind", "dtype", "num_rows", "shape", "group_size"),
    [
        ("int4", torch.bfloat16, 1, (135, 896), 32),
        ("int4 with zeros", torch.bfloat16, 17, (24, 840), 96),
        ("int4 with zeros", torch.float16, 2, (9, 328), 16),
        ("table", torch.float16, 70, (16, 1152), 256),
        ("int8", torch.bfloat16, 3, (8, 1096), 1096),
        ("uint8 with zeros", torch.float16, 5, (8, 264), 40),
        ("float8", torch.float16, 1, (8, 384), 128),
    ],
    ids=str,
)
def test_split_inputs_in_two_launches(launches, kind, dtype, num_rows, shape, group_size):
    check_linear(triton_backend(dtype), kind, num_rows, shape, group_size)
    assert kernel_names(launches) == ["quantized_product", "sum_splits"]


def test_more_splits_than_are_summed_at_once(launches):
    check_linear(triton_backend(), "int8", 2, (8, 2304), 32)
    assert launches[0].grid == (1, 18)


@pytest.mark.parametrize("kind", ["int4 with zeros", "float8"])
def test_a_long_prefill_writes_out_no_more_than_the_scratch_holds(launches, monkeypatch, kind):
    monkeypatch.setattr(product, "SCRATCH_BYTES", 80 * 200 * 2)
    check_linear(triton_backend(), kind, product.MAX_FUSED_ROWS + 1, (170, 200), 32)
    assert kernel_names(launches) == ["write_weights"] * 3


@pytest.mark.parametrize(
    ("kind", "chip", "expert_ids", "in_features"),
    [("int4 with zeros", H100, [3, 1], 512), ("table", L4, [2] * 70 + [0, 3, 0], 128)],
    ids=["split", "segments-of-several-blocks"],
)
def test_experts(launches, kind, chip, expert_ids, in_features):
    check_experts(triton_backend(chip=chip), kind, expert_ids, 4, in_features)
    assert kernel_names(launches)[0] == "quantized_product"


@pytest.mark.parametrize("kind", ["int4", "table"])
def test_the_simpler_way_runs_no_ptx_and_no_fused_product(launches, monkeypatch, kind):
    backend = triton_backend()
    assert backend.simplify("linear")
    monkeypatch.setattr("tests.gpu.ptx.run", None)
    check_linear(backend, kind, 2, (20, 136), 32)
    check_experts(backend, kind, [1, 0, 1], 2, 136)
    assert kernel_names(launches) == ["write_weights", "write_weights", "grouped_product"]


@every_kind
def test_tiling_loses_nothing(monkeypatch, kind):
    monkeypatch.setattr(layout, "_WEIGHTS_AT_ONCE", 3000)
    weight, _ = random_quantized(kind, (3, 21, 200), 24)
    tiled = layout.tile(weight, DEVICE, torch.float16)
    assert torch.equal(tiled.untile(slice(4, 99)).dequantize().cpu(), weight.dequantize()[:, 4:])


@every_kind
def test_tiling_adds_no_bytes_at_real_widths(kind):
    weight, _ = random_quantized(kind, (8, 4096), 32)
    assert layout.tile(weight, DEVICE, torch.float16).nbytes == weight.nbytes
