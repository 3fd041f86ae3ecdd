"""Adapters and base models from the Hub: the real client, against a local server."""

import hashlib
import json
import os
import time
from pathlib import Path

import pytest
from huggingface_hub import constants, file_download, hf_api, snapshot_download

from lora_serve.adapters import limits
from lora_serve.adapters.storage.fetch import fetch, hub_commit
from lora_serve.checkpoint.locate import ModelLocation
from lora_serve.checkpoint.weights import Checkpoint
from lora_serve.errors import AdapterError, ConfigError, UnavailableError, is_outage
from tests import tiny
from tests.adapters import remotes
from tests.adapters.remotes import contents
from tests.adapters.zoo import CONFIG, WEIGHTS

CLUTTER = {
    "optimizer.pt": b"x",
    "adapter_model.bin": b"x",
    "merged.safetensors": b"x",
    "train.py": b"x",
}
INDEX = "model.safetensors.index.json"


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """The server, with the client pointed at it, an empty cache, and no waiting between tries."""
    with remotes.serving(remotes.Hub) as server:
        server.refs, server.commits, server.failures = {}, {}, []
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, server.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(hf_api.api, "endpoint", server.url)
        monkeypatch.setattr(time, "sleep", lambda seconds: None)
        assert file_download.hf_hub_url("org/a", "file").startswith(server.url)
        yield server


def push(hub, repository, files, revision="main"):
    commit = hashlib.sha1(str(len(hub.commits)).encode()).hexdigest()
    hub.commits[commit] = files
    hub.refs[repository, revision] = commit
    return commit


def fail(hub, status, part="", code=None, times=100):
    hub.failures = [(part, status, code)] * times


def fetched(source):
    with fetch(source) as folder:
        return folder


@pytest.fixture
def plain(llama):
    return contents(llama.adapter("plain"))


def test_only_the_files_that_are_read_are_fetched(llama, hub, plain):
    grown = llama.edited(
        "larger_vocabulary", files={"additional_chat_templates/tool_use.jinja": "tools"}
    )
    push(hub, "org/a", plain | CLUTTER)
    push(hub, "org/a", contents(grown), "refs/pr/1")
    push(hub, "org/model", contents(llama.folder))
    assert contents(fetched("org/a")) == {name: plain[name] for name in (CONFIG, WEIGHTS)}
    assert llama.add(fetched("org/a@refs/pr/1")) == llama.add(grown)
    assert "model.safetensors" not in os.listdir(fetched("org/model"))
    llama.assert_refuses(fetched("org/model"), "full model")


def test_a_folder_of_a_repository(llama, hub, plain):
    first = contents(llama.adapter("dora"), "runs/step-1/")
    push(hub, "org/a", plain | first)
    push(hub, "org/a", contents(llama.adapter("rslora"), "runs/step-1/"), "v2")
    assert llama.add(fetched("org/a/runs/step-1")) == llama.add(llama.adapter("dora"))
    assert llama.add(fetched("org/a/runs/step-1@v2")) == llama.add(llama.adapter("rslora"))
    assert llama.add(fetched("org/a")) == llama.add(llama.adapter("plain"))
    for source, reason in (
        ("org/a/runs/step", "has no folder"),
        ("org/a@v2", "its folder 'runs/step-1' does"),
    ):
        with pytest.raises(AdapterError, match=reason):
            fetched(source)


@pytest.mark.parametrize("ask", ["fetch", "hub_commit"])
@pytest.mark.parametrize(
    ("source", "failure", "kind", "reason"),
    [
        ("org/missing", None, AdapterError, "Hub lacks it.*HF_TOKEN"),
        ("org/a@v3", None, AdapterError, "no revision 'v3'"),
        ("org/a", {"status": 403, "code": "GatedRepo"}, AdapterError, "gated.*HF_TOKEN"),
        ("org/a", {"status": 403}, AdapterError, "denied"),
        ("org/a", {"status": 429}, UnavailableError, "429"),
        ("org/a", {"status": 500}, UnavailableError, "500"),
    ],
)
def test_failures(hub, plain, ask, source, failure, kind, reason):
    push(hub, "org/a", plain)
    if failure:
        fail(hub, **failure)
    with pytest.raises(kind, match=reason):
        fetched(source) if ask == "fetch" else hub_commit(source)


def test_a_huge_adapter_is_not_downloaded(hub, plain, monkeypatch, tmp_path):
    push(hub, "org/a", plain)
    monkeypatch.setattr(limits, "WEIGHT_BYTES", 1000)
    with pytest.raises(AdapterError, match="over the limit"):
        fetched("org/a")
    assert not list(tmp_path.rglob(WEIGHTS))


@pytest.mark.parametrize("part", ["/api/", "/resolve/"])
@pytest.mark.parametrize("status", [429, 503])
def test_a_short_outage_is_outlasted(hub, plain, part, status):
    push(hub, "org/a", plain)
    fail(hub, status, part, times=2)
    assert (fetched("org/a") / WEIGHTS).read_bytes() == plain[WEIGHTS]


@pytest.mark.parametrize("status", [429, 503])
def test_a_failed_download_is_not_the_adapters_fault(hub, plain, status):
    push(hub, "org/a", plain)
    fail(hub, status, WEIGHTS)
    with pytest.raises(UnavailableError, match=str(status)):
        fetched("org/a")
    assert len(hub.failures) == 97
    # What arrived before the failure is no adapter to fall back on.
    fail(hub, status)
    with pytest.raises(UnavailableError):
        fetched("org/a")


@pytest.fixture(params=["rate limit", "no connection", "offline"])
def cut_off(request, hub, monkeypatch):
    return {
        "rate limit": lambda: fail(hub, 429),
        "no connection": lambda: (hub.shutdown(), hub.server_close()),
        "offline": lambda: monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True),
    }[request.param]


def test_the_cache_stands_in_for_the_hub(llama, hub, plain, cut_off):
    """Each folder keeps the commit of its last fetch, and what other programs cached counts."""
    files = plain | contents(llama.adapter("dora"), "dora/")
    old = push(hub, "org/a", files)
    before = {source: fetched(source) for source in ("org/a", "org/a/dora", f"org/a@{old}")}
    new = push(hub, "org/a", files | contents(llama.adapter("rslora")))
    assert hub_commit("org/a") == new
    before["org/a"] = fetched("org/a")
    push(hub, "org/b", plain)
    before["org/b"] = Path(snapshot_download("org/b"))
    cut_off()
    assert {source: fetched(source) for source in before} == before
    assert [hub_commit(source) for source in ("org/a", "org/a/dora")] == [new, old]
    with pytest.raises(AdapterError if constants.HF_HUB_OFFLINE else UnavailableError):
        fetched("org/c")


def test_the_cache_does_not_outlast_a_refusal(hub, plain):
    push(hub, "org/a", plain)
    fetched("org/a")
    fail(hub, 404, code="RepoNotFound")
    with pytest.raises(AdapterError, match="Hub lacks it"):
        fetched("org/a")


@pytest.mark.parametrize(
    ("failure", "reason"),
    [
        ({"status": 401, "code": "GatedRepo", "part": "/resolve/"}, "gated.*HF_TOKEN"),
        ({"status": 401, "code": "RepoNotFound"}, "Hub lacks it.*HF_TOKEN"),
        ({"status": 503}, "503"),
    ],
)
def test_a_base_model_that_the_hub_does_not_give(llama, hub, failure, reason):
    push(hub, "org/model", contents(llama.folder))
    fail(hub, **failure)
    with pytest.raises(ConfigError, match=reason):
        ModelLocation.find("org/model")


@pytest.mark.parametrize("part", ["", "/resolve/"])
def test_a_hub_that_fails_at_any_step_of_a_base_models_download_is_an_outage(llama, hub, part):
    def outlast(step):
        fail(hub, 503, part)
        with pytest.raises(ConfigError) as failure:
            step()
        assert is_outage(failure.value)
        hub.failures = []
        return step()

    push(hub, "org/model", contents(llama.folder))
    base = outlast(lambda: ModelLocation.find("org/model"))
    outlast(lambda: Checkpoint(base.folder(weights=True), base.spec))
    for mistake in "org/other", "org/model@other", "/no/such/folder":
        with pytest.raises(ConfigError) as failure:
            ModelLocation.find(mistake)
        assert not is_outage(failure.value)


def downloaded_weights(repository):
    base = ModelLocation.find(repository)
    assert not list(base.folder(weights=False).glob("*.safetensors"))
    folder = base.folder(weights=True)
    Checkpoint(folder, base.spec)
    return {path.name for path in folder.glob("*.safetensors")}


def test_a_base_model_gets_the_weights_that_transformers_would_load(llama, hub, tmp_path):
    tiny.reference_model(llama.folder).save_pretrained(tmp_path / "shards", max_shard_size="100KB")
    whole = contents(llama.folder) | {"consolidated.safetensors": b"x"}
    shards = {
        name.replace("model-", "[a]-"): data for name, data in contents(tmp_path / "shards").items()
    }
    shards[INDEX] = shards[INDEX].replace(b"model-", b"[a]-")
    push(hub, "org/both", whole | shards)
    push(
        hub,
        "org/shards",
        {name: data for name, data in (whole | shards).items() if name != "model.safetensors"},
    )
    assert downloaded_weights("org/both") == {"model.safetensors"}
    assert downloaded_weights("org/shards") == set(json.loads(shards[INDEX])["weight_map"].values())
