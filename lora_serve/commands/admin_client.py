"""`lora-serve adapters`: show and change the adapters of a running server."""

import argparse
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import quote

from lora_serve.commands.adapters import tables
from lora_serve.commands.adapters.server import Server
from lora_serve.errors import ForbiddenError, LoraServeError

_Action = Callable[[Server, argparse.Namespace], str]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    server = argparse.ArgumentParser(add_help=False)
    server.add_argument(
        "--url", help="the server; the default is $LORA_SERVE_URL, or http://127.0.0.1:8000"
    )
    server.add_argument(
        "--admin-key",
        "--key",
        metavar="KEY",
        help="or a tenant's; the default is $LORA_SERVE_ADMIN_KEY, or else $LORA_SERVE_API_KEY",
    )
    actions = parser.add_subparsers(dest="action", required=True)

    def add_action(name: str, summary: str, act: _Action) -> argparse.ArgumentParser:
        subparser = actions.add_parser(name, parents=[server], help=summary, description=summary)
        subparser.set_defaults(act=act)
        if act is not _list:
            subparser.add_argument("name", metavar="NAME")
        return subparser

    add_action("list", "show every adapter, its state and where it sits", _list)

    load = add_action("load", "serve PATH, a folder, a Hub repository or a URL, as NAME", _load)
    load.add_argument("path", metavar="PATH")
    load.add_argument("--replace", action="store_true", help="even if NAME is in use")
    load.add_argument(
        "--pin", action="store_true", default=None, help="keep it resident on every replica"
    )

    push = add_action("push", "upload FOLDER from this machine as NAME's next version", _push)
    push.add_argument("folder", metavar="FOLDER", type=Path)
    push.add_argument(
        "--stage",
        "--no-activate",
        action="store_true",
        help="only add it to the history, where it can be asked for as NAME@DIGEST",
    )

    add_action("versions", "show NAME's versions, and which of them get its requests", _versions)

    route = add_action("route", "send NAME's requests to other models or versions", _route)
    route.add_argument(
        "targets",
        metavar="TARGET[=WEIGHT]",
        nargs="*",
        help="the base model, a name, NAME@DIGEST, or @DIGEST for a version of NAME; "
        "without any, the route is removed",
    )

    add_action("rollback", "end NAME's canary, or serve what it served before", _rollback)
    add_action("unload", "stop serving NAME, or drop one old version as NAME@DIGEST", _unload)

    pin = add_action("pin", "keep NAME resident on every replica", _pin)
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
        outcome = args.act(Server(url, key), args)
    except LoraServeError as error:
        print(f"error: {tables.printable(str(error))}", file=sys.stderr)
        return 1
    for line in outcome.split("\n"):
        print(tables.printable(line))
    return 0


def _list(server: Server, args: argparse.Namespace) -> str:
    cards = [card for card in server.get("models")["data"] if card["parent"]]
    replicas = None
    with suppress(ForbiddenError):  # a tenant sees its names, but not where they sit
        replicas = server.get("placement")["replicas"]
    return tables.adapters_table(cards, replicas) if cards else "no adapters"


def _load(server: Server, args: argparse.Namespace) -> str:
    # The server has its own working directory.
    is_local = os.path.isdir(args.path)
    path = os.path.abspath(args.path) if is_local else args.path
    options = {"load_inplace": args.replace, "pinned": args.pin}
    try:
        reply = server.post("load_lora_adapter", lora_name=args.name, lora_path=path, **options)
    except ForbiddenError as error:
        if is_local and "--adapter-dir" in str(error):
            raise ForbiddenError(
                f"{error}; `lora-serve adapters push` uploads any folder"
            ) from None
        raise
    return f"loaded {args.name} ({tables.short(reply['digest'])})"


def _push(server: Server, args: argparse.Namespace) -> str:
    from lora_serve.commands.adapters.push import push_folder  # as httpx is, for a quick start

    route = f"adapters/{_in_url(args.name)}?activate={'false' if args.stage else 'true'}"
    digest = push_folder(server, route, args.folder.expanduser())
    return f"{'staged' if args.stage else 'pushed'} {args.name}@{tables.short(digest)}"


def _versions(server: Server, args: argparse.Namespace) -> str:
    return tables.versions_table(_card(server, args.name))


def _route(server: Server, args: argparse.Namespace) -> str:
    targets = [_parse_target(args.name, text) for text in args.targets]
    routed = server.post("route_lora_adapter", lora_name=args.name, targets=targets)["targets"]
    if not routed:
        return f"{args.name} has no route"
    return f"routed {args.name} to {tables.describe_targets(routed)}"


def _rollback(server: Server, args: argparse.Namespace) -> str:
    previous = _card(server, args.name)["previous"]
    if previous is None:
        raise LoraServeError(
            f"{args.name!r} has nothing that it is known to have served before; "
            "`versions` lists what is kept, and `route` goes to any of it"
        )
    if previous == args.name:  # its active version, where a route would hide the folder's changes
        server.post("route_lora_adapter", lora_name=args.name, targets=[])
        digest = _card(server, args.name)["digest"]
        version = f"{args.name}@{tables.short(digest)}" if digest else "its folder"
        return f"rolled {args.name} back to {version}"
    targets = [{"model": previous}]
    routed = server.post("route_lora_adapter", lora_name=args.name, targets=targets)["targets"]
    return f"rolled {args.name} back to {tables.describe_targets(routed)}"


def _unload(server: Server, args: argparse.Namespace) -> str:
    server.post("unload_lora_adapter", lora_name=args.name)
    return f"unloaded {args.name}"


def _pin(server: Server, args: argparse.Namespace) -> str:
    server.post("pin_lora_adapter", lora_name=args.name, pinned=not args.off)
    return f"{'unpinned' if args.off else 'pinned'} {args.name}"


def _card(server: Server, name: str) -> dict[str, Any]:
    return server.get(f"models/{_in_url(name)}")


def _in_url(name: str) -> str:
    """Spell a name as one part of a path. A bare dot would be taken for a step in that path."""
    return quote(os.fsencode(name), safe="").replace(".", "%2E")


def _parse_target(name: str, text: str) -> dict[str, str | float]:
    """Take `TARGET[=WEIGHT]` apart. A name may itself hold a "=", as in `lr=0.1/final`."""
    model, weight = text, 1.0
    before, _, after = text.rpartition("=")
    if before:
        with suppress(ValueError):
            model, weight = before, float(after.removesuffix("%"))
    if not 0 <= weight < float("inf"):
        raise LoraServeError(f"the weight in {text!r} must be a number from 0 up")
    return {"model": name + model if model.startswith("@") else model, "weight": weight}
