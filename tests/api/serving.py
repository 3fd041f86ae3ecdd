"""The API on a real socket, in a thread of the test process."""

import asyncio
import json
import socket
import threading
import time
import warnings
from contextlib import contextmanager
from dataclasses import dataclass

import httpx
import openai
import uvicorn

from lora_serve.api.app import build_api
from lora_serve.config import ServerConfig
from lora_serve.serving.metering.request_metrics import RequestMetrics


@dataclass
class Server:
    url: str
    service: object
    http: httpx.Client
    client: openai.OpenAI
    loop: asyncio.AbstractEventLoop

    def complete(self, **fields):
        return self.http.post("/v1/completions", json={"model": "base", "prompt": "hi", **fields})

    def chat(self, **fields):
        body = {"model": "base", "messages": [{"role": "user", "content": "hi"}], **fields}
        return self.http.post("/v1/chat/completions", json=body)

    def send_raw(self, path, body):
        """A socket that has sent a request, and that the test reads or closes as it likes."""
        data = json.dumps(body).encode()
        connection = socket.create_connection((self.http.base_url.host, self.http.base_url.port))
        connection.sendall(
            f"POST {path} HTTP/1.1\r\nHost: x\r\nContent-Length: {len(data)}\r\n\r\n".encode()
            + data
        )
        return connection


@contextmanager
def serving(service, tokenizer, **settings):
    defaults = {"model": "base", "api_key": None, "admin_key": None, "keyless_admin": True}
    app = build_api(service, tokenizer, ServerConfig(**defaults | settings), RequestMetrics())
    server = uvicorn.Server(
        uvicorn.Config(app, "127.0.0.1", 0, log_config=None, timeout_graceful_shutdown=2)
    )
    loop = asyncio.new_event_loop()
    thread = threading.Thread(target=loop.run_until_complete, args=[server.serve()], daemon=True)
    thread.start()
    try:
        wait_until(lambda: server.started)
        url = f"http://127.0.0.1:{server.servers[0].sockets[0].getsockname()[1]}"
        with (
            httpx.Client(base_url=url, timeout=60, trust_env=False) as http,
            openai.OpenAI(base_url=f"{url}/v1", api_key="unused", max_retries=0) as client,
        ):
            yield Server(url, service, http, client, loop)
    finally:
        server.should_exit = True
        thread.join(30)  # uvicorn's own limit does not cover all of its shutdown.
        if thread.is_alive():
            warnings.warn("a test server did not shut down, and is left running", stacklevel=1)
        else:
            loop.close()


def wait_until(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.01)
    return result


def events_of(response):
    assert response.headers["content-type"].startswith("text/event-stream"), response.text
    frames = [line.removeprefix("data: ") for line in response.text.splitlines() if line]
    return [frame if frame == "[DONE]" else json.loads(frame) for frame in frames]
