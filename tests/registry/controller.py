"""The controller's registry, without Ray."""

import asyncio
import functools

from lora_serve.config import ServerConfig
from lora_serve.registry.ingest import AdapterIngest
from lora_serve.registry.records import RegistryFile
from lora_serve.registry.registry import AdapterRegistry
from lora_serve.registry.state import RegistryState
from lora_serve.registry.validator import AdapterValidator


async def start_names(base, state_dir, run="first", app="app", **settings):
    """Start a registry with a validator in this process. `published` is what ingresses see."""
    published = {}

    def publish(bound, unbound):
        published.update(bound)
        for name in unbound:
            del published[name]

    config = ServerConfig(model=base.source, **settings)
    validator = AdapterValidator(str(state_dir), base)
    file = RegistryFile(str(state_dir), base.spec, app)
    state = RegistryState(file, await file.open(validator.fingerprint_base))
    ingest = AdapterIngest(str(state_dir), validator)
    names = AdapterRegistry(config, state, ingest, publish, lambda _: True)
    await names.start(run)
    names.published = published
    names.file = file
    names.ingest = ingest
    return names


async def rescan(names, times=3):
    """What the controller does every few seconds."""
    for _ in range(times):
        await names.follower.follow_folders()
        await names.state.save()
        await names.ingest.collect(lambda: names.digests)


def in_loop(test):
    """Run an async test to its end."""

    @functools.wraps(test)
    def run(*args, **kwargs):
        asyncio.run(test(*args, **kwargs))

    return run
