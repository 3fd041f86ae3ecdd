"""Lays out and sizes the pool, and says what to change when memory runs out."""

import errno
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import torch

from lora_kernels import pool
from lora_kernels.metadata import state_cell_bytes
from lora_kernels.pool import PoolLayout, ceil_div
from lora_serve.checkpoint.layer_spec import AttentionSpec, DeltaNetSpec
from lora_serve.config import EngineConfig
from lora_serve.engine.cache.spec import (
    BLOCK_SIZE,
    CacheSpec,
    LayerCache,
    LayerState,
    lay_out_cache,
)
from lora_serve.engine.capacity import ADAPTER_SHARE, Capacity
from lora_serve.errors import ConfigError
from lora_serve.model.build_context import Dtypes
from lora_serve.model.sharding import ShardMap

assert BLOCK_SIZE == pool.BLOCK_SIZE, "the engine imports no kernels, so each has the number"

logger = logging.getLogger(__name__)

MORE_SHARDS = "spread the model over more GPUs with --tensor-parallel-size"
SMALLER_STEPS = "lower --max-num-batched-tokens and --max-num-seqs"
_MIN_CPU_POOL_BYTES = 2 * 2**30


def lay_out_pool(shard: ShardMap, dtypes: Dtypes) -> tuple[CacheSpec, PoolLayout]:
    """Choose the page size, and return how the layers' caches and adapters lie in such pages."""
    mixers = [layer.mixer for layer in shard.spec.layers]
    owners = [_cache_owner(mixer, layer) for layer, mixer in enumerate(mixers)]
    distinct_owners = sorted(set(owners))
    caches = [_cache_of(mixers[layer], shard.tp_size, dtypes) for layer in distinct_owners]

    smallest = PoolLayout.smallest(len(shard.site_indices), dtypes.adapters, dtypes.activations)
    cache_spec = lay_out_cache(caches, smallest.page_bytes, page_alignment=smallest.tile_bytes)
    places = tuple(cache_spec.places[distinct_owners.index(owner)] for owner in owners)
    return cache_spec._replace(places=places), replace(smallest, page_bytes=cache_spec.page_bytes)


def _cache_owner(mixer: AttentionSpec | DeltaNetSpec, layer: int) -> int:
    """Return the layer that writes the cache which this one reads."""
    if isinstance(mixer, AttentionSpec) and mixer.kv_source_layer is not None:
        return mixer.kv_source_layer
    return layer


def _cache_of(
    mixer: AttentionSpec | DeltaNetSpec, tp_size: int, dtypes: Dtypes
) -> LayerCache | LayerState:
    """Size a layer's cache for as many heads as any shard has, so that all agree on the pages."""
    num_kv_heads = ceil_div(mixer.num_kv_heads, tp_size)
    if isinstance(mixer, DeltaNetSpec):
        num_heads = num_kv_heads * mixer.num_heads // mixer.num_kv_heads
        cell_bytes = state_cell_bytes(mixer.key_dim, mixer.value_dim, mixer.conv_width)
        return LayerState(num_heads, cell_bytes)
    num_elements = 2 * num_kv_heads * BLOCK_SIZE * mixer.head_dim
    return LayerCache(num_elements * dtypes.activations.itemsize, mixer.window)


def default_cpu_pool_bytes(capacity: Capacity) -> int:
    """Return 2 GiB, or what the longest sequence needs, up to half of the machine's memory."""
    num_kv_pages = capacity.num_pages_for(capacity.max_model_len)
    num_pages = num_kv_pages * ADAPTER_SHARE // (ADAPTER_SHARE - 1) + 1
    machine_bytes = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return min(max(_MIN_CPU_POOL_BYTES, num_pages * capacity.page_bytes), machine_bytes // 2)


def trial_pool_bytes(cache_spec: CacheSpec) -> int:
    """Return enough for a warm-up's few sequences and dummy adapters."""
    num_pages = sum(
        (8 if group.is_state else 64) * group.pages_per_block for group in cache_spec.groups
    )
    return num_pages * cache_spec.page_bytes + 2**27


def fit_context(capacity: Capacity, config: EngineConfig, *, fills_the_gpu: bool) -> Capacity:
    """Make sure that the longest sequence fits the pool.

    The model's own limit is lowered to what fits. A length that the user chose is refused instead.
    `fills_the_gpu` says that the pool has all the memory there is, so a larger one is no remedy.
    """
    longest = capacity.max_kv_tokens
    if capacity.max_model_len <= longest:
        return capacity

    more_room = f"{SMALLER_STEPS}, or {MORE_SHARDS}," if fills_the_gpu else "raise --pool-memory"
    if not longest:
        raise ConfigError(f"there is no memory for KV; {more_room} to make room")

    mebibytes = capacity.num_pages * capacity.page_bytes / 2**20
    holds = (
        f"the pool of {mebibytes:.1f} MiB holds {longest} tokens of KV beside the adapter budget"
    )
    if config.max_model_len:
        raise ConfigError(
            f"max_model_len is {config.max_model_len}, but {holds}; "
            f"{more_room} or lower --max-model-len to {longest}"
        )
    logger.warning(
        "max_model_len is lowered from the model's %d to %d, since %s; %s for a longer context",
        capacity.max_model_len,
        longest,
        holds,
        more_room,
    )
    return replace(capacity, max_model_len=longest)


def is_out_of_memory(error: BaseException) -> bool:
    """Recognise a lack of memory. CUDA, cuBLAS and torch's CPU allocator only say it in words."""
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return True
    if isinstance(error, OSError):
        return error.errno == errno.ENOMEM
    phrases = ("out of memory", "CUBLAS_STATUS_ALLOC_FAILED", "can't allocate memory")
    return isinstance(error, RuntimeError) and any(phrase in str(error) for phrase in phrases)


@contextmanager
def explaining_out_of_memory(what: str, remedy: str) -> Iterator[None]:
    """Turn a lack of memory into a `ConfigError`. torch's own advice is about its allocator."""
    try:
        yield
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        raise ConfigError(f"there is not enough memory for {what}; {remedy}") from error
