"""The three deployments, and the resources that each asks for."""

import os
from typing import Any

import ray
from ray import serve
from ray.serve.config import RequestRouterConfig

from lora_serve.cluster.deployments.controller import DRAIN_SECONDS, Controller
from lora_serve.cluster.deployments.ingress import Ingress
from lora_serve.cluster.deployments.replica import Replica
from lora_serve.cluster.setup import Setup
from lora_serve.cluster.transport.request_router import TargetRouter

ACTOR_CPUS = 0.1
"""Only a token for Ray's scheduler: shards divide a node's cores among themselves."""
HEALTH_CHECK_SECONDS = 5
"""Serve replaces an ingress or a replica that misses three checks in a row."""
CONTROLLER_HEALTH_CHECK_SECONDS = 15
"""Validating a large adapter can hold the controller's interpreter for seconds at a time."""


def assemble(setup: Setup, num_start_attempts: int = 3) -> serve.Application:
    config = setup.config
    shared: dict[str, Any] = {
        "ray_actor_options": {"num_cpus": ACTOR_CPUS},
        # Serve holds up every request while one waits for a full replica, so the engine does the admitting.
        "max_ongoing_requests": 1_000_000,
        "max_constructor_retry_count": num_start_attempts,
        "health_check_period_s": 2,
        "graceful_shutdown_wait_loop_s": 0.2,
        "graceful_shutdown_timeout_s": DRAIN_SECONDS,
        "logging_config": {"enable_access_log": False},
    }
    shard = {"CPU": ACTOR_CPUS} | ({"GPU": 1} if uses_gpus(config.kernel_backend) else {})
    controller = serve.deployment(
        Controller, health_check_timeout_s=CONTROLLER_HEALTH_CHECK_SECONDS, **shared
    ).bind(setup)
    shared["health_check_timeout_s"] = HEALTH_CHECK_SECONDS
    replicas = serve.deployment(
        Replica,
        num_replicas=config.replicas,
        placement_group_bundles=[{"CPU": ACTOR_CPUS}, *[shard] * config.tensor_parallel_size],
        placement_group_strategy="STRICT_PACK",
        request_router_config=RequestRouterConfig(request_router_class=TargetRouter),  # type: ignore[arg-type]
        **shared,
    ).bind(setup, controller)
    return serve.deployment(serve.ingress()(Ingress), **shared).bind(setup, controller, replicas)


def uses_gpus(backend: str) -> bool:
    """Naming triton asks for GPUs even before an autoscaled cluster has any."""
    has_gpus = ray.is_initialized() and ray.cluster_resources().get("GPU", 0) > 0
    return (backend == "triton" and not os.environ.get("TRITON_INTERPRET")) or (
        backend != "cpu" and has_gpus
    )
