"""The codes of `--quantization`, beside those of bitsandbytes and of llama.cpp."""

import bitsandbytes.functional as bnb
import gguf
import pytest
import torch

from lora_serve.checkpoint.quantization import rounding
from lora_serve.checkpoint.quantization.rounding import quantize

ROUNDERS = [rounding.round_to_int8, rounding.round_to_int4, rounding.round_to_nf4]


def heavy_tailed(*shape):
    torch.manual_seed(0)
    return (torch.distributions.StudentT(5).sample(shape) / 50).bfloat16()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("shape", [(700, 960), (3100, 96), (33, 40)])
def test_nf4_gives_the_values_of_bitsandbytes(shape, dtype):
    weight = heavy_tailed(*shape).to(dtype)
    weight[1] = 0
    theirs = bnb.dequantize_4bit(*bnb.quantize_4bit(weight.float(), quant_type="nf4"))
    assert torch.equal(quantize(weight, rounding.round_to_nf4).dequantize(), theirs)


@pytest.mark.parametrize(
    ("rounder", "ggml_type"), [(rounding.round_to_int8, "Q8_0"), (rounding.round_to_int4, "Q4_0")]
)
def test_integers_lie_closer_than_llama_cpps_in_as_many_bytes(rounder, ggml_type):
    weight = heavy_tailed(500, 960).float()
    ggml_type = gguf.GGMLQuantizationType[ggml_type]
    blocks = gguf.quantize(weight.numpy(), ggml_type)
    their_error = (torch.from_numpy(gguf.dequantize(blocks, ggml_type)) - weight).square().mean()
    ours = quantize(weight, rounder)
    assert (ours.dequantize() - weight).square().mean() < 0.92 * their_error
    assert ours.nbytes == blocks.nbytes


@pytest.mark.parametrize("rounder", ROUNDERS)
def test_zeros_stay_zeros_and_a_nan_is_not_hidden(rounder):
    weight = heavy_tailed(4, 128)
    weight[0] = 0
    weight[1] = 1e-30
    weight[2, 70] = torch.nan
    values = quantize(weight, rounder).dequantize()
    assert not values[0].any()
    assert values[1].abs().max() <= 2e-30
    assert values[2, 70].isnan()
    assert values[3].isfinite().all()


@pytest.mark.parametrize("rounder", ROUNDERS[:2])
def test_a_short_last_group_is_rounded_like_any_other(rounder):
    weight = heavy_tailed(5, 64)
    weight[:, 40:] = 0
    short = quantize(weight[:, :40], rounder).dequantize()
    assert torch.equal(short, quantize(weight, rounder).dequantize()[:, :40])
