"""To a tenant, another's names do not exist: on every route, in every field, by every spelling.

The server has the real registry. Each probe is sent with a name of globex's and with the same name
of nobody's, and the two replies must be equal. A new route, or a new field that names a model,
fails a test here until it has a probe.
"""

import re
import shutil
from types import SimpleNamespace
from urllib.parse import quote

import pytest

from lora_serve.checkpoint.locate import ModelLocation
from tests.api.registry_service import files_of, push, route, serving_registry
from tests.api.scripted import VOCAB_SIZE
from tests.api.tenants.keys import client_of, write_keys
from tests.tiny import make_adapter, make_model

CHAT = {"messages": [{"role": "user", "content": "hi"}]}
TEXT = {"prompt": "hi"}


def sampling_probes(body):
    return {
        "model": lambda name: {"json": body | {"model": name}},
        "adapters.name": lambda name: {
            "json": body | {"model": "base", "adapters": [{"name": "acme-read"}, {"name": name}]}
        },
    }


def lorax_body(**parameters):
    return {"json": {"inputs": "hi", "parameters": parameters}}


LORAX_PROBES = {
    "parameters.adapter_id": lambda name: lorax_body(adapter_id=name),
    "parameters.merged_adapters.ids": lambda name: lorax_body(
        merged_adapters={"ids": ["acme-read", name], "weights": [1, 1]}
    ),
}
PROBES = {
    "POST /v1/completions": sampling_probes(TEXT),
    "POST /v1/chat/completions": sampling_probes(CHAT),
    "POST /v1/responses": sampling_probes({"input": "hi"}),
    "POST /v1/messages": sampling_probes(CHAT | {"max_tokens": 9}),
    "POST /v1/messages/count_tokens": sampling_probes(CHAT),
    "POST /inference/v1/generate": {
        "model": lambda name: {"json": {"model": name, "token_ids": [70], "sampling_params": {}}}
    },
    "POST /": LORAX_PROBES,
    "POST /generate": LORAX_PROBES,
    "POST /generate_stream": LORAX_PROBES,
    "POST /classify": {"model": lambda name: {"json": {"model": name, "input": "hi"}}},
    "POST /tokenize": {"model": lambda name: {"json": TEXT | {"model": name}}},
    "POST /detokenize": {"model": lambda name: {"json": {"model": name, "tokens": [70]}}},
    "GET /tokenizer_info": {"model": lambda name: {"params": {"model": name}}},
    "GET /v1/models/{name}": {"name": lambda name: {}},
    "PUT /v1/adapters/{name}": {"name": lambda name: {"files": ...}},
    "POST /v1/route_lora_adapter": {
        "lora_name": lambda name: {"json": {"lora_name": name, "targets": [{"model": "base"}]}},
        "targets.model": lambda name: {
            "json": {"lora_name": "acme-alias", "targets": [{"model": name}]}
        },
    },
    "POST /v1/unload_lora_adapter": {"lora_name": lambda name: {"json": {"lora_name": name}}},
}
"""For each route that takes a name, and each field that holds one: how to send it."""
NAMELESS_ROUTES = {"GET /v1/models", "GET /health", "GET /version", "GET /server_info"}
ADMIN_ROUTES = {
    "POST /v1/load_lora_adapter",
    "POST /load_lora_adapter",
    "POST /pause",
    "POST /resume",
    "POST /v1/pin_lora_adapter",
    "GET /v1/placement",
    "GET /v1/traffic",
    "GET /metrics",
}
MAY_NAME_A_MODEL = re.compile(r"(model|adapter|lora|target)[^.]*(\.(name|ids?))?$|^name$")
NAMES_NO_MODEL = {"parameters.adapter_source"}
EVERY_PROBE = [(operation, field) for operation, fields in PROBES.items() for field in fields]


@pytest.fixture(scope="module")
def world(tokenizer, tmp_path_factory):
    """A server on which globex has a name of every kind, and acme has a few."""
    root = tmp_path_factory.mktemp("world")
    model = make_model(root / "model", vocab_size=VOCAB_SIZE)
    acmes, first, second = (make_adapter(root / str(seed), model, seed) for seed in range(3))
    adapters = root / "adapters"
    for name in ("acme-read", "globex-read", "globex-unread", "globex-run/step-1"):
        shutil.copytree(acmes if "acme" in name else first, adapters / name)
    (adapters / "globex-broken").mkdir()
    (adapters / "globex-link").symlink_to("globex-run/step-1")
    (adapters / "acme-run").mkdir()
    (adapters / "acme-run/globex-link").symlink_to("../globex-read")

    keys = write_keys(
        root / "keys.yaml",
        acme={"models": ["acme-*"], "can_push": True},
        globex={"models": ["globex-*"], "can_push": True},
    )
    base = ModelLocation.find(str(model))
    settings = {"api": keys, "adapter_dir": str(adapters), "allow_hub": ["globex-*", "nobody-*"]}
    with (
        serving_registry(tokenizer, base, root / "state", **settings) as server,
        client_of(server, "acme") as acme,
        client_of(server, "globex") as globex,
        client_of(server, "admin") as admin,
    ):
        digests = [push(globex, "globex-pushed", folder) for folder in (first, second)]
        digests = [reply.raise_for_status().json()["digest"] for reply in digests]
        push(globex, "globex-staged", second, activate=False).raise_for_status()
        route(globex, "globex-route", "globex-read", "base").raise_for_status()
        route(globex, "globex-alias", "base").raise_for_status()
        route(admin, "acme-to-globex", "acme-read", "globex-pushed").raise_for_status()
        yield SimpleNamespace(
            service=server.service,
            acme=acme,
            admin=admin,
            adapters=adapters,
            digests=digests,
            files=files_of(acmes),
            document=acme.get("/openapi.json").json(),
        )


def spellings_of_foreign_names(world):
    kinds = ("read", "unread", "broken", "link", "run", "run/step-1", "pushed", "staged", "route")
    old, new = world.digests
    return [
        *(f"globex-{kind}" for kind in (*kinds, "alias")),
        f"globex-pushed@{old}",
        f"globex-pushed@{new[:12].upper()}",
        f"globex-staged@{new}",
        "globex-read/",
        "./globex-unread",
        "acme-read/../globex-read",
        "globex-link/../acme-read",
        f"{world.adapters}/globex-unread",
        f"file://{world.adapters}/globex-read",
        "globex-org/repository",
    ]


def send(world, operation, field, name):
    method, path = operation.split()
    options = PROBES[operation][field](name)
    if "files" in options:
        options["files"] = world.files
    return world.acme.request(method, path.replace("{name}", quote(name, safe="")), **options)


def as_seen(reply):
    varying = ("date", "x-request-id")
    headers = {name: value for name, value in reply.headers.items() if name not in varying}
    return repr((reply.status_code, headers, reply.text))


def foreign_cards(world):
    cards = world.admin.get("/v1/models").json()["data"]
    return [card for card in cards if card["id"].startswith("globex")]


def text_fields(document, schema, prefix=""):
    """List the paths in a schema at which a text can stand."""
    if "$ref" in schema:
        schema = document["components"]["schemas"][schema["$ref"].rpartition("/")[2]]
    if schema.get("type") == "string":
        yield prefix.removeprefix(".")
    for name, inner in schema.get("properties", {}).items():
        yield from text_fields(document, inner, f"{prefix}.{name}")
    branches = (*schema.get("anyOf", ()), *schema.get("oneOf", ()))
    for inner in filter(None, (*branches, schema.get("items"))):
        yield from text_fields(document, inner, prefix)


def test_every_route_and_every_field_that_names_a_model_has_a_probe(world):
    operations = {
        f"{method.upper()} {path}": operation
        for path, methods in world.document["paths"].items()
        for method, operation in methods.items()
    }
    assert operations.keys() == PROBES.keys() | NAMELESS_ROUTES | ADMIN_ROUTES
    for name in operations.keys() - ADMIN_ROUTES:
        operation = operations[name]
        fields = {parameter["name"] for parameter in operation.get("parameters", ())}
        if body := operation.get("requestBody", {}).get("content", {}).get("application/json"):
            fields.update(text_fields(world.document, body["schema"]))
        naming = set(filter(MAY_NAME_A_MODEL.search, fields)) - NAMES_NO_MODEL
        assert naming == PROBES.get(name, {}).keys(), name


@pytest.mark.parametrize(("operation", "field"), EVERY_PROBE)
def test_anothers_name_is_answered_as_nobodys_is(world, operation, field, monkeypatch):
    push(world.acme, "acme-own", world.adapters / "acme-read").raise_for_status()
    own = send(world, operation, field, "acme-own")
    assert own.is_success or "cannot classify" in own.text, "the probe does not reach the name"
    before = foreign_cards(world)
    reads = []
    monkeypatch.setattr(world.service, "resolve", reads.append)

    for name in spellings_of_foreign_names(world):
        reply = send(world, operation, field, name)
        control = send(world, operation, field, name.replace("globex", "nobody"))
        assert reply.status_code == 404, name
        assert as_seen(reply).replace("globex", "nobody") == as_seen(control), name
    assert not reads
    assert foreign_cards(world) == before
    route(world.acme, "acme-alias", "base")  # It may have held acme-own.


@pytest.mark.parametrize(("operation", "field"), EVERY_PROBE)
def test_no_name_of_ones_own_leads_to_anothers_adapter(world, operation, field):
    """The operator's route and link fit acme's pattern, and a digest is no name."""
    digest = world.digests[1]
    names = [digest, f"@{digest}", f"base@{digest}"]
    if field not in ("name", "lora_name") or operation.startswith("GET"):
        names += [f"acme-read@{digest}", "acme-run/globex-link", "acme-to-globex"]
    for name in names:
        reply = send(world, operation, field, name)
        assert reply.status_code == 404, name
        assert "globex-read" not in reply.text and "globex-pushed" not in reply.text


@pytest.mark.parametrize("operation", sorted(NAMELESS_ROUTES))
def test_no_list_shows_anothers_name_or_digest(world, operation):
    text = world.acme.request(*operation.split()).raise_for_status().text
    assert [secret for secret in ("globex", *world.digests) if secret in text] == []


@pytest.mark.parametrize("operation", sorted(ADMIN_ROUTES))
def test_the_rest_needs_the_admin_key(world, operation):
    assert world.acme.request(*operation.split()).status_code == 401
    assert world.admin.request(*operation.split()).status_code != 401
