"""`lora-serve adapters`: list, load, unload and pin on a running server."""

import argparse
import os
import sys
from collections import Counter
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from lora_serve.errors import LoraServeError

if TYPE_CHECKING:
    import httpx

# A load answers only when the adapter is downloaded and validated.
_TIMEOUT_SECONDS = 600

_Action = Callable[["_Server", argparse.Namespace], str]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    server = argparse.ArgumentParser(add_help=False)
    server.add_argument(
        "--url", help="the server; the default is $LORA_SERVE_URL, or http://127.0.0.1:8000"
    )
    server.add_argument("--admin-key", metavar="KEY", help="the default is $LORA_SERVE_ADMIN_KEY")
    actions = parser.add_subparsers(dest="action", required=True)

    def add_action(name: str, summary: str, act: _Action) -> argparse.ArgumentParser:
        subparser = actions.add_parser(name, parents=[server], help=summary, description=summary)
        subparser.set_defaults(act=act)
        return subparser

    add_action("list", "show every adapter and where it sits", _list)

    load = add_action("load", "serve PATH, a folder, a Hub repository or a URL, as NAME", _load)
    load.add_argument("name", metavar="NAME")
    load.add_argument("path", metavar="PATH")
    load.add_argument("--replace", action="store_true", help="even if NAME is in use")
    load.add_argument(
        "--pin", action="store_true", default=None, help="keep it resident on every replica"
    )

    unload = add_action("unload", "stop serving NAME", _unload)
    unload.add_argument("name", metavar="NAME")

    pin = add_action("pin", "keep NAME resident on every replica", _pin)
    pin.add_argument("name", metavar="NAME")
    pin.add_argument("--off", action="store_true", help="remove the pin")


def run(args: argparse.Namespace) -> int:
    """Carry out one action, print its outcome, and return the exit status."""
    url = args.url or os.environ.get("LORA_SERVE_URL") or "http://127.0.0.1:8000"
    key = (
        args.admin_key
        or os.environ.get("LORA_SERVE_ADMIN_KEY")
        or os.environ.get("LORA_SERVE_API_KEY")
    )
    try:
        print(args.act(_Server(url, key), args))
    except LoraServeError as error:
        print(f"error: {_printable(str(error))}", file=sys.stderr)
        return 1
    return 0


class _Server:
    """Calls a running server's routes. Every failure is a `LoraServeError`."""

    def __init__(self, url: str, key: str | None) -> None:
        # The URL that an OpenAI client is given works too.
        self._url = (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1")
        self._headers = {}
        if key:
            key = key.strip()  # as the server does, since a key read from a file ends in a newline
            if not key.isprintable():  # httpx would refuse it too, and quote it
                raise LoraServeError("the key holds a control character, such as a line break")
            self._headers[b"Authorization"] = f"Bearer {key}".encode()

    def call(self, route: str, body: dict[str, Any] | None = None) -> Any:
        """GET a route under /v1, or POST `body` to it, and return the reply's JSON."""
        import httpx  # only here, so that it does not slow the start of `serve`

        try:
            response = httpx.request(
                "GET" if body is None else "POST",
                f"{self._url}/v1/{route}",
                json=body,
                headers=self._headers,
                timeout=_TIMEOUT_SECONDS,
                follow_redirects=True,
            )
            if response.is_success:
                return response.json()
        except (httpx.HTTPError, httpx.InvalidURL, ValueError) as error:
            raise LoraServeError(f"no lora-serve answers at {self._url}: {error}") from None
        raise LoraServeError(_reason(response))


def _reason(refusal: "httpx.Response") -> str:
    if refusal.status_code == 401:
        return "the key is missing or wrong; give --admin-key or set LORA_SERVE_ADMIN_KEY"
    try:
        return refusal.json()["error"]["message"]
    except (ValueError, KeyError, TypeError):  # not ours, but a proxy's
        return f"{refusal.url} answered {refusal.status_code} {refusal.reason_phrase}"


def _list(server: _Server, args: argparse.Namespace) -> str:
    """Tabulate on how many replicas each adapter is resident, and on how many it is pinned."""
    names = [model["id"] for model in server.call("models")["data"] if model["parent"]]
    replicas = server.call("placement")["replicas"]
    if not names:
        return "no adapters"
    num_resident = Counter(name for replica in replicas for name in replica["resident"])
    num_pinned = Counter(name for replica in replicas for name in replica["pinned"])
    width = max(len(_printable(name)) for name in ["NAME", *names])
    lines = [f"{'NAME':{width}}  RESIDENT  PINNED"]
    for name in names:
        resident = f"{num_resident[name]}/{len(replicas)}"
        pinned = f"{num_pinned[name]}/{len(replicas)}"
        lines.append(f"{_printable(name):{width}}  {resident:8}  {pinned}")
    return "\n".join(lines)


def _load(server: _Server, args: argparse.Namespace) -> str:
    # The server has its own working directory.
    path = os.path.abspath(args.path) if os.path.isdir(args.path) else args.path
    body = {
        "lora_name": args.name,
        "lora_path": path,
        "load_inplace": args.replace,
        "pinned": args.pin,
    }
    digest = server.call("load_lora_adapter", body)["digest"]
    return f"loaded {args.name} ({digest[:12]})"


def _unload(server: _Server, args: argparse.Namespace) -> str:
    server.call("unload_lora_adapter", {"lora_name": args.name})
    return f"unloaded {args.name}"


def _pin(server: _Server, args: argparse.Namespace) -> str:
    server.call("pin_lora_adapter", {"lora_name": args.name, "pinned": not args.off})
    return f"{'unpinned' if args.off else 'pinned'} {args.name}"


def _printable(text: str) -> str:
    """Escape control characters, so that an adapter's name cannot steer the terminal."""
    return "".join(
        character if character.isprintable() else ascii(character)[1:-1] for character in text
    )
