"""How the shards of a replica combine their results."""

import os
import sys
from typing import Protocol

import torch
from torch import Tensor, distributed


class TPGroup(Protocol):
    @property
    def tp_rank(self) -> int: ...

    @property
    def tp_size(self) -> int: ...

    def all_gather(self, x: Tensor) -> list[Tensor]:
        """Every shard's `x`, in rank order. All have the same shape."""

    def all_reduce(self, x: Tensor) -> Tensor:
        """The sum of every shard's `x`, which may be overwritten.

        It runs in rank order: a ring's order depends on where a row falls in the batch, as would its bits.
        """
        first, *others = self.all_gather(x)
        return sum(others, first)


class SingleRank(TPGroup):
    tp_rank, tp_size = 0, 1

    def all_gather(self, x: Tensor) -> list[Tensor]:
        return [x]

    def all_reduce(self, x: Tensor) -> Tensor:
        return x


class DistributedGroup(TPGroup):
    """Over the default group of `torch.distributed`."""

    @property
    def tp_rank(self) -> int:
        return distributed.get_rank()

    @property
    def tp_size(self) -> int:
        return distributed.get_world_size()

    def all_gather(self, x: Tensor) -> list[Tensor]:
        parts = [torch.empty_like(x) for _ in range(self.tp_size)]
        distributed.all_gather(parts, x)
        return parts

    def all_reduce(self, x: Tensor) -> Tensor:
        if x.device.type == "cpu":
            return super().all_reduce(x)
        distributed.all_reduce(x)
        return x


def init_tp_group(rendezvous: str, rank: int, size: int, device: torch.device) -> TPGroup:
    """Meet the other shards of this node through a file, which needs no port.

    The caller may remove the file once all have met.
    """
    if size == 1:
        return SingleRank()
    if sys.platform == "linux":
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
        # NCCL's monitor thread opens the file again and again, for as long as the process runs. Held open,
        # it lasts exactly that long, and a killed replica leaves nothing behind.
        held = os.open(rendezvous, os.O_RDWR | os.O_CREAT, 0o600)
        rendezvous = f"/proc/self/fd/{held}"
    store = distributed.FileStore(rendezvous, size)
    backend = "nccl" if device.type == "cuda" else "gloo"
    distributed.init_process_group(backend, store=store, rank=rank, world_size=size)
    return DistributedGroup()
