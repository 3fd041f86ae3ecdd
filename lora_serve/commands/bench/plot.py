"""A picture of several runs. Needs matplotlib."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from lora_serve.commands.bench.summary import PERCENTILES, Percentiles, Summary


def draw(summaries: Mapping[str, Summary], path: Path) -> None:
    """Chart each run's throughput and its two latencies, side by side."""
    figure = Figure(figsize=(12, 3.5), layout="constrained")
    throughput, first_token, per_token = figure.subplots(1, 3)
    bars = throughput.bar(list(summaries), [run.tokens_per_second for run in summaries.values()])
    throughput.bar_label(bars, fmt="%.0f")
    throughput.set_title("Output tokens per second")
    first_token_ms = {name: run.first_token_ms for name, run in summaries.items()}
    _draw_latency(first_token, "Time to first token, ms", first_token_ms)
    per_token_ms = {name: run.per_token_ms for name, run in summaries.items()}
    _draw_latency(per_token, "Time per token, ms", per_token_ms)
    figure.legend(*per_token.get_legend_handles_labels(), loc="outside right upper")
    figure.savefig(path, dpi=120)


def _draw_latency(axes: Axes, title: str, runs: Mapping[str, Percentiles]) -> None:
    centres = np.arange(len(runs))
    width = 0.8 / len(PERCENTILES)
    for index, percentile in enumerate(PERCENTILES):
        heights = [run.get(f"p{percentile}", np.nan) for run in runs.values()]
        axes.bar(centres - 0.4 + (index + 0.5) * width, heights, width, label=f"p{percentile}")
    axes.set_xticks(centres, list(runs))
    axes.set_title(title)
