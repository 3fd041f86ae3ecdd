"""Who may have running sequences pre-empted for its sake, and which ones."""

from collections import Counter
from collections.abc import Collection, Mapping

from lora_serve.engine.cache.adapter_cache import CachedAdapter
from lora_serve.engine.sched.fair_share.debts import PreemptionDebts
from lora_serve.engine.sched.fair_share.ledger import Ledger, Share
from lora_serve.engine.sched.fair_share.turns import Turns
from lora_serve.engine.sequence import Sequence

MIN_TOKENS_PER_TURN = 64
"""When tenants take turns at an adapter's place, each stream gets so many tokens between loads."""


class ClaimRules:
    """Decides the claims that `Claims` carries out.

    A share has a claim against one that is ahead, and that with one sequence fewer would still run
    no less for its weight. Otherwise long streams could keep a newcomer waiting until one ends.
    """

    def __init__(self, ledger: Ledger, turns: Turns) -> None:
        self._ledger = ledger
        self._turns = turns
        self._debts = PreemptionDebts(ledger)
        self._start_lens: dict[Sequence, int] = {}
        """Each sequence's length when it last started."""

    @property
    def claimant(self) -> Sequence | None:
        """The sequence that `put_first` keeps at the front of the queue."""
        return self._turns.claimant

    def pick_claimant(
        self, running: list[Sequence], excluding: Collection[Sequence]
    ) -> Sequence | None:
        """Choose the next request of the share that is furthest behind, of those with a claim."""
        seq = self._turns.claimant
        if seq and seq not in excluding and self.pick_victim_for(seq, running):
            return seq

        nums_running = self._ledger.count_by_share(running)
        service = self._ledger.service()
        granted = {self._ledger.share_of[seq]: seq for seq in reversed(self._turns.seqs)}
        defaulters = self._debts.defaulters()
        claimant = None
        max_load = 0.0  # of the shares further ahead, after losing one sequence
        # From the share furthest ahead. Of those that are level, the earliest to come is last.
        for share in sorted(service, key=service.__getitem__)[::-1]:
            num_running = nums_running.get(share, 0)
            if max_load >= (num_running + 1) / share.weight:
                seq = granted.get(share) or next(iter(share.queue), None)
                if seq and seq not in excluding and seq.request.tenant not in defaulters:
                    claimant = seq
            elif num_running > 1:
                max_load = max(max_load, (num_running - 1) / share.weight)
        return claimant if claimant and self.pick_victim_for(claimant, running) else None

    def put_first(self, seq: Sequence) -> None:
        """Keep a claimant at the front of the queue, until it starts or another is put there."""
        self._turns.claimant = seq
        self._turns.grant(seq)

    def pick_victim_for(self, seq: Sequence, running: list[Sequence]) -> Sequence | None:
        """Choose whom to pre-empt for a claimant that lacks a slot or pages.

        The victim's share would still run the most for its weight, of those that are ahead.
        """
        loads = {
            share: (num_running - 1) / share.weight
            for share, num_running in self._count_ahead_of(seq, running).items()
        }
        if not loads:
            return None
        return self._ledger.least_urgent(max(loads, key=loads.__getitem__), running)

    def pick_adapters_for(
        self, seq: Sequence, running: list[Sequence], users: Mapping[CachedAdapter, list[Sequence]]
    ) -> list[CachedAdapter]:
        """Choose the adapters whose users may all be pre-empted, from the one with the fewest.

        A share that would be left with less than the claimant's would claim the place back, so it
        has a turn first. Models take no such turns: every cold request would cost two loads.
        """
        if not seq.request.tenant:
            return []
        own = self._ledger.share_of[seq]
        own_load = (self._ledger.count_by_share(running)[own] + 1) / own.weight
        nums_ahead = self._count_ahead_of(seq, running)

        def keeps_as_much(share: Share, num_lost: int) -> bool:
            return (nums_ahead[share] - num_lost) / share.weight >= own_load

        def may_go(victims: list[Sequence]) -> bool:
            losses = self._ledger.count_by_share(victims)
            if not all(keeps_as_much(share, 1) for share in losses):
                return False
            if all(keeps_as_much(share, num_lost) for share, num_lost in losses.items()):
                return True
            return all(map(self._has_had_turn, victims))

        adapters = [adapter for adapter, victims in users.items() if may_go(victims)]
        return sorted(adapters, key=lambda adapter: len(users[adapter]))

    def note_preemption(self, victim: Sequence) -> None:
        """Note that a running sequence is about to be pre-empted for the claimant in front."""
        assert self._turns.claimant
        self._debts.add_victim(victim, self._turns.claimant.request.tenant)

    def note_start(self, seq: Sequence) -> None:
        self._start_lens[seq] = len(seq.token_ids)
        self._debts.charge_restart(seq)

    def forget(self, seq: Sequence) -> None:
        self._start_lens.pop(seq, None)
        self._debts.forget(seq)

    def _count_ahead_of(self, seq: Sequence, running: list[Sequence]) -> Counter[Share]:
        """Count the running sequences of each share that has had more service than `seq`'s."""
        service = self._ledger.service()
        own = service[self._ledger.share_of[seq]]
        nums_running = self._ledger.count_by_share(reversed(running))
        return Counter({share: num for share, num in nums_running.items() if service[share] > own})

    def _has_had_turn(self, seq: Sequence) -> bool:
        return len(seq.token_ids) - self._start_lens[seq] >= MIN_TOKENS_PER_TURN
