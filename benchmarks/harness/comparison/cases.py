"""The ratios that compare.py reports, each of two runs that runs.py names."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from ..pairs import Result, ratios


@dataclass(frozen=True)
class Case:
    """One ratio: the figures of the run `measured` over those of the run `against`."""

    title: str
    measured: str
    against: str

    def result(self, figures: Mapping[str, Sequence[float]]) -> Result:
        return Result(self.title, ratios(figures[self.measured], figures[self.against]))


_MANY = "lora-serve, many adapters"
CASES = {
    "llama": Case("16 adapters, against llama.cpp", _MANY, "llama.cpp, many adapters"),
    "peft": Case("16 adapters, against PEFT", _MANY, "PEFT, many adapters"),
    "own-base": Case("16 adapters, against our base", _MANY, "lora-serve, base"),
    "base": Case("Base only, against llama.cpp", "lora-serve, base", "llama.cpp, base"),
    "one-adapter": Case(
        "One adapter, against llama.cpp", "lora-serve, one adapter", "llama.cpp, one adapter"
    ),
    "single": Case(
        "One request, against llama.cpp", "lora-serve, one request", "llama.cpp, one request"
    ),
    "ray": Case("Streaming through Ray Serve, against LLM", _MANY, "LLM, many adapters"),
    "ranks": Case("Ranks 8 to 64, against rank 32", "mixed ranks", "one rank"),
    "store": Case("2,000 adapters, against 16", "whole store", "resident few"),
    "cold": Case(
        "p99 time per token while adapters load",
        "p99 ms beside cold loads",
        "p99 ms beside warm hits",
    ),
}


def sharing_runs(cases: Iterable[Case]) -> list[list[Case]]:
    """Group the cases, so that a run which several need is measured once a round for all."""
    groups: list[list[Case]] = []
    for case in cases:
        linked = [group for group in groups if labels(group) & labels([case])]
        groups = [group for group in groups if group not in linked]
        groups.append([*(member for group in linked for member in group), case])
    return groups


def labels(cases: Iterable[Case]) -> set[str]:
    """Return the labels of the runs that the cases need."""
    return {label for case in cases for label in (case.measured, case.against)}
