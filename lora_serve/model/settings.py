"""What `auto` and the unset options mean on each device."""

import os

import torch

from lora_kernels import load_backend
from lora_kernels.interface import Backend
from lora_kernels.pool import PoolLayout
from lora_serve.checkpoint.spec import ModelSpec
from lora_serve.config import EngineConfig
from lora_serve.engine.capacity import ADAPTER_SHARE, Capacity, blocks_for
from lora_serve.errors import ConfigError

_CPU_POOL_BYTES = 2 * 2**30


def choose_device(config: EngineConfig) -> torch.device:
    if config.kernel_backend != "cpu" and torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu")


def backend_name(config: EngineConfig, device: torch.device) -> str:
    if config.kernel_backend != "auto":
        return config.kernel_backend
    return "cpu" if device.type == "cpu" else "triton"


def choose_backend(config: EngineConfig, spec: ModelSpec, device: torch.device) -> Backend:
    on_cpu = device.type == "cpu"
    dtype: str = config.dtype
    if dtype == "auto":
        # float16 keeps more bits of a float32 weight. A GPU computes in it too, and there range matters more.
        dtype = spec.dtype if spec.dtype in ("bfloat16", "float16") else "float16" if on_cpu else "bfloat16"
    name = backend_name(config, device)
    try:
        return load_backend(name, device, getattr(torch, dtype))
    except (ImportError, RuntimeError) as error:
        raise ConfigError(f"kernel_backend {name} cannot run here: {error}") from error


def default_cpu_pool_bytes(layout: PoolLayout, max_model_len: int) -> int:
    """2 GiB, or what the longest sequence needs, up to half of the machine's memory."""
    needed = (blocks_for(max_model_len) * ADAPTER_SHARE // (ADAPTER_SHARE - 1) + 1) * layout.page_bytes
    return min(max(_CPU_POOL_BYTES, needed), os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") // 2)


def trial_pool_bytes(layout: PoolLayout) -> int:
    """Enough for a warm-up's few sequences and stand-in adapters."""
    return 64 * layout.page_bytes + 2**27


def host_cache_bytes(device: torch.device) -> int:
    return 2**28 if device.type == "cpu" else 2**32


def capacity_of(
    config: EngineConfig, spec: ModelSpec, device: torch.device, layout: PoolLayout, pages: int
) -> Capacity:
    step_tokens = config.max_num_batched_tokens or (512 if device.type == "cpu" else 4096)
    sequences = min(config.max_num_seqs, step_tokens)
    return Capacity(
        pages, layout.page_bytes, config.context_length(spec), sequences, step_tokens, config.max_loras
    )


def require_room_for_longest(capacity: Capacity) -> None:
    if (room := capacity.pages - capacity.adapter_budget) < (needed := blocks_for(capacity.max_model_len)):
        mebibytes = capacity.page_bytes / 2**20
        raise ConfigError(
            f"a sequence of {capacity.max_model_len} tokens needs {needed * mebibytes:.1f} MiB of KV, but "
            f"the pool has {room * mebibytes:.1f} MiB beside the adapter budget; "
            "raise --pool-memory or lower --max-model-len"
        )
