"""What a key of the keys file opens, what it is limited to, and what is counted for it."""

import logging
from contextlib import ExitStack

import openai
import pytest

from lora_serve.errors import GenerationError
from lora_serve.serving.tenants import directory
from lora_serve.text.tokenizer import Tokenizer
from tests.api.scripted import ScriptedService
from tests.api.serving import serving, wait_until
from tests.api.tenants.keys import bearer, write_keys

TENANTS = {
    "acme": {"models": ["poet"], "can_push": True, "weight": 2},
    "globex": {"max_concurrent": 3},
}


@pytest.fixture
def server(tokenizer, tmp_path, monkeypatch):
    monkeypatch.setattr(directory, "REREAD_SECONDS", 0.01)
    settings = write_keys(tmp_path / "keys.yaml", **TENANTS)
    with serving(ScriptedService(tokenizer), tokenizer, **settings) as server:
        yield server


def complete(server, key, **fields):
    body = {"model": "base", "prompt": "hi", **fields}
    return server.http.post("/v1/completions", json=body, headers=bearer(key))


def test_which_key_opens_what(server):
    def statuses(method, path, **options):
        offers = [{}, *map(bearer, ("other", "globex", "acme", "api", "admin"))]
        return [server.http.request(method, path, headers=h, **options).status_code for h in offers]

    route = {"lora_name": "poet", "targets": [{"model": "base"}]}
    assert statuses("GET", "/health") == [200] * 6
    assert statuses("GET", "/v1/models/base") == [401, 401, 200, 200, 200, 200]
    assert statuses("GET", "/v1/models/poet") == [401, 401, 404, 200, 200, 200]
    assert statuses("POST", "/v1/route_lora_adapter", json=route) == [401, 401, 403, 200, 403, 200]
    assert statuses("GET", "/metrics") == [401, 401, 401, 401, 401, 200]


def test_the_engine_gets_the_tenant_its_weight_and_the_priority(server):
    client = server.client.with_options(api_key="acme")
    messages = [{"role": "user", "content": "hi"}]
    client.chat.completions.create(model="poet", messages=messages, extra_body={"priority": -3})
    complete(server, "globex", priority=7)
    server.http.post("/generate", json={"inputs": "hi"}, headers=bearer("api"))
    seen = [(r.tenant, r.tenant_weight, r.priority) for r in server.service.requests]
    assert seen == [("acme", 2, -3), ("globex", 1, 7), ("(api key)", 1, 0)]


def test_max_concurrent_counts_sequences_and_holds_up_nobody_else(server):
    server.service.misbehave(1)  # A stream that begins, and never ends.
    client = server.client.with_options(api_key="globex")

    def start(client, n):
        return client.completions.create(model="base", prompt="hi", n=n, stream=True)

    with ExitStack() as streams:
        streams.enter_context(start(client, 2))
        with pytest.raises(openai.RateLimitError, match="3 sequences open") as refusal:
            start(client, 2)
        assert refusal.value.response.headers["retry-after"] == "1"
        streams.enter_context(start(client, 1))
        streams.enter_context(start(client.with_options(api_key="acme"), 8))
        assert complete(server, "globex").status_code == 429
    server.service.say("fine")
    wait_until(lambda: complete(server, "globex", n=3).is_success)
    assert "send fewer at once" in complete(server, "globex", prompt=["a", "b"], n=2).text


@pytest.mark.parametrize(
    ("fields", "status"),
    [({}, 200), ({"stream": True}, 200), ({"model": "poet"}, 404), ({"max_tokens": 10**6}, 400)],
)
def test_however_a_request_ends_the_next_finds_its_room_at_once(server, fields, status):
    assert [complete(server, "globex", n=3, **fields).status_code for _ in range(5)] == [status] * 5
    server.service.misbehave(0, GenerationError("lost"))
    assert [complete(server, "globex", n=3).status_code for _ in range(2)] == [500] * 2


def test_a_tenants_tokens_are_those_of_its_replies_usage(server, caplog):
    caplog.set_level(logging.INFO, "lora_serve")
    usages = [complete(server, "acme", n=n, max_tokens=3).json()["usage"] for n in (1, 4)]
    complete(server, "globex", max_tokens=2)
    metrics = server.http.get("/metrics", headers=bearer("admin")).text
    num_prompt_tokens = sum(usage["prompt_tokens"] for usage in usages)
    assert f'tenant_tokens_total{{kind="prompt",tenant="acme"}} {num_prompt_tokens}.0' in metrics
    assert 'tenant_tokens_total{kind="output",tenant="acme"} 15.0' in metrics
    assert 'tenant_tokens_total{kind="output",tenant="globex"} 2.0' in metrics
    assert " tenant=globex model=base " in caplog.text


def test_a_running_server_follows_the_file(server, tmp_path, caplog):
    path = tmp_path / "keys.yaml"
    write_keys(path, initech={}, globex={"models": ["poet"]})
    wait_until(lambda: complete(server, "initech").is_success)
    assert complete(server, "globex", model="poet", n=4).is_success
    assert complete(server, "acme").status_code == 401

    path.write_text("tenants: [")
    wait_until(lambda: "not valid YAML" in caplog.text)
    assert complete(server, "initech").is_success


def test_tenants_share_no_cached_prefix_whatever_salt_they_send(real, folders, tmp_path):
    def num_cached(key, salt=""):
        reply = complete(server, key, prompt=list(range(3, 50)), max_tokens=1, cache_salt=salt)
        return reply.json()["usage"]["prompt_tokens_details"]["cached_tokens"]

    settings = write_keys(tmp_path / "keys.yaml", acme={}, globex={})
    with serving(real.service, Tokenizer(folders["base"]), **settings) as server:
        assert [num_cached("acme"), num_cached("acme")] == [0, 32]
        assert [num_cached("globex"), num_cached("globex", "acme"), num_cached("api")] == [0, 0, 0]
