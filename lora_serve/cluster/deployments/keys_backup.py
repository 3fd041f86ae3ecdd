"""Keeps the last good keys file in the controller, for ingresses that start while it is broken."""

import asyncio
import logging

from lora_serve.cluster.background import in_background, repeat
from lora_serve.cluster.transport.controller_client import ControllerClient
from lora_serve.config import ServerConfig
from lora_serve.errors import ConfigError
from lora_serve.serving.tenants.directory import TenantDirectory

logger = logging.getLogger(__name__)

BACKUP_SECONDS = 1.0


async def open_tenants(config: ServerConfig, controller: ControllerClient) -> TenantDirectory:
    """Read the keys file, or if it is broken the controller's copy, and keep that copy fresh."""
    try:
        tenants = await asyncio.to_thread(TenantDirectory, config)
    except ConfigError as error:
        content = await controller.call("last_good_keys")
        if content is None:
            logger.error("this ingress cannot start: %s", error)  # Serve would retry in silence.
            raise
        tenants = await asyncio.to_thread(TenantDirectory, config, content)

    last_sent: tuple[int, bytes] | None = None

    async def back_up_keys() -> None:
        nonlocal last_sent
        epoch = controller.table.version.epoch  # A new controller has no copy.
        content = tenants.last_good_content
        if last_sent != (epoch, content):
            await controller.call("keep_good_keys", content)
            last_sent = epoch, content

    in_background(repeat(back_up_keys, BACKUP_SECONDS))
    return tenants
