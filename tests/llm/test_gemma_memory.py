"""At 8,000 tokens, Gemma 3 holds little more KV than its windows and full layers need."""

import json
import random

import pytest
import torch

from lora_serve.checkpoint.locate import read_spec
from lora_serve.model.build_context import Dtypes
from lora_serve.model.sharding import ShardMap
from lora_serve.worker.startup.memory import lay_out_pool
from tests.local import LocalLLM, greedy
from tests.simulation import Simulation
from tests.tiny import make_model

NUM_TOKENS = 8000
SHAPE = ("num_hidden_layers", "sliding_window", "num_key_value_heads", "head_dim")
PUBLISHED = {
    "270M": (18, 512, 1, 256),
    "1B": (26, 512, 1, 256),
    "4B": (34, 1024, 4, 256),
    "12B": (48, 1024, 8, 256),
    "27B": (62, 1024, 16, 128),
}


def needed_bytes(num_layers, window, num_kv_heads, head_dim, dtype):
    num_full_layers = num_layers // 6
    num_entries = num_full_layers * NUM_TOKENS + (num_layers - num_full_layers) * window
    return num_entries * 2 * num_kv_heads * head_dim * dtype.itemsize


@pytest.mark.parametrize(("dtype", "chunk_len"), [(torch.float32, 512), (torch.bfloat16, 4096)])
@pytest.mark.parametrize("size", PUBLISHED)
def test_the_published_shapes_after_the_prefill(tmp_path, size, dtype, chunk_len):
    """During a step, the sliding layers hold its chunk too."""
    config = dict(zip(SHAPE, PUBLISHED[size], strict=True))
    config |= {"model_type": "gemma3_text", "num_attention_heads": 16}
    (tmp_path / "config.json").write_text(json.dumps(config))
    shard = ShardMap(read_spec(tmp_path), tp_rank=0, tp_size=1)
    cache_spec, _ = lay_out_pool(shard, Dtypes(dtype, dtype, dtype))

    sim = Simulation(10_000, 8192, max_num_batched_tokens=chunk_len, groups=cache_spec.groups)
    seq = sim.scheduler.seqs[sim.submit([0] * NUM_TOKENS)]
    while seq.num_computed_tokens < NUM_TOKENS:
        (chunk,) = sim.scheduler.schedule()
        sim.scheduler.advance(*chunk)
    held_bytes = sim.core.allocator.num_held * cache_spec.page_bytes
    assert 1 <= held_bytes / needed_bytes(*PUBLISHED[size], dtype) <= 1.3


def test_a_tiny_model_at_every_step_of_its_prefill_too(tmp_path):
    shape = (6, 512, 1, 64)
    settings = dict(zip(SHAPE, shape, strict=True))
    settings |= {"sliding_window_pattern": 6, "num_attention_heads": 1}
    model = make_model(tmp_path, "gemma3_text", max_position_embeddings=8192, **settings)
    with LocalLLM(model) as llm:
        llm.generate([random.Random(0).choices(range(256), k=NUM_TOKENS)], greedy(2))
        capacity = llm.executor.shards[0].capacity
        plans = llm.executor.plans
    num_pages = max(len(set(plan.block_tables.tolist()) - {capacity.spare_page}) for plan in plans)
    assert 1 <= num_pages * capacity.page_bytes / needed_bytes(*shape, torch.float32) <= 1.3
