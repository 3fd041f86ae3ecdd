"""A real server with a keys file, and its log as JSON."""

import json
import shutil

import openai
import pytest

from tests.api.registry_service import push, unload
from tests.api.tenants.keys import client_of, write_keys
from tests.cluster.server import eventually, serving

ACME = {"models": ["acme-*"], "can_push": True}


@pytest.fixture(scope="module")
def keys_file(tmp_path_factory):
    return tmp_path_factory.mktemp("keys") / "keys.yaml"


@pytest.fixture(scope="module")
def server(model, sources, keys_file, tmp_path_factory):
    adapters = tmp_path_factory.mktemp("adapters")
    shutil.copytree(sources[0], adapters / "acme-folder")
    write_keys(keys_file, acme=ACME)
    flags = "--adapter-dir", adapters, "--keys-file", keys_file, "--log-format", "json"
    with serving(model, *flags, env={"LORA_SERVE_ADMIN_KEY": "admin"}, key="admin") as server:
        yield server


def chat(server, key, model):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key=key, max_retries=0) as client:
        messages = [{"role": "user", "content": "hi"}]
        return client.chat.completions.create(model=model, messages=messages, max_tokens=4)


def json_lines(server):
    whole_lines = server.log.split("\n")[:-1]
    return [json.loads(line) for line in whole_lines if line.startswith("{")]


def test_a_first_use_is_explained_by_one_line(server):
    reply = chat(server, "acme", "acme-folder")
    request_id = reply.id.removeprefix("chatcmpl-")
    (line,) = eventually(lambda: [x for x in json_lines(server) if x.get("id") == request_id])
    expected = {
        "tenant": "acme",
        "model": "acme-folder",
        "digest": reply.system_fingerprint,
        "replica": server.replicas()[0]["id"],
        "prompt_tokens": reply.usage.prompt_tokens,
        "output_tokens": reply.usage.completion_tokens,
    }
    assert line.items() >= expected.items()
    assert line["adapter_seconds"] > 0
    assert json_lines(server)[0]["message"].startswith("Reading")


def test_a_new_tenant_gets_in_and_sees_only_its_own(server, keys_file):
    write_keys(keys_file, acme=ACME, globex={"models": ["globex-*"]})
    with client_of(server, "globex") as globex:
        eventually(lambda: globex.get("/v1/models").is_success)
    assert chat(server, "globex", "base").choices
    with pytest.raises(openai.NotFoundError):
        chat(server, "globex", "acme-folder")


def test_a_label_goes_with_its_name_and_the_tenants_tokens_stay(server, sources):
    def metrics():
        return server.http.get("/metrics").text

    with client_of(server, "acme") as acme:
        push(acme, "acme-step-1", sources[1]).raise_for_status()
        chat(server, "acme", "acme-step-1")
        assert 'time_to_first_token_seconds_count{model="acme-step-1"} 1.0' in metrics()
        unload(acme, "acme-step-1").raise_for_status()
    eventually(lambda: 'model="acme-step-1"' not in metrics())
    assert 'tenant="acme"' in metrics()


def test_an_ingress_that_starts_while_the_file_is_broken_has_the_last_good_list(server, keys_file):
    def num_complaints():
        return server.log.count("the keys file is broken")

    write_keys(keys_file, initech={})  # which revokes acme's key
    with client_of(server, "initech") as initech, client_of(server, "acme") as acme:
        eventually(lambda: initech.get("/v1/models").is_success)
        keys_file.write_text("tenants: [")
        eventually(num_complaints)
        (ingress,) = server.actors("Ingress")
        ingress.kill()
        eventually(lambda: num_complaints() == 2, 120)
        eventually(lambda: initech.get("/v1/models").is_success)
        assert acme.get("/v1/models").status_code == 401
    assert "\x1b" not in server.log
