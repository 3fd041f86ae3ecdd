"""Measures how costs grow with the work, from the standard workload to ten times its size.

Work is the least time that this machine's FLOP rate and bandwidth allow. Memory leaves out the page
pool, whose size is fixed.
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


@dataclass(frozen=True)
class Settings:
    """What every case is given."""

    size: Size
    num_pairs: int

    @property
    def usual(self) -> Load:
        """The standard load, with adapters small enough for the pool to hold ten times as many."""
        return Load(
            num_requests=self.size.num_requests,
            prompt_tokens=self.size.prompt_tokens,
            output_tokens=self.size.output_tokens,
            num_adapters=self.size.num_requests,
            parameters_per_adapter=lora_parameters(8, ATTENTION),
        )


def grow(title: str, small: Load, large: Load, settings: Settings) -> Iterator[Result]:
    """Compare the time and the memory of two loads on one server."""
    machine = Machine.measure()
    work = machine.least_seconds(large) / machine.least_seconds(small)
    adapters = small_adapters(settings.size.num_stored)
    memory: dict[Load, int] = {}

    def seconds(load: Load) -> float:
        in_turn = itertools.cycle(adapters.names[: load.num_adapters])
        models = list(itertools.islice(in_turn, load.num_requests))
        rate = warm_throughput(server, Traffic(load.prompt_tokens, load.output_tokens), models)
        memory.setdefault(load, sum(server.memory()))
        return load.num_requests * load.output_tokens / rate

    with LoraServe("--adapter-dir", adapters.folder) as server:
        runs = {"usual s": lambda: seconds(small), "grown s": lambda: seconds(large)}
        times = interleave(runs, settings.num_pairs)
    title = f"Ten times the {title} ({work:.1f} x the work)"
    yield Result(f"{title}, time", ratios(times["grown s"], times["usual s"]))
    yield Result(f"{title}, memory", [memory[large] / memory[small]])


def prompt(settings: Settings) -> Iterator[Result]:
    usual = settings.usual
    grown = replace(usual, prompt_tokens=FACTOR * usual.prompt_tokens)
    return grow("prompt length", usual, grown, settings)


def concurrency(settings: Settings) -> Iterator[Result]:
    usual = settings.usual
    grown = replace(usual, num_requests=FACTOR * usual.num_requests)
    return grow("concurrency", usual, grown, settings)


def adapters(settings: Settings) -> Iterator[Result]:
    # Both sides have enough requests to use every adapter.
    usual = replace(settings.usual, num_requests=FACTOR * settings.usual.num_requests)
    grown = replace(usual, num_adapters=FACTOR * usual.num_adapters)
    return grow("adapters", usual, grown, settings)


def planning(settings: Settings) -> Iterator[Result]:
    """Time the engine's own share of a step, with no model behind it."""
    plan, apply = zip(*(step_milliseconds(256) for _ in range(settings.num_pairs)), strict=True)
    yield Result("Scheduling and planning a step of 256 sequences", plan, unit="ms")
    yield Result("Taking that step's result", apply, unit="ms")


def start_up(settings: Settings) -> Iterator[Result]:
    """Compare the start of a server with many stored adapters and with few."""

    def start_with(num_adapters: int) -> Callable[[], float]:
        stored = small_adapters(num_adapters)
        flags = ("--state-dir", filled_store(stored), "--adapter-dir", stored.folder)
        return lambda: seconds_to_first_token(lambda: LoraServe(*flags), stored.names[0])

    few = settings.size.num_requests
    many = settings.size.num_stored
    times = interleave({"few s": start_with(few), "many s": start_with(many)}, settings.num_pairs)
    yield Result(
        f"Start-up with {many} adapters, against {few}", ratios(times["many s"], times["few s"])
    )


def variants(settings: Settings) -> Iterator[Result]:
    """Measure what plain LoRAs pay while adapters of the other kinds are loaded but idle."""
    plain = small_adapters(settings.size.num_requests)
    others = variant_adapters()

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
        rates = interleave({"alone": alone, "beside variants": beside_variants}, settings.num_pairs)
    title = "Plain LoRAs' time with DoRA, biases, an embedding, a head and Medusa resident"
    yield Result(title, ratios(rates["alone"], rates["beside variants"]))


CASES = {
    case.__name__: case for case in (planning, variants, prompt, concurrency, adapters, start_up)
}


def main() -> None:
    parser = argument_parser(__doc__)
    add_comparison_arguments(parser, CASES)
    args = parser.parse_args()

    report = Report(args.json)
    settings = Settings(SMOKE if args.smoke else Size(), args.pairs)
    for name in args.cases:
        for result in CASES[name](settings):
            report.add(result)
    report.finish()


if __name__ == "__main__":
    main()
