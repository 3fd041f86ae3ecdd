"""How the shards of a replica combine their results."""

import os
import sys
from typing import Protocol

import torch
from torch import Tensor, distributed


class TPGroup(Protocol):
    """The workers of one replica, as one of them sees them."""

    @property
    def tp_rank(self) -> int: ...

    @property
    def tp_size(self) -> int: ...

    def all_gather(self, x: Tensor) -> list[Tensor]:
        """Return every shard's `x`, in rank order. All have the same shape."""

    def all_reduce(self, x: Tensor) -> Tensor:
        """Return the sum of every shard's `x`, which may be overwritten.

        The sum runs in rank order. In a ring, the order and so a row's bits would depend on where
        the row falls in the batch.
        """
        first, *others = self.all_gather(x)
        return sum(others, first)


class SingleRank(TPGroup):
    """The group of a replica that has one worker."""

    tp_rank = 0
    tp_size = 1

    def all_gather(self, x: Tensor) -> list[Tensor]:
        return [x]

    def all_reduce(self, x: Tensor) -> Tensor:
        return x


class DistributedGroup(TPGroup):
    """The default group of `torch.distributed`: NCCL on GPUs, and gloo on the CPU."""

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


def init_tp_group(rendezvous: str, tp_rank: int, tp_size: int, device: torch.device) -> TPGroup:
    """Meet the other workers of this node through a file, which needs no port.

    The caller may remove the file once all have met.
    """
    if tp_size == 1:
        return SingleRank()
    if sys.platform == "linux":
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
        # NCCL's monitor thread opens the file again and again, for as long as the process runs.
        # Held open, it lasts exactly that long, and a killed replica leaves nothing behind.
        held = os.open(rendezvous, os.O_RDWR | os.O_CREAT, 0o600)
        rendezvous = f"/proc/self/fd/{held}"
    store = distributed.FileStore(rendezvous, tp_size)
    backend = "nccl" if device.type == "cuda" else "gloo"
    distributed.init_process_group(backend, store=store, rank=tp_rank, world_size=tp_size)
    return DistributedGroup()
