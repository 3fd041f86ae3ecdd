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


def _distinct(adapters: Sequence[str], num_requests: int, rng: random.Random) -> list[str]:
    return list(itertools.islice(itertools.cycle(adapters), num_requests))


def _uniform(adapters: Sequence[str], num_requests: int, rng: random.Random) -> list[str]:
    models = _distinct(adapters[: math.ceil(math.sqrt(num_requests))], num_requests, rng)
    return rng.sample(models, num_requests)


def _skewed(adapters: Sequence[str], num_requests: int, rng: random.Random) -> list[str]:
    weights = [PUNICA_SKEW**-index for index in range(len(adapters))]
    return rng.choices(adapters, weights, k=num_requests)


def _identical(adapters: Sequence[str], num_requests: int, rng: random.Random) -> list[str]:
    return [adapters[0]] * num_requests


# Punica's workloads. Of n requests:
#   distinct   each has an adapter of its own, while they last
#   uniform    sqrt(n) adapters are equally popular
#   skewed     each adapter is 1.5 times as popular as the next
#   identical  all have the same adapter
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
        """Make one call for each of `models`, all due at once."""
        return [
            Call(model, self._prompt(self.prompt_tokens), self.output_tokens) for model in models
        ]

    def punica(self, workload: str, adapters: Sequence[str], num_requests: int) -> list[Call]:
        """Make a burst whose adapters are as popular as `POPULARITY[workload]` says."""
        return self.burst(POPULARITY[workload](adapters, num_requests, self.rng))

    def trace(
        self, adapters: Sequence[str], num_requests: int, rate: float, zipf: float
    ) -> list[Call]:
        """Make a trace as S-LoRA does: Poisson arrivals, Zipf popularity and mixed lengths."""
        weights = [(index + 1) ** -zipf for index in range(len(adapters))]
        calls: list[Call] = []
        arrival = 0.0
        for model in self.rng.choices(adapters, weights, k=num_requests):
            if calls:
                arrival += self.rng.expovariate(rate)
            prompt = self._prompt(self._length_around(self.prompt_tokens))
            calls.append(Call(model, prompt, self._length_around(self.output_tokens), arrival))
        return calls

    def _prompt(self, length: int) -> list[int]:
        return self.rng.choices(range(FIRST_TOKEN, self.vocab_size), k=length)

    def _length_around(self, mean: int) -> int:
        spread = mean * 3 // 4
        return self.rng.randint(mean - spread, mean + spread)
