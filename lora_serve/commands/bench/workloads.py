"""Which requests to send, to which adapters, and when."""

import itertools
import math
import random
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

# Many vocabularies begin with special tokens.
FIRST_TOKEN = 256
PUNICA_SKEW = 1.5


@dataclass(frozen=True, slots=True)
class Call:
    """One greedy completion."""

    model: str
    prompt: list[int]
    max_tokens: int
    at: float = 0.0
    """Seconds from the start of the run."""
    extra: Mapping[str, Any] = field(default_factory=dict)
    """More fields for the request's body."""


def _distinct(adapters: Sequence[str], count: int, rng: random.Random) -> list[str]:
    return list(itertools.islice(itertools.cycle(adapters), count))


def _uniform(adapters: Sequence[str], count: int, rng: random.Random) -> list[str]:
    models = _distinct(adapters[: math.ceil(math.sqrt(count))], count, rng)
    return rng.sample(models, count)


def _skewed(adapters: Sequence[str], count: int, rng: random.Random) -> list[str]:
    return rng.choices(adapters, [PUNICA_SKEW**-place for place in range(len(adapters))], k=count)


def _identical(adapters: Sequence[str], count: int, rng: random.Random) -> list[str]:
    return [adapters[0]] * count


# Punica's workloads. Of n requests: each has an adapter of its own (while they last); sqrt(n) adapters are
# equally popular; each adapter is 1.5 times as popular as the next; all have the same adapter.
POPULARITY: dict[str, Callable[[Sequence[str], int, random.Random], list[str]]] = {
    "distinct": _distinct,
    "uniform": _uniform,
    "skewed": _skewed,
    "identical": _identical,
}


@dataclass(frozen=True, slots=True)
class Traffic:
    """Makes calls. Each prompt is new random tokens, so that no prefix cache can help."""

    prompt_tokens: int = 64
    output_tokens: int = 32
    vocab_size: int = 30_000
    rng: random.Random = field(default_factory=random.Random)

    def burst(self, models: Sequence[str]) -> list[Call]:
        """One call for each of `models`, all due at once."""
        return [
            Call(model, self._prompt(self.prompt_tokens), self.output_tokens) for model in models
        ]

    def punica(self, workload: str, adapters: Sequence[str], count: int) -> list[Call]:
        return self.burst(POPULARITY[workload](adapters, count, self.rng))

    def trace(self, adapters: Sequence[str], count: int, rate: float, zipf: float) -> list[Call]:
        """In the manner of S-LoRA: Poisson arrivals, Zipf popularity and mixed lengths."""
        models = self.rng.choices(
            adapters, [(place + 1) ** -zipf for place in range(len(adapters))], k=count
        )
        arrivals = itertools.accumulate((self.rng.expovariate(rate) for _ in models), initial=0.0)
        return [
            Call(
                model,
                self._prompt(self._around(self.prompt_tokens)),
                self._around(self.output_tokens),
                at,
            )
            for model, at in zip(models, arrivals, strict=False)
        ]

    def _prompt(self, length: int) -> list[int]:
        return self.rng.choices(range(FIRST_TOKEN, self.vocab_size), k=length)

    def _around(self, mean: int) -> int:
        spread = mean * 3 // 4
        return self.rng.randint(mean - spread, mean + spread)
