"""One ingress's count of its own traffic, in a form that adds up across ingresses."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field, fields

BUCKET_SECONDS = (
    0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300,
)  # fmt: skip
MAX_MODEL_LABELS = 256
OTHER_MODELS = "(other)"


@dataclass(slots=True)
class Histogram:
    """Durations, counted in buckets."""

    counts: Counter[int] = field(default_factory=Counter)
    """By position in `BUCKET_SECONDS`."""
    total: float = 0.0

    def observe(self, seconds: float) -> None:
        self.counts[bisect_left(BUCKET_SECONDS, seconds)] += 1
        self.total += seconds

    def update(self, other: "Histogram") -> None:
        self.counts.update(other.counts)
        self.total += other.total


@dataclass(slots=True)
class RequestMetrics:
    """The counts of replies, requests and tokens. A request counts once for each of its choices."""

    replies: Counter[int] = field(default_factory=Counter)
    """By HTTP status."""
    requests: Counter[str] = field(default_factory=Counter)
    """This and the token counts are by model."""
    prompt_tokens: Counter[str] = field(default_factory=Counter)
    cached_tokens: Counter[str] = field(default_factory=Counter)
    generated_tokens: Counter[str] = field(default_factory=Counter)
    drafts: Counter[str] = field(default_factory=Counter)
    """Draft tokens, as "accepted" or "rejected"."""
    first_token: Histogram = field(default_factory=Histogram)
    per_token: Histogram = field(default_factory=Histogram)

    def count_reply(self, status: int) -> None:
        self.replies[status] += 1

    def count_request(self, model: str) -> str:
        """Count a request, and return the label to count its tokens under.

        Each label is a time series, so their number is bounded.
        """
        has_own_label = model in self.requests or len(self.requests) < MAX_MODEL_LABELS
        label = model if has_own_label else OTHER_MODELS
        self.requests[label] += 1
        return label

    def snapshot(self) -> "RequestMetrics":
        """Return a copy, to send to the other ingresses."""
        return self.plus(())

    def plus(self, others: Iterable["RequestMetrics"]) -> "RequestMetrics":
        """Return the sum of these counts and those of the other ingresses."""
        total = RequestMetrics()
        for metrics in (self, *others):
            for part in fields(self):
                getattr(total, part.name).update(getattr(metrics, part.name))
        return total
