"""What `auto` and the unset options mean on each device."""

import logging
import os

import torch

from lora_kernels import load_backend
from lora_kernels.interface import Backend
from lora_kernels.pool import PoolLayout
from lora_serve.checkpoint.spec import ModelSpec
from lora_serve.config import EngineConfig
from lora_serve.engine.cache.spec import num_blocks_for
from lora_serve.engine.capacity import ADAPTER_SHARE, Capacity
from lora_serve.errors import ConfigError
from lora_serve.worker.cuda import driver

logger = logging.getLogger(__name__)

_CPU_POOL_BYTES = 2 * 2**30


def choose_device(config: EngineConfig, reserved_gpu: int | None = None) -> torch.device:
    """Pick the GPU if there is one, and refuse to fall back to the CPU by accident.

    `reserved_gpu` is the index of the GPU that a cluster holds for this shard.
    """
    backend = config.kernel_backend
    cpu = torch.device("cpu")
    if backend == "cpu":
        return cpu
    try:
        return driver.open_device(reserved_gpu)
    except RuntimeError as error:
        reason = str(error).partition("\n")[0]

    gpu = driver.find_gpu()
    is_reserved = reserved_gpu is not None
    is_interpreted = backend == "triton" and os.environ.get("TRITON_INTERPRET")
    if is_interpreted or not (gpu or is_reserved):
        return cpu

    found = f"{gpu.name}, driver {gpu.driver_version}" if gpu else "no NVIDIA driver answers"
    build = f"built for CUDA {torch.version.cuda}" if torch.version.cuda else "built for the CPU"
    problem = f"torch {torch.__version__}, {build}, cannot use the GPU ({found}): {reason}"
    # Installing torch's CPU build is a choice of the CPU. A CUDA build beside a real GPU is not.
    meant_the_gpu = (
        backend == "triton" or (gpu and torch.version.cuda) or (is_reserved and backend == "auto")
    )
    if meant_the_gpu:
        raise ConfigError(
            f"{problem}. Install a CUDA build of torch that the driver supports (CUDA 13 needs driver 580 or "
            "later), or serve on the CPU with --kernel-backend cpu"
        )
    logger.warning("Running on the CPU, since %s", problem)
    return cpu


def backend_name(config: EngineConfig, device: torch.device) -> str:
    if config.kernel_backend != "auto":
        return config.kernel_backend
    return "cpu" if device.type == "cpu" else "triton"


def choose_dtype(config: EngineConfig, spec: ModelSpec, device: torch.device) -> torch.dtype:
    """Pick the dtype in which dense weights and adapters are kept."""
    if config.dtype != "auto":
        return getattr(torch, config.dtype)
    if spec.dtype in ("bfloat16", "float16"):
        return getattr(torch, spec.dtype)
    # float16 keeps more bits of a float32 weight. A GPU also computes in this type, and there
    # range matters more.
    return torch.float16 if device.type == "cpu" else torch.bfloat16


def choose_backend(config: EngineConfig, spec: ModelSpec, device: torch.device) -> Backend:
    name = backend_name(config, device)
    try:
        return load_backend(name, device, choose_dtype(config, spec, device))
    except (ImportError, RuntimeError) as error:
        raise ConfigError(f"kernel_backend {name} cannot run here: {error}") from error


def default_cpu_pool_bytes(layout: PoolLayout, max_model_len: int) -> int:
    """2 GiB, or what the longest sequence needs, up to half of the machine's memory."""
    needed = (
        num_blocks_for(max_model_len) * ADAPTER_SHARE // (ADAPTER_SHARE - 1) + 1
    ) * layout.page_bytes
    return min(
        max(_CPU_POOL_BYTES, needed), os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") // 2
    )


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
        pages,
        layout.page_bytes,
        config.context_length(spec),
        sequences,
        step_tokens,
        config.max_loras,
    )
