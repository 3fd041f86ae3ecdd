"""The counters: how much service each share has had."""

from collections import Counter, OrderedDict
from collections.abc import Iterable
from dataclasses import dataclass, field

from lora_serve.engine.sequence import Sequence

PROMPT_TOKEN_COST = 1
OUTPUT_TOKEN_COST = 2


@dataclass(eq=False, slots=True)
class Share:
    """A tenant or a model that has sequences."""

    counter: float
    weight: float = 0
    num_seqs: int = 0
    """Waiting or running."""
    queue: list[Sequence] = field(default_factory=list)
    """Those that wait for their turn, by priority and then by arrival."""

    @property
    def is_contending(self) -> bool:
        """Whether it is being served, and has more waiting."""
        return 0 < len(self.queue) < self.num_seqs


class Ledger:
    """Gives each sequence its share, and charges that share for the sequence's tokens.

    A prompt is charged when its turn comes, and each output token as it is sampled. What is
    computed again after a pre-emption is free.
    """

    def __init__(self) -> None:
        self.shares: dict[str, Share] = {}
        self.share_of: dict[Sequence, Share] = {}
        self.virtual_time = 0.0
        """The counter of a share that has had just its due."""
        self.total_cost = 0
        """Of all service so far."""
        self.leads: OrderedDict[str, float] = OrderedDict()
        """The counters of shares that left while ahead, so that leaving gains nothing."""
        self._total_weight = 0.0
        self._uncharged: set[Sequence] = set()
        self._prepaid: dict[Sequence, float] = {}
        """What the prompts that are charged, and have yet to start, added to their counters."""

    def admit(self, seq: Sequence) -> None:
        """Give a new sequence its share. Having been idle earns that share no credit."""
        request = seq.request
        share = self.shares.get(request.share) or Share(counter=self.leads.pop(request.share, 0))
        if not share.queue:
            share.counter = max(share.counter, self._entry_counter())
        self.shares[request.share] = share

        self._total_weight += request.tenant_weight - share.weight
        share.weight = request.tenant_weight
        share.num_seqs += 1
        self.share_of[seq] = share
        self._uncharged.add(seq)

    def forget(self, seq: Sequence) -> None:
        """Drop a sequence that has ended, and its share if it was the last."""
        self._uncharged.discard(seq)
        share = self.share_of.pop(seq)
        share.num_seqs -= 1
        if share.num_seqs:
            return
        del self.shares[seq.request.share]
        self._total_weight -= share.weight
        self.leads[seq.request.share] = share.counter
        while self.leads and next(iter(self.leads.values())) <= self.virtual_time:
            self.leads.popitem(last=False)

    def start_afresh(self) -> None:
        """Forget all service so far."""
        self.virtual_time = 0
        self.leads.clear()
        self._total_weight = sum(share.weight for share in self.shares.values())
        for share in self.shares.values():
            share.counter = 0

    def charge_prompt(self, seq: Sequence) -> None:
        """Charge for the prompt of a sequence whose turn has come, but only the first time."""
        if seq in self._uncharged:
            self._uncharged.remove(seq)
            share = self.share_of[seq]
            cost = PROMPT_TOKEN_COST * len(seq.token_ids)
            self._charge(share, cost)
            self._prepaid[seq] = cost / share.weight

    def end_turn(self, seq: Sequence) -> None:
        """Note that a sequence whose turn had come waits no longer."""
        self._prepaid.pop(seq, None)

    def charge_output(self, seq: Sequence, num_tokens: int) -> None:
        self._charge(self.share_of[seq], OUTPUT_TOKEN_COST * num_tokens)

    def service(self) -> dict[Share, float]:
        """Return each share's counter, without the prompts that are charged and have yet to run."""
        service = {share: share.counter for share in self.shares.values()}
        for seq, prepaid in self._prepaid.items():
            service[self.share_of[seq]] -= prepaid
        return service

    def count_by_share(self, seqs: Iterable[Sequence]) -> Counter[Share]:
        return Counter(map(self.share_of.__getitem__, seqs))

    def least_urgent(self, share: Share, running: list[Sequence]) -> Sequence:
        """Return the share's sequence with the last priority, and of those the last to start."""
        own = (seq for seq in reversed(running) if self.share_of[seq] is share)
        return max(own, key=lambda seq: seq.request.priority)

    def _entry_counter(self) -> float:
        """Return the least counter with which a share joins the queue.

        That is the virtual time, unless all that contend for service are behind it. Then those who
        were served before owe them the difference, and a newcomer does not.
        """
        counters = (share.counter for share in self.shares.values() if share.is_contending)
        return min(self.virtual_time, max(counters, default=self.virtual_time))

    def _charge(self, share: Share, cost: int) -> None:
        share.counter += cost / share.weight
        # Time moves on even if every turn goes to a new share, or the others would wait for ever.
        self.virtual_time += cost / self._total_weight
        self.total_cost += cost
