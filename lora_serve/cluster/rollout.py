"""Refuses a new Serve config, or a new replica, that cannot work beside the running application.

A config is checked while Serve builds the application. If that raises, Serve stops nothing, whereas
a controller that fails in its constructor may already have displaced its predecessor.
"""

import asyncio
import logging
import os
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from ray import serve

from lora_serve.adapters.names import require_loadable
from lora_serve.checkpoint.fingerprint import Fingerprint
from lora_serve.cluster import ray_compat
from lora_serve.cluster.background import start_event_loop
from lora_serve.cluster.outages import OUTAGE_SECONDS, wait_out_outage
from lora_serve.cluster.setup import Setup
from lora_serve.cluster.transport.peer import PeerLostError
from lora_serve.cluster.transport.ray_peers import DeploymentPeer
from lora_serve.config import ServerConfig
from lora_serve.errors import ConfigError, LoraServeError, UnavailableError
from lora_serve.identity import AdapterName
from lora_serve.registry.sources.flags import flag_error
from lora_serve.registry.sources.folders import AdapterFolders

logger = logging.getLogger(__name__)

PREDECESSOR_SECONDS = 30
"""A controller that is silent for this long does not hold up the config that may mend it."""


class RunningApp(NamedTuple):
    """What a controller says of its application."""

    setup: Setup
    base: Fingerprint
    has_replicas: bool


def prepare_setup(args: dict[str, Any]) -> Setup:
    """Make the setup for a Serve config's `args`, which may replace a running application's."""
    work = wait_out_outage(partial(_prepare_setup, args), OUTAGE_SECONDS)
    preparing = asyncio.run_coroutine_threadsafe(work, start_event_loop())
    try:
        return preparing.result()
    finally:
        preparing.cancel()  # Serve interrupts a build when the next config arrives.


async def prepare_takeover(new: Setup, running: RunningApp) -> Setup:
    """Return the setup that follows `running`, if old and new actors can work side by side."""
    old = running.setup
    new = _carry_over(old, new)
    if running.has_replicas:
        _require_same_model_and_state(old, new)
    if new.state_dir == old.state_dir:
        base = await asyncio.to_thread(new.fingerprint_base, running.base)
        if difference := base.difference_from(running.base):
            raise _refusal(f"{old.state_dir} belongs to a model with {difference}")
    AdapterFolders(new.config.adapter_dir)  # refuses one that is no folder
    if new.config.lora_modules:
        await _try_flags(old, new)
    return new


def require_same_weights(setup: Setup, running: RunningApp) -> None:
    """Refuse a replica that has loaded other weights than its peers, whose streams it could get.

    A commit names its weights, but a folder may have been overwritten, or differ between nodes.
    """
    if (setup.model_id, setup.state_dir) != (running.setup.model_id, running.setup.state_dir):
        raise UnavailableError("the controller of this config has not taken over yet")
    if setup.base.commit is not None:
        return
    if setup.fingerprint_base(running.base).weights != running.base.weights:
        raise ConfigError(
            f"{setup.base.source} on this node has other weights than the application began with; "
            "put them back, or deploy it again with another state_dir"
        )


async def _prepare_setup(args: dict[str, Any]) -> Setup:
    setup = await asyncio.to_thread(Setup.of, ServerConfig.parse(args))
    running = await _find_running_app(args)
    return await prepare_takeover(setup, running) if running else setup


async def _find_running_app(args: dict[str, Any]) -> RunningApp | None:
    """Ask the controller of the application that Serve is building again, if it has one."""
    app = await asyncio.to_thread(ray_compat.app_being_built, args)
    if app is None or not ray_compat.list_living_replicas("Controller", app):
        return None
    controller = DeploymentPeer(serve.get_deployment_handle("Controller", app))
    try:
        return await asyncio.wait_for(controller.call("describe"), PREDECESSOR_SECONDS)
    except (PeerLostError, TimeoutError):
        logger.warning("the running controller did not answer, so the new config is not compared")
        return None


def _carry_over(old: Setup, new: Setup) -> Setup:
    """Keep what an unchanged setting has meant so far: a branch's commit, a temporary folder."""
    if new.config.model == old.config.model and new.base.commit and old.base.commit:
        new = replace(new, base=old.base)
    if new.is_state_temporary and old.is_state_temporary and new.base == old.base:
        os.rmdir(new.state_dir)
        new = replace(new, state_dir=old.state_dir)
    return new


def _require_same_model_and_state(old: Setup, new: Setup) -> None:
    if new.model_id != old.model_id:
        raise _refusal(f"this application serves {old.model_id}, and cannot roll to {new.model_id}")
    if new.base.spec != old.base.spec:
        raise _refusal(f"the config of {new.base.source} has changed since its replicas read it")
    if new.state_dir != old.state_dir:
        raise _refusal(
            f"this application keeps its state in {old.state_dir}, "
            f"and cannot roll to {new.state_dir}"
        )


async def _try_flags(old: Setup, new: Setup) -> None:
    """Read the adapters of `lora_modules`. The controller does so only once it has taken over."""
    from lora_serve.registry.sources.validator import AdapterValidator  # imports torch

    config = new.config
    validator = AdapterValidator(new.state_dir, new.base, config.ignore_adapter_settings)
    for name, path in config.lora_modules.items():
        try:
            require_loadable(AdapterName(name), config.base_name)
            await validator.add(path, room=None)
        except LoraServeError as error:
            is_stored = old.config.lora_modules.get(name) == path
            if not (is_stored and isinstance(error, UnavailableError)):
                raise flag_error(name, error) from None


def _refusal(reason: str) -> ConfigError:
    return ConfigError(
        f"{reason}. Nothing was stopped: put the config back, or delete the application and "
        "deploy it again, or deploy a second one with its own state_dir"
    )
