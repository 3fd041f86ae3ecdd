"""bitsandbytes: NF4 and FP4, which QLoRA trains on, and LLM.int8()."""

import math

import torch
from pydantic import BaseModel, PositiveInt, ValidationError

from lora_kernels.pool import ceil_div
from lora_kernels.quantized import QuantizedWeight
from lora_serve.checkpoint.quantization.config import unsupported
from lora_serve.checkpoint.quantization.saved_linear import SCALE_DTYPES, Reader, SavedLinear
from lora_serve.errors import ConfigError

_STATES = ("weight.quant_state.bitsandbytes__nf4", "weight.quant_state.bitsandbytes__fp4")
_FLOAT32 = (torch.float32,)


def find_reader(saved: SavedLinear) -> Reader | None:
    for name in _STATES:
        if name in saved:
            return FourBitReader(saved, name)
    return Int8Reader(saved) if "SCB" in saved else None


class _QuantState(BaseModel):
    """The JSON that bitsandbytes saves beside a 4-bit weight, as the bytes of a tensor."""

    shape: tuple[int, int]
    blocksize: PositiveInt
    nested_blocksize: PositiveInt | None = None
    nested_offset: float = 0.0


class FourBitReader:
    """w[i] = quant_map[code[i]] * absmax[i // blocksize], along the flattened weight.

    Under double quantisation `absmax` holds codes too, with a table and scales of their own.
    """

    def __init__(self, saved: SavedLinear, state_name: str) -> None:
        shape = (saved.out_features, saved.in_features)
        state = _read_state(saved, state_name)
        if state.shape != shape:
            raise saved.mismatch("weight", f"has shape {list(state.shape)}", str(list(shape)))
        self._state = state

        # For FSDP's sake the bytes may be saved as floating-point numbers.
        packed = saved.take("weight", (torch.uint8, torch.int8, *SCALE_DTYPES))
        num_weights = math.prod(shape)
        if 2 * packed.nbytes != num_weights:
            raise saved.mismatch("weight", f"has {packed.nbytes} bytes", str(num_weights // 2))
        self._packed = packed.flatten().view(torch.uint8).view(saved.out_features, -1)
        self._table = saved.take("weight.quant_map", _FLOAT32, 16)

        num_blocks = ceil_div(num_weights, state.blocksize)
        absmax_dtype = torch.uint8 if state.nested_blocksize else torch.float32
        self._absmax = saved.take("weight.absmax", (absmax_dtype,), num_blocks)
        if state.nested_blocksize:
            num_nested = ceil_div(num_blocks, state.nested_blocksize)
            self._nested_table = saved.take("weight.nested_quant_map", _FLOAT32, 256)
            self._nested_absmax = saved.take("weight.nested_absmax", _FLOAT32, num_nested)

    def read(self, rows: slice) -> QuantizedWeight:
        state = self._state
        in_features = state.shape[1]
        # A block runs on into the next row, unless its size divides the row's.
        group_size = math.gcd(state.blocksize, in_features)
        group_starts = torch.arange(rows.start * in_features, rows.stop * in_features, group_size)
        blocks = (group_starts // state.blocksize).view(-1, in_features // group_size)
        scales = self._absmax[blocks]
        if state.nested_blocksize:
            nested_scales = self._nested_absmax[blocks // state.nested_blocksize]
            scales = self._nested_table[scales.int()] * nested_scales + state.nested_offset

        packed = self._packed[rows]
        codes = (packed << 4) | (packed >> 4)  # bitsandbytes has the even input in the high nibble
        return QuantizedWeight(codes, 4, scales, group_size, table=self._table)


def _read_state(saved: SavedLinear, name: str) -> _QuantState:
    data = saved.take(name, (torch.uint8,)).numpy().tobytes()
    try:
        return _QuantState.model_validate_json(data)
    except ValidationError as error:
        reason = error.errors()[0]["msg"]
        raise ConfigError(f"{saved.path}.{name} is damaged: {reason}") from None


class Int8Reader:
    """w[output, input] = weight[output, input] * SCB[output] / 127"""

    def __init__(self, saved: SavedLinear) -> None:
        self._codes = saved.take("weight", (torch.int8,), saved.out_features, saved.in_features)
        self._absmax = saved.take("SCB", SCALE_DTYPES, saved.out_features)
        if "weight_format" in saved and saved.take("weight_format", (torch.uint8,)).any():
            raise unsupported(f"{saved.path}.weight in the tile order of one kind of GPU")

    def read(self, rows: slice) -> QuantizedWeight:
        scales = self._absmax[rows, None].float() / 127
        return QuantizedWeight(self._codes[rows], 8, scales, group_size=self._codes.shape[1])
