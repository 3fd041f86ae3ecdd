"""What a tenant may push, route and unload, and what it can learn by trying."""

import hashlib
import json
import shutil
from contextlib import ExitStack

import httpx
import pytest

from lora_serve.api.ops import open_pushes
from lora_serve.identity import AdapterInfo, Classifier
from lora_serve.registry.sources import quota, validator
from tests.api.registry_service import ask, files_of, push, route, serving_registry, unload
from tests.api.serving import wait_until


@pytest.fixture
def size(sources):
    """A little more than what one of the sources takes, uploaded or stored."""
    return sum(path.stat().st_size for path in sources[0].glob("adapter_*")) + 2000


@pytest.fixture
def server(tokenizer, base, root, sources, size, tmp_path):
    for name in ("acme-folder", "globex-folder"):
        shutil.copytree(sources[0], root / name)
    tenants = [
        {"name": "acme", "can_push": True, "max_stored_bytes": 2 * size},
        {"name": "globex", "can_push": True},
        {"name": "reader", "models": ["acme-*"]},
    ]
    for tenant in tenants:
        tenant["key_sha256"] = hashlib.sha256(tenant["name"].encode()).hexdigest()
        tenant.setdefault("models", [tenant["name"] + "-*"])
    (tmp_path / "keys.yaml").write_text(json.dumps({"tenants": tenants}))
    api = {"keys_file": str(tmp_path / "keys.yaml"), "admin_key": "admin"}
    settings = {"adapter_dir": str(root), "keep_versions": 1, "allow_hub": ["globex-org/*"]}
    with serving_registry(tokenizer, base, tmp_path / "state", api=api, **settings) as server:
        yield server


@pytest.fixture
def client(server):
    with ExitStack() as clients:

        def client(key):
            headers = {"Authorization": f"Bearer {key}"}
            http = httpx.Client(base_url=server.url, headers=headers, timeout=60, trust_env=False)
            return clients.enter_context(http)

        yield client


def listed(http):
    return {card["id"] for card in http.get("/v1/models").json()["data"]}


def test_changes_need_can_push(client, sources):
    reader = client("reader")
    assert push(reader, "acme-a", sources[0]).status_code == 403
    assert route(reader, "acme-a", "acme-folder").status_code == 403
    assert unload(reader, "acme-folder").status_code == 403
    digest = push(client("acme"), "acme-a", sources[1]).json()["digest"]
    assert ask(reader, "acme-a") == digest


def test_another_tenants_name_answers_as_one_that_nobody_has(client, root, sources, monkeypatch):
    acme, globex = client("acme"), client("globex")
    digest = push(globex, "globex-pushed", sources[1]).json()["digest"]
    assert route(globex, "globex-routed", "globex-pushed").is_success
    monkeypatch.delattr(validator, "fetch")  # so any read would be a 500
    monkeypatch.delattr("lora_serve.registry.sources.ingest.hub_commit")

    def answers(name):
        replies = [
            acme.post("/v1/completions", json={"model": name, "prompt": "hi"}),
            acme.get(f"/v1/models/{name.replace('/', '%2F')}"),
            push(acme, name.replace("/", "%2F"), sources[0]),
            route(acme, name, "base"),
            route(acme, name),
            route(acme, "acme-alias", name),
            unload(acme, name),
        ]
        assert {reply.status_code for reply in replies} == {404}, name
        return [reply.text.replace(name, "NAME") for reply in replies]

    wanted = answers("globex-nobody")
    for name in ("globex-pushed", "globex-routed", "globex-folder", "globex-org/repository"):
        for spelling in (name, f"./{name}", f"acme-folder/../{name}", f"{root}/{name}"):
            assert answers(spelling) == answers(f"{spelling}@{digest}") == wanted
    assert ask(acme, f"acme-folder@{digest}") == 404
    assert listed(acme) == {"base", "acme-folder"}


def test_patterns_match_the_canonical_name_without_its_digest(client, root):
    acme = client("acme")
    (root / "acme-link").symlink_to("globex-folder")
    digest = ask(acme, "./acme-folder")
    assert ask(acme, f"{root}/acme-folder@{digest}") == digest
    assert ask(acme, "acme-link/") == 404
    assert route(acme, "acme-canary", f"./acme-folder@{digest}", "base").is_success
    assert ask(acme, "acme-canary") in (digest, "base")


def test_a_route_exists_for_a_tenant_only_if_all_its_targets_do(client):
    acme, admin = client("acme"), client("admin")
    assert route(admin, "acme-mixed", "acme-folder", "globex-folder").is_success
    assert {ask(acme, "acme-mixed", user=user) for user in "abcdefgh"} == {404}
    assert acme.get("/v1/models/acme-mixed").status_code == 404
    assert listed(acme) == {"base", "acme-folder"}


def test_a_route_that_does_not_exist_for_a_tenant_cannot_be_changed_or_seen(client, sources):
    acme, admin = client("acme"), client("admin")
    digest = push(acme, "acme-prod", sources[1], activate=False).json()["digest"]
    targets = route(admin, "acme-prod", "acme-folder", "globex-folder").json()["targets"]

    def answers(name):
        replies = [
            route(acme, name),
            route(acme, name, "base"),
            push(acme, name, sources[0]),
            unload(acme, name),
            unload(acme, f"{name}@{digest}"),
        ]
        return [(reply.status_code, reply.text.replace(name, "NAME")) for reply in replies]

    assert answers("acme-prod") == answers("globex-nobody")
    assert admin.get("/v1/models/acme-prod").json()["targets"] == targets
    refusal = unload(acme, "acme-folder")
    assert (refusal.status_code, "acme-prod" in refusal.text) == (409, False)

    for target in ("globex-folder", "acme-folder"):
        route(admin, "acme-prod", target)
    assert admin.get("/v1/models/acme-prod").json()["previous"] == "globex-folder"
    assert acme.get("/v1/models/acme-prod").json()["previous"] is None


def test_a_url_means_the_tenants_own_name_that_came_from_it(server, client, sources):
    url = "s3://bucket/adapter"
    records = server.service.registry.state.registry.records
    digests = {}
    for tenant, source in zip(("acme", "globex"), sources[1:], strict=False):
        name = f"{tenant}-a"
        digests[tenant] = push(client(tenant), name, source).json()["digest"]
        records[name] = records[name].model_copy(update={"source": url})
    assert {tenant: ask(client(tenant), url) for tenant in digests} == digests
    assert ask(client("acme"), f"{url}@{digests['acme']}") == digests["acme"]
    assert ask(client("admin"), url) == digests["globex"]


def test_a_conflict_does_not_name_another_route(client):
    acme, admin = client("acme"), client("admin")
    assert route(admin, "secret", "acme-folder").is_success
    refusal = unload(acme, "acme-folder")
    assert (refusal.status_code, "secret" in refusal.text) == (409, False)
    assert "secret" in unload(admin, "acme-folder").text


def test_a_push_past_the_quota_is_refused_and_stores_nothing(server, client, sources):
    acme = client("acme")
    assert push(acme, "acme-a", sources[0]).is_success
    assert push(acme, "acme-b", sources[1]).is_success
    refusal = push(acme, "acme-c", sources[2])
    assert (refusal.status_code, "max_stored_bytes" in refusal.text) == (403, True)
    assert server.service.leftovers() == []

    # Neither an adapter that is counted already, nor another's push, needs room.
    assert push(acme, "acme-c", sources[1]).is_success
    assert push(client("admin"), "acme-d", sources[2]).is_success
    assert push(client("globex"), "globex-a", sources[3]).is_success
    assert push(acme, "acme-a", sources[3], activate=False).status_code == 403
    for name in ("acme-b", "acme-c"):
        assert unload(acme, name).is_success
    assert push(acme, "acme-a", sources[1]).is_success
    # This drops the oldest version, and so fits.
    assert push(acme, "acme-a", sources[3]).is_success


def test_an_adapters_metadata_counts_under_each_name(client, sources, monkeypatch):
    def push_with_end_tokens(http, name):
        end_tokens = json.dumps({"eos_token_id": list(range(100, 200))})
        files = files_of(sources[0]) | {"file": ("generation_config.json", end_tokens)}
        return http.put(f"/v1/adapters/{name}", files=files).status_code

    monkeypatch.setattr(quota, "MAX_METADATA_BYTES", 1000)
    acme = client("acme")
    assert [push_with_end_tokens(acme, f"acme-{name}") for name in "abca"] == [200, 200, 403, 200]
    assert push_with_end_tokens(client("admin"), "acme-d") == 200
    assert unload(acme, "acme-b").is_success
    assert push_with_end_tokens(acme, "acme-c") == 200


def test_labels_and_names_are_measured_as_the_registry_spells_them(client):
    classifier = Classifier(1, ("\x01" * 100,), "none", None)
    assert quota.metadata_bytes(AdapterInfo("", 0, 0, classifier=classifier)) == 604
    assert route(client("acme"), "acme-" + "a" * 251, "base").is_success
    assert route(client("acme"), "acme-" + "é" * 42, "base").status_code == 403
    assert route(client("admin"), "acme-" + "é" * 1000, "base").is_success


def test_names_that_take_no_bytes_are_bounded_too(client, sources, monkeypatch):
    monkeypatch.setattr(quota, "MAX_NAMES", 2)
    acme = client("acme")
    assert route(client("globex"), "globex-a", "base").is_success
    assert [route(acme, f"acme-{name}", "base").status_code for name in "abca"] == [
        200,
        200,
        403,
        200,
    ]
    assert [push(acme, f"acme-{name}", sources[0]).status_code for name in "ac"] == [200, 403]


def test_uploads_under_way_are_bounded_before_they_are_validated(server, client, size, monkeypatch):
    def upload(http, name, num_bytes, before_the_end=lambda: None):
        def body():
            yield b'--cut\r\nContent-Disposition: form-data; name="a.safetensors"\r\n\r\n'
            yield bytes(num_bytes)
            before_the_end()
            yield b"\r\n--cut--\r\n"

        headers = {"content-type": "multipart/form-data; boundary=cut"}
        return http.put(f"/v1/adapters/{name}", content=body(), headers=headers).status_code

    def try_beside():
        wait_until(lambda: upload(client("acme"), "acme-b", size + 100) == 429)
        assert upload(client("acme"), "acme-b", 10) == 400
        assert upload(client("globex"), "globex-b", size + 100) == 400
        monkeypatch.setattr(open_pushes, "MAX_PUSHES_PER_TENANT", 1)
        assert upload(client("acme"), "acme-b", 10) == 429

    assert upload(client("acme"), "acme-a", 2 * size + 1) == 403
    assert upload(client("acme"), "acme-a", size, try_beside) == 400
    assert upload(client("acme"), "acme-b", size + 100) == 400
