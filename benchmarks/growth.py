"""Checks that costs grow no faster than the work, from the standard workload to ten times its size.

Work is the least time that this machine's FLOP rate and bandwidth allow. Memory leaves out the page pool,
whose size is fixed.
"""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from harness.comparison.machine import Load, Machine, lora_parameters
from harness.comparison.runs import (
    SMOKE,
    TOUCH,
    Size,
    filled_store,
    seconds_to_first_token,
    warm_throughput,
)
from harness.contenders.servers import LoraServe
from harness.inputs import ATTENTION, small_adapters, variant_adapters
from harness.pairs import Result, interleave, ratios
from harness.planning import step_milliseconds
from harness.script import Report, add_comparison_arguments, argument_parser

from lora_serve.commands.bench.workloads import Traffic

FACTOR = 10
NOISE = 1.1
"""What a ratio that should be 1 is allowed."""


@dataclass(frozen=True)
class Settings:
    size: Size
    pairs: int

    @property
    def usual(self) -> Load:
        """With rank-8 adapters on q, k, v and o, of which the default pool holds ten times as many."""
        size = self.size
        parameters = lora_parameters(8, ATTENTION)
        return Load(
            size.requests, size.prompt_tokens, size.output_tokens, size.requests, parameters
        )


def grow(title: str, small: Load, large: Load, settings: Settings) -> Iterator[Result]:
    machine = Machine.measure()
    work = machine.least_seconds(large) / machine.least_seconds(small)
    adapters = small_adapters(settings.size.stored)
    memory: dict[Load, int] = {}

    def seconds(load: Load) -> float:
        models = list(
            itertools.islice(itertools.cycle(adapters.names[: load.adapters]), load.requests)
        )
        rate = warm_throughput(server, Traffic(load.prompt_tokens, load.output_tokens), models)
        memory.setdefault(load, sum(server.memory()))
        return load.requests * load.output_tokens / rate

    with LoraServe("--adapter-dir", adapters.folder) as server:
        times = interleave(
            {"usual s": lambda: seconds(small), "grown s": lambda: seconds(large)}, settings.pairs
        )
    title = f"Ten times the {title} ({work:.1f} x the work)"
    yield Result(f"{title}, time", ratios(times["grown s"], times["usual s"]), at_most=work * NOISE)
    yield Result(f"{title}, memory", [memory[large] / memory[small]], at_most=work * NOISE)


def prompt(settings: Settings) -> Iterator[Result]:
    usual = settings.usual
    return grow(
        "prompt length", usual, replace(usual, prompt_tokens=FACTOR * usual.prompt_tokens), settings
    )


def concurrency(settings: Settings) -> Iterator[Result]:
    usual = settings.usual
    return grow("concurrency", usual, replace(usual, requests=FACTOR * usual.requests), settings)


def adapters(settings: Settings) -> Iterator[Result]:
    """Both sides have enough requests to use every adapter."""
    usual = replace(settings.usual, requests=FACTOR * settings.usual.requests)
    return grow("adapters", usual, replace(usual, adapters=FACTOR * usual.adapters), settings)


def planning(settings: Settings) -> Iterator[Result]:
    plan, apply = zip(*(step_milliseconds(256) for _ in range(settings.pairs)), strict=True)
    yield Result("Scheduling and planning a step of 256 sequences", plan, at_most=1, unit="ms")
    yield Result("Taking that step's result", apply, unit="ms")


def start_up(settings: Settings) -> Iterator[Result]:
    def start_with(count: int) -> Callable[[], float]:
        stored = small_adapters(count)
        flags = ("--state-dir", filled_store(stored), "--adapter-dir", stored.folder)
        return lambda: seconds_to_first_token(lambda: LoraServe(*flags), stored.names[0])

    few, many = settings.size.requests, settings.size.stored
    times = interleave({"few s": start_with(few), "many s": start_with(many)}, settings.pairs)
    yield Result(
        f"Start-up with {many} adapters, against {few}",
        ratios(times["many s"], times["few s"]),
        at_most=NOISE,
    )


def variants(settings: Settings) -> Iterator[Result]:
    plain, others = small_adapters(settings.size.requests), variant_adapters()

    def alone() -> float:
        return warm_throughput(server, settings.size.traffic, plain.names)

    def beside_variants() -> float:
        for folder in others:
            server.load(folder.name, folder, pinned=True)
        server.send(TOUCH.burst([folder.name for folder in others]))
        rate = alone()
        for folder in others:
            server.unload(folder.name)
        return rate

    modules = [f"{name}={plain.folder / name}" for name in plain.names]
    with LoraServe("--adapter-dir", others[0].parent, "--lora-modules", *modules) as server:
        rates = interleave({"alone": alone, "beside variants": beside_variants}, settings.pairs)
    title = "Plain LoRAs' time with DoRA, biases, an embedding, a head and Medusa resident"
    yield Result(title, ratios(rates["alone"], rates["beside variants"]), at_most=NOISE)


CASES = {
    case.__name__: case for case in (planning, variants, prompt, concurrency, adapters, start_up)
}


def main() -> None:
    parser = argument_parser(__doc__)
    add_comparison_arguments(parser, CASES, pairs=3)
    args = parser.parse_args()

    report = Report(args.json)
    settings = Settings(SMOKE if args.smoke else Size(), args.pairs)
    for name in args.cases:
        for result in CASES[name](settings):
            report.add(result)
    report.finish()


if __name__ == "__main__":
    main()
