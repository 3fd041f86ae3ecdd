import pytest

from lora_serve.checkpoint.locate import ModelLocation
from tests.registry.local_registry import start_registry
from tests.tiny import make_adapter, make_model


@pytest.fixture(scope="session")
def base(tmp_path_factory):
    return ModelLocation.find(str(make_model(tmp_path_factory.mktemp("model"))))


@pytest.fixture(scope="session")
def sources(base, tmp_path_factory):
    return [make_adapter(tmp_path_factory.mktemp("source"), base.source, seed) for seed in range(3)]


@pytest.fixture
def start(base, tmp_path):
    """A function that starts a controller's registry, each time on the same state directory."""

    async def start(run="first", base=base, **settings):
        return await start_registry(base, tmp_path / "state", run, **settings)

    return start
