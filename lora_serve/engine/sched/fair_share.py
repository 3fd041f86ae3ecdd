"""Fair shares, by the virtual token counter of Sheng et al. (https://arxiv.org/abs/2401.00588).

A *share* is a tenant, or a model on a server without tenants. Its counter is the cost of the tokens
that it has been served, over its weight. The share with the lowest counter goes next.
"""

from bisect import insort
from collections import Counter, OrderedDict
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from heapq import heapify, heappop, heapreplace

from lora_serve.engine.sequence import Sequence

PROMPT_TOKEN_COST = 1
OUTPUT_TOKEN_COST = 2
PREEMPTION_RATE = 0.02
"""Each unit of cost that is served lets so many tokens be pre-empted for another share's sake."""
MAX_PREEMPTION_BUDGET = 1024
"""How many tokens of that can be saved up."""


@dataclass(eq=False, slots=True)
class _Share:
    counter: float
    weight: float = 0
    num_seqs: int = 0
    """Waiting or running."""
    queue: list[Sequence] = field(default_factory=list)
    """Those that wait for their turn, by priority and then by arrival."""


class FairSharePolicy:
    """A `SchedulingPolicy` that serves the shares which have work in proportion to their weights.

    A prompt is charged when its turn comes, and each output token as it is sampled. What is
    computed again after a pre-emption is free.
    """

    def __init__(self) -> None:
        self._waiting: dict[Sequence, None] = {}
        self._granted: list[Sequence] = []
        """Those whose turn has come, but whose room is still being made. They go before all."""
        self._uncharged: set[Sequence] = set()
        self._shares: dict[str, _Share] = {}
        """The shares that have sequences."""
        self._share_of: dict[Sequence, _Share] = {}
        self._total_weight = 0.0
        self._virtual_time = 0.0
        """The counter of a share that has had just its due. None joins the queue below it."""
        self._debts: OrderedDict[str, float] = OrderedDict()
        """The counters of shares that left while ahead of that, so that leaving gains nothing."""
        self._preemption_budget: float = MAX_PREEMPTION_BUDGET

    @property
    def waiting(self) -> Collection[Sequence]:
        return self._waiting.keys()

    def in_order(self, passing: Collection[Sequence] = ()) -> Iterator[Sequence]:
        passed = {self._share_of[seq] for seq in passing}
        granted = self._granted.copy()
        heap = [
            (share.counter, share.queue[0].arrival, 0, share)
            for share in self._shares.values()
            if share.queue and share not in passed
        ]
        yield from granted

        heapify(heap)
        while heap:
            _, _, index, share = heap[0]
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
        if seq in self._share_of:
            self._preemption_budget = max(self._preemption_budget, 0) - len(seq.token_ids)
        else:
            self._admit(seq)
        self._waiting[seq] = None
        insort(self._share_of[seq].queue, seq, key=_order_within_share)

    def dequeue(self, seq: Sequence) -> None:
        del self._waiting[seq]
        if seq in self._granted:
            self._granted.remove(seq)
        else:
            self._share_of[seq].queue.remove(seq)

    def grant_turn(self, seq: Sequence) -> None:
        share = self._share_of[seq]
        if seq not in self._granted:
            share.queue.remove(seq)
            self._granted.append(seq)
            self._virtual_time = max(self._virtual_time, share.counter)
        self._granted.sort(key=lambda each: not each.has_caused_load)
        if seq in self._uncharged:
            self._uncharged.remove(seq)
            self._charge(share, PROMPT_TOKEN_COST * len(seq.token_ids))

    def charge_output(self, seq: Sequence, num_tokens: int) -> None:
        self._charge(self._share_of[seq], OUTPUT_TOKEN_COST * num_tokens)

    def forget(self, seq: Sequence) -> None:
        self._uncharged.discard(seq)
        share = self._share_of.pop(seq)
        share.num_seqs -= 1
        if share.num_seqs:
            return
        del self._shares[seq.request.share]
        self._total_weight -= share.weight
        self._debts[seq.request.share] = share.counter
        while self._debts and next(iter(self._debts.values())) <= self._virtual_time:
            self._debts.popitem(last=False)

    def pick_victim(self, running: list[Sequence]) -> Sequence:
        """Take from the share that runs the most for its weight, of those that had their due."""
        nums_running = self._count_by_share(reversed(running))

        def excess(share: _Share) -> tuple[bool, float]:
            return share.counter >= self._virtual_time, nums_running[share] / share.weight

        return self._least_urgent(max(nums_running, key=excess), running)

    def pick_victim_for(self, seq: Sequence, running: list[Sequence]) -> Sequence | None:
        """Take from a share that is ahead, and that would still run no less for its weight.

        Otherwise long streams could keep a newcomer waiting until one of them ends.
        """
        if self._preemption_budget <= 0:
            return None
        own = self._share_of[seq]
        nums_running = self._count_by_share(reversed(running))
        own_load = (nums_running[own] + 1) / own.weight
        loads = {
            share: (num_running - 1) / share.weight
            for share, num_running in nums_running.items()
            if share.counter > own.counter
        }
        busiest = max(loads, key=loads.__getitem__, default=None)
        if busiest is None or loads[busiest] < own_load:
            return None
        return self._least_urgent(busiest, running)

    def may_displace(self, seq: Sequence, other: Sequence) -> bool:
        if seq.arrival > other.arrival:
            return False
        share = self._share_of[seq]
        other_share = self._share_of[other]
        if share is other_share:
            return _order_within_share(seq) < _order_within_share(other)
        return share.counter < other_share.counter

    def _admit(self, seq: Sequence) -> None:
        """Give a new sequence its share. Having been idle earns that share no credit."""
        if not self._waiting:
            self._start_afresh()
        request = seq.request
        share = self._shares.get(request.share)
        if share is None:
            share = _Share(counter=self._debts.pop(request.share, 0))
            self._shares[request.share] = share
        if not share.queue:
            share.counter = max(share.counter, self._virtual_time)

        self._total_weight += request.tenant_weight - share.weight
        share.weight = request.tenant_weight
        share.num_seqs += 1
        self._share_of[seq] = share
        self._uncharged.add(seq)

    def _start_afresh(self) -> None:
        """Forget all service so far. Nobody is waiting, so nobody is owed any."""
        self._virtual_time = 0
        self._debts.clear()
        self._total_weight = sum(share.weight for share in self._shares.values())
        for share in self._shares.values():
            share.counter = 0

    def _charge(self, share: _Share, cost: int) -> None:
        share.counter += cost / share.weight
        # Time moves on even if every turn goes to a new share, or the others would wait for ever.
        self._virtual_time += cost / self._total_weight
        if self._preemption_budget < MAX_PREEMPTION_BUDGET:
            self._preemption_budget += cost * PREEMPTION_RATE

    def _count_by_share(self, seqs: Iterator[Sequence]) -> Counter[_Share]:
        return Counter(map(self._share_of.__getitem__, seqs))

    def _least_urgent(self, share: _Share, running: list[Sequence]) -> Sequence:
        """Return the share's sequence with the last priority, and of those the last to start."""
        own = (seq for seq in reversed(running) if self._share_of[seq] is share)
        return max(own, key=lambda seq: seq.request.priority)


def _order_within_share(seq: Sequence) -> tuple[int, int]:
    return seq.request.priority, seq.arrival
