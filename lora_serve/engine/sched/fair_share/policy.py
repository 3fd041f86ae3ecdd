"""The order of the queue, and the victims of a full pool, under fair shares."""

from bisect import insort
from collections.abc import Collection, Iterator
from heapq import heapify, heappop, heapreplace
from math import inf

from lora_serve.engine.sched.fair_share.claim_rules import ClaimRules
from lora_serve.engine.sched.fair_share.ledger import Ledger, Share
from lora_serve.engine.sched.fair_share.turns import Turns
from lora_serve.engine.sequence import Sequence


class FairSharePolicy:
    """A `SchedulingPolicy` that serves the shares with work in proportion to their weights."""

    def __init__(self) -> None:
        self.ledger = Ledger()
        self._turns = Turns(self.ledger)
        self._waiting: dict[Sequence, None] = {}
        self.claim_rules = ClaimRules(self.ledger, self._turns)

    @property
    def waiting(self) -> Collection[Sequence]:
        return self._waiting.keys()

    def in_order(self, passing: Collection[Sequence] = ()) -> Iterator[Sequence]:
        passed = {self.ledger.share_of[seq] for seq in passing}
        # Nobody passes a share whose next request would go first, or weights would not count.
        max_counter = min((share.counter for share in passed if share.queue), default=inf)
        granted = self._turns.seqs.copy()
        heap = [
            (share.counter, share.queue[0].arrival, 0, share)
            for share in self.ledger.shares.values()
            if share.queue and share not in passed
        ]
        yield from granted

        heapify(heap)
        while heap:
            _, _, index, share = heap[0]
            if share.counter > max_counter:
                return
            seq = share.queue[index]
            yield seq
            # The caller has either passed it over, or taken it and so raised its share's counter.
            if index < len(share.queue) and share.queue[index] is seq:
                index += 1
            if index < len(share.queue):
                heapreplace(heap, (share.counter, share.queue[index].arrival, index, share))
            else:
                heappop(heap)

    def enqueue(self, seq: Sequence) -> None:
        if seq not in self.ledger.share_of:
            if not self._waiting:  # So nobody is owed any service.
                self.ledger.start_afresh()
            self.ledger.admit(seq)
        self._waiting[seq] = None
        insort(self.ledger.share_of[seq].queue, seq, key=_order_within_share)

    def dequeue(self, seq: Sequence) -> None:
        del self._waiting[seq]
        if seq in self._turns.seqs:
            self._turns.remove(seq)
        else:
            self.ledger.share_of[seq].queue.remove(seq)

    def grant_turn(self, seq: Sequence) -> None:
        self._turns.grant(seq)

    def charge_start(self, seq: Sequence) -> None:
        self._turns.grant(seq)
        self.claim_rules.note_start(seq)

    def charge_output(self, seq: Sequence, num_tokens: int) -> None:
        self.ledger.charge_output(seq, num_tokens)

    def forget(self, seq: Sequence) -> None:
        self.claim_rules.forget(seq)
        self.ledger.forget(seq)

    def pick_victim(self, running: list[Sequence]) -> Sequence:
        """Take from the share that runs the most for its weight, of those that had their due."""
        ledger = self.ledger
        nums_running = ledger.count_by_share(reversed(running))

        def excess(share: Share) -> tuple[bool, float]:
            return share.counter >= ledger.virtual_time, nums_running[share] / share.weight

        return ledger.least_urgent(max(nums_running, key=excess), running)

    def may_displace(self, seq: Sequence, other: Sequence) -> bool:
        if seq.arrival > other.arrival:
            return False
        share = self.ledger.share_of[seq]
        other_share = self.ledger.share_of[other]
        if share is other_share:
            return _order_within_share(seq) < _order_within_share(other)
        return share.counter < other_share.counter


def _order_within_share(seq: Sequence) -> tuple[int, int]:
    return seq.request.priority, seq.arrival
