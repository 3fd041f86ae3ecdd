"""How much each adapter is asked for. Arrivals are the only clock.

Arrivals are cut into generations by number. Within one they are only counted, so their order and their
batching cannot matter. Decay and hysteresis advance when a generation ends, wherever in a batch that falls,
so neither depends on when the policy runs.
"""

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

from lora_serve.identity import Digest

GENERATION = 512
"""Arrivals per replica. A larger cluster holds rarer adapters, and needs a longer memory to rank them."""
DECAY = 0.8
"""What a generation's end leaves of the counts: a half-life of three generations."""
SLACK = 1.2
"""The factor by which a measured share may stray before the estimate follows it."""
FORGOTTEN = 0.5
"""Smaller counts are dropped, which bounds memory however many adapters pass by."""


@dataclass(frozen=True, slots=True)
class Estimate:
    """A snapshot, which another thread may plan from while arrivals go on."""

    shares: dict[Digest, float]
    """Each adapter's fraction of all arrivals, the base model's included."""
    arrivals: float
    """How many arrivals the shares rest on, after decay."""


class Demand:
    def __init__(self) -> None:
        self._generation = GENERATION
        self._fresh: Counter[Digest] = Counter()
        self._fresh_total = 0
        self._past: dict[Digest, float] = {}
        self._past_total = 0.0
        self._held: dict[Digest, float] = {}

    def record(self, arrivals: Iterable[Digest | None], replicas: int) -> None:
        """Count a batch of arrivals, None for the base model, at a cluster of so many replicas."""
        self._generation = GENERATION * max(replicas, 1)
        for digest in arrivals:
            if digest is not None:
                self._fresh[digest] += 1
            self._fresh_total += 1
            if self._fresh_total >= self._generation:
                self._end_generation()

    def estimate(self) -> Estimate:
        return self._steady(self._counts())

    def _counts(self) -> dict[Digest, float]:
        fresh, past = self._fresh, dict.fromkeys(self._fresh, 0.0) | self._past
        if self._fresh_total < self._generation / 4:  # So few may be one client's burst.
            return {digest: count + fresh.get(digest, 0) for digest, count in past.items()}
        ratio = self._past_total / self._fresh_total
        return {
            digest: _reconciled(count, fresh.get(digest, 0), ratio)
            for digest, count in past.items()
        }

    def _steady(self, counts: dict[Digest, float]) -> Estimate:
        """Each share stays where the last generation left it, unless the measured one drags it along."""
        total = self._past_total + self._fresh_total
        shares = {}
        for digest, count in counts.items():
            measured = count / total
            shares[digest] = min(
                max(self._held.get(digest, measured), measured / SLACK), measured * SLACK
            )
        return Estimate(shares, total)

    def _end_generation(self) -> None:
        counts = self._counts()
        estimate = self._steady(counts)
        self._past = {
            digest: count * DECAY for digest, count in counts.items() if count * DECAY >= FORGOTTEN
        }
        self._past_total = estimate.arrivals * DECAY
        self._held = {digest: estimate.shares[digest] for digest in self._past}
        self._fresh.clear()
        self._fresh_total = 0


def _reconciled(past: float, fresh: int, ratio: float) -> float:
    """Add two counts, where the past one is out of `ratio` times as many arrivals.

    The past is first pulled to within two standard deviations of the fresh rate (that of a Poisson count's
    root is a half). So a real shift shows at once, and steady demand keeps its long average.
    """
    root = math.sqrt(fresh)
    least = (root - 1) ** 2 if fresh else 0
    return min(max(past, ratio * least), ratio * (root + 1) ** 2) + fresh
