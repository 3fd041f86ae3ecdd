"""The `lora-serve` command line: its commands, and a flag for each setting."""

import argparse
import logging
import os
import sys
from collections.abc import Callable, Iterable, Sequence
from importlib.metadata import version
from typing import Any, Literal, NoReturn, get_args, get_origin

from lora_serve.commands import admin_client, keys, vllm_command_line
from lora_serve.commands.bench import command
from lora_serve.config import ServerConfig
from lora_serve.errors import LoraServeError

_METAVARS = {
    "served_model_name": "NAME",
    "adapter_dir": "DIR",
    "lora_modules": "NAME=PATH",
    "allow_hub": "PATTERN",
    "chat_template": "FILE",
    "tool_call_parser": "NAME",
    "reasoning_parser": "NAME",
    "state_dir": "DIR_OR_URL",
    "pool_memory": "SIZE",
    "ignore_adapter_settings": "KEY",
    "api_key": "KEY",
    "admin_key": "KEY",
    "keys_file": "FILE",
}
_CHECK_SETTINGS = ("dtype", "quantization", "kernel_backend", "ignore_adapter_settings")
_MORE_ON_FLAGS = "`lora-serve serve --help` lists our flags, and docs/migrating.md vLLM's.\n"

logger = logging.getLogger(__name__)


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command, and return the exit status."""
    try:
        args = parse_arguments(sys.argv[1:] if argv is None else argv)
        return args.run(args)
    except LoraServeError as error:
        print(f"lora-serve: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130


def parse_arguments(argv: Sequence[str]) -> argparse.Namespace:
    """Parse a command line. That of `serve` may be written for vLLM."""
    parser = build_parser()
    if not argv or argv[0] != "serve":
        return parser.parse_args(argv)

    def refuse(problems: Iterable[str]) -> NoReturn:
        lines = [f"lora-serve serve: {problem}\n" for problem in problems]
        parser.exit(2, "".join(lines) + _MORE_ON_FLAGS)

    translation = vllm_command_line.translate(argv[1:])
    if translation.refusals:
        refuse(translation.refusals)
    args, unknown = parser.parse_known_args(["serve", *translation.arguments])
    if unknown:
        refuse([f"unrecognized arguments: {' '.join(unknown)}"])
    args.note = translation.note
    return args


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="lora-serve", description="One base model, any number of LoRA adapters."
    )
    parser.add_argument("--version", action="version", version=version("lora-serve"))
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def add_command(
        name: str, summary: str, run: Callable[[argparse.Namespace], int]
    ) -> argparse.ArgumentParser:
        subparser = commands.add_parser(name, help=summary, description=summary)
        subparser.set_defaults(run=run)
        return subparser

    serve = add_command("serve", "serve a model and its adapters", _serve)
    _add_serve_arguments(serve)
    check = add_command("check", "say what an adapter is, or why it cannot be served", _check)
    _add_check_arguments(check)
    adapters = add_command(
        "adapters", "show, load, push and route on a running server", admin_client.run
    )
    admin_client.add_arguments(adapters)
    keys.add_arguments(add_command("keys", "make a key for a tenant", keys.run))
    bench = add_command("bench", "measure any OpenAI-compatible server", command.run)
    command.add_arguments(bench)
    return parser


def server_config(args: argparse.Namespace) -> ServerConfig:
    """Validate the flags of `serve`."""
    settings = _given_settings(args, ServerConfig.model_fields)
    if args.revision and not os.path.isdir(args.model):
        settings["model"] = f"{args.model}@{args.revision}"
        settings.setdefault("served_model_name", args.model)
    return ServerConfig.parse(settings)


def _given_settings(args: argparse.Namespace, names: Iterable[str]) -> dict[str, Any]:
    values = {name: getattr(args, name, None) for name in names}
    return {name: value for name, value in values.items() if value is not None}


def _add_serve_arguments(parser: argparse.ArgumentParser) -> None:
    fields = dict(ServerConfig.model_fields)
    del fields["keyless_admin"]
    parser.add_argument("model", metavar="MODEL", help=fields.pop("model").description)
    parser.add_argument("--revision", help="The branch, tag or commit of a model on the Hub.")
    parser.add_argument(
        "--host", default="127.0.0.1", help="The address to listen on. (default: %(default)s)"
    )
    parser.add_argument(
        "--port", type=int, default=8000, help="The port to listen on. (default: %(default)s)"
    )
    parser.add_argument(
        "--ray-address", metavar="ADDRESS", help="Use this Ray cluster instead of starting one."
    )
    _add_settings(parser, fields)


def _add_settings(parser: argparse.ArgumentParser, names: Iterable[str]) -> None:
    """Add a flag for each of these fields of `ServerConfig`, with its docstring as the help."""
    for name in names:
        field = ServerConfig.model_fields[name]
        options: dict[str, Any] = {"metavar": _METAVARS.get(name, "N")}
        if get_origin(field.annotation) is Literal:
            options = {"choices": get_args(field.annotation)}
        elif get_origin(field.annotation) in (list, dict):
            options |= {"nargs": "+", "action": "extend"}
        default = f" (default: {field.default})" if isinstance(field.default, int | str) else ""
        flag = "--" + name.replace("_", "-")
        parser.add_argument(flag, help=f"{field.description}{default}", **options)


def _serve(args: argparse.Namespace) -> int:
    # Ray and torch take seconds to import, so only the command that needs one imports it.
    from lora_serve.cluster.launch.launcher import serve_forever
    from lora_serve.cluster.logs import launcher_log

    config = server_config(args)
    with launcher_log(config.log_format):
        if args.note:
            logger.info("%s", args.note)
        if os.environ.get("VLLM_API_KEY") and not (config.api_key or config.keys_file):
            logger.warning("VLLM_API_KEY is not read, so no key is needed; set LORA_SERVE_API_KEY")
        serve_forever(config, args.host, args.port, args.ray_address)
    return 0


def _add_check_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model", metavar="MODEL", help="The base model: a folder or a Hub repository."
    )
    parser.add_argument("adapter", metavar="ADAPTER", help="A folder, a Hub repository or a URL.")
    parser.add_argument(
        "--against-peft",
        action="store_true",
        help="Also run it here and in PEFT, and exit with 1 unless the two agree.",
    )
    _add_settings(parser, _CHECK_SETTINGS)


def _check(args: argparse.Namespace) -> int:
    from lora_serve.commands.check import ComparisonError, check

    options = _given_settings(args, _CHECK_SETTINGS)
    try:
        print(check(args.model, args.adapter, args.against_peft, **options))
    except ComparisonError as error:
        print(error.summary)
        raise
    return 0
