"""Measures lora-serve beside llama.cpp and PEFT, and beside itself, in one run.

The standard workload is SmolLM2-135M-Instruct with rank-16 adapters on all seven projections, and
16 requests at once, each with 64 fresh prompt tokens and 32 greedy output tokens. Throughput is
output tokens per second, prefill included. Servers are measured over HTTP, streaming.

The first run builds llama-server, which needs PyPI, cmake and a C++ compiler, and writes about 9 GB
to ~/.cache/lora-serve. Later runs need no network. Linux only.
"""

from dataclasses import asdict
from pathlib import Path

from harness.comparison import chart
from harness.comparison.cases import CASES, Case, labels, sharing_runs
from harness.comparison.machine import Load, Machine, lora_parameters
from harness.comparison.runs import (
    SMOKE,
    Runs,
    Size,
    filled_store,
    seconds_to_first_token,
    warm_throughput,
)
from harness.contenders import llama_build
from harness.contenders.processes import MIB
from harness.contenders.stage import Stage
from harness.inputs import MODEL, base_model
from harness.pairs import Result, interleave
from harness.script import Report, add_comparison_arguments, argument_parser


def prepare(runs: Runs, cases: list[Case]) -> None:
    """Do all the slow work first, while no server is waiting and nothing is being timed."""
    base_model().folder(weights=True)
    if any(label.startswith("llama.cpp") for label in labels(cases)):
        llama_build.server_binary()
        llama_build.gguf_model()
        llama_build.gguf_adapters(runs.standard)
    if CASES["ranks"] in cases:
        _ = runs.ranked.folder
    if CASES["store"] in cases or CASES["cold"] in cases:
        filled_store(runs.small)


def ceilings(machine: Machine, size: Size) -> dict[str, float]:
    """Compute the tokens per second that the hardware allows each workload."""

    def ceiling(num_requests: int, num_adapters: int) -> float:
        parameters = lora_parameters(rank=16) if num_adapters else 0
        load = Load(num_requests, size.prompt_tokens, size.output_tokens, num_adapters, parameters)
        return machine.ceiling(load)

    return {
        "many adapters": ceiling(size.num_requests, num_adapters=size.num_requests),
        "one adapter": ceiling(size.num_requests, num_adapters=1),
        "base": ceiling(size.num_requests, num_adapters=0),
        "one request": ceiling(1, num_adapters=1),
    }


def measure(runs: Runs, group: list[Case], num_pairs: int) -> dict[str, list[float]]:
    """Take the figures of the runs that a group of cases needs."""
    with Stage() as stage:
        needed = {label: run for label, run in runs.on(stage).items() if label in labels(group)}
        return interleave(needed, num_pairs)


def worker_memory(runs: Runs) -> Result:
    with runs.ours() as server:
        warm_throughput(server, runs.size.traffic, runs.standard.names)
        num_bytes = server.memory().worker
    return Result("The worker's memory beyond its pool", [num_bytes // MIB], unit="MiB")


def restart(runs: Runs, *, started_before: bool) -> Result:
    """Time a start that finds the kernels compiled and the files cached."""
    if not started_before:
        runs.ours().close()
    seconds = seconds_to_first_token(runs.ours, runs.standard.names[0])
    return Result("A second start, to its first token", [seconds], unit="s")


def main() -> None:
    parser = argument_parser(__doc__)
    add_comparison_arguments(parser, [*CASES, "memory", "restart"])
    parser.add_argument("--plot", type=Path, help="draw the throughputs to this file")
    parser.add_argument("--prepare", action="store_true", help="only fill the cache")
    args = parser.parse_args()

    runs = Runs(SMOKE if args.smoke else Size())
    cases = [case for name, case in CASES.items() if name in args.cases]
    report = Report(args.json)
    prepare(runs, cases)
    if args.prepare:
        return

    report.note(model=MODEL, size=asdict(runs.size), llama_cpp_python=llama_build.VERSION)
    machine = Machine.measure()
    figures: dict[str, list[float]] = {}
    for group in sharing_runs(cases):
        figures |= measure(runs, group, args.pairs)
        report.note(runs=figures)
        for case in group:
            report.add(case.result(figures))
        machine = machine.at_its_best()

    limits = ceilings(machine, runs.size)
    print(machine)
    for name, limit in limits.items():
        print(f"Ceiling, {name}: {limit:.0f} tokens/s")
    report.note(machine=asdict(machine), ceilings=limits)

    if "memory" in args.cases:
        report.add(worker_memory(runs))
    if "restart" in args.cases:
        report.add(restart(runs, started_before=set(args.cases) != {"restart"}))
    report.finish()
    if args.plot:
        args.plot.parent.mkdir(parents=True, exist_ok=True)
        chart.draw(figures, limits, f"{MODEL}\n{machine}", args.plot)


if __name__ == "__main__":
    main()
