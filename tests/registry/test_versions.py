"""Histories and routes: what is kept, what is durable, and what is logged."""

import asyncio
import logging
import shutil

import pytest

from lora_serve.errors import ConfigError, ConflictError, UnavailableError, UnknownModelError
from lora_serve.registry.entry import Entry
from lora_serve.registry.sources import listing, validator
from lora_serve.registry.sources.quota import Allowance
from lora_serve.registry.sources.uploads import Uploads
from lora_serve.serving.service import FileChunk, WeightedModel
from lora_serve.serving.tenants.tenant import ADMIN, Tenant
from tests.asyncio_helpers import in_loop
from tests.registry.local_registry import rescan


@pytest.fixture
def root(sources, tmp_path):
    return shutil.copytree(sources[0], tmp_path / "adapters/folder").parent


@pytest.fixture
def start(start, root):
    return lambda run="first", **settings: start(run, adapter_dir=str(root), **settings)


async def chunks_of(folder):
    for path in [*folder.glob("adapter_*"), *folder.glob("generation_*")]:
        yield FileChunk(path.name, path.read_bytes())


async def push(registry, name, folder, activate=True):
    async with registry.ingest.uploads.receive("ingress", chunks_of(folder)) as upload:
        return (await registry.push(name, upload, activate=activate)).digest


async def route(registry, name, *models):
    await registry.route(name, [WeightedModel(model, 1.0) for model in models])


def history(registry, name):
    return [version.info.digest for version in registry.log.table.names[name].versions]


def stored(tmp_path):
    return {path.stem for path in tmp_path.glob("state/adapters/*.safetensors")}


@in_loop
async def test_the_newest_versions_stay_beside_the_active_and_the_routed(start, sources, tmp_path):
    registry = await start(keep_versions=1)
    first = await push(registry, "a", sources[0])
    await route(registry, "alias", f"a@{first}")
    second = await push(registry, "a", sources[1])
    third = await push(registry, "a", sources[2])
    await rescan(registry)
    assert history(registry, "a") == [third, second, first]

    registry = await start("second", keep_versions=0)
    assert history(registry, "a") == [third, first]
    await route(registry, "alias")
    assert history(registry, "a") == [third]
    await rescan(registry)
    assert stored(tmp_path) == {third}


@in_loop
async def test_a_name_that_was_changing_is_trimmed_later_and_no_other_is_looked_at(
    start, sources, monkeypatch
):
    registry = await start(keep_versions=0)
    first = await push(registry, "a", sources[0])
    await push(registry, "b", sources[0])
    for alias in ("alias", "other"):
        await route(registry, alias, f"a@{first}")
    second = await push(registry, "a", sources[1])
    await route(registry, "other")
    async with registry._bindings.lock("a"):
        await route(registry, "alias")
    assert history(registry, "a") == [second, first]

    looked_at = []
    trimmed = Entry.trimmed
    monkeypatch.setattr(
        Entry, "trimmed", lambda entry, *args: looked_at.append(entry.name) or trimmed(entry, *args)
    )
    await rescan(registry)
    assert (history(registry, "a"), looked_at) == ([second], ["a"])


@pytest.mark.parametrize("num_kept", [1, 2])
@in_loop
async def test_staging_keeps_the_rollbacks_version_and_the_staged_one(
    start, sources, root, num_kept
):
    registry = await start(keep_versions=num_kept)
    good, bad = [await push(registry, "a", source) for source in sources[:2]]
    for token_id in range(5, 8):
        (root / "folder/generation_config.json").write_text(f'{{"eos_token_id": {token_id}}}')
        staged = await push(registry, "a", root / "folder", activate=False)
        assert history(registry, "a") == [staged, bad, good]
    assert registry.log.table.names["a"].previous == f"a@{good}"


@pytest.mark.parametrize("activate", [False, True])
@in_loop
async def test_a_push_of_what_was_read_from_the_folder_counts_and_outlasts_it(
    start, sources, root, tmp_path, activate
):
    registry = await start()
    await registry.resolve("folder")
    digest = await push(registry, "folder", sources[0], activate)
    shutil.rmtree(root / "folder")
    await rescan(registry, times=4)
    assert history(registry, "folder") == [digest]
    allowance = Allowance.of(Tenant(ADMIN.name), "folder", registry.state.registry)
    assert (
        allowance.used_bytes == (tmp_path / f"state/adapters/{digest}.safetensors").stat().st_size
    )


@in_loop
async def test_a_version_that_returns_is_the_newest_and_is_listed_once(start, sources):
    registry = await start()
    first, second, _ = [await push(registry, "a", sources[i]) for i in (0, 1, 0)]
    await push(registry, "a", sources[1], activate=False)
    assert history(registry, "a") == [first, second]
    assert registry.log.table.names["a"].previous == f"a@{second}"


@in_loop
async def test_every_acknowledged_change_is_there_after_a_kill(start, sources, root):
    registry = await start()
    await push(registry, "a", sources[1])
    staged = await push(registry, "a", sources[2], activate=False)
    await route(registry, "a", "a", f"a@{staged}", "folder", registry._config.base_name)
    await push(registry, "only-staged", sources[0], activate=False)
    assert (await start("second")).log.table.names == registry.log.table.names


@in_loop
async def test_a_route_that_cannot_be_stored_changes_nothing(start, sources, monkeypatch):
    def full_disk(registry):
        raise UnavailableError("No space left on device")

    registry = await start()
    await push(registry, "a", sources[1])
    before = registry.log.table.names["a"]
    monkeypatch.setattr(registry.file, "write", full_disk)
    with pytest.raises(UnavailableError):
        await route(registry, "a", "folder")
    assert registry.log.table.names["a"] == before
    assert not registry.state.registry.routes


@pytest.mark.parametrize("num_ticks", [0, 1, 5])
@in_loop
async def test_of_a_route_and_an_unload_of_its_target_only_one_succeeds(start, sources, num_ticks):
    async def unload():
        await asyncio.sleep(num_ticks / 2000)
        await registry.unload("a")

    registry = await start()
    digest = await push(registry, "a", sources[1])
    outcomes = await asyncio.gather(
        unload(), route(registry, "alias", f"a@{digest}"), return_exceptions=True
    )
    (refusal,) = filter(None, outcomes)
    assert isinstance(refusal, ConflictError | UnknownModelError)
    assert ("a" in registry.published) == ("alias" in registry.published)


@in_loop
async def test_a_rollback_outlasts_changes_of_the_folder_but_not_of_a_flag(start, sources, root):
    registry = await start(lora_modules={"flag": str(root / "folder")})
    first = (await registry.resolve("folder")).info.digest
    for name in ("folder", "flag"):
        await route(registry, name, f"{name}@{first}")
    registry = await start("second", lora_modules={"flag": str(root / "folder")})
    assert registry.log.table.names["flag"].targets

    shutil.copytree(sources[1], root / "folder", dirs_exist_ok=True)
    await rescan(registry)
    registry = await start("third", lora_modules={"flag": str(root / "folder")})
    names = registry.log.table.names
    assert names["folder"].targets[0].version.digest == first != names["folder"].active.digest
    assert (names["flag"].targets, names["flag"].previous) == ((), f"flag@{first}")


@in_loop
async def test_a_pin_follows_its_names_route(start, sources):
    registry = await start()
    first, second = [await push(registry, "a", source) for source in sources[:2]]
    await registry.pin("a", True)
    assert [info.digest for info in registry.pins[0].served] == [second]
    await route(registry, "a", f"a@{first}")
    assert [info.digest for info in registry.pins[0].served] == [first]
    third = await push(registry, "a", sources[2])
    assert [info.digest for info in registry.pins[0].served] == [third]


@in_loop
async def test_staging_does_not_bring_back_an_unloaded_folder(start, sources):
    registry = await start()
    await registry.unload("folder")
    await push(registry, "folder", sources[1], activate=False)
    with pytest.raises(UnknownModelError, match="no active version"):
        await registry.resolve("folder")


@in_loop
async def test_a_route_to_a_version_that_was_edited_away_is_refused(start, sources, tmp_path):
    registry = await start()
    await route(registry, "a", "a@" + await push(registry, "a", sources[1], activate=False))
    registry.file.write(registry.state.registry.model_copy(update={"histories": {}}))
    with pytest.raises(ConfigError, match="the route 'a' names a version"):
        await start()


@in_loop
async def test_an_upload_that_loses_a_file_while_it_is_read_is_not_stored(
    start, sources, tmp_path, monkeypatch
):
    """Without its generation_config.json, it would be another adapter, and as valid."""
    folder = shutil.copytree(sources[1], tmp_path / "source")
    (folder / "generation_config.json").write_text('{"eos_token_id": 7}')
    add = validator.AdapterStore.add

    def add_after_a_loss(store, folder, *args):
        (folder / "generation_config.json").unlink()
        return add(store, folder, *args)

    monkeypatch.setattr(validator.AdapterStore, "add", add_after_a_loss)
    registry = await start()
    async with registry.ingest.uploads.receive("ingress", chunks_of(folder)) as upload:
        with pytest.raises(UnavailableError, match="removed before it was read"):
            await registry.push("a", upload, activate=True)
    assert stored(tmp_path) == set()


@pytest.mark.parametrize("state_dir", ["{}/state [1]", "memory://{}/state"])
@in_loop
async def test_only_a_dead_ingresss_uploads_are_swept(sources, tmp_path, state_dir):
    uploads = Uploads(state_dir.format(tmp_path))
    async with (
        uploads.receive("living", chunks_of(sources[0])) as kept,
        uploads.receive("dead", chunks_of(sources[0])) as abandoned,
    ):
        uploads.remove_abandoned(lambda: {"living"})
        with uploads.fetch(kept) as folder:
            kept.require_whole(folder)
        with pytest.raises(UnavailableError), uploads.fetch(abandoned):
            pass
    with pytest.raises(UnavailableError), uploads.fetch(kept):
        pass


@in_loop
async def test_garbage_is_collected_beside_an_addition_even_of_that_garbage(
    start, sources, tmp_path, monkeypatch
):
    registry = await start()
    digests = {
        await push(registry, name, source) for name, source in zip("ab", sources[:2], strict=True)
    }
    for name in "ab":
        await registry.unload(name)
    add_upload = validator.AdapterValidator.add_upload
    stored_meanwhile = []

    async def add_and_collect(*args):
        info = await add_upload(*args)
        if not stored_meanwhile:
            await rescan(registry)
            stored_meanwhile.append(stored(tmp_path))
        return info

    monkeypatch.setattr(validator.AdapterValidator, "add_upload", add_and_collect)
    again = await push(registry, "a", sources[0])
    assert stored_meanwhile == [set()]
    assert stored(tmp_path) == {again} < digests


@in_loop
async def test_a_scan_that_runs_out_of_time_lists_the_rest_and_goes_on(start, root, monkeypatch):
    for name in ("logs", "data", "notes"):
        (root / name).mkdir()
    monkeypatch.setattr(listing, "_SECONDS_PER_SCAN", 0)
    registry = await start()
    assert len(registry.published) >= 3
    await rescan(registry)
    assert registry.published.keys() == {"folder"}


@in_loop
async def test_each_change_has_one_line_with_its_name_and_digest(start, sources, root, caplog):
    caplog.set_level(logging.INFO, "lora_serve")
    registry = await start()
    first = (await registry.resolve("folder")).info.digest
    (root / "folder/adapter_config.json").write_text("{")
    await rescan(registry)
    shutil.copytree(sources[1], root / "folder", dirs_exist_ok=True)
    await rescan(registry)
    second = (await registry.load("a", "folder", replace=False, pinned=None)).digest
    await push(registry, "a", sources[0], activate=False)
    third = await push(registry, "a", sources[2])
    await route(registry, "a", f"a@{first[:12]}")
    await route(registry, "a")
    await registry.pin("a", True)
    await registry.pin("a", False)
    await registry.unload("a")
    shutil.rmtree(root / "folder")
    await rescan(registry)

    lines = [record for record in caplog.records if hasattr(record, "fields")]
    changes = [
        (line.fields["change"], line.fields["model"], line.fields["digest"]) for line in lines
    ]
    assert changes == [
        ("read", "folder", first),
        ("stale", "folder", first),
        ("changed", "folder", second),
        ("loaded", "a", second),
        ("staged", "a", first),
        ("pushed", "a", third),
        ("routed", "a", first),
        ("unrouted", "a", third),
        ("pinned", "a", third),
        ("unpinned", "a", third),
        ("unloaded", "a", third),
        ("removed", "folder", second),
    ]
    for line, (change, name, digest) in zip(lines, changes, strict=True):
        assert line.getMessage().startswith(f"adapter {name!r} {change} digest={digest}")
