"""How the shards of a replica combine their results."""

from typing import Protocol

import torch
from torch import Tensor, distributed


class Collective(Protocol):
    @property
    def rank(self) -> int: ...

    @property
    def size(self) -> int: ...

    def all_gather(self, x: Tensor) -> list[Tensor]:
        """Every shard's `x`, in rank order. All have the same shape."""

    def all_reduce(self, x: Tensor) -> Tensor:
        """The sum of every shard's `x`, which may be overwritten.

        It runs in rank order: a ring's order depends on where a row falls in the batch, as would its bits.
        """
        first, *others = self.all_gather(x)
        return sum(others, first)


class Alone(Collective):
    rank, size = 0, 1

    def all_gather(self, x: Tensor) -> list[Tensor]:
        return [x]

    def all_reduce(self, x: Tensor) -> Tensor:
        return x


class ProcessGroup(Collective):
    """Over the default group of `torch.distributed`."""

    @property
    def rank(self) -> int:
        return distributed.get_rank()

    @property
    def size(self) -> int:
        return distributed.get_world_size()

    def all_gather(self, x: Tensor) -> list[Tensor]:
        parts = [torch.empty_like(x) for _ in range(self.size)]
        distributed.all_gather(parts, x)
        return parts

    def all_reduce(self, x: Tensor) -> Tensor:
        if x.device.type == "cpu":
            return super().all_reduce(x)
        distributed.all_reduce(x)
        return x
