import hashlib
import json
import os
import re
import shutil
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import fsspec
import pytest

from lora_serve.adapters import limits
from lora_serve.adapters.sources import confine, fetch, fingerprint, kind_of
from lora_serve.errors import AdapterError, ForbiddenError
from tests.adapters.zoo import CONFIG, WEIGHTS

CLUTTER = {"optimizer.pt": "x", "adapter_model.bin": "x", "merged.safetensors": "x", "train.py": "x"}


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
    assert {kind: [path for path in paths if kind_of(path) == kind] for kind, paths in kinds.items()} == kinds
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
    ways = "../outside", "../adapters-private/secret", str(tree / "outside"), "link", "link/missing", "a\0b"
    for path in *ways, "team/../../outside", str(tree / "missing"), "team/pirate":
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


@pytest.mark.parametrize("url", ["file:///etc", "http://127.0.0.1:1/a", "s3://a/b::file:///c", "s3://a/*"])
def test_other_urls_are_refused(url):
    with pytest.raises(AdapterError, match="s3:// or gs://"), fetch(url):
        pass


def upload(folder, url):
    for path in folder.iterdir():
        fsspec.filesystem("s3").pipe_file(f"{url}/{path.name}", path.read_bytes())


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


class Hub(BaseHTTPRequestHandler):
    """The two routes of the Hub that a fetch uses. `server.folders` is by repository and revision."""

    def do_GET(self):
        if found := re.fullmatch(r"/api/models/(\w+/\w+)(?:/revision/(\w+))?\?.*", self.path):
            self.describe(found[1], found[2] or "main")
        elif found := re.fullmatch(r"/\w+/\w+/resolve/(\w+)/(.+)", self.path):
            data = (self.server.commits[found[1]] / found[2]).read_bytes()
            self.reply(200, data, {"X-Repo-Commit": found[1], "ETag": hashlib.sha256(data).hexdigest()})
        else:
            self.reply(404)

    do_HEAD = do_GET

    def describe(self, repository, revision):
        if repository == "org/down":
            return self.reply(500)
        if not (folder := self.server.folders.get((repository, revision))):
            known = (repository, "main") in self.server.folders
            return self.reply(404, headers={"X-Error-Code": "RevisionNotFound" if known else "RepoNotFound"})
        self.server.commits[commit := hashlib.sha1(bytes(folder)).hexdigest()] = folder
        files = [{"rfilename": path.name, "size": path.stat().st_size} for path in folder.iterdir()]
        return self.reply(200, json.dumps({"id": repository, "sha": commit, "siblings": files}).encode())

    def reply(self, status, body=b"", headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    def log_message(self, *arguments):
        pass


FETCH = """
import sys
from lora_serve.adapters.sources import fetch
for path in sys.argv[1:]:
    try:
        with fetch(path) as folder:
            print(folder)
    except Exception as error:
        print(f"{type(error).__name__}: {error}")
"""


@pytest.fixture
def hub(tmp_path):
    """The client reads its endpoint at import, so each fetch runs in a process of its own."""
    server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    server.folders, server.commits = {}, {}
    environment = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
    environment |= {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": str(tmp_path)}

    def fetch_all(*paths, **variables):
        command = [sys.executable, "-c", FETCH, *paths]
        return subprocess.check_output(command, env=environment | variables, text=True).splitlines()

    server.fetch = fetch_all
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


def test_the_hub(llama, hub):
    huge = llama.edited()
    os.truncate(huge / WEIGHTS, limits.WEIGHT_BYTES + 1)
    hub.folders |= {
        ("org/a", "main"): llama.edited(files=CLUTTER),
        ("org/a", "v2"): llama.adapter("larger_vocabulary"),
        ("org/huge", "main"): huge,
        ("org/model", "main"): llama.folder,
    }
    main, v2, model, *refusals = hub.fetch(
        "org/a", "org/a@v2", "org/model", "org/a@v3", "org/missing", "org/huge", "org/down"
    )
    (huge / WEIGHTS).unlink()
    assert sorted(os.listdir(main)) == [CONFIG, WEIGHTS]
    assert llama.add(main) == llama.add(llama.adapter("plain"))
    assert llama.add(v2) == llama.add(llama.adapter("larger_vocabulary"))
    assert "model.safetensors" not in os.listdir(model)
    llama.assert_refuses(model, "full model")
    reasons = ["AdapterError.*no revision", "AdapterError.*Hub lacks it"] + [
        "AdapterError.*over the limit",
        "UnavailableError.*500",
    ]
    assert [bool(re.match(*pair)) for pair in zip(reasons, refusals, strict=True)] == [True] * 4, refusals

    cached, missing = hub.fetch(f"org/a@{Path(v2).name}", "org/b", HF_HUB_OFFLINE="1")
    assert cached == v2
    assert "not cached" in missing
