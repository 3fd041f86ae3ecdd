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
    """The figures of one run. The fields' names are the keys of `bench --json`.

    Failed requests add to the time, and to neither the tokens nor the latencies.
    """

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
        num_tokens = sum(reply.num_tokens for reply in served)
        first_token_times = [reply.arrivals[0] - reply.sent for reply in timed]
        per_token_times = [
            (reply.arrivals[-1] - reply.arrivals[0]) / (reply.num_tokens - 1)
            for reply in timed
            if reply.num_tokens > 1
        ]
        chunk_gaps = [
            later - earlier
            for reply in timed
            for earlier, later in itertools.pairwise(reply.arrivals)
        ]
        return cls(
            requests=len(replies),
            adapters=len({reply.call.model for reply in replies}),
            errors=dict(Counter(reply.error for reply in replies if reply.error is not None)),
            cut_short=sum(reply.num_tokens < reply.call.max_tokens for reply in served),
            seconds=seconds,
            output_tokens=num_tokens,
            tokens_per_second=num_tokens / seconds,
            first_token_ms=_percentiles_in_ms(first_token_times),
            per_token_ms=_percentiles_in_ms(per_token_times),
            chunk_gap_ms=_percentiles_in_ms(chunk_gaps),
        )


def _percentiles_in_ms(seconds: list[float]) -> Percentiles:
    if not seconds:
        return {}
    return {f"p{percent}": 1000 * float(np.percentile(seconds, percent)) for percent in PERCENTILES}


def format_table(summaries: Mapping[str, Summary]) -> str:
    """Lay out one line for each workload, under two lines of headings."""
    plain_headings = ["workload", "requests", "failed", "adapters", "tokens/s"]
    latency_headings = ["first token ms", "per token ms", "chunk gap ms"]
    legend = "/".join(f"p{percent}" for percent in PERCENTILES)
    rows = [
        plain_headings + latency_headings,
        [""] * len(plain_headings) + [legend] * len(latency_headings),
    ]
    for name, run in summaries.items():
        rows.append(
            [
                name,
                str(run.requests),
                str(sum(run.errors.values())),
                str(run.adapters),
                f"{run.tokens_per_second:.1f}",
                _format_latency(run.first_token_ms),
                _format_latency(run.per_token_ms),
                _format_latency(run.chunk_gap_ms),
            ]
        )
    name_width, *widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(
        "  ".join([name.ljust(name_width), *map(str.rjust, cells, widths)]) for name, *cells in rows
    )


def _format_latency(percentiles: Percentiles) -> str:
    return "/".join(f"{ms:.0f}" if ms >= 10 else f"{ms:.1f}" for ms in percentiles.values()) or "-"
