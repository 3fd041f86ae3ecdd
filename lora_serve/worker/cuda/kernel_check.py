"""Compares a GPU's kernels with plain PyTorch, on the model's own shapes."""

import logging

from lora_kernels.pool import Pool
from lora_serve.errors import ConfigError
from lora_serve.worker.cuda import dummy_adapters
from lora_serve.worker.cuda.check_plans import CheckPlans, kv_pages
from lora_serve.worker.cuda.checking import on_any_worker, runner_like
from lora_serve.worker.cuda.comparison import HAVE_SIMPLER_WAYS, ComparingBackend
from lora_serve.worker.graphs import GraphConfig
from lora_serve.worker.model_runner import ModelRunner

logger = logging.getLogger(__name__)

_HOPPER_REMEDY = "On an H100 or H200, try DISABLE_MMA_V3=1"
KERNEL_REMEDIES = f"{_HOPPER_REMEDY}; --kernel-backend portable serves without the kernels, slowly"


def check_kernels(runner: ModelRunner, plans: CheckPlans, graph_config: GraphConfig | None) -> None:
    """Compare the kernels with plain PyTorch. A wrong one gives way to a simpler, or raises."""
    differences = _find_differences(runner, plans, graph_config)
    if not on_any_worker(runner, bool(differences)):
        return
    suspects = [name for name in HAVE_SIMPLER_WAYS if on_any_worker(runner, name in differences)]
    remedies = [remedy for name in suspects if (remedy := runner.backend.simplify(name))]
    if remedies:
        first_finding = _describe(differences)
        differences = _find_differences(runner, plans, graph_config)
        if not on_any_worker(runner, bool(differences)):
            logger.warning(
                "Serving more slowly: %s. On this GPU, %s. %s.",
                "; ".join(remedies),
                first_finding,
                _HOPPER_REMEDY,
            )
            return
    raise ConfigError(
        f"the triton kernels disagree with plain PyTorch on this GPU: {_describe(differences)}. "
        f"{KERNEL_REMEDIES}"
    )


def _find_differences(
    runner: ModelRunner, plans: CheckPlans, graph_config: GraphConfig | None
) -> dict[str, str]:
    pool_layout = runner.lora_manager.pool.layout
    kv_pool = Pool(pool_layout, len(kv_pages(runner.capacity)), runner.backend.device)
    backend = ComparingBackend(runner.backend, kv_pool, dummy_adapters.MAX_RANK)
    comparing = runner_like(runner, graph_config, backend)
    for plan in filter(None, plans):
        comparing.step(plan)
    return backend.differences


def _describe(differences: dict[str, str]) -> str:
    return "; ".join(differences.values()) or "another shard found a difference"
