"""Starts a shard on the meta device, compiles every launch of its start-up, and prints the results as JSON.

    python -m tests.gpu.compile_model MODEL SHARDS DTYPE ARCHITECTURE

Meta tensors have no values, so anything that waits for the device or reads from it raises.
"""

import json
import sys
from functools import partial

import torch

from benchmarks.harness.gpu.model import LLAMA_3_8B, RandomWeights, spec_of
from lora_serve.adapters.canonical import Adapter, Factors, MedusaHead, Update
from lora_serve.checkpoint.spec import Role, Site
from lora_serve.config import EngineConfig
from lora_serve.engine.dummy_batch import DummySeq, dummy_plan
from lora_serve.engine.sampling_params import SamplingParams
from lora_serve.model.distributed import TPGroup
from lora_serve.worker.cuda import self_check
from lora_serve.worker.cuda.dummy_adapters import make_dummy_adapters
from lora_serve.worker.graphs import DecodeGraphs
from lora_serve.worker.worker import Worker
from tests.gpu.compiler import compiling, describe

META = torch.device("meta")
_MIXTRAL = {
    "model_type": "mixtral",
    "vocab_size": 32000,
    "num_experts": 8,
    "num_experts_per_tok": 2,
}
MODELS = {
    "llama-3-8b": LLAMA_3_8B,
    "mixtral-8x7b": LLAMA_3_8B | _MIXTRAL | {"sliding_window": None},
}
_SAMPLED = SamplingParams(top_p=0.9, min_p=0.1, presence_penalty=1, logit_bias={3: 1.0}, logprobs=2)


class FirstOf(TPGroup):
    tp_rank = tp_size = 0

    def __init__(self, size):
        self.tp_size = size

    def all_gather(self, x):
        return [x] * self.tp_size


def later_adapters(spec):
    """Adapters whose matrices have widths of their own: LoRA on the embedding, and last a Medusa head."""
    vocab_size, width = spec.vocab_size, spec.hidden_size
    adapters = []
    for rank in (5, 8, 16):
        factors = Factors(torch.zeros(rank, vocab_size), torch.zeros(width, rank), scale=1)
        adapters.append(Adapter({Site(Role.EMBEDDING): Update(factors)}, vocab_size))
    block = (
        torch.zeros(width, width, dtype=torch.bfloat16),
        torch.zeros(width, dtype=torch.bfloat16),
    )
    return [*adapters, Adapter({}, vocab_size, (MedusaHead((block,), None),))]


def compile_model(model, shards, dtype, architecture):
    config = EngineConfig(model=model, dtype=dtype, pool_memory="20GiB")
    weights = partial(RandomWeights, spec_of(MODELS[model]), META)
    shard = Worker(config, weights, None, FirstOf(int(shards)), META)
    del shard.runner.decoder._layers[2:]  # They would only repeat these launches.
    runner, capacity, pages = shard.runner, shard.capacity, self_check.kv_pages(shard.capacity)

    def step(plan):
        assert runner.run(
            plan, [shard._look_up(entry) for entry in plan.adapters], shard.pool
        ).is_meta

    adapters = make_dummy_adapters(shard._map.spec)
    with (
        compiling(int(architecture)) as kernels,
        shard._stand_ins(adapters, pages.stop) as (few, all_, gains),
    ):
        stage = self_check.WarmupContext(
            runner, shard._parts, shard.pool, capacity, [few, all_, gains], step
        )
        runner.graphs = DecodeGraphs(runner.decoder, shard._parts, shard.pool, capacity, None)
        runner.graphs.mode = "imitate"
        for plan in [*self_check.capture_plans(stage, (1, 256)), *self_check.check_plans(stage)]:
            step(plan)
        at_start = len(kernels)

        for stand_ins in (
            [DummySeq(1, 8000, all_, _SAMPLED)] * 33,
            [DummySeq(4, 77, gains), DummySeq(1, 5, None, _SAMPLED)],
            [DummySeq(16, 0, few)],
            [DummySeq(4000, 96, all_), *[DummySeq(1, 511, few)] * 17],
        ):
            step(dummy_plan(stand_ins, pages))

        with shard._stand_ins(later_adapters(shard._map.spec), gains.pages[-1] + 1) as residents:
            residents[-1].num_draft_heads = 1
            step(dummy_plan([DummySeq(1, 9, resident) for resident in residents], pages))
    return {
        "kernels": [describe(*kernel) for kernel in kernels.values()],
        "compiled_later": len(kernels) - at_start,
    }


if __name__ == "__main__":
    print(json.dumps(compile_model(*sys.argv[1:]), default=str))
