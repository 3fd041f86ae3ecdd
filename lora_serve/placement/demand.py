"""Estimates how much each adapter is asked for. Arrivals are the only clock.

Arrivals are cut into generations by number. Within a generation they are only counted, so their
order and their batching cannot matter. Decay and hysteresis advance when a generation ends,
wherever in a batch that falls, so neither depends on when the policy runs.
"""

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

from lora_serve.identity import Digest

GENERATION = 512
"""Arrivals per replica. A larger cluster holds rarer adapters, and needs longer to rank them."""
DECAY = 0.8
"""What a generation's end leaves of the counts: a half-life of three generations."""
SLACK = 1.2
"""The factor by which a measured share may stray before the estimate follows it."""
MIN_COUNT = 0.5
"""Smaller counts are dropped, which bounds memory however many adapters pass by."""


@dataclass(frozen=True, slots=True)
class Estimate:
    """A snapshot of the demand, which another thread may plan from while arrivals go on."""

    shares: dict[Digest, float]
    """Each adapter's fraction of all arrivals, the base model's included."""
    num_arrivals: float
    """How many arrivals the shares rest on, after decay."""


class Demand:
    """Counts arrivals by adapter: fresh ones in this generation, and decayed ones from the past."""

    def __init__(self) -> None:
        self._generation_size = GENERATION
        self._fresh_counts: Counter[Digest] = Counter()
        self._num_fresh = 0
        self._past_counts: dict[Digest, float] = {}
        self._num_past = 0.0
        self._last_shares: dict[Digest, float] = {}

    def record(self, arrivals: Iterable[Digest | None], num_replicas: int) -> None:
        """Count a batch of arrivals, in which None stands for the base model."""
        self._generation_size = GENERATION * max(num_replicas, 1)
        for digest in arrivals:
            if digest is not None:
                self._fresh_counts[digest] += 1
            self._num_fresh += 1
            if self._num_fresh >= self._generation_size:
                self._end_generation()

    def estimate(self) -> Estimate:
        return self._with_hysteresis(self._combined_counts())

    def _combined_counts(self) -> dict[Digest, float]:
        """Add each adapter's past and fresh counts."""
        fresh = self._fresh_counts
        past = dict.fromkeys(fresh, 0.0) | self._past_counts
        may_be_one_burst = self._num_fresh < self._generation_size / 4
        if may_be_one_burst:
            return {digest: count + fresh.get(digest, 0) for digest, count in past.items()}
        ratio = self._num_past / self._num_fresh
        return {
            digest: _reconcile(count, fresh.get(digest, 0), ratio) for digest, count in past.items()
        }

    def _with_hysteresis(self, counts: dict[Digest, float]) -> Estimate:
        """Turn counts into shares, each as near to the last generation's as `SLACK` allows."""
        num_arrivals = self._num_past + self._num_fresh
        shares = {}
        for digest, count in counts.items():
            measured = count / num_arrivals
            last = self._last_shares.get(digest, measured)
            shares[digest] = min(max(last, measured / SLACK), measured * SLACK)
        return Estimate(shares, num_arrivals)

    def _end_generation(self) -> None:
        counts = self._combined_counts()
        estimate = self._with_hysteresis(counts)
        self._past_counts = {
            digest: count * DECAY for digest, count in counts.items() if count * DECAY >= MIN_COUNT
        }
        self._num_past = estimate.num_arrivals * DECAY
        self._last_shares = {digest: estimate.shares[digest] for digest in self._past_counts}
        self._fresh_counts.clear()
        self._num_fresh = 0


def _reconcile(past: float, fresh: int, ratio: float) -> float:
    """Add two counts, where the past one is out of `ratio` times as many arrivals.

    The past is first pulled to within two standard deviations of the fresh rate (that of a Poisson
    count's root is a half). So a real shift shows at once, and steady demand keeps its average.
    """
    root = math.sqrt(fresh)
    least = (root - 1) ** 2 if fresh else 0
    most = (root + 1) ** 2
    return min(max(past, ratio * least), ratio * most) + fresh
