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

from harness.comparison.runs import SMOKE, TOUCH, Size, warm_throughput
from harness.contenders.servers import LoraServe
from harness.contenders.stage import Stage
from harness.inputs import MODEL, AdapterSet, standard_adapters
from harness.pairs import Result, interleave, ratios
from harness.script import Report, add_comparison_arguments, argument_parser

from lora_serve.commands.bench.workloads import Traffic

CASES = {
    "standard": "The standard workload's tokens per second, against the other's",
    "single": "A single request's tokens per second, against the other's",
    "chat": "One-token chats per second, one at a time, against the other's",
    "first-reads": "A stream's longest pause beside first reads, against its longest without",
}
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
    add_comparison_arguments(parser, CASES, default_pairs=9)
    args = parser.parse_args()

    size = SMOKE if args.smoke else Size()
    adapters = standard_adapters(size.num_requests)
    measures = {
        "standard": partial(warm_throughput, traffic=size.traffic, models=adapters.names),
        "single": partial(warm_throughput, traffic=size.traffic, models=adapters.names[:1]),
        "chat": chats_per_second,
    }
    start = partial(LoraServe, "--adapter-dir", adapters.folder)
    starts = {"this": start, "other": partial(start, checkout=args.other)}

    report = Report(args.json)
    with Stage() as stage:

        def run(case: str, side: str) -> float:
            return measures[case](stage.use(starts[side]))

        for case in args.cases:
            if case in measures:
                runs = {side: partial(run, case, side) for side in starts}
                figures = interleave(runs, args.pairs)
                report.add(Result(CASES[case], ratios(figures["this"], figures["other"])))
    if "first-reads" in args.cases:
        ranks = {f"unread-{i}": 64 for i in range(NUM_FIRST_READS * args.pairs)}
        unread = AdapterSet("unread", ranks)
        title = CASES["first-reads"]
        report.add(Result(f"{title}, here", pause_ratios(unread, None)))
        report.add(Result(f"{title}, there", pause_ratios(unread, args.other)))
    report.finish()


if __name__ == "__main__":
    main()
