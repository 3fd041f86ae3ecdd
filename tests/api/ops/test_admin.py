"""The routes for operators, and the command that calls them."""

import argparse

from lora_serve.commands import admin_client
from tests.api.scripted import ScriptedService, adapter
from tests.api.serving import serving


def test_placement_and_models(scripted):
    placement = scripted.http.get("/v1/placement").json()
    assert placement["version"] == [1, 7]
    expected = {
        "id": "replica-0",
        "version": [1, 7],
        "resident": ["org/clerk", "poet"],
        "pinned": ["poet"],
        "pinned_by_operator": ["poet"],
    }
    expected |= {
        "loads": 4,
        "evictions": 1,
        "requests": 9,
        "shards": [{"node": "node", "pid": 100}],
    }
    assert placement["replicas"][0].items() >= expected.items()
    models = [(model.id, model.parent) for model in scripted.client.models.list()]
    assert models == [("base", None), ("org/clerk", "base"), ("poet", "base")]
    assert scripted.client.models.retrieve("org/clerk").parent == "base"


def test_health_follows_the_service(scripted):
    assert scripted.http.get("/health").status_code == 200
    scripted.service.ready = False
    assert scripted.http.get("/health").status_code == 503


def test_the_adapters_command(tokenizer, capsys, monkeypatch, tmp_path):
    parser = argparse.ArgumentParser()
    admin_client.add_arguments(parser)

    def run(*words):
        code = admin_client.run(parser.parse_args(words))
        captured = capsys.readouterr()
        return code, (captured.err if code else captured.out).strip()

    service = ScriptedService(tokenizer)
    (tmp_path / "folder").mkdir()
    monkeypatch.chdir(tmp_path)
    with serving(service, tokenizer, api_key="api", admin_key="admin") as server:
        monkeypatch.setenv("LORA_SERVE_URL", f"{server.url}/v1/")
        assert "--admin-key" in run("list", "--admin-key", "wrong")[1]
        monkeypatch.setenv("LORA_SERVE_ADMIN_KEY", "admin")
        assert run("load", "new\x1b[2J", "folder", "--pin")[0] == 0
        assert service.adapters["new\x1b[2J"] == adapter(str(tmp_path / "folder"))
        assert run("load", "poet", "org/name") == (1, "error: 'poet' is in use")
        assert run("load", "base", "org/name") == (1, "error: 'base' is the base model's name")
        assert run("load", "poet", "org/name", "--replace")[0] == 0
        assert "poet" in service.pins
        assert run("pin", "poet", "--off") == (0, "unpinned poet")
        assert run("unload", "org/clerk") == (0, "unloaded org/clerk")
        assert [line.split()[:4] for line in run("list")[1].splitlines()] == [
            ["NAME", "RESIDENT", "PINNED", "PINNED_BY"],
            ["new\\x1b[2J", "2/2", "2/2", "operator"],
            ["poet", "1/2", "0/2", "-"],
        ]
    assert run("list")[1].startswith(f"error: no lora-serve answers at {server.url}")
