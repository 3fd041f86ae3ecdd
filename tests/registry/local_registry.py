"""The controller's registry, with its validator in the test's own process."""

from lora_serve.config import ServerConfig
from lora_serve.placement.table import TableLog
from lora_serve.registry.records import RegistryFile
from lora_serve.registry.registry import AdapterRegistry
from lora_serve.registry.sources.ingest import AdapterIngest
from lora_serve.registry.sources.validator import AdapterValidator
from lora_serve.registry.state import RegistryState


class LocalRegistry(AdapterRegistry):
    """A registry that has room for any pin. `log.table` is what the ingresses would see."""

    def __init__(self, config, file, contents, ingest):
        self.log = TableLog(epoch=1)
        self.file = file
        self.ingest = ingest
        state = RegistryState(file, contents)
        super().__init__(config, state, ingest, self.log.bind, pins_fit=lambda pins: True)

    @property
    def published(self):
        """Each listed name's active version."""
        return {name: binding.active for name, binding in self.log.table.names.items()}


async def start_registry(base, state_dir, run="first", app="app", **settings):
    """Start a registry as a controller does."""
    config = ServerConfig(model=base.source, **settings)
    validator = AdapterValidator(str(state_dir), base)
    file = RegistryFile(str(state_dir), base.spec, app)
    contents = await file.open(validator.fingerprint_base)
    registry = LocalRegistry(config, file, contents, AdapterIngest(str(state_dir), validator))
    await registry.start(run)
    return registry


async def rescan(registry, times=3):
    """Do what the controller does every few seconds."""
    for _ in range(times):
        await registry.follower.follow_folders()
        registry.trim_histories()
        await registry.state.save()
        await registry.ingest.collect(lambda: registry.digests)
