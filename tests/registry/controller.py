"""The controller's registry, without Ray."""

import asyncio
import functools

from lora_serve.config import ServerConfig
from lora_serve.registry.ingest import AdapterIngest
from lora_serve.registry.records import RegistryFile
from lora_serve.registry.registry import AdapterRegistry


async def start_names(base, state_dir, run="first", app="app", **settings):
    """`published` is what the ingresses would see."""
    published = {}

    def publish(bound, unbound):
        published.update(bound)
        for name in unbound:
            del published[name]

    config = ServerConfig(model=base.source, **settings)
    file = RegistryFile(str(state_dir), base, app)
    shelf = AdapterIngest(str(state_dir), base)
    names = AdapterRegistry(config, file, shelf, publish, lambda _: True)
    await names.start(run)
    names.published = published
    names.file = file
    names.shelf = shelf
    return names


async def rescan(names, times=3):
    """What the controller does every few seconds."""
    for _ in range(times):
        await names.follower.follow_folders()
        await names.state.save()
        await names.shelf.collect(lambda: names.digests)


def in_loop(test):
    """Run an async test to its end."""

    @functools.wraps(test)
    def run(*args, **kwargs):
        asyncio.run(test(*args, **kwargs))

    return run
