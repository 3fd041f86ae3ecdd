"""Loads, flags and Hub names."""

import asyncio
import shutil
from contextlib import contextmanager

import pytest
import torch
from safetensors.torch import load_file, save_file

from lora_serve.adapters.storage.store import AdapterStore
from lora_serve.engine.capacity import PoolFormat
from lora_serve.errors import (
    AdapterError,
    ConfigError,
    RequestError,
    UnavailableError,
    UnknownModelError,
)
from lora_serve.model.sharding import ShardMap
from lora_serve.registry.sources import follower, ingest, validator
from lora_serve.registry.sources.ingest import PoolRoom
from tests.asyncio_helpers import in_loop
from tests.tiny import make_adapter


class Hub:
    """Stands in for the Hub. Every repository is at `commit`, which is an index of `sources`."""

    def __init__(self, sources):
        self.sources = sources
        self.commit = 0
        self.failure = None
        self.asked = []

    def hub_commit(self, source):
        self.asked.append(source)
        if self.failure:
            raise self.failure
        return str(self.commit)

    @contextmanager
    def fetch(self, source):
        yield self.sources[int(self.hub_commit(source))]


@pytest.fixture
def hub(sources, monkeypatch):
    hub = Hub(sources)
    monkeypatch.setattr(validator, "fetch", hub.fetch)
    monkeypatch.setattr(ingest, "hub_commit", hub.hub_commit)
    return hub


@in_loop
async def test_only_allowed_repositories_are_fetched(start, hub):
    registry = await start(allow_hub=["team/*", "solo/a"])
    allowed = {"team/a@v1", "team/a/checkpoint-1", "solo/a/checkpoint-1"}
    for name in allowed:
        await registry.resolve(name)
    for name in ("other/a", "other/a@team/x", "team/../other", "solo/b/a", "s3://team/a"):
        with pytest.raises(UnknownModelError):
            await registry.resolve(name)
    assert set(hub.asked) == allowed
    await registry.state.save()
    assert (await start("without the flag")).published == {}


@in_loop
async def test_a_repository_in_use_moves_to_its_latest_commit(start, hub):
    registry = await start(allow_hub=["team/*"])
    first = (await registry.resolve("team/a")).info
    hub.commit = 1
    await registry.follower.follow_hub(set())
    assert registry.published["team/a"] == first
    await registry.follower.follow_hub({first.digest})
    second = registry.published["team/a"]
    await registry.state.save()

    hub.commit = 2
    registry = await start("second", allow_hub=["team/*"])
    third = (await registry.resolve("team/a")).info
    assert len({first, second, third}) == 3


@in_loop
async def test_a_digest_is_a_hub_revision_only_if_the_history_lacks_it(start, hub):
    registry = await start(allow_hub=["team/*"])
    first = await registry.resolve("team/a")
    hub.commit = 1
    hub.asked.clear()
    assert await registry.resolve(f"team/a@{first.info.digest[:12]}") == first
    assert hub.asked == []
    revision = "team/a@" + "0" * 40
    assert (await registry.resolve(revision)).name == hub.asked[0] == revision


@in_loop
async def test_a_missing_repository_is_asked_for_once_in_a_while(start, hub, monkeypatch):
    registry = await start(allow_hub=["team/*"])
    hub.failure = AdapterError("the Hub lacks it")
    for _ in range(5):
        with pytest.raises(AdapterError, match="lacks it"):
            await registry.resolve("team/a")
    assert hub.asked == ["team/a"]

    monkeypatch.setattr(follower, "REFUSAL_SECONDS", 0)
    with pytest.raises(AdapterError):
        await registry.resolve("team/b")
    hub.failure = None
    assert (await registry.resolve("team/b")).name == "team/b"


@in_loop
async def test_stored_versions_are_served_while_the_hub_is_down(start, hub):
    settings = {"allow_hub": ["team/*"], "lora_modules": {"a": "team/a"}}
    registry = await start(**settings)
    before = [await registry.resolve(name) for name in ("a", "team/b")]
    await registry.state.save()

    hub.failure = UnavailableError("429 Too Many Requests")
    registry = await start("second", **settings)
    assert [await registry.resolve(name) for name in ("a", "team/b")] == before
    with pytest.raises(ConfigError, match="lora_modules: a: 429"):
        await start("third", lora_modules={"a": "team/another"})


@in_loop
async def test_a_load_outlasts_a_flag_until_the_flag_changes(start, sources):
    def flags(source):
        return {"lora_modules": {"a": str(source)}, "adapter_dir": str(sources[0].parent)}

    registry = await start(**flags(sources[0]))
    first = registry.published["a"]
    loaded = await registry.load("a", str(sources[1]), replace=True, pinned=None)
    assert (await start("second", **flags(sources[0]))).published["a"] == loaded != first
    assert (await start("third", **flags(sources[2]))).published["a"] not in (first, loaded)


@pytest.mark.parametrize("name", ["a\0", "a\x1b[2J", "a\r", "a\nb", "a\x7f", "a\x85"])
@in_loop
async def test_a_name_with_a_control_character_is_refused(start, sources, name):
    registry = await start(adapter_dir=str(sources[0].parent))
    with pytest.raises(RequestError, match="control character"):
        await registry.load(name, str(sources[0]), replace=False, pinned=None)
    assert await registry.load("Málaga\u00a0港\u200d", str(sources[0]), replace=False, pinned=None)


@in_loop
async def test_a_name_that_no_table_could_carry_is_refused(start, sources):
    registry = await start(adapter_dir=str(sources[0].parent))
    with pytest.raises(RequestError, match="not valid Unicode"):
        await registry.load("a\ud800", str(sources[0]), replace=False, pinned=None)


@in_loop
async def test_all_spellings_of_a_path_have_one_name(start, sources):
    registry = await start(adapter_dir=str(sources[0].parent))
    name = sources[0].name
    for spelling in (f"./{name}", f"././{name}", f"{name}/", str(sources[0])):
        assert (await registry.resolve(spelling)).name == name


@in_loop
async def test_changes_that_arrive_together_share_a_write(start, sources, monkeypatch):
    registry = await start(adapter_dir=str(sources[0].parent))
    for number in range(20):
        await registry.load(f"a{number}", str(sources[0]), replace=False, pinned=None)
    writes = []
    write = registry.file.write
    monkeypatch.setattr(registry.file, "write", lambda contents: writes.append(write(contents)))
    await asyncio.gather(*(registry.pin(f"a{number}", True) for number in range(20)))
    assert len(writes) == 2
    assert len((await start()).pinned) == 20


def room_of(base, pool_bytes, dtype="float32"):
    num_sites = len(ShardMap(base.spec, 0, 1).site_indices)
    return PoolRoom(1, PoolFormat(num_sites, 8192, dtype, "float32"), pool_bytes)


@in_loop
async def test_an_adapter_that_no_request_could_use_replaces_nothing(
    start, base, sources, tmp_path
):
    folder = tmp_path / "adapters"
    shutil.copytree(sources[0], folder / "a")
    make_adapter(folder / "huge", base.source, r=256)
    weights = shutil.copytree(sources[1], folder / "loud") / "adapter_model.safetensors"
    loud = {key: torch.full_like(value, 7e4) for key, value in load_file(weights).items()}
    save_file(loud, weights)
    registry = await start(adapter_dir=str(folder))
    registry.ingest.room = room_of(base, 2**18, "float16")

    working = (await registry.resolve("a")).info
    for path, reason in [("huge", "raise --pool-memory"), ("loud", "range of float16")]:
        with pytest.raises(AdapterError, match=reason):
            await registry.load("a", path, replace=True, pinned=None)
        with pytest.raises(AdapterError, match=reason):
            await registry.resolve(path)
    assert registry.published["a"] == working
    assert list(AdapterStore(str(tmp_path / "state/adapters")).digests()) == [working.digest]


@in_loop
async def test_a_flag_that_does_not_fit_is_refused_once_the_pool_is_known(start, base, sources):
    registry = await start(lora_modules={"a": str(sources[0])})
    registry.ingest.room = room_of(base, 2**15)
    with pytest.raises(ConfigError, match=r"lora_modules: a: .* raise --pool-memory"):
        await registry.flags.require_fit()


@in_loop
async def test_a_damaged_copy_is_repaired_only_from_a_source_that_still_holds_it(
    start, sources, tmp_path
):
    folder = shutil.copytree(sources[0], tmp_path / "adapters/source")
    registry = await start(adapter_dir=str(folder.parent))
    digest = (await registry.load("a", "source", replace=False, pinned=None)).digest
    copy = tmp_path / f"state/adapters/{digest}.safetensors"
    good = copy.read_bytes()

    copy.write_bytes(good[:-1])
    await registry.repair(digest)
    assert copy.read_bytes() == good

    copy.write_bytes(good[:-1])
    shutil.copytree(sources[1], folder, dirs_exist_ok=True)
    registry = await start(adapter_dir=str(folder.parent))
    await registry.repair(digest)
    assert copy.read_bytes() != good
    assert registry.published["a"].digest == digest
