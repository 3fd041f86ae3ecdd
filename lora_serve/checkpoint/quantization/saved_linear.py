"""One quantised linear's tensors as a checkpoint has them, and what all readers do with those."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, Protocol

import torch
from torch import Tensor

from lora_kernels.pool import ceil_div
from lora_kernels.quantized import QuantizedWeight
from lora_serve.checkpoint.quantization.config import QuantizationSpec
from lora_serve.errors import ConfigError

SCALE_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
WORD_BITS = 32


class Reader(Protocol):
    """Converts one linear. It checks the tensors when it is made, and keeps only views of them."""

    def read(self, rows: slice) -> QuantizedWeight:
        """Convert the outputs from `rows.start` to `rows.stop`, and touch no others."""


@dataclass(frozen=True, slots=True)
class SavedLinear:
    """Hands a reader its tensors, each checked. A method that refuses one names it."""

    path: str
    tensors: Mapping[str, Tensor]
    """By what follows the path in their keys, as in `qweight` or `weight.absmax`."""
    out_features: int
    in_features: int
    quantization: QuantizationSpec
    used_names: set[str] = field(default_factory=set)
    """Those that the reader has taken or skipped. Any other tensor refuses the checkpoint."""

    def __contains__(self, name: str) -> bool:
        return name in self.tensors

    def packed_bits(self, name: str) -> Literal[4, 8]:
        """Tell the width of the codes that a tensor packs into words. Modules may differ in it."""
        num_words = self.take(name, (torch.int32,)).numel() // self.out_features
        return 8 if num_words == ceil_div(self.in_features, 4) else 4

    def take(self, name: str, dtypes: Collection[torch.dtype], *shape: int) -> Tensor:
        """Return a tensor that must have one of `dtypes`, and `shape` if that is given."""
        if name not in self.tensors:
            raise ConfigError(
                f"the checkpoint lacks {self.path}.{name}, which {self.quantization.method} "
                "needs; download or save the model again"
            )
        tensor = self.tensors[name]
        if tensor.dtype not in dtypes:
            raise self.mismatch(name, f"is {tensor.dtype}", " or ".join(map(str, dtypes)))
        if shape and tensor.shape != shape:
            raise self.mismatch(name, f"has shape {list(tensor.shape)}", str(list(shape)))
        self.used_names.add(name)
        return tensor

    def skip(self, *names: str) -> None:
        """Accept tensors that change no weight, such as the scales of the linear's inputs."""
        self.used_names.update(names)

    def mismatch(self, name: str, found: str, needed: str) -> ConfigError:
        return ConfigError(f"{self.path}.{name} {found}, but the config needs {needed}")

    def group_size(self, name: str, num_groups: int) -> int:
        """Return how many inputs share a scale, given how many the tensor `name` has in a row."""
        return self._block_size(name, self.in_features, num_groups, self.quantization.group_sizes)

    def block_height(self, name: str, num_blocks: int) -> int:
        """Return how many outputs share a scale, given how many rows the tensor `name` has."""
        heights = self.quantization.block_heights | {1}
        return self._block_size(name, self.out_features, num_blocks, heights)

    def _block_size(self, name: str, length: int, num_blocks: int, sizes: Collection[int]) -> int:
        """Choose among the config's sizes. Dividing would go wrong if the last block is short."""
        if num_blocks == 1:
            return length
        fitting = [size for size in sizes if ceil_div(length, size) == num_blocks]
        if len(fitting) != 1:
            found = f"cuts {length} features into {num_blocks} groups"
            raise self.mismatch(name, found, f"groups of {' or '.join(map(str, sizes)) or length}")
        return fitting[0]


class BlockScales:
    """A scale for each block of a weight. A block may be a group, a row or the whole weight."""

    def __init__(self, saved: SavedLinear, name: str, dtypes: Collection[torch.dtype]) -> None:
        scales = saved.take(name, dtypes)
        if scales.dim() > 2:
            raise saved.mismatch(name, f"has shape {list(scales.shape)}", "a matrix")
        self.grid = scales if scales.dim() == 2 else scales.reshape(-1, 1)
        self.group_size = saved.group_size(name, self.grid.shape[1])
        self._block_height = saved.block_height(name, len(self.grid))

    def spread(self, grid: Tensor, rows: slice) -> Tensor:
        """Return a row for each of some outputs, from the scales or from a tensor like them."""
        if self._block_height == 1:
            return grid[rows]
        return grid[torch.arange(rows.start, rows.stop) // self._block_height]


def unpack_rows(words: Tensor, bits: int, places: Sequence[int] | None = None) -> Tensor:
    """Unpack int32 words that each hold one column of several rows. The result is uint8.

    `places` says where in a word each of its rows lies. By default the first has the lowest bits.
    """
    mask = (1 << bits) - 1
    places = places or range(WORD_BITS // bits)
    rows = [(words >> (bits * place) & mask).to(torch.uint8) for place in places]
    return torch.stack(rows, dim=1).flatten(0, 1)


def bytes_of(words: Tensor, num_bytes: int) -> Tensor:
    """Return the first bytes of each row of words. The lowest bits of a word come first."""
    return words.contiguous().view(torch.uint8)[:, :num_bytes]
