"""Throughput and latency of one run, and a table of several."""

import itertools
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from lora_serve.commands.bench.stream import Reply

PERCENTILES = (50, 90, 99)
Percentiles = dict[str, float]


@dataclass(frozen=True, slots=True)
class Summary:
    """Failed requests add to the time, and to neither the tokens nor the latencies."""

    requests: int
    adapters: int
    errors: dict[str, int]
    cut_short: int
    """Replies with fewer tokens than were asked for: the server does not honour `ignore_eos`."""
    seconds: float
    output_tokens: int
    tokens_per_second: float
    """Output tokens over the whole run, prefill included."""
    first_token_ms: Percentiles
    per_token_ms: Percentiles
    """Over requests: the mean time for each token after the first."""
    chunk_gap_ms: Percentiles
    """Over chunks: the wait since the one before. This shows stalls that a mean hides."""

    @classmethod
    def of(cls, replies: Sequence[Reply]) -> Self:
        served = [reply for reply in replies if reply.error is None]
        timed = [reply for reply in served if reply.arrivals]
        seconds = max(reply.ended for reply in replies) - min(reply.sent for reply in replies)
        tokens = sum(reply.tokens for reply in served)
        return cls(
            requests=len(replies),
            adapters=len({reply.call.model for reply in replies}),
            errors=dict(Counter(reply.error for reply in replies if reply.error is not None)),
            cut_short=sum(reply.tokens < reply.call.max_tokens for reply in served),
            seconds=seconds,
            output_tokens=tokens,
            tokens_per_second=tokens / seconds,
            first_token_ms=_percentiles([reply.arrivals[0] - reply.sent for reply in timed]),
            per_token_ms=_percentiles(
                [(r.arrivals[-1] - r.arrivals[0]) / (r.tokens - 1) for r in timed if r.tokens > 1]
            ),
            chunk_gap_ms=_percentiles(
                [b - a for r in timed for a, b in itertools.pairwise(r.arrivals)]
            ),
        )


def _percentiles(seconds: list[float]) -> Percentiles:
    return (
        {f"p{p}": 1000 * float(np.percentile(seconds, p)) for p in PERCENTILES} if seconds else {}
    )


def table(summaries: Mapping[str, Summary]) -> str:
    header = ["workload", "requests", "failed", "adapters", "tokens/s"]
    header += ["first token ms", "per token ms", "chunk gap ms"]
    rows = [header, [""] * 5 + ["/".join(f"p{p}" for p in PERCENTILES)] * 3]
    for name, run in summaries.items():
        counts = (run.requests, sum(run.errors.values()), run.adapters)
        latencies = (run.first_token_ms, run.per_token_ms, run.chunk_gap_ms)
        rows.append(
            [name, *map(str, counts), f"{run.tokens_per_second:.1f}", *map(_cell, latencies)]
        )
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(
        "  ".join([name.ljust(widths[0]), *map(str.rjust, cells, widths[1:])])
        for name, *cells in rows
    )


def _cell(percentiles: Percentiles) -> str:
    return "/".join(f"{ms:.0f}" if ms >= 10 else f"{ms:.1f}" for ms in percentiles.values()) or "-"
