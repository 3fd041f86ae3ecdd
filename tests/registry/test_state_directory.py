"""What a state directory knows of its base model and of its owner."""

import json
import shutil
import threading
from contextlib import contextmanager

import pytest
from safetensors.torch import load_file, save_file

from lora_serve.checkpoint import fingerprint
from lora_serve.checkpoint.locate import ModelLocation
from lora_serve.errors import ConfigError, UnavailableError
from lora_serve.registry import ownership
from tests.asyncio_helpers import in_loop
from tests.classifiers import make_classifier
from tests.tiny import make_model, reference_model


@pytest.fixture(autouse=True)
def short_lease(monkeypatch):
    monkeypatch.setattr(ownership, "LEASE_SECONDS", 0.3)


@pytest.fixture
def start(start, sources):
    return lambda *args, **settings: start(*args, adapter_dir=str(sources[0].parent), **settings)


async def load(registry, name, source):
    return await registry.load(name, str(source), replace=False, pinned=None)


def files_of(folder):
    """Read every file but the heartbeat and its temporary file."""
    paths = (
        path for path in folder.rglob("*") if not path.name.endswith(("heartbeat", ".partial"))
    )
    return {path: path.read_bytes() for path in paths if path.is_file()}


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def change_one_weight(folder):
    tensors = load_file(folder / "model.safetensors")
    tensors["lm_head.weight"][200, 7] += 0.5
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


OTHER_MODELS = {
    "other weights": lambda folder: make_model(folder, seed=1),
    "with other weights": change_one_weight,
    "another tokenizer": lambda folder: edit_json(
        folder / "tokenizer.json", normalizer={"type": "NFC"}
    ),
    "chat template": lambda folder: (folder / "chat_template.jinja").write_text("{{ messages }}"),
}


@pytest.mark.parametrize("reason", OTHER_MODELS)
@in_loop
async def test_another_model_of_the_same_shape_is_refused(start, base, sources, tmp_path, reason):
    folder = shutil.copytree(base.source, tmp_path / "model")
    owner = await start(base=ModelLocation.find(str(folder)))
    await load(owner, "a", sources[0])
    before = files_of(tmp_path / "state")
    OTHER_MODELS[reason](folder)
    with pytest.raises(ConfigError, match=f"belongs to another model.*{reason}"):
        await start("second", base=ModelLocation.find(str(folder)))
    assert files_of(tmp_path / "state") == before


@in_loop
async def test_end_tokens_may_be_added_but_not_taken_away(start, base, tmp_path):
    await start()
    folder = shutil.copytree(base.source, tmp_path / "model")
    edit_json(folder / "generation_config.json", eos_token_id=[257, 3])
    await start("second", base=ModelLocation.find(str(folder)))
    with pytest.raises(ConfigError, match="other end tokens"):
        await start("third")


@in_loop
async def test_the_same_model_saved_another_way_is_accepted(start, base, sources, tmp_path):
    info = await load(await start(), "a", sources[0])
    folder = shutil.copytree(base.source, tmp_path / "model")
    (folder / "model.safetensors").unlink()
    reference_model(base.source).save_pretrained(folder, max_shard_size="50KB")
    edit_json(folder / "tokenizer.json")
    edit_json(folder / "config.json", max_position_embeddings=99)
    assert (await start("second", base=ModelLocation.find(str(folder)))).published["a"] == info


@in_loop
async def test_untouched_weights_are_hashed_once(start, monkeypatch):
    await start()
    monkeypatch.delattr(fingerprint, "_hash_weights")
    assert (await start("second")).file.ownership.epoch == 2


@contextmanager
def beating(registry):
    stopped = threading.Event()

    def beat():
        while not stopped.wait(0.02):
            registry.file.ownership.renew()

    thread = threading.Thread(target=beat)
    thread.start()
    try:
        yield
    finally:
        stopped.set()
        thread.join()


@in_loop
async def test_a_second_server_is_refused_and_disturbs_nothing(
    start, sources, tmp_path, monkeypatch
):
    monkeypatch.setattr(ownership, "LEASE_SECONDS", 10)
    first = await start()
    await load(first, "a", sources[0])
    before = files_of(tmp_path / "state")
    with (
        beating(first),
        pytest.raises(ConfigError, match=r"in use by another server \(process \d+ on "),
    ):
        await start("second", app="another")
    assert files_of(tmp_path / "state") == before
    assert await load(first, "b", sources[1])


@pytest.mark.parametrize("ending", ["killed", "stopped"])
@in_loop
async def test_a_server_that_has_gone_locks_nobody_out(start, sources, monkeypatch, ending):
    first = await start()
    info = await load(first, "a", sources[0])
    if ending == "stopped":
        first.file.ownership.release()
        monkeypatch.delattr(ownership.time, "sleep")
    assert (await start("second", app="another")).published["a"] == info


@in_loop
async def test_a_replaced_controller_can_change_nothing_and_sees_its_successor_go(start, sources):
    old = await start()
    new = await start()
    with pytest.raises(UnavailableError, match="newer controller"):
        await load(old, "a", sources[0])
    assert "a" not in old.published
    new.file.ownership.release()
    assert old.file.ownership.is_abandoned()
    assert not new.file.ownership.is_abandoned()


@in_loop
async def test_a_change_acknowledged_just_before_a_takeover_is_kept(start, sources, monkeypatch):
    old = await start()
    await load(old, "a", sources[0])
    contents = old.state.registry
    claim = ownership.Ownership.claim

    def claim_after_one_more_load(self):
        old.file.write(contents.model_copy(update={"records": {"late": contents.records["a"]}}))
        claim(self)

    monkeypatch.setattr(ownership.Ownership, "claim", claim_after_one_more_load)
    assert "late" in (await start()).published


@in_loop
async def test_an_unmounted_state_directory_refuses_changes_until_it_is_back(
    start, sources, tmp_path
):
    registry = await start()
    away = (tmp_path / "state").rename(tmp_path / "away")
    with pytest.raises(UnavailableError, match=r"owner\.json is missing"):
        await load(registry, "a", sources[0])
    assert not registry.file.ownership.is_abandoned()

    # Nor can a controller that started on the empty mount point overwrite what comes back.
    misled = await start()
    shutil.rmtree(tmp_path / "state")
    away.rename(tmp_path / "state")
    with pytest.raises(UnavailableError):
        await load(misled, "b", sources[1])
    assert await load(registry, "a", sources[0])


@pytest.mark.parametrize(
    ("file", "damage", "reason"),
    [
        ("registry.json", lambda text: text.replace('"format":2', '"format":3'), "has format 3"),
        ("registry.json", lambda text: text[:50], r"registry\.json is damaged"),
        (
            "registry.json",
            lambda text: text.replace(":259", ":258"),
            r"registry\.json is damaged.*checksum",
        ),
        ("registry.json", lambda text: '{"format": 1, "model": "x"}', "another model"),
        ("epoch", lambda text: "\0\0", "state/epoch is damaged"),
    ],
)
@in_loop
async def test_a_damaged_file_is_named_and_left_alone(
    start, sources, tmp_path, file, damage, reason
):
    await load(await start(), "a", sources[0])
    path = tmp_path / "state" / file
    path.write_text(damage(path.read_text()))
    before = files_of(tmp_path / "state")
    with pytest.raises(ConfigError, match=reason):
        await start()
    assert files_of(tmp_path / "state") == before


@in_loop
async def test_a_lost_registry_is_written_again_and_never_taken_for_an_empty_one(
    start, sources, tmp_path
):
    registry = await start()
    info = await load(registry, "a", sources[0])
    (tmp_path / "state/registry.json").unlink()
    with pytest.raises(ConfigError, match="is missing, but there are stored adapters"):
        await start()
    await registry.state.repair()
    assert (await start()).published["a"] == info


@in_loop
async def test_labels_and_the_training_base_outlive_a_restart(start, base, sources):
    config = {"id2label": {0: "safe", 1: "unsafe"}}
    folder = make_classifier(sources[0].parent / "guard", base.source, 2, config=config)
    edit_json(folder / "adapter_config.json", base_model_name_or_path="org/tiny-bnb-4bit")
    await load(await start(), "a", folder)
    info = (await (await start("second")).resolve("a")).info
    assert (info.classifier.labels, info.trained_on) == (("safe", "unsafe"), "nf4")
