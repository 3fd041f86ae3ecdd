"""What each tenant's claims have cost, which limits how many more it may make."""

from lora_serve.engine.sched.fair_share.ledger import Ledger
from lora_serve.engine.sequence import Sequence

PREEMPTION_RATE = 0.02
"""Each unit of cost that is served pays off so many tokens that victims have computed again."""
MAX_PREEMPTION_DEBT = 1024
"""A tenant that owes so many tokens makes no claim."""


class PreemptionDebts:
    """What victims have computed again, by the tenant for whom they gave way.

    So one tenant's costly claim keeps no other from making its own. The models of a server without
    tenants count as one, for there is no end to their number.
    """

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._debts: dict[str, float] = {}
        self._settled_cost = 0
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
        total_cost = self._ledger.total_cost
        if self._debts:
            paid = PREEMPTION_RATE * (total_cost - self._settled_cost) / len(self._debts)
            self._debts = {name: debt - paid for name, debt in self._debts.items() if debt > paid}
        self._settled_cost = total_cost
