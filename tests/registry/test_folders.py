"""Names that follow the folders under --adapter-dir."""

import os
import shutil
import sys
from contextlib import contextmanager

import pytest

from lora_serve.errors import AdapterError, UnavailableError, UnknownModelError
from lora_serve.registry.sources import validator
from tests.asyncio_helpers import in_loop
from tests.registry.local_registry import rescan


@pytest.fixture
def root(sources, tmp_path):
    for name, source in zip(["a", "b", "run/checkpoint-1"], sources, strict=True):
        shutil.copytree(source, tmp_path / "adapters" / name)
    return tmp_path / "adapters"


@pytest.fixture
def start(start, root):
    return lambda run="first": start(run, adapter_dir=str(root))


def overwrite(folder, source):
    shutil.copytree(source, folder, dirs_exist_ok=True, copy_function=shutil.copy)


@in_loop
async def test_a_folder_that_changed_while_the_server_was_down_is_read_again(start, root, sources):
    registry = await start()
    before = await registry.resolve("a")
    await rescan(registry)
    overwrite(root / "a", sources[1])
    registry = await start("second")
    assert registry.published["a"] is None
    assert (await registry.resolve("a")).info == (await registry.resolve("b")).info != before.info


@pytest.mark.parametrize("pinned", [False, True])
@in_loop
async def test_the_last_good_version_outlasts_a_restart(start, root, sources, tmp_path, pinned):
    registry = await start()
    await registry.pin("a", pinned)
    good = await registry.resolve("a")
    os.truncate(root / "a/adapter_model.safetensors", 1000)
    await rescan(registry)
    assert await registry.resolve("a") == good

    for run in ("second", "third"):
        registry = await start(run)
        await rescan(registry)
    assert await registry.resolve("a") == good
    assert (tmp_path / f"state/adapters/{good.info.digest}.safetensors").exists()
    overwrite(root / "a", sources[1])
    await rescan(registry)
    assert registry.published["a"] == (await registry.resolve("b")).info


@in_loop
async def test_a_change_that_could_not_be_stored_is_read_again(start, root, sources, monkeypatch):
    def full_disk(source):
        raise UnavailableError("No space left on device")

    registry = await start()
    before = (await registry.resolve("a")).info
    overwrite(root / "a", sources[1])
    with monkeypatch.context() as outage:
        outage.setattr(validator, "fetch", full_disk)
        await rescan(registry)
        assert registry.published["a"] == before
    await rescan(registry)
    assert registry.published["a"] != before


@in_loop
async def test_a_broken_folder_is_not_read_again_for_every_request(
    start, root, sources, monkeypatch
):
    reads = []
    fetch = validator.fetch
    monkeypatch.setattr(validator, "fetch", lambda source: reads.append(source) or fetch(source))
    os.truncate(root / "a/adapter_model.safetensors", 1000)
    registry = await start()
    for _ in range(5):
        with pytest.raises(AdapterError, match="cut short"):
            await registry.resolve("a")
    assert len(reads) == 1
    overwrite(root / "a", sources[0])
    assert await registry.resolve("a")


@in_loop
async def test_a_folder_that_could_not_be_read_is_tried_again_at_once(start, monkeypatch):
    def failing_disk(source):
        raise AdapterError("cannot read it") from OSError("Input/output error")

    registry = await start()
    with monkeypatch.context() as outage:
        outage.setattr(validator, "fetch", failing_disk)
        with pytest.raises(AdapterError, match="cannot read it"):
            await registry.resolve("a")
    assert await registry.resolve("a")


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such a name")
@in_loop
async def test_a_link_gives_no_name_that_a_table_could_not_carry(start, root):
    target = (root / "a").rename(root / os.fsdecode(b"\xff"))
    (root / "link").symlink_to(target)
    registry = await start()
    with pytest.raises(UnknownModelError):
        await registry.resolve("./link")
    assert registry.published.keys() == {"b", "link", "run/checkpoint-1"}


@contextmanager
def unmounted(root):
    away = root.rename(root.with_name("away"))
    root.mkdir()
    yield
    root.rmdir()
    away.rename(root)


@contextmanager
def emptied(root):
    away = root.with_name("away")
    away.mkdir()
    for folder in list(root.iterdir()):
        folder.rename(away / folder.name)
    yield
    for folder in list(away.iterdir()):
        folder.rename(root / folder.name)


@contextmanager
def vanished(root):
    away = root.rename(root.with_name("away"))
    yield
    away.rename(root)


@pytest.mark.parametrize(
    ("outage", "restart"),
    [(unmounted, False), (unmounted, True), (emptied, False), (vanished, False)],
)
@in_loop
async def test_a_storage_outage_undoes_nothing(start, root, outage, restart):
    registry = await start()
    await registry.unload("a")
    for name in ("b", "run/checkpoint-1"):
        await registry.pin(name, True)
    pinned = registry.pinned

    with outage(root):
        if restart:
            registry = await start("second")
        await rescan(registry)
        assert ("b" in registry.published) == (outage is not emptied and not restart)
    await rescan(registry)
    for survivor in (registry, await start("third")):
        assert survivor.pinned == pinned
        assert survivor.published == pinned
        with pytest.raises(UnknownModelError):
            await survivor.resolve("a")


@pytest.mark.parametrize(
    ("name", "outage", "inner"),
    [("run/checkpoint-1", unmounted, "run"), ("link", vanished, "b")],
    ids=["a mount within", "the target of a link"],
)
@in_loop
async def test_an_outage_below_the_root_undoes_nothing(start, root, name, outage, inner):
    (root / "link").symlink_to("b")
    registry = await start()
    await registry.pin(name, True)
    with outage(root / inner):
        await rescan(registry)
        assert name not in registry.published
    assert (await registry.resolve(name)).info == registry.pinned[name]


@in_loop
async def test_an_unload_during_an_outage_holds_after_it(start, root):
    registry = await start()
    await registry.resolve("a")
    with unmounted(root):
        await rescan(registry)
        for name in "ab":
            await registry.unload(name)
    await rescan(registry)
    assert registry.published.keys() == {"run/checkpoint-1"}


@in_loop
async def test_a_removed_folder_takes_its_pin_its_unload_and_its_copy_along(
    start, root, sources, tmp_path
):
    registry = await start()
    await registry.unload("a")
    await registry.pin("b", True)
    for name in "ab":
        shutil.rmtree(root / name)
    await rescan(registry, 1)
    assert registry.published.keys() == {"run/checkpoint-1"}
    await rescan(registry)
    assert os.listdir(tmp_path / "state/adapters") == ["store.json"]
    for name in "ab":
        shutil.copytree(sources[0], root / name)
        await registry.resolve(name)
    assert not registry.pinned


@in_loop
async def test_removing_the_only_folder_is_no_outage(start, root, sources):
    for name in ("b", "run"):
        shutil.rmtree(root / name)
    registry = await start()
    await registry.unload("a")
    shutil.rmtree(root / "a")
    await rescan(registry)
    shutil.copytree(sources[0], root / "a")
    assert await registry.resolve("a")


@in_loop
async def test_a_folder_loaded_under_its_own_name_is_followed_and_outlived(
    start, root, sources, caplog
):
    registry = await start()
    first = (await registry.resolve("a")).info
    other = await registry.load("a", "b", replace=True, pinned=None)
    assert "does not follow the folder" in caplog.text
    assert await registry.load("a", "a", replace=True, pinned=None) == first

    overwrite(root / "a", sources[1])
    await rescan(registry)
    assert registry.published["a"] == other
    overwrite(root / "a", sources[0])
    registry = await start("second")
    assert (await registry.resolve("a")).info == first

    # Trainers delete a checkpoint once it is loaded.
    shutil.rmtree(root / "a")
    await rescan(registry)
    assert (await start("third")).published["a"] == first
