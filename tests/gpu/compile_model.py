"""Starts a worker on the meta device, compiles every launch of its start-up, and prints JSON.

    python -m tests.gpu.compile_model MODEL SHARDS DTYPE ARCHITECTURE [QUANTIZATION]

Meta tensors have no values, so anything that waits for the device or reads from it raises.
"""

import json
import sys
from functools import partial
from unittest.mock import patch

import torch
from transformers import AutoConfig

from benchmarks.harness.gpu.model import RandomWeights
from lora_serve.adapters.canonical import Adapter, Factors, MedusaHead, Update
from lora_serve.checkpoint.families import FAMILIES
from lora_serve.checkpoint.quantization import at_load, rounding
from lora_serve.checkpoint.spec import Role, Site
from lora_serve.config import EngineConfig
from lora_serve.engine.dummy_batch import DummySeq, dummy_plan
from lora_serve.engine.sampling_params import SamplingParams
from lora_serve.model.distributed import TPGroup
from lora_serve.worker.cuda import check_plans, sampler_check
from lora_serve.worker.cuda.capture import UNCAPTURED
from lora_serve.worker.cuda.checking import runner_like
from lora_serve.worker.cuda.dummy_adapters import make_dummy_adapters
from lora_serve.worker.startup.warmup import dummy_adapters_loaded
from lora_serve.worker.worker import Worker
from tests.gpu.compiler import compiling, describe, on_chip
from tests.gpu.real_shapes import MODELS

META = torch.device("meta")
_MAX_NUM_LAYERS = 4
"""More would only repeat the launches of these."""
_SAMPLED = SamplingParams(top_p=0.9, min_p=0.1, presence_penalty=1, logit_bias={3: 1.0}, logprobs=2)


class FirstOf(TPGroup):
    tp_rank = tp_size = 0

    def __init__(self, size):
        self.tp_size = size

    def all_gather(self, x):
        return [x] * self.tp_size


def quantize_on_meta(weight, rounder):
    """Rounding needs values, so one row of zeros gives the kind of the result."""
    row = rounding.quantize(torch.zeros(1, weight.shape[1], dtype=weight.dtype), rounder)
    return row.to(META).rows(torch.zeros(len(weight), dtype=torch.long, device=META))


def zero_factors(rank, in_features, out_features):
    return Factors(torch.zeros(rank, in_features), torch.zeros(out_features, rank), scale=1)


def later_adapters(spec):
    """A LoRA on every linear of the layers, LoRAs on the embedding, and last a Medusa head."""
    vocab_size, width = spec.vocab_size, spec.hidden_size
    on_linears = {
        site: Update(zero_factors(1, site_spec.in_features, site_spec.out_features))
        for site, site_spec in spec.sites.items()
        if site.layer in range(_MAX_NUM_LAYERS) and not site.role.is_norm and not site.expert
    }
    adapters = [Adapter(on_linears, vocab_size)]
    for rank in (5, 8, 16):
        factors = zero_factors(rank, vocab_size, width)
        adapters.append(Adapter({Site(Role.EMBEDDING): Update(factors)}, vocab_size))
    block = (
        torch.zeros(width, width, dtype=torch.bfloat16),
        torch.zeros(width, dtype=torch.bfloat16),
    )
    return [*adapters, Adapter({}, vocab_size, (MedusaHead((block,), None),))]


def compile_model(model, shards, dtype, architecture, quantization=None):
    config = EngineConfig(model=model, dtype=dtype, pool_memory="20GiB", quantization=quantization)
    model_config = AutoConfig.for_model(**MODELS[model])
    spec = FAMILIES[model_config.model_type](model_config)
    weights = partial(RandomWeights, spec, META)
    with on_chip(int(architecture)), patch.object(at_load, "quantize", quantize_on_meta):
        worker = Worker(config, weights, None, FirstOf(int(shards)), META)
    del worker.runner.model.decoder.layers[_MAX_NUM_LAYERS:]
    runner = runner_like(worker.runner, UNCAPTURED)
    capacity = runner.capacity
    pages = check_plans.kv_pages(capacity)

    def step(plan):
        assert runner.execute_model(plan).is_meta

    with (
        compiling(int(architecture)) as kernels,
        dummy_adapters_loaded(runner, make_dummy_adapters(spec), pages.stop) as adapters,
    ):
        for size, is_mixed in (1, False), (24, False), (48, False), (256, False), (512, True):
            for plan in check_plans.capture_plans(capacity, adapters, size, is_mixed=is_mixed):
                step(plan)
        for plan in check_plans.check_plans(capacity, adapters):
            step(plan)
        sampler_check.penalised_logits(runner.backend, spec.vocab_size)
        sampler_check.truncated_probs(runner.backend, spec.vocab_size)
        at_start = len(kernels)

        on_attention, on_linears, with_gains = adapters
        for dummies in (
            [DummySeq(1, 8000, on_linears, _SAMPLED)] * 33,
            [DummySeq(4, 77, with_gains), DummySeq(1, 5, None, _SAMPLED)],
            [DummySeq(16, 0, on_attention)],
            [DummySeq(4000, 96, on_linears), *[DummySeq(1, 511, on_attention)] * 17],
        ):
            step(dummy_plan(dummies, pages, capacity.cache_groups))

        first_page = with_gains.pages[-1] + 1
        with dummy_adapters_loaded(runner, later_adapters(spec), first_page) as later:
            later[-1].num_draft_heads = 1
            dummies = [DummySeq(1, 9, adapter) for adapter in later]
            step(dummy_plan(dummies, pages, capacity.cache_groups))
            step(dummy_plan([DummySeq(600, 0, later[0])], pages, capacity.cache_groups))
    return {
        "kernels": [describe(*kernel) for kernel in kernels.values()],
        "compiled_later": len(kernels) - at_start,
    }


if __name__ == "__main__":
    print(json.dumps(compile_model(*sys.argv[1:]), default=str))
