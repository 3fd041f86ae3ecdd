"""Tells the user how the start is going, and what to try once the server answers."""

import json
import logging
import os
import shlex
import time
from contextlib import suppress
from urllib.request import ProxyHandler, build_opener

from lora_serve.config import ServerConfig
from lora_serve.errors import UnavailableError
from lora_serve.registry.sources.folders import AdapterFolders

logger = logging.getLogger(__name__)

_HEALTHY_SECONDS = 60


def say(message: str) -> None:
    logger.info("%s", message)


def announce(config: ServerConfig, host: str, port: int, *, is_embedded: bool) -> None:
    """Wait for `/health` to answer, and then say where the server is."""
    url = _url(host, port)
    if _becomes_healthy(url):
        say(f"Serving at {url}. Try:\n\n  {_example_request(config, url)}\n")
    elif is_embedded:
        raise UnavailableError(
            f"the model is loaded, but {url}/health gave no 200 in {_HEALTHY_SECONDS} s"
        )
    else:
        say(f"Deployed, but {url}/health gives no 200 from here. Try it on a node of the cluster")


def _url(host: str, port: int) -> str:
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def _becomes_healthy(url: str) -> bool:
    without_proxy = build_opener(ProxyHandler({}))
    deadline = time.monotonic() + _HEALTHY_SECONDS
    while time.monotonic() < deadline:
        with suppress(OSError), without_proxy.open(f"{url}/health", timeout=5):
            return True
        time.sleep(0.1)
    return False


def _example_request(config: ServerConfig, url: str) -> str:
    """Write a curl command that asks an adapter, or the base model if there is none."""
    adapter_names = set(config.lora_modules)
    if os.path.isdir(config.adapter_dir or ""):
        scan = AdapterFolders(config.adapter_dir).scan(watched=())
        adapter_names.update(scan.names if scan else ())
    model = min(adapter_names, default=config.base_name)
    body = json.dumps({"model": model, "prompt": "The capital of France is", "max_tokens": 16})
    headers = "-H 'Content-Type: application/json'"
    if config.api_key:
        headers += ' -H "Authorization: Bearer $LORA_SERVE_API_KEY"'
    elif config.keys_file:
        headers += ' -H "Authorization: Bearer $LORA_SERVE_ADMIN_KEY"'
    return f"curl {url}/v1/completions {headers} -d {shlex.quote(body)}"
