"""Tensors as bytes, and the safetensors files that the store keeps them in."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import groupby
from typing import Any, Protocol

import numpy as np
import safetensors
import torch
from torch import Tensor

from lora_serve.errors import AdapterError

# Widest first, so that packing in this order keeps every tensor aligned.
DTYPES = {"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}
_NUMPY_DTYPES = {"F32": np.float32, "F16": np.float16}
_INFINITY_BITS = {"F64": 0x7FF << 52, "F32": 0xFF << 23, "F16": 0x1F << 10, "BF16": 0xFF << 7}

Buffer = bytearray | memoryview


class Unread(Protocol):
    """Bytes that are still in their file."""

    def __len__(self) -> int: ...

    def read_into(self, buffer: Buffer) -> None: ...


@dataclass(slots=True, eq=False)
class Raw:
    """A tensor that has not been handed to torch, whose calls cost more than a small tensor's bytes do."""

    dtype: str
    shape: tuple[int, ...]
    data: Buffer | Unread

    @classmethod
    def of(cls, tensor: Tensor) -> "Raw":
        """Wrap a tensor, without a copy if it is contiguous."""
        flat = tensor.detach().contiguous().as_strided((tensor.numel(),), (1,))
        dtype = _DTYPE_NAMES.get(tensor.dtype, str(tensor.dtype))
        return cls(dtype, tuple(tensor.shape), flat.view(torch.uint8).numpy().data)

    def read(self) -> Buffer:
        if isinstance(self.data, Buffer):
            return self.data
        buffer = bytearray(len(self.data))
        self.data.read_into(buffer)
        return buffer

    def read_into(self, buffer: memoryview) -> None:
        if isinstance(self.data, Buffer):
            buffer[:] = self.data
        else:
            self.data.read_into(buffer)

    def tensor(self) -> Tensor:
        if self.dtype in _NUMPY_DTYPES:  # the quicker way
            return torch.from_numpy(np.ndarray(self.shape, _NUMPY_DTYPES[self.dtype], self.read()))
        return torch.frombuffer(self.read(), dtype=DTYPES[self.dtype]).view(self.shape)

    def __eq__(self, other: object) -> bool:
        if self is other:
            return True
        if not isinstance(other, Raw) or (self.dtype, self.shape) != (other.dtype, other.shape):
            return False
        return self.read() == other.read()


def parse(name: str, data: bytes) -> dict[str, Raw]:
    try:
        entries = safetensors.deserialize(data)
    except safetensors.SafetensorError as error:
        raise AdapterError(f"{name} is not a valid safetensors file: {error}") from None
    return {
        key: Raw(entry["dtype"], tuple(entry["shape"]), entry["data"]) for key, entry in entries
    }


def parse_settings(data: bytes) -> Any:
    """What `pack` was given. Its place at the front spares parsing the whole header again."""
    header = data[8 : 8 + int.from_bytes(data[:8], "little")].decode()
    metadata, _ = json.JSONDecoder().raw_decode(header, len('{"__metadata__":'))
    return json.loads(metadata["settings"])


def pack(tensors: Mapping[str, Raw], settings: Any) -> tuple[bytearray, dict[str, Raw]]:
    """Make a safetensors file whose bytes depend only on the arguments' contents. All values are finite.

    Each tensor is read straight into its place, and comes back as a view of that, so it is in memory once.
    """
    keys = sorted(tensors)
    keys = [key for dtype in DTYPES for key in keys if tensors[key].dtype == dtype]
    header: dict[str, Any] = {"__metadata__": {"settings": json.dumps(settings, sort_keys=True)}}
    num_bytes = 0
    for key in keys:
        raw = tensors[key]
        offsets = (num_bytes, num_bytes + len(raw.data))
        header[key] = {"dtype": raw.dtype, "shape": raw.shape, "data_offsets": offsets}
        num_bytes += len(raw.data)
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    front = len(text).to_bytes(8, "little") + text

    packed = bytearray(len(front) + num_bytes)
    packed[: len(front)] = front
    body = memoryview(packed)[len(front) :]
    views = {}
    for key in keys:
        raw = tensors[key]
        start, end = header[key]["data_offsets"]
        place = body[start:end]
        raw.read_into(place)
        views[key] = Raw(raw.dtype, raw.shape, place)
    _check_finite(views, body)
    return packed, views


def _check_finite(ordered: Mapping[str, Raw], data: memoryview) -> None:
    for dtype, group in groupby(ordered.items(), lambda item: item[1].dtype):
        run = list(group)
        size = sum(len(raw.data) for _, raw in run)
        if not _is_finite(dtype, data[:size]):
            key = next(key for key, raw in run if not _is_finite(dtype, raw.read()))
            raise AdapterError(
                f"{key} holds NaN or infinite values; the training run probably diverged"
            )
        data = data[size:]


def _is_finite(dtype: str, data: Buffer) -> bool:
    """As integers, the largest signed is the largest positive value and the largest unsigned the lowest."""
    width, infinity = DTYPES[dtype].itemsize, _INFINITY_BITS[dtype]
    signed, unsigned = (int(np.frombuffer(data, f"<{kind}{width}").max()) for kind in "iu")
    return signed < infinity and unsigned < (1 << 8 * width - 1) + infinity
