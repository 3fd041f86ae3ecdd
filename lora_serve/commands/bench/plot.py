"""A picture of several runs. Needs matplotlib."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from lora_serve.commands.bench.summary import PERCENTILES, Percentiles, Summary


def draw(summaries: Mapping[str, Summary], path: Path) -> None:
    figure = Figure(figsize=(12, 3.5), layout="constrained")
    throughput, first_token, per_token = figure.subplots(1, 3)
    bars = throughput.bar(list(summaries), [run.tokens_per_second for run in summaries.values()])
    throughput.bar_label(bars, fmt="%.0f")
    throughput.set_title("Output tokens per second")
    _latency(
        first_token,
        "Time to first token, ms",
        {n: run.first_token_ms for n, run in summaries.items()},
    )
    _latency(per_token, "Time per token, ms", {n: run.per_token_ms for n, run in summaries.items()})
    figure.legend(*per_token.get_legend_handles_labels(), loc="outside right upper")
    figure.savefig(path, dpi=120)


def _latency(axes: Axes, title: str, runs: Mapping[str, Percentiles]) -> None:
    places = np.arange(len(runs))
    width = 0.8 / len(PERCENTILES)
    for index, percentile in enumerate(PERCENTILES):
        heights = [run.get(f"p{percentile}", np.nan) for run in runs.values()]
        axes.bar(places - 0.4 + (index + 0.5) * width, heights, width, label=f"p{percentile}")
    axes.set_xticks(places, list(runs))
    axes.set_title(title)
