"""The single measurements that a comparison is made of."""

import random
import shutil
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from lora_serve.commands.bench.summary import Summary
from lora_serve.commands.bench.workloads import Traffic

from ..cache import cached
from ..contenders import libraries
from ..contenders.servers import LlamaServer, LoraServe
from ..contenders.stage import Contender, Stage
from ..inputs import MODEL, AdapterSet, ranked_adapters, small_adapters, standard_adapters

TOUCH = Traffic(prompt_tokens=1, output_tokens=1)
"""The least traffic that makes a server load an adapter."""
VISIT_SECONDS = 0.1


@dataclass(frozen=True)
class Size:
    """How large the runs are. The defaults are the standard workload."""

    num_requests: int = 16
    prompt_tokens: int = 64
    output_tokens: int = 32
    num_stored: int = 2000
    max_loras: int = 100

    @property
    def traffic(self) -> Traffic:
        return Traffic(self.prompt_tokens, self.output_tokens)


SMOKE = Size(num_requests=2, prompt_tokens=8, output_tokens=4, num_stored=40, max_loras=6)


def warm_throughput(contender: Contender, traffic: Traffic, models: Sequence[str]) -> float:
    """Measure tokens per second for one request to each of `models`, once all are loaded."""
    contender.tokens_per_second(TOUCH.burst(sorted(set(models))))
    return contender.tokens_per_second(traffic.burst(models))


def filled_store(adapters: AdapterSet, checkout: Path | None = None) -> Path:
    """Return a state directory in which all of `adapters` are registered.

    Another checkout gets a copy, since a directory serves one server at a time.
    """

    def fill(folder: Path) -> None:
        def load(name: str) -> None:
            server.load(name, adapters.folder / name, load_inplace=True)

        server = LoraServe("--state-dir", folder, "--adapter-dir", adapters.folder)
        with server, ThreadPoolExecutor(4) as threads:
            list(threads.map(load, adapters.names))

    store = cached(f"stores/{adapters.key}", fill)
    if checkout is None:
        return store
    return cached(
        f"stores/{adapters.key}-copy", partial(shutil.copytree, store, dirs_exist_ok=True)
    )


def seconds_to_first_token(start: Callable[[], LoraServe], model: str) -> float:
    """Time a server from its launch to its first token."""
    with start() as server:
        (reply,) = server.send(TOUCH.burst([model]))
        return reply.arrivals[0] - server.launched


class Runs:
    """Knows how to start each contender, and how to take each figure from it."""

    def __init__(self, size: Size, checkout: Path | None = None) -> None:
        """With `checkout`, our servers run the code that lies there."""
        self.size = size
        self._checkout = checkout
        self.standard = standard_adapters(size.num_requests)
        self.ranked = ranked_adapters(size.num_requests)
        self.small = small_adapters(size.num_stored)

    def on(self, stage: Stage) -> dict[str, Callable[[], float]]:
        """Return the runs by label, in an order that keeps both sides of a ratio close in time."""
        num_requests = self.size.num_requests
        many = self.standard.names
        one = self.standard.names[:1]
        base = [MODEL]

        def throughput(start: Callable[[], Contender], models: list[str]) -> Callable[[], float]:
            return lambda: warm_throughput(stage.use(start), self.size.traffic, models)

        return {
            "PEFT, many adapters": throughput(self.peft, many),
            "llama.cpp, many adapters": throughput(self.llama, many),
            "LLM, many adapters": throughput(self.llm, many),
            "lora-serve, many adapters": throughput(self.ours, many),
            "lora-serve, base": throughput(self.ours, base * num_requests),
            "llama.cpp, base": throughput(self.llama, base * num_requests),
            "llama.cpp, one adapter": throughput(self.llama, one * num_requests),
            "lora-serve, one adapter": throughput(self.ours, one * num_requests),
            "lora-serve, one request": throughput(self.ours, one),
            "llama.cpp, one request": throughput(self.llama, one),
            "mixed ranks": throughput(self.ours_ranked, self.ranked.names[:num_requests]),
            "one rank": throughput(self.ours_ranked, self.ranked.names[num_requests:]),
            "whole store": lambda: self._whole_store(stage.use(self.ours_crowded)),
            "resident few": throughput(self.ours_crowded, self.small.names[:num_requests]),
            "p99 ms beside cold loads": lambda: self._p99_chunk_gap(
                stage.use(self.ours_crowded), cold=True
            ),
            "p99 ms beside warm hits": lambda: self._p99_chunk_gap(
                stage.use(self.ours_crowded), cold=False
            ),
        }

    def peft(self) -> Contender:
        return libraries.Library(libraries.peft, self.standard)

    def llm(self) -> Contender:
        return libraries.Library(libraries.llm, self.standard)

    def llama(self) -> Contender:
        context_len = self.size.prompt_tokens + self.size.output_tokens + 8
        return LlamaServer(self.standard, self.size.num_requests, context_len)

    def ours(self) -> LoraServe:
        return LoraServe("--adapter-dir", self.standard.folder, checkout=self._checkout)

    def ours_ranked(self) -> LoraServe:
        return LoraServe("--adapter-dir", self.ranked.folder, checkout=self._checkout)

    def ours_stored(self) -> LoraServe:
        store = filled_store(self.small, self._checkout)
        flags = ["--state-dir", store, "--max-loras", self.size.max_loras]
        return LoraServe(*flags, checkout=self._checkout)

    def ours_crowded(self) -> LoraServe:
        """Start a server whose adapter cache is full, so that every load also evicts."""
        server = self.ours_stored()
        models = random.sample(self.small.names, self.size.max_loras)
        try:
            server.send(TOUCH.burst(models), self.size.num_requests)
        except BaseException:
            server.close()
            raise
        return server

    def _whole_store(self, server: LoraServe) -> float:
        """Measure tokens per second for adapters drawn from the whole store, loads included."""
        models = random.sample(self.small.names, self.size.num_requests)
        return server.tokens_per_second(self.size.traffic.burst(models))

    def _p99_chunk_gap(self, server: LoraServe, *, cold: bool) -> float:
        """Measure the p99 wait for a token in running streams, beside many one-token requests.

        One of those arrives every 100 ms. `cold` says whether their adapters have to be loaded.
        """
        streaming = self.small.names[: self.size.num_requests]
        server.send(TOUCH.burst(streaming))
        long_replies = Traffic(prompt_tokens=1, output_tokens=3 * self.size.output_tokens)
        streams = [
            replace(call, extra={"return_token_ids": True})
            for call in long_replies.burst(streaming)
        ]
        candidates = self.small.names[len(streaming) :] if cold else streaming
        models = random.choices(candidates, k=self.size.output_tokens)
        visits = [
            replace(call, at=number * VISIT_SECONDS)
            for number, call in enumerate(TOUCH.burst(models), start=1)
        ]
        replies = server.send(streams + visits)[: len(streams)]
        return Summary.of(replies).chunk_gap_ms["p99"]
