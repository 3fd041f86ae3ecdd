"""Names that follow the folders under --adapter-dir."""

import os
import shutil
import sys
from contextlib import contextmanager

import pytest

from lora_serve.errors import AdapterError, UnavailableError, UnknownModelError
from lora_serve.registry import validator
from tests.registry.controller import in_loop, rescan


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
    names = await start()
    before = await names.resolve("a")
    await rescan(names)
    overwrite(root / "a", sources[1])
    names = await start("second")
    assert names.published["a"] is None
    assert (await names.resolve("a")).info == (await names.resolve("b")).info != before.info


@pytest.mark.parametrize("pinned", [False, True])
@in_loop
async def test_the_last_good_version_outlasts_a_restart(start, root, sources, tmp_path, pinned):
    names = await start()
    await names.pin("a", pinned)
    good = await names.resolve("a")
    os.truncate(root / "a/adapter_model.safetensors", 1000)
    await rescan(names)
    assert await names.resolve("a") == good

    for run in ("second", "third"):
        names = await start(run)
        await rescan(names)
    assert await names.resolve("a") == good
    assert (tmp_path / f"state/adapters/{good.info.digest}.safetensors").exists()
    overwrite(root / "a", sources[1])
    await rescan(names)
    assert names.published["a"] == (await names.resolve("b")).info


@in_loop
async def test_a_change_that_could_not_be_stored_is_read_again(start, root, sources, monkeypatch):
    def full_disk(source):
        raise UnavailableError("No space left on device")

    names = await start()
    before = (await names.resolve("a")).info
    overwrite(root / "a", sources[1])
    with monkeypatch.context() as outage:
        outage.setattr(validator, "fetch", full_disk)
        await rescan(names)
        assert names.published["a"] == before
    await rescan(names)
    assert names.published["a"] != before


@in_loop
async def test_a_broken_folder_is_not_read_again_for_every_request(
    start, root, sources, monkeypatch
):
    reads = []
    fetch = validator.fetch
    monkeypatch.setattr(validator, "fetch", lambda source: reads.append(source) or fetch(source))
    os.truncate(root / "a/adapter_model.safetensors", 1000)
    names = await start()
    for _ in range(5):
        with pytest.raises(AdapterError, match="cut short"):
            await names.resolve("a")
    assert len(reads) == 1
    overwrite(root / "a", sources[0])
    assert await names.resolve("a")


@in_loop
async def test_a_folder_that_could_not_be_read_is_tried_again_at_once(start, monkeypatch):
    def failing_disk(source):
        raise AdapterError("cannot read it") from OSError("Input/output error")

    names = await start()
    with monkeypatch.context() as outage:
        outage.setattr(validator, "fetch", failing_disk)
        with pytest.raises(AdapterError, match="cannot read it"):
            await names.resolve("a")
    assert await names.resolve("a")


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such a name")
@in_loop
async def test_a_link_gives_no_name_that_a_table_could_not_carry(start, root):
    (root / "link").symlink_to((root / "a").rename(root / os.fsdecode(b"\xff")))
    names = await start()
    with pytest.raises(UnknownModelError):
        await names.resolve("./link")
    assert names.published.keys() == {"b", "link", "run"}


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
    names = await start()
    await names.unload("a")
    for name in ("b", "run/checkpoint-1"):
        await names.pin(name, True)
    pinned = names.pinned

    with outage(root):
        names = await start("second") if restart else names
        await rescan(names)
        assert ("b" in names.published) == (outage is not emptied and not restart)
    await rescan(names)
    for names in (names, await start("third")):  # noqa: B020
        assert names.pinned == pinned and names.published == pinned | {"run": None}
        with pytest.raises(UnknownModelError):
            await names.resolve("a")


@pytest.mark.parametrize("inner", ["run", "b"], ids=["a mount within", "the target of a link"])
@in_loop
async def test_an_outage_below_the_root_undoes_nothing(start, root, inner):
    (root / "link").symlink_to("b")
    name, outage = ("run/checkpoint-1", unmounted) if inner == "run" else ("link", vanished)
    names = await start()
    await names.pin(name, True)
    with outage(root / inner):
        await rescan(names)
        assert name not in names.published
    assert (await names.resolve(name)).info == names.pinned[name]


@in_loop
async def test_an_unload_during_an_outage_holds_after_it(start, root):
    names = await start()
    await names.resolve("a")
    with unmounted(root):
        await rescan(names)
        for name in "ab":
            await names.unload(name)
    await rescan(names)
    assert names.published.keys() == {"run"}


@in_loop
async def test_a_removed_folder_takes_its_pin_its_unload_and_its_copy_along(
    start, root, sources, tmp_path
):
    names = await start()
    await names.unload("a")
    await names.pin("b", True)
    for name in "ab":
        shutil.rmtree(root / name)
    await rescan(names, 1)
    assert names.published.keys() == {"run"}
    await rescan(names)
    assert os.listdir(tmp_path / "state/adapters") == ["store.json"]
    for name in "ab":
        shutil.copytree(sources[0], root / name)
        await names.resolve(name)
    assert not names.pinned


@in_loop
async def test_removing_the_only_folder_is_no_outage(start, root, sources):
    for name in ("b", "run"):
        shutil.rmtree(root / name)
    names = await start()
    await names.unload("a")
    shutil.rmtree(root / "a")
    await rescan(names)
    shutil.copytree(sources[0], root / "a")
    assert await names.resolve("a")


@in_loop
async def test_a_folder_loaded_under_its_own_name_is_followed_and_outlived(
    start, root, sources, caplog
):
    names = await start()
    first = (await names.resolve("a")).info
    other = await names.load("a", "b", replace=True, pinned=None)
    assert "does not follow the folder" in caplog.text
    assert await names.load("a", "a", replace=True, pinned=None) == first

    overwrite(root / "a", sources[1])
    await rescan(names)
    assert names.published["a"] == other
    overwrite(root / "a", sources[0])
    names = await start("second")
    assert (await names.resolve("a")).info == first

    # Trainers delete a checkpoint once it is loaded.
    shutil.rmtree(root / "a")
    await rescan(names)
    assert (await start("third")).published["a"] == first
