"""What `auto` and the unset options mean on each device."""

import logging
import os

import torch

from lora_kernels import load_backend
from lora_kernels.interface import Backend
from lora_serve.checkpoint.spec import ModelSpec
from lora_serve.config import EngineConfig
from lora_serve.engine.cache.spec import CacheSpec
from lora_serve.engine.capacity import Capacity
from lora_serve.errors import ConfigError
from lora_serve.model.build_context import Dtypes
from lora_serve.worker.cuda import driver

logger = logging.getLogger(__name__)

OVERLAP_VARIABLE = "LORA_SERVE_OVERLAP"
_CPU_BATCHED_TOKENS = 512
_GPU_BATCHED_TOKENS = 4096
_CPU_STEP_OVERHEAD = 4
_GPU_STEP_OVERHEAD = 128
"""An estimate, from a GPU's ratio of arithmetic to bandwidth. The CPU's figure is measured."""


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
            f"{problem}. Install a CUDA build of torch that the driver supports (CUDA 13 needs "
            "driver 580 or later), or serve on the CPU with --kernel-backend cpu"
        )
    logger.warning("Running on the CPU, since %s", problem)
    return cpu


def backend_name(config: EngineConfig, device: torch.device) -> str:
    if config.kernel_backend != "auto":
        return config.kernel_backend
    return "cpu" if device.type == "cpu" else "triton"


def choose_backend(
    config: EngineConfig, device: torch.device, activation_dtype: torch.dtype
) -> Backend:
    name = backend_name(config, device)
    try:
        return load_backend(name, device, activation_dtype)
    except (ImportError, RuntimeError) as error:
        raise ConfigError(f"kernel_backend {name} cannot run here: {error}") from error


def choose_dtypes(config: EngineConfig, spec: ModelSpec, device: torch.device) -> Dtypes:
    """Keep weights and adapters in the `--dtype`. A GPU computes in it too, a CPU in float32."""
    dtype = _storage_dtype(config, spec, device)
    activations = torch.float32 if device.type == "cpu" else dtype
    return Dtypes(weights=dtype, adapters=dtype, activations=activations)


def _storage_dtype(config: EngineConfig, spec: ModelSpec, device: torch.device) -> torch.dtype:
    if config.dtype != "auto":
        return getattr(torch, config.dtype)
    if spec.overflows_float16 and device.type != "cpu":
        return torch.bfloat16
    if spec.dtype in ("bfloat16", "float16"):
        return getattr(torch, spec.dtype)
    # float16 keeps more bits of a float32 weight. A GPU also computes in this type, and there
    # range matters more.
    return torch.float16 if device.type == "cpu" else torch.bfloat16


def capacity_of(
    config: EngineConfig,
    spec: ModelSpec,
    device: torch.device,
    cache_spec: CacheSpec,
    pool_bytes: int,
) -> Capacity:
    """Return the limits of a replica whose pool has `pool_bytes`."""
    default_batched_tokens = _CPU_BATCHED_TOKENS if device.type == "cpu" else _GPU_BATCHED_TOKENS
    max_num_batched_tokens = config.max_num_batched_tokens or default_batched_tokens
    return Capacity(
        num_pages=max(pool_bytes, 0) // cache_spec.page_bytes,
        page_bytes=cache_spec.page_bytes,
        max_model_len=config.context_length(spec),
        max_num_seqs=min(config.max_num_seqs, max_num_batched_tokens),
        max_num_batched_tokens=max_num_batched_tokens,
        max_loras=config.max_loras,
        cache_groups=cache_spec.groups,
        long_rope_len=spec.long_rope_len,
        max_in_flight=2 if _wants_overlap(device) else 1,
        step_overhead=_CPU_STEP_OVERHEAD if device.type == "cpu" else _GPU_STEP_OVERHEAD,
        speculative=config.speculative,
        processed_logprobs=config.logprobs_mode == "processed_logprobs",
    )


def _wants_overlap(device: torch.device) -> bool:
    """Overlap steps on a GPU. On the CPU the kernels want every core, the scheduler's too."""
    default = "0" if device.type == "cpu" else "1"
    value = os.environ.get(OVERLAP_VARIABLE) or default
    if value not in ("0", "1"):
        raise ConfigError(f"{OVERLAP_VARIABLE} must be 0 or 1, but it is {value!r}")
    return value == "1"
