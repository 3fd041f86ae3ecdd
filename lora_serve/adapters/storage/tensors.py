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

LENGTH_BYTES = 8
"""A safetensors file starts with the length of its JSON header, in so many bytes."""

# Widest first, so that writing in this order keeps every tensor aligned.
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
class RawTensor:
    """A tensor's dtype, shape and bytes, which may still be in their file.

    Adapters have many small tensors, and a call into torch costs more than reading one.
    """

    dtype: str
    shape: tuple[int, ...]
    data: Buffer | Unread

    @classmethod
    def of(cls, tensor: Tensor) -> "RawTensor":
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
        """Hand the bytes to torch, without a copy if they are in memory."""
        if self.dtype in _NUMPY_DTYPES:  # the quicker way
            return torch.from_numpy(np.ndarray(self.shape, _NUMPY_DTYPES[self.dtype], self.read()))
        return torch.frombuffer(self.read(), dtype=DTYPES[self.dtype]).view(self.shape)

    def __eq__(self, other: object) -> bool:
        if self is other:
            return True
        if not isinstance(other, RawTensor):
            return False
        is_alike = self.dtype == other.dtype and self.shape == other.shape
        return is_alike and self.read() == other.read()


def parse(name: str, data: bytes) -> dict[str, RawTensor]:
    """Read the tensors of a safetensors file. `name` is for error messages."""
    try:
        tensors = safetensors.deserialize(data)
    except safetensors.SafetensorError as error:
        raise AdapterError(f"{name} is not a valid safetensors file: {error}") from None
    return {
        key: RawTensor(tensor["dtype"], tuple(tensor["shape"]), tensor["data"])
        for key, tensor in tensors
    }


def parse_settings(data: bytes) -> Any:
    """Read back the settings that `serialise` was given.

    They come first in the header, which spares parsing all of it a second time.
    """
    header_size = int.from_bytes(data[:LENGTH_BYTES], "little")
    header = data[LENGTH_BYTES : LENGTH_BYTES + header_size].decode()
    metadata, _ = json.JSONDecoder().raw_decode(header, len('{"__metadata__":'))
    return json.loads(metadata["settings"])


def serialise(
    tensors: Mapping[str, RawTensor], settings: Any
) -> tuple[bytearray, dict[str, RawTensor]]:
    """Make a safetensors file, and return it with the tensors as views of it. Refuse NaN and inf.

    The file's bytes are every adapter's identity, so they depend on nothing but the arguments'
    contents, and no library's version. Each tensor is read straight into its place, so it is in
    memory once.
    """
    sorted_keys = sorted(tensors)
    keys = [key for dtype in DTYPES for key in sorted_keys if tensors[key].dtype == dtype]

    header: dict[str, Any] = {"__metadata__": {"settings": json.dumps(settings, sort_keys=True)}}
    num_bytes = 0
    for key in keys:
        raw = tensors[key]
        offsets = (num_bytes, num_bytes + len(raw.data))
        header[key] = {"dtype": raw.dtype, "shape": raw.shape, "data_offsets": offsets}
        num_bytes += len(raw.data)
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)  # so that the widest dtype is aligned
    front = len(text).to_bytes(LENGTH_BYTES, "little") + text

    data = bytearray(len(front) + num_bytes)
    data[: len(front)] = front
    body = memoryview(data)[len(front) :]
    views = {}
    for key in keys:
        raw = tensors[key]
        start, end = header[key]["data_offsets"]
        view = body[start:end]
        raw.read_into(view)
        views[key] = RawTensor(raw.dtype, raw.shape, view)
    _check_finite(views, body)
    return data, views


def _check_finite(views: Mapping[str, RawTensor], body: memoryview) -> None:
    """Refuse NaN and infinity, with one pass over `body` for each dtype. `views` are in order."""
    for dtype, group in groupby(views, lambda key: views[key].dtype):
        keys = list(group)
        num_bytes = sum(len(views[key].data) for key in keys)
        if not _is_finite(dtype, body[:num_bytes]):
            culprit = next(key for key in keys if not _is_finite(dtype, views[key].read()))
            raise AdapterError(
                f"{culprit} holds NaN or infinite values; the training run probably diverged"
            )
        body = body[num_bytes:]


def _is_finite(dtype: str, data: Buffer) -> bool:
    """Tell whether all values are finite, by their bits, which needs no temporary array.

    Read as signed integers, the largest is the positive value of most magnitude. Read as unsigned,
    the largest is the negative one. The magnitudes of NaN and infinity are above all others.
    """
    itemsize = DTYPES[dtype].itemsize
    infinity = _INFINITY_BITS[dtype]
    sign_bit = 1 << (8 * itemsize - 1)
    largest_signed = int(np.frombuffer(data, f"<i{itemsize}").max())
    largest_unsigned = int(np.frombuffer(data, f"<u{itemsize}").max())
    return largest_signed < infinity and largest_unsigned < sign_bit + infinity
