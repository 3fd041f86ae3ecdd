"""A shard with random weights at a real model's shapes, stepped as the engine would step it."""

import time
from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lora_serve.adapters.canonical import Adapter, Factors, Update
from lora_serve.checkpoint.families import FAMILIES
from lora_serve.checkpoint.spec import ModelSpec, Role, Site
from lora_serve.checkpoint.weights import Weights
from lora_serve.config import EngineConfig
from lora_serve.engine.capacity import blocks_for
from lora_serve.engine.plan import StepPlan
from lora_serve.engine.rehearsal import StandIn, rehearsal_plan
from lora_serve.engine.residency import Entry, Resident
from lora_serve.identity import AdapterInfo, Digest
from lora_serve.model.collective import Alone
from lora_serve.model.shard import Shard

LLAMA_3_8B = {
    "model_type": "llama",
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 8192,
    "hidden_act": "silu",
    "rms_norm_eps": 1e-5,
    "rope_parameters": {"rope_theta": 500000.0},
    "tie_word_embeddings": False,
    "dtype": "bfloat16",
}
_TOY = {"vocab_size": 32, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1}
_TOY |= {"num_attention_heads": 2, "num_key_value_heads": 1}
_RANK = 16


class Size(NamedTuple):
    config: dict[str, Any]
    batch: int
    context: int
    prompts_per_step: int
    decode_steps: int
    pairs: int
    pool_memory: str


FULL = Size(LLAMA_3_8B, 32, 512, prompts_per_step=8, decode_steps=40, pairs=5, pool_memory="6GiB")
SMOKE = Size(LLAMA_3_8B | _TOY, 2, 2, prompts_per_step=2, decode_steps=1, pairs=1, pool_memory="4MiB")


def spec_of(config: dict[str, Any]) -> ModelSpec:
    return FAMILIES[config["model_type"]](SimpleNamespace(**config), frozenset())


class RandomWeights:
    """`Weights` that are drawn on the device when asked for."""

    def __init__(self, spec: ModelSpec, device: torch.device) -> None:
        self.spec = spec
        self._device = device
        self._modules = {site: module for module in spec.modules.values() for site in module.sites}

    def weight(self, site: Site) -> Tensor:
        module, options = self._modules[site], {"device": self._device, "dtype": torch.bfloat16}
        if site.role.is_norm:
            return torch.ones(module.outputs, **options)
        shape = (module.inputs, module.outputs) if site.role.is_lookup else (module.outputs, module.inputs)
        return torch.empty(shape, **options).normal_(std=module.inputs**-0.5)

    def bias(self, site: Site) -> None:
        return None


class _RandomAdapters:
    def load(self, info: AdapterInfo, base: Weights) -> Adapter:
        """LoRA on all seven projections."""
        updates = {
            site: Update(
                Factors(torch.randn(_RANK, m.inputs), torch.randn(m.outputs, _RANK), 0.1 / m.inputs**0.5)
            )
            for m in base.spec.modules.values()
            for site in m.sites
            if site.layer is not None and not site.role.is_norm and site.role != Role.ROUTER
        }
        return Adapter(updates, base.spec.vocab_size)


class Model:
    """Rates are tokens per second over whole steps: upload, layers, head, sampler and the transfer back."""

    def __init__(self, device: torch.device, size: Size) -> None:
        spec, self._size = spec_of(size.config), size
        config = EngineConfig(
            model="random",
            kernel_backend="triton",
            max_model_len=size.context,
            max_num_seqs=size.batch,
            max_num_batched_tokens=size.prompts_per_step * size.context,
            pool_memory=size.pool_memory,
        )
        self._shard = Shard(config, partial(RandomWeights, spec, device), _RandomAdapters(), Alone(), device)
        self._shard.warm_up()
        self.has_graphs = self._shard.runner.graphs is not None

        # Each sequence gets a copy of its own, so the copies share their values but no memory.
        info, self._adapters = AdapterInfo(Digest("random"), 0, spec.vocab_size), []
        count = self._shard.read_adapter(info).pages
        for number in range(size.batch):
            first = size.batch * blocks_for(size.context) + number * count
            pages, entry = list(range(first, first + count)), Entry(first, generation=1)
            self._shard.copy_adapter(info, pages, entry)
            self._adapters.append(Resident(info, entry, pages))

    def prefill_rate(self, adapted: bool) -> float:
        size = self._size
        groups = [range(i, i + size.prompts_per_step) for i in range(0, size.batch, size.prompts_per_step)]
        return self._rate([self._plan(group, size.context, adapted) for group in groups])

    def decode_rate(self, adapted: bool) -> float:
        """Of the last position, over the KV that a prefill has left."""
        return self._rate([self._plan(range(self._size.batch), 1, adapted)] * self._size.decode_steps)

    def _plan(self, sequences: range, rows: int, adapted: bool) -> StepPlan:
        computed, blocks = self._size.context - rows, blocks_for(self._size.context)
        stand_ins = [StandIn(rows, computed, self._adapters[i] if adapted else None) for i in sequences]
        return rehearsal_plan(stand_ins, range(sequences.start * blocks, sequences.stop * blocks))

    def _rate(self, plans: list[StepPlan]) -> float:
        started = time.perf_counter()
        for plan in plans:
            if min(self._shard.step(plan).tokens) < 0:
                raise RuntimeError("a step gave logits that are not finite")
        return sum(len(plan.tokens) for plan in plans) / (time.perf_counter() - started)
