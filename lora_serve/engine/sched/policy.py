"""Who goes first, and who gives way, when a replica cannot run everything."""

from bisect import insort
from typing import Protocol

from lora_serve.engine.sequence import Sequence


class SchedulingPolicy(Protocol):
    """Orders the waiting queue, and picks the victims of pre-emption."""

    def enqueue(self, waiting: list[Sequence], seq: Sequence) -> None:
        """Put a sequence in its place in the queue, whose front starts first."""

    def pick_victim(self, running: list[Sequence]) -> Sequence:
        """Choose the sequence to pre-empt. `running` is in the order of starting."""


class FCFSPolicy:
    """First come, first served. The sequence that started last is pre-empted first."""

    def enqueue(self, waiting: list[Sequence], seq: Sequence) -> None:
        insort(waiting, seq, key=_queue_order)

    def pick_victim(self, running: list[Sequence]) -> Sequence:
        return running[-1]


def _queue_order(seq: Sequence) -> tuple[bool, int]:
    """Sort by arrival, but put first the sequences whose adapters are loaded on their account.

    Otherwise an earlier request, whose read was slower, could evict such an adapter before its use.
    """
    return not seq.has_caused_load, seq.arrival
