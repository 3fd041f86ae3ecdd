"""The files that trainers save tensors in.

Of a safetensors file only the header is read at first, so an adapter whose names or shapes are wrong costs no
memory. The library could only do that by mapping the file, and then a trainer that overwrites it would kill
this process with SIGBUS.
"""

import json
import math
import zipfile
from dataclasses import dataclass
from typing import Any, BinaryIO

import torch

from lora_serve.adapters import limits
from lora_serve.adapters.storage.files import Files
from lora_serve.adapters.storage.tensors import DTYPES, Buffer, Raw
from lora_serve.errors import AdapterError

_MAX_HEADER_BYTES = 100_000_000  # the format's own limit
_ZIP_MAGIC = b"PK\x03\x04"
_LEGACY_PICKLE_MAGIC = b"\x80\x02\x8a\x0a"
_SAVE_AGAIN = "save or copy it again"


@dataclass(slots=True)
class _Span:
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


def read_weights(files: Files, name: str) -> dict[str, Raw]:
    """The tensors of one file. They can be read until `files` is closed."""
    size = files.sizes[name]
    if size == 0:
        raise AdapterError(f"{name} is empty; {_SAVE_AGAIN}")
    file = files.open(name)
    start = file.read(9)
    file.seek(0)
    is_safetensors = (
        start[8:] == b"{" and 2 <= int.from_bytes(start[:8], "little") <= _MAX_HEADER_BYTES
    )
    stem, _, suffix = name.rpartition(".")
    if suffix != "safetensors" and is_safetensors:
        raise AdapterError(f"{name} is a safetensors file; rename it to {stem}.safetensors")
    if suffix != "safetensors":
        tensors = _unpickle(name, file, is_zip=start.startswith(_ZIP_MAGIC))
    elif is_safetensors or size < len(start) + 1:
        tensors = _read_header(name, file, size)
    elif start.startswith((_ZIP_MAGIC, _LEGACY_PICKLE_MAGIC)):
        raise AdapterError(
            f"{name} is not a safetensors file, but torch.save's; name it adapter_model.bin"
        )
    else:
        raise AdapterError(
            f"{name} is not a safetensors file: it starts with {start!r}; {_SAVE_AGAIN}"
        )
    if not tensors:
        raise AdapterError(
            f"{name} is empty: it holds no tensors; was the model wrapped when it was saved?"
        )
    return tensors


def _read_header(name: str, file: BinaryIO, size: int) -> dict[str, Raw]:
    header_bytes = int.from_bytes(file.read(8), "little")
    end = 8 + header_bytes
    if end > size:
        raise AdapterError(f"{name} is cut short: it ends inside its header; {_SAVE_AGAIN}")
    header = file.read(header_bytes)
    tensors = {}
    try:
        entries = json.loads(header.decode())
        entries.pop("__metadata__", None)
        for key in sorted(entries, key=lambda key: entries[key]["data_offsets"]):
            entry = entries[key]
            num_bytes = _checked_length(entry, expected_offset=end - 8 - header_bytes)
            tensors[key] = Raw(
                entry["dtype"], tuple(entry["shape"]), _Span(name, file, end, num_bytes)
            )
            end += num_bytes
    except (ValueError, LookupError, TypeError, RecursionError):
        problem = "is not a valid safetensors file: its header is damaged"
        raise AdapterError(f"{name} {problem}; {_SAVE_AGAIN}") from None
    if size != end:
        problem = "is cut short" if size < end else "is too long"
        raise AdapterError(
            f"{name} {problem}: it has {size:,} bytes and its header says {end:,}; {_SAVE_AGAIN}"
        )
    return tensors


def _checked_length(entry: dict[str, Any], expected_offset: int) -> int:
    """A tensor's length in bytes. The format allows no gap or overlap between tensors."""
    dtype, shape = entry["dtype"], entry["shape"]
    start, end = entry["data_offsets"]
    if type(dtype) is not str or len(dtype) > 16 or type(shape) is not list or len(shape) > 16:
        raise ValueError
    if not all(type(number) is int and 0 <= number < 1 << 63 for number in (start, end, *shape)):
        raise ValueError
    if start != expected_offset or end < start:
        raise ValueError
    # A tensor of any other dtype is never read.
    if dtype in DTYPES and end - start != math.prod(shape) * DTYPES[dtype].itemsize:
        raise ValueError
    return end - start


def _unpickle(name: str, file: BinaryIO, is_zip: bool) -> dict[str, Raw]:
    try:
        if is_zip:
            _check_expansion(
                name, sum(member.file_size for member in zipfile.ZipFile(file).filelist)
            )
            file.seek(0)
        state = torch.load(file, map_location="cpu", weights_only=True)
        _check_expansion(name, sum(tensor.nbytes for tensor in state.values()))
        return {str(key): Raw.of(tensor) for key, tensor in state.items()}
    except AdapterError:
        raise
    except Exception as error:  # a damaged pickle can raise anything
        problem = "is cut short, damaged, or holds more than plain tensors"
        raise AdapterError(
            f"{name} {problem}; save it again with PEFT's save_pretrained"
        ) from error


def _check_expansion(name: str, size: int) -> None:
    if size > limits.WEIGHT_BYTES:
        raise AdapterError(
            f"{name} unpacks to {size:,} bytes, over the limit of {limits.WEIGHT_BYTES:,}"
        )
