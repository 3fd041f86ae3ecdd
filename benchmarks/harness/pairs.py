"""Ratios that survive a noisy machine: both sides are measured in turn, several times."""

import statistics
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any


def interleave(runs: Mapping[str, Callable[[], float]], num_rounds: int) -> dict[str, list[float]]:
    """Call each run once in each round, and return its figures by label.

    Every other round goes backwards, so that drift favours neither side.
    """
    figures: dict[str, list[float]] = {label: [] for label in runs}
    for index in range(num_rounds):
        for label in reversed(list(runs)) if index % 2 else runs:
            figures[label].append(runs[label]())
            print(f"  {index + 1}/{num_rounds}  {label}: {figures[label][-1]:.4g}", flush=True)
    return figures


@dataclass(frozen=True)
class Result:
    """The median of some samples.

    A check of correctness, such as a count of wrong answers, also has a bound that it must keep. A
    measurement of speed has none.
    """

    title: str
    samples: Sequence[float]
    at_least: float | None = None
    at_most: float | None = None
    unit: str = "x"

    @property
    def median(self) -> float:
        return statistics.median(self.samples)

    @property
    def met(self) -> bool:
        """Whether the median keeps its bounds, if it has any."""
        too_low = self.at_least is not None and self.median < self.at_least
        too_high = self.at_most is not None and self.median > self.at_most
        return not (too_low or too_high)

    def as_json(self) -> dict[str, Any]:
        return {**vars(self), "median": self.median, "met": self.met}

    def __str__(self) -> str:
        digits = 0 if isinstance(self.median, int) else 2
        text = f"{self.title}: {self.median:.{digits}f} {self.unit}"
        if len(self.samples) > 1:
            text += f" ({min(self.samples):.2f} to {max(self.samples):.2f})"
        for bound, words in ((self.at_least, "at least"), (self.at_most, "at most")):
            if bound is not None:
                text += f"; must be {words} {bound:.4g}: {'ok' if self.met else 'FAILED'}"
        return text


def ratios(numerators: Iterable[float], denominators: Iterable[float]) -> list[float]:
    return [top / bottom for top, bottom in zip(numerators, denominators, strict=True)]
