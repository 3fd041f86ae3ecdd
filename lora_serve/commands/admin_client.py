"""`lora-serve adapters`: list, load, unload and pin on a running server."""

import argparse
import json
import os
import sys
import urllib.error
import urllib.request
from collections import Counter
from http.client import HTTPException
from typing import Any

from lora_serve.errors import LoraServeError

# A load answers only when the adapter is downloaded and validated.
_TIMEOUT_SECONDS = 600


def add_arguments(parser: argparse.ArgumentParser) -> None:
    server = argparse.ArgumentParser(add_help=False)
    server.add_argument(
        "--url", help="the server; the default is $LORA_SERVE_URL, or http://127.0.0.1:8000"
    )
    server.add_argument("--admin-key", metavar="KEY", help="the default is $LORA_SERVE_ADMIN_KEY")
    actions = parser.add_subparsers(dest="action", required=True)

    def action(name: str, meaning: str, *positionals: str) -> argparse.ArgumentParser:
        subparser = actions.add_parser(name, parents=[server], help=meaning, description=meaning)
        for positional in positionals:
            subparser.add_argument(positional, metavar=positional.upper())
        return subparser

    action("list", "show every adapter and where it sits")
    load = action(
        "load", "serve PATH, a folder, a Hub repository or a URL, as NAME", "name", "path"
    )
    load.add_argument("--replace", action="store_true", help="even if NAME is in use")
    load.add_argument(
        "--pin", action="store_true", default=None, help="keep it resident on every replica"
    )
    action("unload", "stop serving NAME", "name")
    pin = action("pin", "keep NAME resident on every replica", "name")
    pin.add_argument("--off", action="store_true", help="remove the pin")


def run(args: argparse.Namespace) -> int:
    url = args.url or os.environ.get("LORA_SERVE_URL") or "http://127.0.0.1:8000"
    key = (
        args.admin_key
        or os.environ.get("LORA_SERVE_ADMIN_KEY")
        or os.environ.get("LORA_SERVE_API_KEY")
    )
    act = {"list": _list, "load": _load, "unload": _unload, "pin": _pin}[args.action]
    try:
        print(act(_Server(url, key), args))
    except LoraServeError as error:
        print(f"error: {_printable(str(error))}", file=sys.stderr)
        return 1
    return 0


class _Server:
    def __init__(self, url: str, key: str | None) -> None:
        # The URL that an OpenAI client is given works too.
        self._url = (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1")
        self._key = key

    def call(self, route: str, body: dict[str, Any] | None = None) -> Any:
        data = None if body is None else json.dumps(body).encode()
        try:
            request = urllib.request.Request(
                f"{self._url}/v1/{route}", data, {"Content-Type": "application/json"}
            )
            if self._key:
                key = "".join(self._key.strip().splitlines()).encode().decode("latin-1")
                request.add_unredirected_header("Authorization", f"Bearer {key}")
            with urllib.request.urlopen(request, timeout=_TIMEOUT_SECONDS) as response:
                return json.load(response)
        except urllib.error.HTTPError as refusal:
            raise LoraServeError(_reason(refusal)) from None
        except (OSError, ValueError, HTTPException) as error:
            raise LoraServeError(
                f"no lora-serve answers at {self._url}: {getattr(error, 'reason', error)}"
            ) from None


def _reason(refusal: urllib.error.HTTPError) -> str:
    if refusal.code == 401:
        return "the key is missing or wrong; give --admin-key or set LORA_SERVE_ADMIN_KEY"
    try:
        return json.load(refusal)["error"]["message"]
    except (ValueError, KeyError, TypeError):
        return f"{refusal.url} answered {refusal.code} {refusal.reason}"


def _list(server: _Server, args: argparse.Namespace) -> str:
    names = [model["id"] for model in server.call("models")["data"] if model["parent"]]
    replicas = server.call("placement")["replicas"]
    if not names:
        return "no adapters"
    columns = [["NAME", *map(_printable, names)]]
    for state in ("resident", "pinned"):
        copies = Counter(name for replica in replicas for name in replica[state])
        columns.append([state.upper(), *(f"{copies[name]}/{len(replicas)}" for name in names)])
    width = max(map(len, columns[0]))
    return "\n".join(
        f"{name:{width}}  {resident:8}  {pinned}"
        for name, resident, pinned in zip(*columns, strict=True)
    )


def _load(server: _Server, args: argparse.Namespace) -> str:
    # The server has its own working directory.
    path = os.path.abspath(args.path) if os.path.isdir(args.path) else args.path
    body = {
        "lora_name": args.name,
        "lora_path": path,
        "load_inplace": args.replace,
        "pinned": args.pin,
    }
    return f"loaded {args.name} ({server.call('load_lora_adapter', body)['digest'][:12]})"


def _unload(server: _Server, args: argparse.Namespace) -> str:
    server.call("unload_lora_adapter", {"lora_name": args.name})
    return f"unloaded {args.name}"


def _pin(server: _Server, args: argparse.Namespace) -> str:
    server.call("pin_lora_adapter", {"lora_name": args.name, "pinned": not args.off})
    return f"{'unpinned' if args.off else 'pinned'} {args.name}"


def _printable(text: str) -> str:
    """A name must not steer the terminal."""
    return "".join(
        character if character.isprintable() else ascii(character)[1:-1] for character in text
    )
