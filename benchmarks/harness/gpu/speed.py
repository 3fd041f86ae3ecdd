"""Rates of the whole engine, from the scheduler to the sampler, beside what the hardware allows."""

import random
import statistics
from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise
from typing import Any, NamedTuple

from lora_serve.checkpoint.spec import ModelSpec
from lora_serve.engine.sampling_params import SamplingParams

from ..pairs import Result, ratios
from .engine import Job, Replica, start_replica
from .model import LLAMA_3_8B, TOY, projections, random_adapter, spec_of

_RANK = 16
_WORKING_BYTES = 4 * 2**30
"""An allowance for CUDA's contexts, the graphs and a step's activations."""


class Size(NamedTuple):
    model: dict[str, Any]
    batch: int
    prompt_tokens: int
    long_prompt_tokens: int
    output_tokens: int
    num_rounds: int
    pool_memory: str | None


class Hardware(NamedTuple):
    """Measured rates of one GPU."""

    bytes_per_second: float
    flops: float


FULL = Size(
    LLAMA_3_8B, 32, 512, long_prompt_tokens=8000, output_tokens=48, num_rounds=3, pool_memory=None
)
SMOKE = Size(TOY, 3, 8, long_prompt_tokens=40, output_tokens=6, num_rounds=1, pool_memory="8MiB")


def sized_to(size: Size, gpu_bytes: int, tp_size: int) -> Size:
    """Drop layers until the weights, the adapters and the KV fit."""
    spec = spec_of(size.model)
    num_tokens = size.batch * (size.prompt_tokens + size.output_tokens) + size.long_prompt_tokens
    adapter_bytes = 2 * size.batch * random_adapter(spec, 0, _RANK).num_parameters
    layer_bytes = 2 * _num_layer_parameters(spec) + num_tokens * _kv_bytes_per_token(spec)
    # Shards divide the weights and the KV, but each holds a whole factor of every LoRA.
    bytes_per_layer = (layer_bytes / tp_size + adapter_bytes) / spec.num_layers

    table_bytes = 2 * 2 * spec.vocab_size * spec.hidden_size
    room = 0.9 * gpu_bytes - _WORKING_BYTES - table_bytes
    num_layers = max(1, min(spec.num_layers, int(room / bytes_per_layer)))
    return size._replace(model=size.model | {"num_hidden_layers": num_layers})


def measure(size: Size, tp_size: int, backend: str, hardware: Hardware) -> Iterator[Result]:
    """Measure every load in 16 bits, and then some on `int4`.

    The pool takes what the card has left, as it does in a server.
    """
    spec = spec_of(size.model)
    options = {
        "kernel_backend": backend,
        "max_num_seqs": size.batch,
        "pool_memory": size.pool_memory,
    }
    with start_replica(size.model, tp_size, **options) as replica:
        loads = _Loads(replica, size, spec)
        loads.prefill(adapted=True)  # It brings the adapters into the pool.
        rates = _by_name([loads.one_round() for _ in range(size.num_rounds)])
        yield from _check_replica(replica, "16 bits")
    with start_replica(size.model, tp_size, quantization="int4", **options) as replica:
        loads = _Loads(replica, size, spec)
        rates |= _by_name([loads.one_round_of_int4() for _ in range(size.num_rounds)])
        yield from _check_replica(replica, "int4")

    def over(name: str, baseline: str) -> Result:
        return Result(f"{name} over {baseline}", ratios(rates[name], rates[baseline]))

    for name, samples in rates.items():
        yield Result(name, samples, unit="tokens/s")

    most_prefilled = tp_size * hardware.flops / (2 * _num_layer_parameters(spec))
    prefill_shares = [rate / most_prefilled for rate in rates["prefill"]]
    yield Result("prefill over the rate of matrix products", prefill_shares)
    yield over("prefill with adapters", "prefill")
    yield over("decode with top-p", "decode")
    yield over("decode with penalties", "decode")
    yield over("decode beside one long context", "decode")
    yield over("short requests with adapters", "short requests")
    yield over("int4 prefill", "prefill")
    yield over("int4 decode", "decode")
    yield over("int4 short requests", "short requests")

    floor_seconds = decode_bytes(size) / (tp_size * hardware.bytes_per_second)
    over_floor = [size.batch / rate / floor_seconds for rate in rates["decode"]]
    yield against_target(Result("a decode step over its bandwidth floor", over_floor, at_most=1.25))
    yield against_target(replace(over("decode with adapters", "decode"), at_least=0.8))
    yield against_target(replace(over("int4 one request", "one request"), at_least=1.8))


def decode_bytes(size: Size) -> int:
    """Count what a decode step must read: the linears in 16 bits, and the prompts' KV."""
    spec = spec_of(size.model)
    weight_bytes = 2 * (_num_layer_parameters(spec) + spec.vocab_size * spec.hidden_size)
    return weight_bytes + size.batch * size.prompt_tokens * _kv_bytes_per_token(spec)


def against_target(result: Result) -> Result:
    """Turn a result's bound into a remark. A speed that falls short is no failure of the run."""
    bound = f"at least {result.at_least}" if result.at_least else f"at most {result.at_most}"
    unit = f"x; the target is {bound}: {'met' if result.met else 'MISSED'}"
    return Result(result.title, result.samples, unit=unit)


def _by_name(rounds: list[dict[str, float]]) -> dict[str, list[float]]:
    return {name: [each[name] for each in rounds] for name in rounds[0]}


def _check_replica(replica: Replica, name: str) -> Iterator[Result]:
    """Check that the rates are of the fast paths, and include no work that was done twice."""
    capacity = replica.started.capacity
    counters = replica.counters()
    num_repeats = counters.num_evictions + counters.num_preemptions
    yield Result(f"{name}, pool", [capacity.num_pages * capacity.page_bytes / 2**30], unit="GiB")
    yield Result(f"{name}, fallbacks", [len(replica.started.fallbacks)], at_most=0, unit="")
    yield Result(f"{name}, evictions and pre-emptions", [num_repeats], at_most=0, unit="")


class _Loads:
    """Each method runs fresh prompts, which miss the prefix cache, and gives tokens per second."""

    def __init__(self, replica: Replica, size: Size, spec: ModelSpec) -> None:
        self._replica = replica
        self._size = size
        self._vocabulary = range(spec.vocab_size)
        self._adapters = [random_adapter(spec, number, _RANK) for number in range(size.batch)]
        self._rng = random.Random(0)

    def one_round(self) -> dict[str, float]:
        return {
            "prefill": self.prefill(adapted=False),
            "prefill with adapters": self.prefill(adapted=True),
            "decode": self.decode(),
            "one request": self.decode(batch=1),
            "decode with adapters": self.decode(adapted=True),
            "decode with top-p": self.decode(temperature=0.8, top_p=0.9),
            "decode with penalties": self.decode(repetition_penalty=1.1, frequency_penalty=0.1),
            "decode beside one long context": self.decode(
                first_length=self._size.long_prompt_tokens
            ),
            "short requests": self.short_requests(adapted=False),
            "short requests with adapters": self.short_requests(adapted=True),
        }

    def one_round_of_int4(self) -> dict[str, float]:
        return {
            "int4 prefill": self.prefill(adapted=False),
            "int4 decode": self.decode(),
            "int4 one request": self.decode(batch=1),
            "int4 short requests": self.short_requests(adapted=False),
        }

    def prefill(self, *, adapted: bool) -> float:
        size = self._size
        jobs = [self._job(number, size.prompt_tokens, 1, adapted) for number in range(size.batch)]
        return size.batch * size.prompt_tokens / self._replica.run(jobs).seconds

    def decode(
        self,
        *,
        batch: int | None = None,
        adapted: bool = False,
        first_length: int | None = None,
        **sampling: float,
    ) -> float:
        """Time full steps from start to start, so that the host's work counts."""
        size = self._size
        batch = batch or size.batch
        lengths = [first_length or size.prompt_tokens] + [size.prompt_tokens] * (batch - 1)
        jobs = [
            self._job(number, length, size.output_tokens, adapted, **sampling)
            for number, length in enumerate(lengths)
        ]
        steps = self._replica.run(jobs).steps
        seconds = [
            following.started - step.started
            for step, following in pairwise(steps)
            if step.num_decoding == batch
        ]
        return batch / statistics.median(seconds)

    def short_requests(self, *, adapted: bool) -> float:
        """Run requests that end and begin all the time, so that most steps are mixed."""
        size = self._size
        jobs = [
            self._job(
                number,
                max(2, size.prompt_tokens // 16),
                2 + 7 * number % size.output_tokens,
                adapted,
            )
            for number in range(4 * size.batch)
        ]
        run = self._replica.run(jobs)
        return sum(len(reply.tokens) for reply in run.replies) / run.seconds

    def _job(
        self, number: int, length: int, max_tokens: int, adapted: bool, **sampling: Any
    ) -> Job:
        params = SamplingParams(max_tokens=max_tokens, **{"temperature": 0} | sampling)
        adapter = self._adapters[number % len(self._adapters)] if adapted else None
        return Job(self._rng.choices(self._vocabulary, k=length), params, adapter)


def _num_layer_parameters(spec: ModelSpec) -> int:
    return sum(inputs * outputs for inputs, outputs in projections(spec).values())


def _kv_bytes_per_token(spec: ModelSpec) -> int:
    bytes_per_element = 2
    kv_size = sum(layer.mixer.num_kv_heads * layer.mixer.head_dim for layer in spec.layers)
    return 2 * kv_size * bytes_per_element
