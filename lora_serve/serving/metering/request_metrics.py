"""One ingress's count of its own traffic, in a form that adds up across ingresses."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import accumulate
from operator import add

BUCKET_SECONDS = (
    0.001, 0.0025, 0.005, 0.01, 0.015, 0.025, 0.05, 0.075, 0.1, 0.15, 0.25, 0.5, 0.75,
    1, 1.5, 2.5, 5, 10, 15, 30, 60, 300,
)  # fmt: skip
MAX_MODEL_LABELS = 256
MIN_LABELS_PER_TENANT = 8
"""A tenant gets this many even when others have taken all of `MAX_MODEL_LABELS`."""
OTHER_MODELS = "(other)"
SUMS = "(sum)"


@dataclass(slots=True)
class Histogram:
    """Durations, counted in buckets."""

    counts: list[int] = field(default_factory=lambda: [0] * (len(BUCKET_SECONDS) + 1))
    """For each of `BUCKET_SECONDS`, and last for all that is longer."""
    total: float = 0.0

    def observe(self, seconds: float) -> None:
        self.counts[bisect_left(BUCKET_SECONDS, seconds)] += 1
        self.total += seconds

    def update(self, other: "Histogram") -> None:
        self.counts = list(map(add, self.counts, other.counts))
        self.total += other.total

    def quantile(self, share: float) -> float | None:
        """Estimate a quantile as Prometheus does, linearly within its bucket. None if empty."""
        cumulative = list(accumulate(self.counts))
        if not cumulative[-1]:
            return None
        rank = share * cumulative[-1]
        bucket = bisect_left(cumulative, rank)
        if bucket == len(BUCKET_SECONDS):
            return BUCKET_SECONDS[-1]
        lower = BUCKET_SECONDS[bucket - 1] if bucket else 0.0
        upper = BUCKET_SECONDS[bucket]
        share_above = (cumulative[bucket] - rank) / self.counts[bucket]
        return upper - share_above * (upper - lower)


@dataclass(slots=True)
class ModelMetrics:
    """What is counted under one model's label. A request counts once for each of its choices."""

    first_tenant: str = ""
    """The tenant whose request gave the model its label."""
    num_requests: int = 0
    num_prompt_tokens: int = 0
    num_cached_tokens: int = 0
    num_generated_tokens: int = 0
    first_token: Histogram = field(default_factory=Histogram)
    """From the request's arrival."""
    per_token: Histogram = field(default_factory=Histogram)

    def update(self, other: "ModelMetrics") -> None:
        self.num_requests += other.num_requests
        self.num_prompt_tokens += other.num_prompt_tokens
        self.num_cached_tokens += other.num_cached_tokens
        self.num_generated_tokens += other.num_generated_tokens
        self.first_token.update(other.first_token)
        self.per_token.update(other.per_token)


@dataclass(slots=True)
class RequestMetrics:
    """The counts of replies, requests and tokens."""

    replies: Counter[int] = field(default_factory=Counter)
    """By HTTP status."""
    models: dict[str, ModelMetrics] = field(default_factory=dict)
    """By label: a model's name, `SUMS` or `OTHER_MODELS`."""
    tenant_prompt_tokens: Counter[str] = field(default_factory=Counter)
    """As in a reply's `usage`: a prompt counts once for all its choices."""
    tenant_output_tokens: Counter[str] = field(default_factory=Counter)
    drafts: Counter[str] = field(default_factory=Counter)
    """Draft tokens, as "accepted" or "rejected"."""

    def count_reply(self, status: int) -> None:
        self.replies[status] += 1

    def count_request(self, model: str, tenant: str = "") -> ModelMetrics:
        """Count a request, and return what to count its tokens and times in.

        Each label is over fifty time series, so their number is bounded.
        """
        has_own_label = model in self.models or self._has_free_label(tenant)
        label = model if has_own_label else OTHER_MODELS
        if label not in self.models:
            self.models[label] = ModelMetrics(first_tenant=tenant if has_own_label else "")
        self.models[label].num_requests += 1
        return self.models[label]

    def forget(self, names: Iterable[str]) -> None:
        """Free the labels of adapters that are gone. Their running requests bring none back."""
        for name in names:
            if name not in (OTHER_MODELS, SUMS):
                self.models.pop(name, None)

    def plus(self, others: Iterable["RequestMetrics"]) -> "RequestMetrics":
        """Return the sum of these counts and those of the other ingresses."""
        total = RequestMetrics()
        for metrics in (self, *others):
            total.replies.update(metrics.replies)
            total.tenant_prompt_tokens.update(metrics.tenant_prompt_tokens)
            total.tenant_output_tokens.update(metrics.tenant_output_tokens)
            total.drafts.update(metrics.drafts)
            for label, model in metrics.models.items():
                total.models.setdefault(label, ModelMetrics()).update(model)
        return total

    def _has_free_label(self, tenant: str) -> bool:
        if len(self.models) < MAX_MODEL_LABELS:
            return True
        num_own_labels = sum(model.first_tenant == tenant for model in self.models.values())
        return num_own_labels < MIN_LABELS_PER_TENANT
