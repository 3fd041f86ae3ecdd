"""The ratios that we hold ourselves to, each of two runs named in runs.py."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from ..pairs import Result, ratios


@dataclass(frozen=True)
class Case:
    title: str
    measured: str
    against: str
    at_least: float | None = None
    at_most: float | None = None

    def result(self, figures: Mapping[str, Sequence[float]]) -> Result:
        samples = ratios(figures[self.measured], figures[self.against])
        return Result(self.title, samples, self.at_least, self.at_most)


_MANY = "lora-serve, many adapters"
CASES = {
    "llama": Case("16 adapters, against llama.cpp", _MANY, "llama.cpp, many adapters", 3.5),
    "peft": Case("16 adapters, against PEFT", _MANY, "PEFT, many adapters", 6),
    "own-base": Case("16 adapters, against our base", _MANY, "lora-serve, base", 0.85),
    "base": Case("Base only, against llama.cpp", "lora-serve, base", "llama.cpp, base", 1.2),
    "one-adapter": Case(
        "One adapter, against llama.cpp", "lora-serve, one adapter", "llama.cpp, one adapter", 1.2
    ),
    "single": Case(
        "One request, against llama.cpp", "lora-serve, one request", "llama.cpp, one request", 1.1
    ),
    "ray": Case("Streaming through Ray Serve, against LLM", _MANY, "LLM, many adapters", 0.85),
    "ranks": Case("Ranks 8 to 64, against rank 32", "mixed ranks", "one rank", 0.95),
    "store": Case("2,000 adapters, against 16", "whole store", "resident few", 0.95),
    "cold": Case(
        "p99 time per token while adapters load",
        "p99 ms beside cold loads",
        "p99 ms beside warm hits",
        at_most=1.5,
    ),
}


def sharing_runs(cases: Iterable[Case]) -> list[list[Case]]:
    """Groups in which a run that several cases need is measured once a round, for all of them."""
    groups: list[list[Case]] = []
    for case in cases:
        linked = [group for group in groups if labels(group) & labels([case])]
        groups = [group for group in groups if group not in linked]
        groups.append([*(member for group in linked for member in group), case])
    return groups


def labels(cases: Iterable[Case]) -> set[str]:
    return {label for case in cases for label in (case.measured, case.against)}
