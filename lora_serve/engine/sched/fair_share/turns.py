"""The waiting sequences whose turn has come, but whose room is still being made."""

from lora_serve.engine.sched.fair_share.ledger import Ledger
from lora_serve.engine.sequence import Sequence


class Turns:
    """The front of the queue: the claimant, then those that caused a load, and then the rest."""

    def __init__(self, ledger: Ledger) -> None:
        self.seqs: list[Sequence] = []
        self.claimant: Sequence | None = None
        """The first of them, if it may take victims."""
        self._ledger = ledger

    def grant(self, seq: Sequence) -> None:
        """Move a sequence here from its share's queue. One that is here finds its place anew."""
        ledger = self._ledger
        if seq not in self.seqs:
            share = ledger.share_of[seq]
            share.queue.remove(seq)
            self.seqs.append(seq)
            ledger.virtual_time = max(ledger.virtual_time, share.counter)
        self.seqs.sort(key=lambda each: (each is not self.claimant, not each.has_caused_load))
        ledger.charge_prompt(seq)

    def remove(self, seq: Sequence) -> None:
        self.seqs.remove(seq)
        self._ledger.end_turn(seq)
        if seq is self.claimant:
            self.claimant = None
