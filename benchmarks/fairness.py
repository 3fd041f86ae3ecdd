"""Measures how fairly a replica serves its tenants, and what that costs.

The real engine and worker run a model of SmolLM2-135M's shapes with random weights, and each tenant
has an adapter. Fair shares are compared with first come, first served.
"""

import random
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from queue import SimpleQueue
from typing import Any

import torch
from harness.gpu.model import LLAMA_3_8B, TOY, RandomModel, random_adapter, spec_of
from harness.pairs import Result, interleave, ratios
from harness.planning import step_milliseconds
from harness.script import Report, add_comparison_arguments, argument_parser

from lora_serve.config import EngineConfig
from lora_serve.engine.admission import ModelLimits, admit
from lora_serve.engine.engine import Engine
from lora_serve.engine.request import Output, Request
from lora_serve.engine.sampling_params import SamplingParams
from lora_serve.engine.sched.fair_share import FairSharePolicy
from lora_serve.engine.sched.fair_share.ledger import OUTPUT_TOKEN_COST, PROMPT_TOKEN_COST
from lora_serve.engine.sched.policy import FCFSPolicy, SchedulingPolicy
from lora_serve.model.distributed import SingleRank
from lora_serve.worker.uniproc_executor import UniProcExecutor
from lora_serve.worker.worker import Worker

SMOLLM2_135M = LLAMA_3_8B | {
    "vocab_size": 49152,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
}
MAX_NUM_SEQS = 32
"""Far fewer than the flood has requests, so that the newcomer finds every slot taken."""
FAIR, FCFS = "fair shares", "first come, first served"


@dataclass(frozen=True)
class Tenant:
    """Sends requests whose lengths vary by a half around these means."""

    number: int
    prompt_tokens: int
    output_tokens: int
    weight: float = 1


class Replica:
    """An engine with one policy. It draws the same lengths as another, but other tokens."""

    def __init__(self, model: dict[str, Any], policy: SchedulingPolicy) -> None:
        config = EngineConfig(
            model="random", max_num_seqs=MAX_NUM_SEQS, max_model_len=512, pool_memory="512MiB"
        )
        cpu = torch.device("cpu")
        worker = Worker(config, *RandomModel(model)(cpu), SingleRank(), cpu)
        worker.warm_up()
        self._spec = spec_of(model)
        self._limits = ModelLimits.of(self._spec, worker.capacity.max_model_len)
        self._lengths = random.Random(0)
        self._news: SimpleQueue[list[Output] | BaseException] = SimpleQueue()
        self._open: dict[str, Request] = {}
        self._engine = Engine(
            UniProcExecutor(worker), worker.capacity, None, self._news.put, self._news.put, policy
        )
        self.send(*((Tenant(number, 4, 2), 1) for number in range(4)))  # It loads the adapters.
        for _ in self.outputs():
            pass

    def send(self, *bursts: tuple[Tenant, int]) -> list[Request]:
        """Queue so many requests of each tenant, one tenant after the other."""
        requests = [self._request(tenant) for tenant, count in bursts for _ in range(count)]
        self._open |= {request.id: request for request in requests}
        self._engine.add_requests(*requests)
        return requests

    def outputs(self) -> Iterator[tuple[Request, Output]]:
        """Yield each output as it comes, until no request is left."""
        while self._open:
            news = self._news.get()
            if isinstance(news, BaseException):
                raise news
            for output in news:
                if output.error:
                    raise output.error
                if request := self._open.get(output.request_id):
                    if output.is_last:
                        del self._open[request.id]
                    yield request, output

    def abort_all(self) -> None:
        while self._open:
            self._engine.abort_request(self._open.popitem()[0])
        self._engine.snapshot().result()

    def close(self) -> None:
        self._engine.close()

    def _request(self, tenant: Tenant) -> Request:
        prompt_tokens, output_tokens = (
            self._lengths.randint(mean // 2, mean * 3 // 2)
            for mean in (tenant.prompt_tokens, tenant.output_tokens)
        )
        prompt = random.choices(range(self._spec.vocab_size), k=prompt_tokens)
        params = SamplingParams(max_tokens=output_tokens, temperature=0)
        adapter = random_adapter(self._spec, tenant.number, rank=16)
        request = admit(prompt, params, adapter, self._limits)
        return replace(request, tenant=str(tenant.number), tenant_weight=tenant.weight)


def first_token_percent(replica: Replica) -> float:
    """Return a newcomer's wait for its first token, as a share of the flood's whole time."""
    started = time.perf_counter()
    replica.send((Tenant(0, 16, 16), 200))
    seen: set[str] = set()
    newcomer = None
    sent_at = answered_at = 0.0
    for request, _ in replica.outputs():
        seen.add(request.id)
        if newcomer is None and len(seen) == MAX_NUM_SEQS:
            sent_at = time.perf_counter()
            (newcomer,) = replica.send((Tenant(1, 16, 16), 1))
        if request is newcomer and not answered_at:
            answered_at = time.perf_counter()
    return 100 * (answered_at - sent_at) / (time.perf_counter() - started)


def service_ratio(replica: Replica) -> float:
    """Return the ratio of two tenants' tokens, by their cost, while both have a long queue.

    The heavier one sends prompts that are longer than their replies, and the other the reverse.
    """
    num_requests = 8 * MAX_NUM_SEQS
    replica.send((Tenant(1, 8, 16), num_requests), (Tenant(0, 24, 8, weight=2), num_requests))
    costs: Counter[str] = Counter()
    nums_started: Counter[str] = Counter()
    for request, output in replica.outputs():
        costs[request.tenant] += OUTPUT_TOKEN_COST * len(output.tokens)
        if output.timing:  # It is the first.
            costs[request.tenant] += PROMPT_TOKEN_COST * len(request.prompt_token_ids)
            nums_started[request.tenant] += 1
        if num_requests - nums_started[request.tenant] <= 2 * MAX_NUM_SEQS:
            break
    replica.abort_all()
    return costs["0"] / costs["1"]


def tokens_per_second(replica: Replica, num_requests: int) -> float:
    """One tenant takes every slot, and then three others come with other lengths and weights."""
    others = Tenant(1, 48, 8), Tenant(2, 8, 24, weight=2), Tenant(3, 16, 16)
    started = time.perf_counter()
    replica.send((Tenant(0, 16, 24), num_requests // 2))
    num_tokens = 0
    for index, (_, output) in enumerate(replica.outputs()):
        num_tokens += len(output.tokens)
        if index == 2 * MAX_NUM_SEQS:
            replica.send(*((tenant, num_requests // 6) for tenant in others))
    return num_tokens / (time.perf_counter() - started)


def flood(replicas: dict[str, Replica], num_pairs: int) -> Iterator[Result]:
    for label, percents in _on_each(replicas, first_token_percent, num_pairs).items():
        title = f"First token beside a flood of 200, {label}"
        yield Result(title, percents, unit="% of the flood's time")


def weights(replicas: dict[str, Replica], num_pairs: int) -> Iterator[Result]:
    served = [service_ratio(replicas[FAIR]) for _ in range(num_pairs)]
    yield Result("Tokens served at weights of 2 and 1", served)


def throughput(replicas: dict[str, Replica], num_pairs: int) -> Iterator[Result]:
    """In the short burst, much depends on which replies are left to run alone at its end."""
    for num_requests in 96, 384:
        rates = _on_each(replicas, partial(tokens_per_second, num_requests=num_requests), num_pairs)
        title = f"Throughput against {FCFS}, {num_requests} requests"
        yield Result(title, ratios(rates[FAIR], rates[FCFS]))


def scheduling(replicas: dict[str, Replica], num_pairs: int) -> Iterator[Result]:
    for num_waiting in (0, 1024):
        times = [step_milliseconds(256, 100, num_waiting).planning for _ in range(num_pairs)]
        title = f"Scheduling and planning 256 sequences of 100 tenants, with {num_waiting} waiting"
        yield Result(title, times, unit="ms")


def _on_each(
    replicas: dict[str, Replica], run: Callable[[Replica], float], num_pairs: int
) -> dict[str, list[float]]:
    return interleave({label: partial(run, each) for label, each in replicas.items()}, num_pairs)


CASES = {case.__name__: case for case in (flood, weights, throughput, scheduling)}


def main() -> None:
    parser = argument_parser(__doc__)
    add_comparison_arguments(parser, CASES)
    args = parser.parse_args()
    model = TOY if args.smoke else SMOLLM2_135M
    report = Report(args.json)
    with (
        closing(Replica(model, FairSharePolicy())) as fair,
        closing(Replica(model, FCFSPolicy())) as fcfs,
    ):
        for name in args.cases:
            for result in CASES[name]({FAIR: fair, FCFS: fcfs}, 1 if args.smoke else args.pairs):
                report.add(result)
    report.finish()


if __name__ == "__main__":
    main()
