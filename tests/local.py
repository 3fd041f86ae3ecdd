"""The engine in the test's own process, with any number of shards, each on a thread."""

import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import torch

from lora_serve import LLM, SamplingParams
from lora_serve.checkpoint.weights import Checkpoint
from lora_serve.engine.cache.adapter_cache import AdapterSize
from lora_serve.model.distributed import SingleRank, TPGroup
from lora_serve.worker.worker import Worker
from tests.tiny import reference_logprobs


class ThreadCollective(TPGroup):
    tp_rank = tp_size = 0

    def __init__(self, rank, slots, barrier):
        self.tp_rank, self.tp_size, self.calls = rank, len(slots), 0
        self._slots, self._barrier = slots, barrier

    def all_gather(self, x):
        self.calls += 1
        self._slots[self.tp_rank] = x.clone()
        self._barrier.wait(120)
        parts = list(self._slots)
        self._barrier.wait(120)
        return parts


class Shards:
    """An executor that records its plans, and checks that all shards give the same result."""

    def __init__(self, shards):
        self.shards, self.plans = shards, []
        self._in_flight = []
        self._threads = ThreadPoolExecutor(len(shards))

    def each(self, call):
        return list(self._threads.map(call, self.shards))

    def step(self, plan):
        self.submit(plan)
        return self.result()

    def submit(self, plan):
        self.plans.append(plan)
        self._in_flight.append(self.each(lambda shard: shard.launch(plan)))

    def result(self):
        first, *others = [wait_for_result() for wait_for_result in self._in_flight.pop(0)]
        assert all(other.token_ids == first.token_ids for other in others)
        return first

    def read_adapter(self, info):
        return AdapterSize(*max(shard.read_adapter(info) for shard in self.shards))

    def copy_adapter(self, *args):
        for shard in self.shards:
            shard.copy_adapter(*args)

    def drop_adapter(self, *args):
        for shard in self.shards:
            shard.drop_adapter(*args)


class LocalLLM(LLM):
    """In float32 and with a small pool unless told otherwise. It skips the warm-up."""

    def __init__(self, model, shards=1, **options):
        self._size = shards
        super().__init__(model, **{"dtype": "float32", "pool_memory": "32MiB"} | options)

    def _start_shards(self, config):
        slots, barrier = [None] * self._size, threading.Barrier(self._size)
        self.collectives = [ThreadCollective(rank, slots, barrier) for rank in range(self._size)]
        open_weights = partial(Checkpoint, self._folder, self._checkpoint.spec)
        groups = self.collectives if self._size > 1 else [SingleRank()]
        self.executor = Shards(
            [Worker(config, open_weights, self._store, g, torch.device("cpu")) for g in groups]
        )
        return self.executor, self.executor.shards[0].capacity

    def stats(self):
        return self._engine.snapshot().result(60).stats


def greedy(max_tokens=8, **params):
    """With the log-probabilities that make a comparison sharp."""
    return SamplingParams(
        **{"temperature": 0, "ignore_eos": True, "logprobs": 3} | params, max_tokens=max_tokens
    )


def error_against(logprobs, completion):
    """Return the completion's largest gap to `logprobs`, which is [all tokens, vocabulary]."""
    first = len(completion.prompt_token_ids) - 1 - len(completion.prompt_logprobs)
    tokens = [*completion.prompt_logprobs, *completion.tokens]
    return max(
        abs(logprob - logprobs[position, token_id].item())
        for position, token in enumerate(tokens, first)
        for token_id, logprob in [(token.id, token.logprob), *token.top]
    )


def assert_matches_peft(model, adapter, completion):
    """And differs from the base model, or the comparison could not fail."""
    tokens = [*completion.prompt_token_ids, *completion.token_ids]
    assert error_against(reference_logprobs(model, adapter, tokens), completion) < 1e-3
    if adapter:
        assert error_against(reference_logprobs(model, None, tokens), completion) > 5e-3
