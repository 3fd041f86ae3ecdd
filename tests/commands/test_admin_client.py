"""How `lora-serve adapters` sends its key. tests/api/ops/test_admin.py runs its actions."""

import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from lora_serve.cli import main


class Recorder(BaseHTTPRequestHandler):
    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        self.server.credentials.append(self.headers["Authorization"].encode("latin-1"))
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps({}).encode())


@pytest.fixture
def server(monkeypatch):
    with HTTPServer(("127.0.0.1", 0), Recorder) as server:
        server.credentials = []
        monkeypatch.setenv("LORA_SERVE_URL", f"127.0.0.1:{server.server_port}")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def test_a_key_from_a_file_is_sent_in_utf_8_without_its_newline(server):
    assert main(["adapters", "unload", "poet", "--admin-key", "clé-港\n"]) == 0
    assert server.credentials == ["Bearer clé-港".encode()]


def test_a_key_that_no_header_can_carry_is_refused_and_not_shown(server, capsys):
    assert main(["adapters", "unload", "poet", "--admin-key", "secret\nmore"]) == 1
    message = capsys.readouterr().err
    assert "line break" in message
    assert "secret" not in message
    assert server.credentials == []
