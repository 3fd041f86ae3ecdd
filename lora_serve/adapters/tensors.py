"""Tensors as bytes: from the files that trainers write, and to and from the store's."""

import io
import json
import zipfile
from collections.abc import Mapping
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import safetensors
import torch
from torch import Tensor

from lora_serve.adapters import limits
from lora_serve.adapters.files import Files
from lora_serve.errors import AdapterError

# Widest first, so that packing in this order keeps every tensor aligned.
DTYPES = {"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}
_NUMPY_DTYPES = {"F32": np.float32, "F16": np.float16}
_INFINITY_BITS = {"F64": 0x7FF << 52, "F32": 0xFF << 23, "F16": 0x1F << 10, "BF16": 0xFF << 7}
_MAX_HEADER_BYTES = 100_000_000  # the format's own limit


class Raw(NamedTuple):
    """A tensor that has not been handed to torch, whose calls cost more than a small tensor's bytes do."""

    dtype: str
    shape: tuple[int, ...]
    data: bytearray

    @classmethod
    def of(cls, tensor: Tensor) -> "Raw":
        flat = torch.empty(tensor.numel(), dtype=tensor.dtype).copy_(tensor.detach().reshape(-1))
        dtype = _DTYPE_NAMES.get(tensor.dtype, str(tensor.dtype))
        return cls(dtype, tuple(tensor.shape), bytearray(flat.view(torch.uint8).numpy().data))

    def tensor(self) -> Tensor:
        if self.dtype in _NUMPY_DTYPES:  # the quicker way
            return torch.from_numpy(np.ndarray(self.shape, _NUMPY_DTYPES[self.dtype], self.data))
        return torch.frombuffer(self.data, dtype=DTYPES[self.dtype]).view(self.shape)


def read_weights(files: Files, name: str) -> dict[str, Raw]:
    if files.sizes[name] == 0:
        raise AdapterError(f"{name} is empty")
    if name.endswith(".safetensors"):
        _check_length(files, name)
        tensors = parse(name, files.read(name))
    else:
        tensors = _unpickle(name, files.read(name))
    if not tensors:
        raise AdapterError(f"{name} is empty: it holds no tensors")
    return tensors


def parse(name: str, data: bytes) -> dict[str, Raw]:
    try:
        entries = safetensors.deserialize(data)
    except safetensors.SafetensorError as error:
        raise AdapterError(f"{name} is not a valid safetensors file: {error}") from None
    return {key: Raw(entry["dtype"], tuple(entry["shape"]), entry["data"]) for key, entry in entries}


def parse_settings(data: bytes) -> Any:
    """What `pack` was given. Its place at the front spares parsing the whole header again."""
    header = data[8 : 8 + int.from_bytes(data[:8], "little")].decode()
    metadata, _ = json.JSONDecoder().raw_decode(header, len('{"__metadata__":'))
    return json.loads(metadata["settings"])


def pack(tensors: Mapping[str, Raw], settings: Any) -> bytes:
    """A safetensors file whose bytes depend on nothing but the arguments' contents. All values are finite."""
    ordered = [(key, tensors[key]) for key in sorted(tensors)]
    ordered = [(key, raw) for dtype in DTYPES for key, raw in ordered if raw.dtype == dtype]
    header: dict[str, Any] = {"__metadata__": {"settings": json.dumps(settings, sort_keys=True)}}
    end = 0
    for key, (dtype, shape, data) in ordered:
        header[key] = {"dtype": dtype, "shape": shape, "data_offsets": (end, end := end + len(data))}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    packed = b"".join([len(text).to_bytes(8, "little"), text, *(raw.data for _, raw in ordered)])
    _check_finite(ordered, memoryview(packed)[8 + len(text) :])
    return packed


def _check_finite(ordered: list[tuple[str, Raw]], data: memoryview) -> None:
    for dtype, group in groupby(ordered, lambda item: item[1].dtype):
        run = list(group)
        size = sum(len(raw.data) for _, raw in run)
        if not _is_finite(dtype, data[:size]):
            key = next(key for key, raw in run if not _is_finite(dtype, raw.data))
            raise AdapterError(f"{key} holds NaN or infinite values; the training run probably diverged")
        data = data[size:]


def _is_finite(dtype: str, data: memoryview | bytearray) -> bool:
    """As integers, the largest signed is the largest positive value and the largest unsigned the lowest."""
    width, infinity = DTYPES[dtype].itemsize, _INFINITY_BITS[dtype]
    signed, unsigned = (int(np.frombuffer(data, f"<{kind}{width}").max()) for kind in "iu")
    return signed < infinity and unsigned < (1 << 8 * width - 1) + infinity


def _check_length(files: Files, name: str) -> None:
    """Tell a cut or foreign file by its header, before reading what may be gigabytes."""
    size = files.sizes[name]
    with open(files.folder / name, "rb") as file:
        start = file.read(9)
        length = int.from_bytes(start[:8], "little")
        if start.startswith(b"version "):
            return  # reading it names the Git LFS pointer
        if len(start) == 9 and (start[8:] != b"{" or not 2 <= length <= _MAX_HEADER_BYTES):
            raise AdapterError(f"{name} is not a safetensors file")
        if 8 + length > size:
            raise AdapterError(f"{name} is cut short: it ends inside its header")
        header = b"{" + file.read(length - 1)
    try:
        entries = [entry for key, entry in json.loads(header).items() if key != "__metadata__"]
        expected = 8 + length + max((int(entry["data_offsets"][1]) for entry in entries), default=0)
    except (ValueError, LookupError, TypeError, OverflowError, RecursionError):
        raise AdapterError(f"{name} is not a valid safetensors file: its header is damaged") from None
    if size != expected:
        problem = "is cut short" if size < expected else "is too long"
        raise AdapterError(f"{name} {problem}: it has {size:,} bytes and its header says {expected:,}")


def _unpickle(name: str, data: bytes) -> dict[str, Raw]:
    try:
        if data.startswith(b"PK"):
            members = zipfile.ZipFile(io.BytesIO(data)).filelist
            _check_expansion(name, sum(member.file_size for member in members))
        state = torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)
        _check_expansion(name, sum(tensor.nbytes for tensor in state.values()))
        return {str(key): Raw.of(tensor) for key, tensor in state.items()}
    except AdapterError:
        raise
    except Exception as error:  # a damaged pickle can raise anything
        raise AdapterError(f"{name} is cut short, damaged, or holds more than plain tensors") from error


def _check_expansion(name: str, size: int) -> None:
    if size > limits.WEIGHT_BYTES:
        raise AdapterError(f"{name} unpacks to {size:,} bytes, over the limit of {limits.WEIGHT_BYTES:,}")
