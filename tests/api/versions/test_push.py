"""PUT /v1/adapters/{name}: what it takes, what it refuses, and that nothing stays behind."""

import socket
import tracemalloc

import httpx
import pytest

from lora_serve.adapters import limits
from lora_serve.serving import limits as request_limits
from tests.api.registry_service import ask, files_of, push
from tests.api.serving import wait_until

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
MULTIPART = {"content-type": "multipart/form-data; boundary=cut"}


def part(name, data=b""):
    head = f'--cut\r\nContent-Disposition: form-data; name="file"; filename="{name}"\r\n\r\n'
    return head.encode() + data + b"\r\n"


def whole_body(folder):
    return b"".join(part(name, data) for name, data in files_of(folder).values()) + b"--cut--\r\n"


def assert_refused(server, reply, status, reason):
    assert (reply.status_code, reason in reply.text) == (status, True), reply.text
    assert server.service.leftovers() == []
    assert set(server.service.bindings()) == {"folder"}


def test_a_push_gives_the_digest_of_a_load_however_its_parts_are_named(server, http, sources):
    digest = ask(http, "folder")
    files = files_of(sources[0])
    raw = whole_body(sources[0])
    in_pieces = [raw[i : i + 1] for i in range(300)] + [raw[300:]]
    bodies = [
        {"files": files},
        {"files": [("file", file) for file in files.values()]},
        {"files": dict(files.values())},
        {"content": iter(in_pieces), "headers": MULTIPART},
    ]
    for number, body in enumerate(bodies):
        reply = http.put(f"/v1/adapters/team/ä {number}", **body)
        assert reply.json() == {"lora_name": f"team/ä {number}", "digest": digest}
    assert ask(http, "team/ä 0") == digest
    assert server.service.leftovers() == []


def test_the_body_limit_does_not_apply(http, sources, monkeypatch):
    monkeypatch.setattr(request_limits, "MAX_BODY_BYTES", 100)
    assert push(http, "a", sources[1]).is_success


def test_only_an_adapters_own_file_names_are_taken_and_each_once(server, http, sources, tmp_path):
    names = [
        "../adapter_config.json",
        "../../escaped.safetensors",
        str(tmp_path / "escaped.safetensors"),
        "..\\escaped.safetensors",
        "additional_chat_templates/../escaped.jinja",
        "a\0.safetensors",
        "*.safetensors",
        ".hidden.safetensors",
        "x" * 300 + ".safetensors",
        "README.md",
        "",
    ]
    good = whole_body(sources[0])
    for name in names:
        reply = http.put("/v1/adapters/a", content=part(name, b"x") + good, headers=MULTIPART)
        assert_refused(server, reply, 400, "not one of an adapter's files")
    assert not list(tmp_path.rglob("*escaped*"))

    reply = http.put("/v1/adapters/a", content=part(CONFIG) + good, headers=MULTIPART)
    assert_refused(server, reply, 400, "sent twice")
    reply = http.put("/v1/adapters/a", files={CONFIG: (WEIGHTS, b"")})
    assert_refused(server, reply, 400, "named both")
    many = b"".join(part(f"{number}.safetensors") for number in range(100))
    reply = http.put("/v1/adapters/a", content=many, headers=MULTIPART)
    assert_refused(server, reply, 400, "at most 64 files")


def test_a_bad_body_or_name_is_refused_with_its_reason(server, http, sources):
    good = whole_body(sources[0])
    config, weights = (data for _, data in files_of(sources[0]).values())
    end = b"--cut--\r\n"
    bodies = {
        "before its closing boundary": good.removesuffix(end),
        "has no files": end,
        "malformed": b"--cut\r\nno header\r\n\r\n",
        "outside files": good + bytes(2 << 20),
        "no weights": part(CONFIG, config) + end,
        "cut short": part(CONFIG, config) + part(WEIGHTS, weights[:-1]) + end,
        "is empty": part(CONFIG) + part(WEIGHTS, weights) + end,
    }
    for reason, body in bodies.items():
        reply = http.put("/v1/adapters/a", content=body, headers=MULTIPART)
        assert_refused(server, reply, 400, reason)
    assert_refused(server, http.put("/v1/adapters/a", json={}), 400, "multipart/form-data")
    assert_refused(server, push(http, "base", sources[0]), 409, "base model's name")
    for name in ("", "a%2F..%2Ffolder", "%2Fetc", "a%00", "a" * 1025):
        assert_refused(server, push(http, name, sources[0]), 400, "name")
    for params in ({"activate": "maybe"}, {"activte": "false"}):
        assert_refused(server, push(http, "a", sources[0], **params), 400, "activate")


def test_a_refused_push_leaves_the_name_as_it_was(http, sources):
    digest = push(http, "a", sources[1]).json()["digest"]
    assert http.put("/v1/adapters/a", files={CONFIG: b"{}"}).status_code == 400
    assert ask(http, "a") == digest


@pytest.mark.parametrize("name", [CONFIG, WEIGHTS])
def test_a_file_past_its_limit_is_refused_without_waiting_for_its_end(server, name, monkeypatch):
    monkeypatch.setattr(limits, "WEIGHT_BYTES", limits.CONFIG_BYTES)
    with begin_push(server, 1 << 30) as connection:
        connection.sendall(part(name, bytes(limits.CONFIG_BYTES + 100)))
        assert connection.recv(12) == b"HTTP/1.1 400"
    assert server.service.leftovers() == []


def test_a_body_that_declares_too_much_is_refused_unread(server):
    with begin_push(server, 1 << 40) as connection:
        assert connection.recv(12) == b"HTTP/1.1 413"


def begin_push(server, num_bytes):
    url = httpx.URL(server.url)
    connection = socket.create_connection((url.host, url.port), timeout=30)
    head = f"PUT /v1/adapters/a HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Length: {num_bytes}\r\n"
    connection.sendall(f"{head}Content-Type: {MULTIPART['content-type']}\r\n\r\n".encode())
    return connection


def test_a_push_is_streamed_to_disk_and_removed_when_it_is_cut_off(server):
    megabyte = bytes(1 << 20)
    tracemalloc.start()
    with begin_push(server, 1 << 30) as connection:
        connection.sendall(part(WEIGHTS))
        for _ in range(64):
            connection.sendall(megabyte)
        (upload,) = server.service.leftovers()
        wait_until(lambda: (upload / WEIGHTS).stat().st_size > 56 << 20)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 24 << 20
    wait_until(lambda: not server.service.leftovers())
    assert set(server.service.bindings()) == {"folder"}
