"""What trainers ask of a vLLM server beside tokens: its settings, and a pause around an update."""

from importlib.metadata import version
from typing import Any

from fastapi import Response

from lora_serve.adapters import limits
from lora_serve.api.context import Context
from lora_serve.api.http.responses import json_response
from lora_serve.api.http.routes import Routes
from lora_serve.errors import RequestError

_NO_LIMIT = 2**31 - 1
"""Trainers compare the limits with their needs, so each must be a number."""


def add_client_routes(routes: Routes, context: Context) -> None:
    own_version = version("lora-serve")

    @routes.get("/version")
    async def get_version() -> Response:
        """Give the version of lora-serve, and not that of any vLLM."""
        return json_response({"version": own_version})

    @routes.get("/server_info")
    async def server_info() -> Response:
        """Give the settings that trainers check, in the places where vLLM has them."""
        return json_response({"vllm_config": _vllm_config(context)})


def add_admin_routes(routes: Routes) -> None:
    @routes.post("/pause")
    async def pause(mode: str = "keep") -> Response:
        """Stop nobody. Running requests keep their version, so an update needs no pause."""
        if mode != "keep":
            raise RequestError(
                "mode must be keep, since others share this server. No request needs to end "
                "before an adapter is replaced: each finishes on the version that it began with",
                "mode",
            )
        return json_response({"status": "paused"})

    @routes.post("/resume")
    async def resume() -> Response:
        """Answer the call that follows /pause."""
        return json_response({"status": "resumed"})


def _vllm_config(context: Context) -> dict[str, Any]:
    config = context.config
    return {
        "model_config": {
            "served_model_name": config.base_name,
            "dtype": config.dtype if config.dtype == "auto" else f"torch.{config.dtype}",
            "max_model_len": context.service.limits.max_model_len,
            "logprobs_mode": config.logprobs_mode,
            "return_sampling_mask": False,
        },
        # `--max-loras` only makes adapters take turns in the pool. None is lost to it.
        "lora_config": {"max_lora_rank": limits.RANK, "max_loras": _NO_LIMIT},
        # To a trainer the replicas are one server, since a load reaches them all.
        "parallel_config": {
            "data_parallel_size": 1,
            "tensor_parallel_size": config.tensor_parallel_size,
        },
    }
