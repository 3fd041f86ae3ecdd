"""Who goes first, and who gives way, when a replica cannot run everything."""

from bisect import insort
from collections.abc import Collection, Iterator
from typing import Protocol

from lora_serve.engine.sched.fair_share.claim_rules import ClaimRules
from lora_serve.engine.sequence import Sequence


class SchedulingPolicy(Protocol):
    """Keeps the waiting queue in its order, and picks the victims of pre-emption.

    Every order puts first the sequences whose adapters are loaded on their account. Otherwise
    another request, whose read was slower, could evict such an adapter before its use. Only a
    claimant goes before them.
    """

    @property
    def waiting(self) -> Collection[Sequence]:
        """The queue, in no particular order."""

    @property
    def claim_rules(self) -> ClaimRules | None:
        """For which waiting sequences running ones are pre-empted. Without rules, for none."""

    def in_order(self, passing: Collection[Sequence] = ()) -> Iterator[Sequence]:
        """Yield the queue, from who should start first. The caller may start them as they come.

        With `passing`, yield only those that need not wait for the end of these running prompts.
        """

    def enqueue(self, seq: Sequence) -> None:
        """Queue a sequence that is new, or that has been pre-empted."""

    def dequeue(self, seq: Sequence) -> None: ...

    def grant_turn(self, seq: Sequence) -> None:
        """Note that a waiting sequence has its adapter loaded, or adapters drained for it."""

    def charge_start(self, seq: Sequence) -> None:
        """Count what a sequence is about to compute. It has its prefix, and is still queued."""

    def charge_output(self, seq: Sequence, num_tokens: int) -> None:
        """Count tokens that a sequence has generated."""

    def forget(self, seq: Sequence) -> None:
        """Drop what is known of a sequence that has ended, and is not in the queue."""

    def pick_victim(self, running: list[Sequence]) -> Sequence:
        """Choose whom to pre-empt when the pool is full. `running` is in the order of starting."""

    def may_displace(self, seq: Sequence, other: Sequence) -> bool:
        """Tell whether a sequence that has let `other` pass may take the room back from it.

        The queue must then have `other` behind it, or the two would take the room from each other.
        """


class FCFSPolicy:
    """First come, first served. The sequence that started last is pre-empted first."""

    claim_rules = None

    def __init__(self) -> None:
        self.waiting: list[Sequence] = []

    def in_order(self, passing: Collection[Sequence] = ()) -> Iterator[Sequence]:
        return iter(() if passing else self.waiting.copy())

    def enqueue(self, seq: Sequence) -> None:
        insort(self.waiting, seq, key=lambda each: (not each.has_caused_load, each.arrival))

    def dequeue(self, seq: Sequence) -> None:
        self.waiting.remove(seq)

    def grant_turn(self, seq: Sequence) -> None:
        if seq.has_caused_load:
            self.dequeue(seq)
            self.enqueue(seq)

    def charge_start(self, seq: Sequence) -> None:
        pass

    def charge_output(self, seq: Sequence, num_tokens: int) -> None:
        pass

    def forget(self, seq: Sequence) -> None:
        pass

    def pick_victim(self, running: list[Sequence]) -> Sequence:
        return running[-1]

    def may_displace(self, seq: Sequence, other: Sequence) -> bool:
        return seq.arrival < other.arrival
