"""Digests in replies, NAME@DIGEST, model cards and routes, over the real registry."""

import os
import shutil
from collections import Counter

import pytest

from tests.api.registry_service import ask, push, route, run_in, unload
from tests.api.serving import events_of


@pytest.fixture
def digests(http, sources):
    """Of "acme": an old version, the active one, and a staged one."""
    replies = [push(http, "acme", sources[i], activate=i < 2) for i in range(3)]
    return [reply.json()["digest"] for reply in replies]


def card(http, name):
    return http.get(f"/v1/models/{name}").json()


def test_every_reply_for_an_adapter_names_its_digest(server, http, digests):
    old = digests[0]
    name = f"acme@{old[:12]}"
    lorax = {"inputs": "hi", "parameters": {"adapter_id": name, "max_new_tokens": 9}}
    whole = server.chat(model=name)
    streams = [
        ask_for(model=name, stream=True, stream_options={"include_usage": True})
        for ask_for in (server.complete, server.chat)
    ]
    generated = [http.post(path, json=lorax) for path in ("/", "/generate", "/generate_stream")]
    others = [
        http.post("/tokenize", json={"model": name, "prompt": "hi"}),
        http.post("/detokenize", json={"model": name, "tokens": [1]}),
        http.get("/tokenizer_info", params={"model": name}),
        server.complete(model="base", adapters=[{"name": name}]),
    ]
    for reply in (whole, *streams, *generated, *others):
        assert (reply.status_code, reply.headers["x-adapter-digest"]) == (200, old), reply.url
    assert whole.json()["choices"][0]["message"]["content"] == old
    assert generated[1].json()["generated_text"] == old
    for stream in streams:
        chunks = events_of(stream)[:-1]
        assert {(chunk["model"], chunk["system_fingerprint"]) for chunk in chunks} == {(name, old)}
    completion = server.client.completions.create(model="acme", prompt="hi")
    assert completion.system_fingerprint == digests[1]
    assert ask(http, "base") == "base"


def test_a_digest_resolves_in_its_own_names_history_alone(http, digests):
    for digest in digests:
        for spelling in (digest, digest[:12], digest[:20].upper()):
            assert ask(http, f"acme@{spelling}") == digest
    assert ask(http, "folder") == digests[0]
    assert ask(http, f"./folder@{digests[0]}") == digests[0]
    for unknown in (
        f"folder@{digests[1]}",
        f"acme@{digests[0][:11]}",
        digests[0],
        "acme@" + "0" * 12,
    ):
        assert ask(http, unknown) == 404


def test_only_the_load_route_makes_a_name_like_a_version_and_that_name_wins(http, sources, digests):
    name = f"acme@{digests[1][:12]}"
    assert push(http, name, sources[0]).status_code == 400
    assert route(http, name, "acme").status_code == 400
    http.post("/v1/load_lora_adapter", json={"lora_name": name, "lora_path": "folder"})
    assert ask(http, name) == digests[0]
    assert unload(http, name).is_success
    assert ask(http, name) == digests[1]


def test_the_card_lists_the_versions_and_the_route(http, digests):
    old, active, staged = digests
    found = card(http, "acme")
    assert [version["digest"] for version in found["versions"]] == [staged, active, old]
    assert found["versions"][0].keys() == {"digest", "created"}
    wanted = {"digest": active, "state": "ready", "reason": None, "previous": f"acme@{old}"}
    assert found.items() >= wanted.items()
    assert "targets" not in found
    assert card(http, f"acme@{old[:12]}")["digest"] == old

    routed = route(http, "acme", **{f"acme@{staged[:12]}": 1, "base": 3}).json()["targets"]
    assert routed == [{"model": f"acme@{staged}", "weight": 1}, {"model": "base", "weight": 3}]
    assert card(http, "acme")["targets"] == routed
    route(http, "acme", f"acme@{old}")
    assert card(http, "acme")["digest"] == old
    assert card(http, "acme") in http.get("/v1/models").json()["data"]


def test_a_name_with_only_staged_versions_says_so(http, sources):
    digest = push(http, "new", sources[1], activate=False).json()["digest"]
    reply = http.post("/v1/completions", json={"model": "new", "prompt": "hi"})
    assert (reply.status_code, "no active version" in reply.text) == (404, True)
    assert card(http, "new")["reason"].startswith("no version is active")
    assert ask(http, f"new@{digest}") == digest


def test_a_route_wins_until_it_is_removed_or_its_name_is_replaced(http, sources, digests):
    old, active, _ = digests
    load = {"lora_name": "acme", "lora_path": "folder"}
    for remove in (
        lambda: route(http, "acme"),
        lambda: push(http, "acme", sources[1]),
        lambda: http.post("/v1/load_lora_adapter", json=load | {"load_inplace": True}),
    ):
        assert route(http, "acme", "base").is_success
        assert push(http, "acme", sources[3], activate=False).is_success
        assert http.post("/v1/load_lora_adapter", json=load).status_code == 409
        assert ask(http, "acme") == "base"
        assert remove().is_success
        assert ask(http, "acme") == card(http, "acme")["digest"] in (old, active)


def test_an_alias_follows_a_name_but_not_that_names_route(http, sources, digests):
    assert route(http, "prod", "acme").is_success
    assert route(http, "acme", f"acme@{digests[0]}").is_success
    assert (ask(http, "prod"), ask(http, "acme")) == (digests[1], digests[0])
    newest = push(http, "acme", sources[3]).json()["digest"]
    assert ask(http, "prod") == card(http, "prod")["digest"] == newest
    assert ask(http, f"prod@{newest}") == 404
    assert "only a route" in route(http, "loop", "prod").text


def test_every_spelling_of_a_routed_folder_follows_the_route(http, root, digests):
    assert route(http, "folder", "acme").is_success
    for spelling in ("folder", "./folder", str(root / "folder")):
        assert ask(http, spelling) == digests[1]
    assert ask(http, "base", adapters=[{"name": "folder"}]) == digests[1]
    assert route(http, "folder", "base").is_success
    assert ask(http, "base", adapters=[{"name": "folder"}]) == "base"


def test_a_canary_is_fixed_by_the_user_and_random_without_one(server, http, digests):
    _, active, staged = digests
    assert route(http, "acme", **{"acme": 1, f"acme@{staged}": 1}).is_success
    chosen = {user: ask(http, "acme", user=user) for user in [*"abcdefghijklmnopqrstuvwxyz", 7]}
    assert set(chosen.values()) == {active, staged}
    run_in(server, server.service.restart("another run"))
    assert {user: ask(http, "acme", user=user) for user in chosen} == chosen
    assert Counter(ask(http, "acme") for _ in range(40)).keys() == {active, staged}


@pytest.mark.parametrize(
    ("name", "targets", "status", "reason"),
    [
        ("base", [{"model": "folder"}], 409, "base model's name"),
        ("a/../b", [{"model": "folder"}], 400, "form of a path"),
        ("a\n", [{"model": "folder"}], 400, "control character"),
        ("a", [{"model": "nobody"}], 404, "'nobody'"),
        ("a", [{"model": "folder@" + "0" * 12}], 404, "'folder@"),
        ("a", [{"model": "folder"}, {"model": "./folder"}], 400, "twice"),
        ("a", [{"model": "folder", "weight": 0}], 400, "weight above 0"),
        ("a", [{"model": "folder", "weight": -1}], 400, "targets[0].weight"),
        ("a", [{"model": "base"}] * 17, 400, "at most 16"),
        ("a", [], 404, "no adapter is named 'a'"),
    ],
)
def test_a_bad_route_changes_nothing(server, http, name, targets, status, reason):
    reply = http.post("/v1/route_lora_adapter", json={"lora_name": name, "targets": targets})
    assert (reply.status_code, reason in reply.text) == (status, True), reply.text
    assert set(server.service.bindings()) == {"folder"}


def test_a_target_cannot_be_unloaded_and_an_unload_drops_the_history(server, http, digests):
    old, active, staged = digests
    route(http, "prod", f"acme@{old}")
    route(http, "acme", f"acme@{active}")
    for name in ("acme", f"acme@{old}", f"acme@{active}"):
        assert unload(http, name).status_code == 409
    assert "the route 'prod'" in unload(http, "acme").text
    assert unload(http, f"acme@{staged[:12]}").is_success
    assert (ask(http, f"acme@{staged}"), ask(http, "prod")) == (404, old)

    assert unload(http, "prod").is_success
    assert unload(http, "acme").is_success
    assert {ask(http, name) for name in ("prod", "acme", f"acme@{old}")} == {404}
    run_in(server, server.service.rescan())
    assert os.listdir(server.service.state_dir / "adapters") == ["store.json"]


def states(server):
    run_in(server, server.service.rescan())
    cards = server.http.get("/v1/models").json()["data"]
    return {card["id"]: card["state"] for card in cards if card["parent"]}


def test_the_list_has_nested_checkpoints_and_marks_what_is_refused(server, http, root, sources):
    (root / "logs/old").mkdir(parents=True)
    for name in ("run/checkpoint-100", "run/checkpoint-200", "folder/checkpoint-1", "broken"):
        shutil.copytree(sources[1], root / name)
    os.truncate(root / "broken/adapter_model.safetensors", 1000)
    listed = ["broken", "folder", "folder/checkpoint-1", "run/checkpoint-100", "run/checkpoint-200"]
    assert states(server) == dict.fromkeys(listed, "unread")
    assert card(http, "run/checkpoint-200")["id"] == "run/checkpoint-200"

    assert {ask(http, name) for name in ("logs", "run", "broken")} == {400}
    good = ask(http, "folder")
    os.truncate(root / "folder/adapter_model.safetensors", 1000)
    assert states(server) == dict.fromkeys(listed, "unread") | {
        "broken": "refused",
        "folder": "stale",
    }
    assert "cut short" in card(http, "broken")["reason"]
    assert "cut short" in card(http, "folder")["reason"]
    assert ask(http, "folder") == card(http, "folder")["digest"] == good

    for name in ("broken", "folder"):
        shutil.copytree(sources[2], root / name, dirs_exist_ok=True)
    assert states(server) == dict.fromkeys(listed, "unread") | {"folder": "ready"}
    assert ask(http, f"folder@{good}") == good != ask(http, "folder")


def test_an_alias_of_a_removed_folder_says_what_it_lacks(server, http, root, sources):
    shutil.copytree(sources[1], root / "other")
    digest = ask(http, "folder")
    route(http, "by-name", "folder")
    route(http, "by-digest", f"folder@{digest}")
    shutil.rmtree(root / "folder")
    assert states(server).items() >= {"by-name": "refused", "by-digest": "ready"}.items()
    assert (ask(http, "by-name"), ask(http, "by-digest")) == (404, digest)
    run_in(server, server.service.restart())
    assert ask(http, "by-digest") == digest
