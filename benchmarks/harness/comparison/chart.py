"""The picture of a comparison, for the docs."""

import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path

from matplotlib.figure import Figure

COLOURS = {"lora-serve": "#1f6feb", "llama.cpp": "#8c959f", "PEFT": "#d0d7de"}
WIDTH = 0.27


def draw(
    figures: Mapping[str, Sequence[float]], ceilings: Mapping[str, float], caption: str, path: Path
) -> None:
    """Draw a group of bars for each workload in `ceilings`: medians, with the range as whiskers."""
    figure = Figure(figsize=(8, 4), layout="constrained")
    axes = figure.subplots()
    for centre, (workload, ceiling) in enumerate(ceilings.items()):
        axes.hlines(
            ceiling, centre - 0.45, centre + 0.45, "black", "dotted", label="hardware ceiling"
        )
        measured = [name for name in COLOURS if f"{name}, {workload}" in figures]
        for index, name in enumerate(measured):
            samples = figures[f"{name}, {workload}"]
            median = statistics.median(samples)
            whisker = [[median - min(samples)], [max(samples) - median]]
            x = centre + (index - (len(measured) - 1) / 2) * WIDTH
            bar = axes.bar(
                x, median, WIDTH, yerr=whisker, color=COLOURS[name], label=name, ecolor="#57606a"
            )
            axes.bar_label(bar, fmt="%.0f", padding=2)
    axes.set_xticks(range(len(ceilings)), list(ceilings))
    axes.set_ylabel("Output tokens per second")
    axes.set_title(caption, fontsize=10)
    axes.spines[["top", "right"]].set_visible(False)
    handles, names = axes.get_legend_handles_labels()
    legend = dict(zip(names, handles, strict=True))
    figure.legend(
        legend.values(), legend.keys(), loc="outside lower center", ncols=4, frameon=False
    )
    figure.savefig(path, dpi=130)
