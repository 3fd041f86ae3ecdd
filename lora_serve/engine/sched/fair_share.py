"""Fair shares, by the virtual token counter of Sheng et al. (https://arxiv.org/abs/2401.00588).

A *share* is a tenant, or a model on a server without tenants. Its counter is the cost of the tokens
that it has been served, over its weight. The share with the lowest counter goes next.
"""

from bisect import insort
from collections import Counter, OrderedDict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from heapq import heapify, heappop, heapreplace
from math import inf

from lora_serve.engine.cache.adapter_cache import CachedAdapter
from lora_serve.engine.sched.policy import AdapterUsers
from lora_serve.engine.sequence import Sequence

PROMPT_TOKEN_COST = 1
OUTPUT_TOKEN_COST = 2
PREEMPTION_RATE = 0.02
"""Each unit of cost that is served pays off so many tokens that victims have computed again."""
MAX_PREEMPTION_DEBT = 1024
"""A tenant that owes so many tokens makes no claim."""
MIN_TOKENS_PER_TURN = 64
"""When tenants take turns at an adapter's place, each stream gets so many tokens between loads."""


@dataclass(eq=False, slots=True)
class _Share:
    counter: float
    weight: float = 0
    num_seqs: int = 0
    """Waiting or running."""
    queue: list[Sequence] = field(default_factory=list)
    """Those that wait for their turn, by priority and then by arrival."""


class _PreemptionDebts:
    """What victims have computed again, by the tenant for whom they gave way.

    So one tenant's costly claim keeps no other from making its own. The models of a server without
    tenants count as one, for there is no end to their number.
    """

    def __init__(self) -> None:
        self.num_served = 0
        """The cost of all service so far."""
        self._debts: dict[str, float] = {}
        self._num_settled = 0
        self._victims: dict[Sequence, tuple[str, int]] = {}
        """For whom each waiting victim gave way, and how many tokens it had computed."""

    def defaulters(self) -> set[str]:
        """Name the tenants that owe too much."""
        self._settle()
        return {tenant for tenant, debt in self._debts.items() if debt >= MAX_PREEMPTION_DEBT}

    def add_victim(self, victim: Sequence, tenant: str) -> None:
        self._victims[victim] = tenant, victim.num_computed_tokens

    def charge_restart(self, seq: Sequence) -> None:
        """If a sequence was a victim, charge for what the prefix cache has not given back."""
        if seq in self._victims:
            tenant, num_tokens = self._victims.pop(seq)
            num_lost = max(0, num_tokens - seq.num_computed_tokens)
            self._settle()
            self._debts[tenant] = self._debts.get(tenant, 0) + num_lost

    def forget(self, seq: Sequence) -> None:
        self._victims.pop(seq, None)

    def _settle(self) -> None:
        """Pay off the debts, in equal parts, by the service since the last call."""
        if self._debts:
            paid = PREEMPTION_RATE * (self.num_served - self._num_settled) / len(self._debts)
            self._debts = {name: debt - paid for name, debt in self._debts.items() if debt > paid}
        self._num_settled = self.num_served


class FairSharePolicy:
    """A `SchedulingPolicy` that serves the shares which have work in proportion to their weights.

    A prompt is charged when its turn comes, and each output token as it is sampled. What is
    computed again after a pre-emption is free.
    """

    def __init__(self) -> None:
        self._waiting: dict[Sequence, None] = {}
        self._granted: list[Sequence] = []
        """Those whose turn has come, but whose room is still being made. They go before all."""
        self._claimant: Sequence | None = None
        """The first of those, if it may take victims."""
        self._prepaid: dict[Sequence, float] = {}
        """What the prompts of those have added to their counters."""
        self._start_lens: dict[Sequence, int] = {}
        """Each sequence's length when it last started."""
        self._uncharged: set[Sequence] = set()
        self._shares: dict[str, _Share] = {}
        """The shares that have sequences."""
        self._share_of: dict[Sequence, _Share] = {}
        self._total_weight = 0.0
        self._virtual_time = 0.0
        """The counter of a share that has had just its due. None joins the queue below it."""
        self._debts: OrderedDict[str, float] = OrderedDict()
        """The counters of shares that left while ahead of that, so that leaving gains nothing."""
        self._preemption_debts = _PreemptionDebts()

    @property
    def waiting(self) -> Collection[Sequence]:
        return self._waiting.keys()

    def in_order(self, passing: Collection[Sequence] = ()) -> Iterator[Sequence]:
        passed = {self._share_of[seq] for seq in passing}
        # Nobody passes a share whose next request would go first, or weights would not count.
        max_counter = min((share.counter for share in passed if share.queue), default=inf)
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
        if seq not in self._share_of:
            self._admit(seq)
        self._waiting[seq] = None
        insort(self._share_of[seq].queue, seq, key=_order_within_share)

    def dequeue(self, seq: Sequence) -> None:
        del self._waiting[seq]
        if seq in self._granted:
            self._granted.remove(seq)
            self._prepaid.pop(seq, None)
        else:
            self._share_of[seq].queue.remove(seq)
        if seq is self._claimant:
            self._claimant = None

    def grant_turn(self, seq: Sequence) -> None:
        share = self._share_of[seq]
        if seq not in self._granted:
            share.queue.remove(seq)
            self._granted.append(seq)
            self._virtual_time = max(self._virtual_time, share.counter)
        self._granted.sort(key=lambda each: (each is not self._claimant, not each.has_caused_load))
        if seq in self._uncharged:
            self._uncharged.remove(seq)
            cost = PROMPT_TOKEN_COST * len(seq.token_ids)
            self._charge(share, cost)
            self._prepaid[seq] = cost / share.weight

    def charge_start(self, seq: Sequence) -> None:
        self.grant_turn(seq)
        self._start_lens[seq] = len(seq.token_ids)
        self._preemption_debts.charge_restart(seq)

    def charge_output(self, seq: Sequence, num_tokens: int) -> None:
        self._charge(self._share_of[seq], OUTPUT_TOKEN_COST * num_tokens)

    def forget(self, seq: Sequence) -> None:
        self._uncharged.discard(seq)
        self._start_lens.pop(seq, None)
        self._preemption_debts.forget(seq)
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

    def pick_claimant(self, running: list[Sequence], but: Collection[Sequence]) -> Sequence | None:
        """Choose the share that is furthest behind, of those for which another could give way.

        That other is ahead, and with one sequence fewer it would still run no less for its weight.
        Otherwise long streams could keep a newcomer waiting until one of them ends.
        """
        seq = self._claimant
        if seq and seq not in but and self.pick_victim_for(seq, running):
            return seq

        nums_running = self._count_by_share(running)
        service = self._service()
        granted = {self._share_of[seq]: seq for seq in reversed(self._granted)}
        defaulters = self._preemption_debts.defaulters()
        claimant = None
        max_load = 0.0  # of the shares further ahead, after losing one sequence
        # From the share furthest ahead. Of those that are level, the earliest to come is last.
        for share in sorted(reversed(service), key=service.__getitem__, reverse=True):
            num_running = nums_running.get(share, 0)
            if max_load >= (num_running + 1) / share.weight:
                seq = granted.get(share) or next(iter(share.queue), None)
                if seq and seq not in but and seq.request.tenant not in defaulters:
                    claimant = seq
            elif num_running > 1:
                max_load = max(max_load, (num_running - 1) / share.weight)
        return claimant if claimant and self.pick_victim_for(claimant, running) else None

    def put_first(self, seq: Sequence) -> None:
        self._claimant = seq
        self.grant_turn(seq)

    def pick_victim_for(self, seq: Sequence, running: list[Sequence]) -> Sequence | None:
        """Take from the share that would still run the most for its weight, of those ahead."""
        loads = {
            share: (num_running - 1) / share.weight
            for share, num_running in self._count_ahead_of(seq, running).items()
        }
        if not loads:
            return None
        return self._least_urgent(max(loads, key=loads.__getitem__), running)

    def pick_adapters_for(
        self, seq: Sequence, running: list[Sequence], users: AdapterUsers
    ) -> list[CachedAdapter]:
        """Choose adapters that only shares ahead use, from the one with the fewest users.

        A share that would be left with less than the claimant's would claim the place back, so it
        has a turn first. Models take no such turns: every cold request would cost two loads.
        """
        if not seq.request.tenant:
            return []
        own = self._share_of[seq]
        own_load = (self._count_by_share(running)[own] + 1) / own.weight
        nums_ahead = self._count_ahead_of(seq, running)

        def may_go(victims: list[Sequence]) -> bool:
            losses = self._count_by_share(victims)
            if any((nums_ahead[share] - 1) / share.weight < own_load for share in losses):
                return False
            if all((nums_ahead[s] - loss) / s.weight >= own_load for s, loss in losses.items()):
                return True
            return all(map(self._has_had_turn, victims))

        adapters = [adapter for adapter, victims in users.items() if may_go(victims)]
        return sorted(adapters, key=lambda adapter: len(users[adapter]))

    def give_way(self, victim: Sequence) -> None:
        assert self._claimant
        self._preemption_debts.add_victim(victim, self._claimant.request.tenant)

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
        self._preemption_debts.num_served += cost

    def _service(self) -> dict[_Share, float]:
        """Return each share's counter, without the prompts that are charged and have yet to run."""
        service = {share: share.counter for share in self._shares.values()}
        for seq, prepaid in self._prepaid.items():
            service[self._share_of[seq]] -= prepaid
        return service

    def _count_ahead_of(self, seq: Sequence, running: list[Sequence]) -> Counter[_Share]:
        """Count the running sequences of each share that has had more service than `seq`'s."""
        service = self._service()
        own = service[self._share_of[seq]]
        nums_running = self._count_by_share(reversed(running))
        return Counter({share: num for share, num in nums_running.items() if service[share] > own})

    def _has_had_turn(self, seq: Sequence) -> bool:
        return len(seq.token_ids) - self._start_lens[seq] >= MIN_TOKENS_PER_TURN

    def _count_by_share(self, seqs: Iterable[Sequence]) -> Counter[_Share]:
        return Counter(map(self._share_of.__getitem__, seqs))

    def _least_urgent(self, share: _Share, running: list[Sequence]) -> Sequence:
        """Return the share's sequence with the last priority, and of those the last to start."""
        own = (seq for seq in reversed(running) if self._share_of[seq] is share)
        return max(own, key=lambda seq: seq.request.priority)


def _order_within_share(seq: Sequence) -> tuple[int, int]:
    return seq.request.priority, seq.arrival
