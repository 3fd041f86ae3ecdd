import os
import shutil

import fsspec
import pytest

from lora_serve.adapters import limits
from lora_serve.adapters.storage.fetch import confine, fetch, fingerprint, kind_of
from lora_serve.errors import AdapterError, ForbiddenError, UnavailableError
from tests.adapters.remotes import contents
from tests.adapters.zoo import CONFIG, DROP, WEIGHTS

CLUTTER = {
    "optimizer.pt": "x",
    "adapter_model.bin": "x",
    "merged.safetensors": "x",
    "train.py": "x",
}


@pytest.fixture
def tree(tmp_path, monkeypatch):
    for name in "adapters/team/pirate", "adapters-private/secret", "outside":
        (tmp_path / name).mkdir(parents=True)
    monkeypatch.chdir(tmp_path)
    return tmp_path


def test_kinds(tree):
    kinds = {
        "hub": ["org/name", "org/name-1.5@v2", "org/name@refs/pr/1", "team/pirate", "a/b/c/d-1@v2"],
        "url": ["s3://bucket/a", "https://example.com/a"],
        "folder": [
            "adapters/team",
            "./org/name",
            "/org/name",
            "name",
            "a/b/../c",
            "a/b/./c",
            "a/b//c",
            "adapters/team/missing",
            "../a",
            "~/a",
            "a/b@../c",
            "",
        ],
    }
    assert {
        kind: [path for path in paths if kind_of(path) == kind] for kind, paths in kinds.items()
    } == kinds
    assert kind_of("team/pirate", "adapters") == "folder"


def test_confine_finds_a_folder_however_it_is_written(tree):
    pirate = tree / "adapters/team/pirate"
    (tree / "adapters/alias").symlink_to(pirate)
    (tree / "mount").symlink_to(tree / "adapters")
    for path in "team/pirate", "adapters/team/pirate/", str(pirate), "alias", "team/../team/pirate":
        assert confine(path, "adapters") == confine(path, tree / "mount") == pirate


def test_confine_refuses_every_way_out(tree):
    (tree / "adapters/link").symlink_to(tree / "outside")
    (tree / "outside/notes").write_text("private")
    (tree / "adapters/team/pirate/chat_template.jinja").symlink_to(tree / "outside/notes")
    (tree / "outside/tool_use.jinja").write_text("private")
    (tree / "adapters/team/parrot").mkdir()
    (tree / "adapters/team/parrot/additional_chat_templates").symlink_to(tree / "outside")
    ways = (
        "../outside",
        "../adapters-private/secret",
        str(tree / "outside"),
        "link",
        "link/missing",
        "a\0b",
    )
    for path in *ways, "team/../../outside", str(tree / "missing"), "team/pirate", "team/parrot":
        with pytest.raises(ForbiddenError, match="outside --adapter-dir"):
            confine(path, "adapters")
    with pytest.raises(ForbiddenError, match="not set"):
        confine("adapters/team", None)


def test_a_folder_beside_the_adapter_dir_is_never_found(tree):
    with pytest.raises(AdapterError, match="not a folder"), fetch(confine("outside", "adapters")):
        pass


def test_the_fingerprint_follows_the_files_that_are_read(llama):
    folder = llama.edited()
    first = fingerprint(folder)
    (folder / "README.md").write_text("notes")
    assert hash(fingerprint(folder)) == hash(first)
    shutil.copy2(folder / WEIGHTS, folder / "same size and time")
    (folder / "same size and time").replace(folder / WEIGHTS)
    assert fingerprint(folder) != first
    assert not fingerprint(folder / "missing")


@pytest.mark.parametrize(
    "url", ["file:///etc", "http://127.0.0.1:1/a", "s3://a/b::file:///c", "s3://a/*"]
)
def test_other_urls_are_refused(url):
    with pytest.raises(AdapterError, match="s3:// or gs://"), fetch(url):
        pass


def upload(folder, url):
    for name, data in contents(folder).items():
        fsspec.filesystem("s3").pipe_file(f"{url}/{name}", data)


def test_s3_gives_only_the_files_that_are_read(llama, bucket):
    upload(llama.edited(files=CLUTTER), f"{bucket}/a")
    upload(llama.adapter("dora"), f"{bucket}/a/checkpoint-1")
    with fetch(f"{bucket}/a/") as folder:
        assert sorted(os.listdir(folder)) == [CONFIG, WEIGHTS]
        assert llama.add(folder) == llama.add(llama.adapter("plain"))
    assert not folder.exists()
    upload(llama.adapter("medusa_with_lora"), f"{bucket}/b")
    with fetch(f"{bucket}/b") as folder:
        assert llama.add(folder) == llama.add(llama.adapter("medusa_with_lora"))


def test_s3_refusals(llama, bucket, monkeypatch):
    upload(llama.adapter("plain"), f"{bucket}/a")
    monkeypatch.setattr(limits, "WEIGHT_BYTES", 1000)
    reasons = {
        "/a": "over the limit",
        "/b": "does not exist",
        "-missing/a": "does not exist",
        "": "no adapter",
    }
    for path, reason in reasons.items():
        with pytest.raises(AdapterError, match=reason), fetch(bucket + path):
            pass


def test_an_upload_during_a_fetch_is_not_mixed_in(llama, bucket, monkeypatch):
    import s3fs

    newer = llama.edited(llama.adapter("plain", 1), lora_alpha=9)
    upload(llama.adapter("plain"), bucket)
    pending, get_file = [newer], s3fs.S3FileSystem._get_file
    filesystem = fsspec.filesystem("s3", use_listings_cache=False)

    def overwrite_after(*arguments):
        fsspec.asyn.sync(filesystem.loop, get_file, filesystem, *arguments)
        if pending:
            upload(pending.pop(), bucket)

    monkeypatch.setattr(filesystem, "get_file", overwrite_after)
    with fetch(bucket) as folder:
        assert not pending
        assert llama.add(folder) == llama.add(newer)


def test_s3_gives_named_templates_and_names_unread_weights(llama, bucket):
    original = llama.edited(files={"additional_chat_templates/tool_use.jinja": "tools"})
    upload(original, f"{bucket}/a")
    with fetch(f"{bucket}/a") as folder:
        assert llama.add(folder) == llama.add(original) != llama.add(llama.adapter("plain"))
    upload(llama.edited(files={WEIGHTS: DROP, "lora.safetensors": "x"}), f"{bucket}/b")
    with pytest.raises(AdapterError, match=r"read from 'lora\.safetensors'"), fetch(f"{bucket}/b"):
        pass


def test_gcs_gives_only_the_files_that_are_read(llama, gcs):
    original = llama.edited(files=CLUTTER | {"additional_chat_templates/tool_use.jinja": "tools"})
    gcs.objects |= {f"team/a/{name}": data for name, data in contents(original).items()}
    with fetch("gs://adapters/team/a") as folder:
        assert sorted(contents(folder)) == [
            CONFIG,
            WEIGHTS,
            "additional_chat_templates/tool_use.jinja",
        ]
        assert llama.add(folder) == llama.add(original)


@pytest.mark.parametrize(
    ("status", "kind", "reason"),
    [
        (None, AdapterError, "does not exist"),
        (401, AdapterError, "denied"),
        (403, AdapterError, "denied"),
        (429, UnavailableError, "429"),
        (503, UnavailableError, "503"),
    ],
)
def test_gcs_failures(gcs, status, kind, reason):
    gcs.status = status
    with pytest.raises(kind, match=reason), fetch("gs://adapters/team/a"):
        pass
