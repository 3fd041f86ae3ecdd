"""The whole engine over a random model, without any text."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from queue import SimpleQueue
from typing import Any, NamedTuple, NoReturn

from lora_serve.config import EngineConfig
from lora_serve.engine.admission import ModelLimits, admit
from lora_serve.engine.engine import Engine
from lora_serve.engine.plan import StepPlan
from lora_serve.engine.request import Output, Request, Token
from lora_serve.engine.sampling_params import SamplingParams
from lora_serve.engine.stats import Counters
from lora_serve.identity import AdapterInfo

from .model import RandomModel, spec_of
from .shards import ProcessShards


class Job(NamedTuple):
    prompt: Sequence[int]
    params: SamplingParams
    adapter: AdapterInfo | None = None


@dataclass
class Reply:
    job: Job
    tokens: list[Token] = field(default_factory=list)
    prompt_logprobs: list[Token] = field(default_factory=list)


class Step(NamedTuple):
    started: float
    num_decoding: int
    """Sequences that feed one row."""
    num_prefilling: int
    num_tokens: int

    @property
    def is_mixed(self) -> bool:
        return self.num_decoding > 0 and self.num_prefilling > 0


class Run(NamedTuple):
    replies: list[Reply]
    steps: list[Step]
    seconds: float


class _NotingShards(ProcessShards):
    steps: list[Step]

    def submit(self, plan: StepPlan) -> None:
        num_decoding = int((plan.query_lens == 1).sum())
        num_prefilling = len(plan.query_lens) - num_decoding
        step = Step(time.perf_counter(), num_decoding, num_prefilling, len(plan.input_ids))
        self.steps.append(step)
        super().submit(plan)


class Replica:
    """Runs one set of jobs at a time."""

    def __init__(self, shards: _NotingShards, limits: ModelLimits) -> None:
        self.started = shards.started
        self._shards = shards
        self._limits = limits
        self._news: SimpleQueue[list[Output] | BaseException] = SimpleQueue()
        self._engine = Engine(
            shards, shards.started.capacity, _no_grammars, self._news.put, self._news.put
        )

    def run(self, jobs: Sequence[Job]) -> Run:
        """Submit all the jobs at once, and wait for their ends."""
        requests = [admit(job.prompt, job.params, job.adapter, self._limits) for job in jobs]
        replies = {request.id: Reply(job) for request, job in zip(requests, jobs, strict=True)}
        self._shards.steps = []
        num_running = len(requests)
        started = time.perf_counter()
        self._engine.add_requests(*requests)
        while num_running:
            news = self._news.get()
            if isinstance(news, BaseException):
                raise news
            for output in news:
                if output.error:
                    raise output.error
                replies[output.request_id].tokens += output.tokens
                replies[output.request_id].prompt_logprobs += output.prompt_logprobs
                num_running -= output.is_last
        return Run(list(replies.values()), self._shards.steps, time.perf_counter() - started)

    def counters(self) -> Counters:
        return self._engine.snapshot().result(60).stats.counters

    def close(self) -> None:
        self._engine.close()


@contextmanager
def start_replica(model: dict[str, Any], tp_size: int, **options: Any) -> Iterator[Replica]:
    """`model` is a transformers config, and `options` are the engine's."""
    config = EngineConfig(model="random", **options)
    with _NotingShards(config, RandomModel(model), tp_size) as shards:
        replica = Replica(
            shards, ModelLimits.of(spec_of(model), shards.started.capacity.max_model_len)
        )
        try:
            yield replica
        finally:
            replica.close()


def _no_grammars(request: Request) -> NoReturn:
    raise ValueError("a grammar needs a tokenizer, and the random model has none")
