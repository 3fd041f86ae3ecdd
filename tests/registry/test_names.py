"""The controller's rules for names, without Ray."""

import asyncio
import json
import shutil
from contextlib import contextmanager

import pytest

from lora_serve.checkpoint.locate import BaseModel
from lora_serve.config import ServerConfig
from lora_serve.errors import ConfigError, UnavailableError, UnknownModelError
from lora_serve.registry import shelf
from lora_serve.registry.names import Names
from lora_serve.registry.records import RegistryFile
from tests.tiny import make_adapter, make_model


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return BaseModel.find(str(make_model(tmp_path_factory.mktemp("model"))))


@pytest.fixture(scope="module")
def sources(base, tmp_path_factory):
    return [make_adapter(tmp_path_factory.mktemp("source"), base.source, seed) for seed in range(3)]


@pytest.fixture
def start(base, tmp_path):
    """Starts a controller's registry on one state directory. `published` is what its ingresses would see."""

    async def start(run="first", **settings):
        def publish(bound, unbound):
            published.update(bound)
            for name in unbound:
                published.pop(name)

        config, state, published = ServerConfig(model=base.source, **settings), str(tmp_path / "state"), {}
        names = Names(
            config, RegistryFile(state, base.spec), shelf.Shelf(state, base), publish, lambda _: True
        )
        await names.start(run)
        names.published = published
        return names

    return start


def test_only_allowed_repositories_are_fetched(start, sources, monkeypatch):
    fetched = []

    @contextmanager
    def fetch(source):
        fetched.append(source)
        yield sources[0]

    monkeypatch.setattr(shelf, "fetch", fetch)

    async def scenario():
        names = await start(allow_hub=["team/*"])
        assert await names.resolve("team/a@v1") == await names.resolve("team/a@v1")
        for name in ("other/a", "other/a@team/x", "team/../other", "team/a/b", "s3://team/a"):
            with pytest.raises(UnknownModelError):
                await names.resolve(name)
        await names.save()
        assert "team/a@v1" not in (await start("without the flag")).published

    asyncio.run(scenario())
    assert fetched == ["team/a@v1"]


def test_a_load_outlasts_a_flag_until_the_flag_changes(start, sources):
    def flags(source):
        return {"lora_modules": {"a": str(source)}, "adapter_dir": str(sources[0].parent)}

    async def scenario():
        names = await start(**flags(sources[0]))
        first = names.published["a"]
        loaded = await names.load("a", str(sources[1]), replace=True, pinned=None)
        assert (await start("second", **flags(sources[0]))).published["a"] == loaded != first
        assert (await start("third", **flags(sources[2]))).published["a"] not in (first, loaded)

    asyncio.run(scenario())


def test_a_replaced_controller_can_change_nothing(start, sources):
    async def scenario():
        old = await start(adapter_dir=str(sources[0].parent))
        await start()
        with pytest.raises(UnavailableError, match="newer controller"):
            await old.load("a", str(sources[0]), replace=False, pinned=None)
        assert "a" not in old.published

    asyncio.run(scenario())


def test_a_folder_that_changed_while_the_server_was_down_is_read_again(start, sources, tmp_path):
    folder = shutil.copytree(sources[0], tmp_path / "adapters" / "a")

    async def resolve(run):
        names = await start(run, adapter_dir=str(folder.parent))
        info = await names.resolve("a")
        await names.save()
        return info

    before = asyncio.run(resolve("first"))
    shutil.copytree(sources[1], folder, dirs_exist_ok=True)
    assert asyncio.run(resolve("second")) != before


def test_a_registry_in_format_1_opens_whole(start, base, tmp_path):
    info = {"digest": "0" * 64, "parameters": 5, "vocab_size": base.spec.vocab_size, "end_tokens": [7]}
    spec = base.spec
    registry = {
        "format": 1,
        "model": f"llama: {spec.layers} layers of {spec.hidden_size}, {spec.vocab_size} tokens",
        "run": "earlier",
        "flags": {},
        "records": {"a": {"info": info, "source": "s3://b/a", "origin": "loaded", "pinned": True}},
        "tombstones": ["buried"],
    }
    for folder in ("state", "adapters/buried"):
        (tmp_path / folder).mkdir(parents=True)
    (tmp_path / "state/registry.json").write_text(json.dumps(registry))
    names = asyncio.run(start(adapter_dir=str(tmp_path / "adapters")))
    assert names.published == names.pinned
    assert (names.pinned["a"].digest, names.pinned["a"].end_tokens) == ("0" * 64, (7,))


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ('{"format": 2}', "has format 2"),
        ('{"form', "damaged"),
        ('{"format": 1, "model": "x"}', "another model"),
    ],
)
def test_a_registry_that_cannot_be_read_is_refused_and_left_alone(start, tmp_path, text, reason):
    (tmp_path / "state").mkdir()
    (file := tmp_path / "state/registry.json").write_text(text)
    with pytest.raises(ConfigError, match=reason):
        asyncio.run(start())
    assert file.read_text() == text
