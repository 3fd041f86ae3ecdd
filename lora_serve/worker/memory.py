"""Fitting the context to the pool, and saying what to change when memory runs out."""

import errno
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import torch

from lora_serve.config import EngineConfig
from lora_serve.engine.capacity import Capacity
from lora_serve.errors import ConfigError

logger = logging.getLogger(__name__)

MORE_SHARDS = "spread the model over more GPUs with --tensor-parallel-size"
SMALLER_STEPS = "lower --max-num-batched-tokens and --max-num-seqs"


def fit_context(capacity: Capacity, config: EngineConfig, *, fills_the_gpu: bool) -> Capacity:
    """Make sure that the longest sequence fits the pool.

    The model's own limit is lowered to what fits. A length that the user chose is refused instead.
    `fills_the_gpu` says that the pool has taken all the memory there is, so that a larger one is no remedy.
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
    """Only torch's GPU allocator has a type for it. CUDA, cuBLAS and the CPU allocator say it in words."""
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
