"""What the checks at start-up share: a variant of a runner, a vote, and a failure's remedy."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from lora_kernels.interface import Backend
from lora_serve.errors import ConfigError, LoraServeError
from lora_serve.worker.graphs import GraphConfig
from lora_serve.worker.model_runner import ModelRunner
from lora_serve.worker.startup.memory import is_out_of_memory

logger = logging.getLogger(__name__)


def runner_like(
    runner: ModelRunner, graph_config: GraphConfig | None, backend: Backend | None = None
) -> ModelRunner:
    """Return a runner of the same model and pool, with other graphs or another backend."""
    backend = backend or runner.backend
    return ModelRunner(runner.model, backend, runner.lora_manager, runner.capacity, graph_config)


def on_any_worker(runner: ModelRunner, holds: bool) -> bool:
    """Tell whether something holds on any shard. Every shard must ask."""
    own = torch.tensor([int(holds)], device=runner.backend.device)
    return any(bool(flag) for flag in runner.model.tp_group.all_gather(own))


@contextmanager
def explaining(what: str, remedy: str) -> Iterator[None]:
    """End start-up with a remedy, since CUDA's errors persist and the other workers wait."""
    try:
        yield
    except Exception as error:
        if isinstance(error, LoraServeError) or is_out_of_memory(error):
            raise
        logger.exception(what)
        first_line = str(error).strip().partition("\n")[0]
        raise ConfigError(f"{what} ({type(error).__name__}: {first_line}). {remedy}") from error
