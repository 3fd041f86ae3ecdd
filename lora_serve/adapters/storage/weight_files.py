"""Reads the files that trainers save tensors in: safetensors, or torch.save's, by their suffix.

Of a safetensors file only the header is read at first, so an adapter whose names or shapes are
wrong costs no memory. The library could only do that by mapping the file, and then a trainer that
overwrites it would kill this process with SIGBUS.
"""

import json
import math
import zipfile
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any, BinaryIO

import torch

from lora_serve.adapters import limits
from lora_serve.adapters.storage.files import AdapterFiles
from lora_serve.adapters.storage.tensors import DTYPES, LENGTH_BYTES, Buffer, RawTensor
from lora_serve.errors import AdapterError

_MAX_HEADER_BYTES = 100_000_000  # the format's own limit
_MAX_DIMENSIONS = 16
_MAX_DTYPE_LENGTH = 16
_ZIP_MAGIC = b"PK\x03\x04"
_SAVE_AGAIN = "save or copy it again"


@dataclass(slots=True)
class _FileSpan:
    """A tensor's place in an open file."""

    name: str
    file: BinaryIO
    start: int
    num_bytes: int

    def __len__(self) -> int:
        return self.num_bytes

    def read_into(self, buffer: Buffer) -> None:
        self.file.seek(self.start)
        if self.file.readinto(buffer) != self.num_bytes:  # type: ignore[attr-defined]
            raise AdapterError(f"{self.name} is cut short; {_SAVE_AGAIN}")


def read_weights(files: AdapterFiles, name: str) -> dict[str, RawTensor]:
    """List the tensors of one file. Their bytes can be read until `files` is closed."""
    size = files.sizes[name]
    if size == 0:
        raise AdapterError(f"{name} is empty; {_SAVE_AGAIN}")
    file = files.open(name)
    is_safetensors = name.endswith(".safetensors")
    tensors = _read_header(name, file, size) if is_safetensors else _unpickle(name, file)
    if not tensors:
        raise AdapterError(
            f"{name} is empty: it holds no tensors; was the model wrapped when it was saved?"
        )
    return tensors


def _read_header(name: str, file: BinaryIO, size: int) -> dict[str, RawTensor]:
    """Parse a safetensors header, and check that its tensors fill the rest of the file."""
    header_size = int.from_bytes(file.read(LENGTH_BYTES), "little")
    if not 0 < header_size <= _MAX_HEADER_BYTES:
        raise AdapterError(
            f"{name} is not a safetensors file; {_SAVE_AGAIN}, "
            "or if it is torch.save's, name it adapter_model.bin"
        )
    body_start = LENGTH_BYTES + header_size
    if body_start > size:
        raise AdapterError(f"{name} is cut short: it ends inside its header; {_SAVE_AGAIN}")

    text = file.read(header_size)
    tensors = {}
    offset = 0
    try:
        header = json.loads(text.decode())
        header.pop("__metadata__", None)
        for key in sorted(header, key=lambda key: header[key]["data_offsets"]):
            description = header[key]
            num_bytes = _checked_length(description, offset)
            span = _FileSpan(name, file, body_start + offset, num_bytes)
            tensors[key] = RawTensor(description["dtype"], tuple(description["shape"]), span)
            offset += num_bytes
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        problem = "is not a valid safetensors file: its header is damaged"
        raise AdapterError(f"{name} {problem}; {_SAVE_AGAIN}") from None

    end = body_start + offset
    if size != end:
        problem = "is cut short" if size < end else "is too long"
        raise AdapterError(
            f"{name} {problem}: it has {size:,} bytes and its header says {end:,}; {_SAVE_AGAIN}"
        )
    return tensors


def _checked_length(description: dict[str, Any], expected_offset: int) -> int:
    """Return a tensor's length in bytes, or raise `ValueError` if the header is wrong about it."""
    dtype = description["dtype"]
    shape = description["shape"]
    start, end = description["data_offsets"]
    if type(dtype) is not str or len(dtype) > _MAX_DTYPE_LENGTH:
        raise ValueError
    if type(shape) is not list or len(shape) > _MAX_DIMENSIONS:
        raise ValueError
    if not all(type(number) is int and 0 <= number < 1 << 63 for number in (start, end, *shape)):
        raise ValueError
    # The format allows no gap or overlap between tensors.
    if start != expected_offset or end < start:
        raise ValueError
    # A tensor of any other dtype is never read.
    if dtype in DTYPES and end - start != math.prod(shape) * DTYPES[dtype].itemsize:
        raise ValueError
    return end - start


def _unpickle(name: str, file: BinaryIO) -> dict[str, RawTensor]:
    """Load torch.save's file without running any code of it, and within the limit on weights."""
    try:
        # This is torch.load's own test. It would inflate an archive, however large.
        if file.read(len(_ZIP_MAGIC)) == _ZIP_MAGIC:
            members = zipfile.ZipFile(file).infolist()
            _check_expansion(name, sum(member.file_size for member in members))
        file.seek(0)
        state = torch.load(file, map_location="cpu", weights_only=True)
        _check_expansion(name, sum(tensor.nbytes for tensor in state.values()))
        return {str(key): RawTensor.of(tensor) for key, tensor in state.items()}
    except AdapterError:
        raise
    except Exception as error:  # a damaged pickle can raise anything
        raise AdapterError(
            f"{name} is cut short, damaged, or holds more than plain tensors; save it again with "
            "PEFT's save_pretrained, or if it is a safetensors file, "
            f"rename it to {PurePath(name).stem}.safetensors"
        ) from error


def _check_expansion(name: str, num_bytes: int) -> None:
    if num_bytes > limits.WEIGHT_BYTES:
        raise AdapterError(
            f"{name} unpacks to {num_bytes:,} bytes, over the limit of {limits.WEIGHT_BYTES:,}"
        )
