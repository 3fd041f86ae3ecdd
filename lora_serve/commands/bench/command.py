"""`lora-serve bench`: measure an OpenAI-compatible server under many-adapter traffic."""

import argparse
import asyncio
import importlib.util
import json
import math
import os
import random
import sys
from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from lora_serve.commands.bench.client import Client
from lora_serve.commands.bench.summary import Summary, format_table
from lora_serve.commands.bench.workloads import FIRST_TOKEN, POPULARITY, Call, Traffic
from lora_serve.errors import ConfigError

WORKLOADS = [*POPULARITY, "trace"]
RECORDED_SETTINGS = (
    "requests",
    "concurrency",
    "prompt_tokens",
    "output_tokens",
    "rate",
    "zipf",
    "cold",
    "seed",
)
PLOT_FORMATS = (".png", ".svg", ".pdf")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    def option(flag: str, kind: Callable[[str], object], default: object, text: str) -> None:
        shown = "" if default is None else " (default: %(default)s)"
        parser.add_argument(flag, type=kind, default=default, help=text + shown)

    option("--url", str, "http://127.0.0.1:8000", "the server")
    option("--api-key", str, None, "the server's key (default: $LORA_SERVE_API_KEY)")
    parser.add_argument(
        "--models",
        nargs="+",
        metavar="NAME",
        help="most popular first (default: every adapter served)",
    )
    parser.add_argument(
        "--workloads", nargs="+", choices=WORKLOADS, default=WORKLOADS, help="(default: all)"
    )
    option("--requests", _above(0, int), 32, "requests in each workload")
    option("--concurrency", _above(0, int), 16, "requests in flight; the trace has no limit")
    option("--prompt-tokens", _above(0, int), 64, "prompt length; the mean in the trace")
    option("--output-tokens", _above(0, int), 32, "reply length; the mean in the trace")
    option("--rate", _above(0, float), 2.0, "mean arrivals per second in the trace")
    option("--zipf", _above(0, float), 1.0, "exponent of the adapters' popularity in the trace")
    option(
        "--vocab-size", _above(FIRST_TOKEN, int), 30_000, "prompts are random token ids below this"
    )
    option("--seed", int, None, "repeat a run's requests; a prefix cache may then serve them")
    option("--extra-body", _json_object, None, "a JSON object to merge into each request")
    option("--timeout", _above(0, float), 600, "seconds before a request counts as failed")
    parser.add_argument(
        "--cold", action="store_true", help="do not call each adapter once before timing"
    )
    option("--json", Path, None, "write the results to this file")
    option("--plot", Path, None, f"draw the results to this file ({', '.join(PLOT_FORMATS)})")


def run(args: argparse.Namespace) -> int:
    """Run the workloads and report on them. The exit status is 1 if any request failed."""
    _check_outputs(args)
    summaries = asyncio.run(_measure(args))
    print(format_table(summaries))
    for name, summary in summaries.items():
        for error, count in list(summary.errors.items())[:5]:
            print(f"{name}: {count} failed: {error!r}", file=sys.stderr)
        if summary.cut_short:
            print(
                f"{name}: {summary.cut_short} replies ended early despite ignore_eos",
                file=sys.stderr,
            )
    if args.json:
        results = {
            "settings": {name: getattr(args, name) for name in RECORDED_SETTINGS},
            "workloads": {name: asdict(summary) for name, summary in summaries.items()},
        }
        args.json.write_text(json.dumps(results, indent=2) + "\n")
    if args.plot:
        from lora_serve.commands.bench.plot import draw

        draw(summaries, args.plot)
    return int(any(summary.errors for summary in summaries.values()))


def _check_outputs(args: argparse.Namespace) -> None:
    """Check the output paths before the run, so that its results are not lost."""
    for path in filter(None, (args.json, args.plot)):
        if path.is_dir() or not path.parent.is_dir():
            raise ConfigError(f"cannot write {path}: expected a file in a folder that exists")
    if args.plot and args.plot.suffix.lower() not in PLOT_FORMATS:
        raise ConfigError(f"--plot must end in one of {', '.join(PLOT_FORMATS)}")
    if args.plot and not importlib.util.find_spec("matplotlib"):
        raise ConfigError("--plot needs matplotlib: pip install 'lora-serve[plot]'")


async def _measure(args: argparse.Namespace) -> dict[str, Summary]:
    """Run each workload in turn. Unless `--cold` is given, its adapters are called once first."""
    rng = random.Random(args.seed)
    traffic = Traffic(args.prompt_tokens, args.output_tokens, args.vocab_size, rng)
    warm_up = replace(traffic, prompt_tokens=1, output_tokens=1)
    api_key = args.api_key or os.environ.get("LORA_SERVE_API_KEY")

    def with_extra_body(calls: list[Call]) -> list[Call]:
        return [replace(call, extra=args.extra_body or {}) for call in calls]

    summaries = {}
    async with Client(args.url, api_key, args.timeout) as client:
        adapters = args.models or await client.adapters()
        if not adapters:
            raise ConfigError(f"{args.url} lists no models; name some with --models")
        for workload in dict.fromkeys(args.workloads):
            print(f"Running {workload}", file=sys.stderr)
            if workload == "trace":
                calls = traffic.trace(adapters, args.requests, args.rate, args.zipf)
                concurrency = None
            else:
                calls = traffic.punica(workload, adapters, args.requests)
                concurrency = args.concurrency
            if not args.cold:
                models = sorted({call.model for call in calls})
                await client.run(with_extra_body(warm_up.burst(models)), args.concurrency)
            replies = await client.run(with_extra_body(calls), concurrency)
            summaries[workload] = Summary.of(replies)
    return summaries


def _above(floor: int, kind: type[int] | type[float]) -> Callable[[str], float]:
    """Make an argparse type for finite numbers above `floor`."""

    def number(text: str) -> float:
        value = kind(text)
        if not floor < value < math.inf:
            raise argparse.ArgumentTypeError(f"must be above {floor}, got {text}")
        return value

    return number


def _json_object(text: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"not JSON: {error}") from None
    if not isinstance(value, dict):
        raise argparse.ArgumentTypeError("must be a JSON object")
    return value
