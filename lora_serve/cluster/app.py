"""Binds the three deployments into one application, with the resources that each asks for."""

import os
from typing import Any

import ray
from ray import serve
from ray.serve.config import RequestRouterConfig

from lora_serve.cluster.control.coordinator import DRAIN_SECONDS
from lora_serve.cluster.deployments.controller import Controller
from lora_serve.cluster.deployments.ingress import Ingress
from lora_serve.cluster.deployments.replica import Replica
from lora_serve.cluster.setup import Setup
from lora_serve.cluster.transport.request_router import TargetRouter

ACTOR_CPUS = 0.1
"""Only a token amount for Ray's scheduler: the workers divide a node's cores among themselves."""
HEALTH_CHECK_SECONDS = 5
"""Serve replaces an ingress or a replica that misses three checks in a row."""
CONTROLLER_HEALTH_CHECK_SECONDS = 15
"""Writing a large registry, or planning for a large cluster, holds the controller's GIL."""


def assemble(setup: Setup, num_start_attempts: int = 3) -> serve.Application:
    """Build the application. The classes' names are public: Serve configs refer to them."""
    config = setup.config
    common: dict[str, Any] = {
        "ray_actor_options": {"num_cpus": ACTOR_CPUS},
        # Serve holds up every request while one waits for a full replica, so we do the admitting.
        "max_ongoing_requests": 1_000_000,
        "max_constructor_retry_count": num_start_attempts,
        "health_check_period_s": 2,
        "graceful_shutdown_wait_loop_s": 0.2,
        "graceful_shutdown_timeout_s": DRAIN_SECONDS,
        "logging_config": {"enable_access_log": False},
    }
    # In a roll, these two start before their predecessors stop. A replica would need spare GPUs.
    surging: dict[str, Any] = common | {"max_surge_percent": 100}
    controller = serve.deployment(
        Controller, health_check_timeout_s=CONTROLLER_HEALTH_CHECK_SECONDS, **surging
    ).bind(setup)

    replica_bundle = {"CPU": ACTOR_CPUS}
    worker_bundle = {"CPU": ACTOR_CPUS}
    if uses_gpus(config.kernel_backend):
        worker_bundle["GPU"] = 1
    router = RequestRouterConfig(request_router_class=TargetRouter)  # type: ignore[arg-type]
    replicas = serve.deployment(
        Replica,
        num_replicas=config.replicas,
        placement_group_bundles=[replica_bundle] + [worker_bundle] * config.tensor_parallel_size,
        placement_group_strategy="STRICT_PACK",
        request_router_config=router,
        health_check_timeout_s=HEALTH_CHECK_SECONDS,
        **common,
    ).bind(setup, controller)

    return serve.deployment(
        serve.ingress()(Ingress), health_check_timeout_s=HEALTH_CHECK_SECONDS, **surging
    ).bind(setup, controller, replicas)


def uses_gpus(backend: str) -> bool:
    """Whether each worker asks Ray for a GPU.

    Naming triton asks for them even before an autoscaled cluster has any.
    """
    if backend == "cpu":
        return False
    if backend == "triton" and not os.environ.get("TRITON_INTERPRET"):
        return True
    return ray.is_initialized() and ray.cluster_resources().get("GPU", 0) > 0
