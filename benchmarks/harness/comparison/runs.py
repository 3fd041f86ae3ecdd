"""The single measurements that a comparison is made of."""

import random
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

from lora_serve.commands.bench.summary import Summary
from lora_serve.commands.bench.workloads import Traffic

from ..cache import cached
from ..contenders import libraries
from ..contenders.servers import LlamaServer, LoraServe
from ..contenders.stage import Contender, Stage
from ..inputs import MODEL, AdapterSet, ranked_adapters, small_adapters, standard_adapters

TOUCH = Traffic(prompt_tokens=1, output_tokens=1)
VISIT_SECONDS = 0.1


@dataclass(frozen=True)
class Size:
    """The defaults are the standard workload."""

    requests: int = 16
    prompt_tokens: int = 64
    output_tokens: int = 32
    stored: int = 2000
    room: int = 100

    @property
    def traffic(self) -> Traffic:
        return Traffic(self.prompt_tokens, self.output_tokens)


SMOKE = Size(requests=2, prompt_tokens=8, output_tokens=4, stored=40, room=6)


def warm_throughput(contender: Contender, traffic: Traffic, models: Sequence[str]) -> float:
    """Tokens per second for one request to each of `models`, with their adapters already loaded."""
    contender.tokens_per_second(TOUCH.burst(sorted(set(models))))
    return contender.tokens_per_second(traffic.burst(models))


def filled_store(adapters: AdapterSet) -> Path:
    """A state folder in which all of `adapters` are registered."""

    def fill(folder: Path) -> None:
        def load(name: str) -> None:
            server.load(name, adapters.folder / name, load_inplace=True)

        server = LoraServe("--state-dir", folder, "--adapter-dir", adapters.folder)
        with server, ThreadPoolExecutor(4) as threads:
            list(threads.map(load, adapters.names))

    return cached(f"stores/{adapters.key}", fill)


def seconds_to_first_token(start: Callable[[], LoraServe], model: str) -> float:
    with start() as server:
        (reply,) = server.send(TOUCH.burst([model]))
        return reply.arrivals[0] - server.launched


class Runs:
    def __init__(self, size: Size) -> None:
        self.size = size
        self.standard = standard_adapters(size.requests)
        self.ranked = ranked_adapters(size.requests)
        self.small = small_adapters(size.stored)

    def on(self, stage: Stage) -> dict[str, Callable[[], float]]:
        """By label, in an order that keeps the two sides of each ratio close in time."""
        count = self.size.requests
        many, one, base = self.standard.names, self.standard.names[:1], [MODEL]

        def throughput(start: Callable[[], Contender], models: list[str]) -> Callable[[], float]:
            return lambda: warm_throughput(stage.use(start), self.size.traffic, models)

        return {
            "PEFT, many adapters": throughput(self.peft, many),
            "llama.cpp, many adapters": throughput(self.llama, many),
            "LLM, many adapters": throughput(self.llm, many),
            "lora-serve, many adapters": throughput(self.ours, many),
            "lora-serve, base": throughput(self.ours, base * count),
            "llama.cpp, base": throughput(self.llama, base * count),
            "llama.cpp, one adapter": throughput(self.llama, one * count),
            "lora-serve, one adapter": throughput(self.ours, one * count),
            "lora-serve, one request": throughput(self.ours, one),
            "llama.cpp, one request": throughput(self.llama, one),
            "mixed ranks": throughput(self.ours_ranked, self.ranked.names[:count]),
            "one rank": throughput(self.ours_ranked, self.ranked.names[count:]),
            "whole store": lambda: self._whole_store(stage.use(self.ours_crowded)),
            "resident few": throughput(self.ours_crowded, self.small.names[:count]),
            "p99 ms beside cold loads": lambda: self._stall(
                stage.use(self.ours_crowded), cold=True
            ),
            "p99 ms beside warm hits": lambda: self._stall(
                stage.use(self.ours_crowded), cold=False
            ),
        }

    def peft(self) -> Contender:
        return libraries.Library(libraries.peft, self.standard)

    def llm(self) -> Contender:
        return libraries.Library(libraries.llm, self.standard)

    def llama(self) -> Contender:
        return LlamaServer(
            self.standard, self.size.requests, self.size.prompt_tokens + self.size.output_tokens + 8
        )

    def ours(self) -> LoraServe:
        return LoraServe("--adapter-dir", self.standard.folder)

    def ours_ranked(self) -> LoraServe:
        return LoraServe("--adapter-dir", self.ranked.folder)

    def ours_stored(self) -> LoraServe:
        return LoraServe("--state-dir", filled_store(self.small), "--max-loras", self.size.room)

    def ours_crowded(self) -> LoraServe:
        """With no room left, so that every load also evicts."""
        server = self.ours_stored()
        try:
            server.send(
                TOUCH.burst(random.sample(self.small.names, self.size.room)), self.size.requests
            )
        except BaseException:
            server.close()
            raise
        return server

    def _whole_store(self, server: LoraServe) -> float:
        """Loading the adapters is part of the time."""
        models = random.sample(self.small.names, self.size.requests)
        return server.tokens_per_second(self.size.traffic.burst(models))

    def _stall(self, server: LoraServe, *, cold: bool) -> float:
        """The p99 wait for a token in running streams, while a one-token request arrives every 100 ms.

        The two sides differ only in whether those requests' adapters have to be loaded.
        """
        streaming = self.small.names[: self.size.requests]
        server.send(TOUCH.burst(streaming))
        tokens = 3 * self.size.output_tokens
        streams = [
            replace(call, extra={"return_token_ids": True})
            for call in Traffic(1, tokens).burst(streaming)
        ]
        count = self.size.output_tokens
        models = random.choices(self.small.names[len(streaming) :] if cold else streaming, k=count)
        visits = [
            replace(call, at=(i + 1) * VISIT_SECONDS) for i, call in enumerate(TOUCH.burst(models))
        ]
        replies = server.send(streams + visits)[: len(streams)]
        return Summary.of(replies).chunk_gap_ms["p99"]
