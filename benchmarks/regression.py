"""Measures this checkout beside another, such as a release, in interleaved pairs over HTTP.

git worktree add ../released COMMIT
python benchmarks/regression.py ../released
"""

import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from itertools import pairwise
from pathlib import Path

from harness.comparison.runs import SMOKE, TOUCH, Runs, Size, filled_store
from harness.contenders.servers import LoraServe
from harness.contenders.stage import Stage
from harness.inputs import MODEL, AdapterSet
from harness.pairs import Result, interleave, ratios
from harness.script import Report, add_comparison_arguments, argument_parser

from lora_serve.commands.bench.workloads import Traffic

COMPARE_RUNS = {
    "standard": "lora-serve, many adapters",
    "base": "lora-serve, base",
    "one-adapter": "lora-serve, one adapter",
    "single": "lora-serve, one request",
    "ranks": "mixed ranks",
    "store": "whole store",
    "cold": "p99 ms beside cold loads",
}
"""The runs of our server in compare.py. All but the last count tokens per second."""
CASES = [*COMPARE_RUNS, "chat", "first-reads"]
NUM_CHATS = 30
NUM_FIRST_READS = 6
STREAM_TOKENS = 300


def chats_per_second(server: LoraServe) -> float:
    """Measure one-token chats, in which the server's work around a chat shows the most."""
    body = {"model": MODEL, "messages": [{"role": "user", "content": "Hello"}], "max_tokens": 1}
    server.fetch("/v1/chat/completions", body)
    started = time.perf_counter()
    for _ in range(NUM_CHATS):
        server.fetch("/v1/chat/completions", body)
    return NUM_CHATS / (time.perf_counter() - started)


def longest_pause(server: LoraServe, visitors: list[str]) -> float:
    """Time a stream's longest pause, while each of `visitors` gets a one-token request."""
    (stream,) = Traffic(prompt_tokens=1, output_tokens=STREAM_TOKENS).burst([MODEL])
    visits = [replace(call, at=0.5) for call in TOUCH.burst(visitors)]
    with ThreadPoolExecutor(1) as thread:
        visited = thread.submit(server.send, visits)
        (reply,) = server.send([replace(stream, extra={"return_token_ids": True})])
        visited.result()
    return max(later - earlier for earlier, later in pairwise(reply.arrivals))


def pause_ratios(adapters: AdapterSet, checkout: Path | None) -> list[float]:
    """Compare a stream's longest pause with and without first reads of adapters beside it."""
    samples = []
    with LoraServe("--adapter-dir", adapters.folder, checkout=checkout) as server:
        longest_pause(server, [])  # to warm up
        for first in range(0, len(adapters.names), NUM_FIRST_READS):
            visitors = adapters.names[first : first + NUM_FIRST_READS]
            samples.append(longest_pause(server, visitors) / longest_pause(server, []))
    return samples


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("other", type=Path, help="the root of the other checkout")
    add_comparison_arguments(parser, CASES)
    args = parser.parse_args()

    size = SMOKE if args.smoke else Size()
    sides = {"this": Runs(size), "other": Runs(size, args.other)}
    if {"store", "cold"} & set(args.cases):
        filled_store(sides["other"].small, args.other)  # while no server is waiting

    report = Report(args.json)
    with Stage() as stage:

        def measure(case: str, runs: Runs) -> float:
            if case == "chat":
                return chats_per_second(stage.use(runs.ours))
            return runs.on(stage)[COMPARE_RUNS[case]]()

        for case in args.cases:
            if case == "first-reads":
                continue
            measures = {side: partial(measure, case, runs) for side, runs in sides.items()}
            figures = interleave(measures, args.pairs)
            title = COMPARE_RUNS.get(case, "one-token chats per second")
            report.add(
                Result(f"Here over there: {title}", ratios(figures["this"], figures["other"]))
            )
    if "first-reads" in args.cases:
        ranks = {f"unread-{i}": 64 for i in range(NUM_FIRST_READS * args.pairs)}
        unread = AdapterSet("unread", ranks)
        title = "A stream's longest pause beside first reads, against its longest without"
        report.add(Result(f"{title}, here", pause_ratios(unread, None)))
        report.add(Result(f"{title}, there", pause_ratios(unread, args.other)))
    report.finish()


if __name__ == "__main__":
    main()
