"""Counts what a GPU would be given at Llama-3-8B's shapes. It needs no GPU, and takes minutes.

attention  How often each of attention's programs loops, with one long context among short ones.
           The real kernels run in Triton's interpreter.
launches   The kernels and copies that the host launches for a step that admits a prompt. The real
           worker runs on the meta device.
"""

import os

os.environ["TRITON_INTERPRET"] = "1"

import statistics
import sys
from collections.abc import Callable, Iterator

from harness.gpu import counts
from harness.gpu.kernels import attention
from harness.gpu.model import LLAMA_3_8B
from harness.pairs import Result
from harness.script import Report, argument_parser

from lora_kernels.triton.chip import H100, L4
from lora_serve.engine.sampling_params import SamplingParams


def count_turns() -> Iterator[Result]:
    decodes = attention.decodes(1, 8000) + attention.decodes(63, 500)
    for name, step, chip in [
        ("on an H100", decodes, H100),
        ("on an L4", decodes, L4),
        ("and a prompt of 100, on an H100", [*decodes, range(100)], H100),
    ]:
        turns = counts.attention_turns(attention.FULL, step, chip)
        title = f"One context of 8,000 among 63 of 500 {name}"
        yield Result(f"{title}, the longest loop", [max(turns)], unit="turns")
        yield Result(f"{title}, over the mean", [max(turns) / statistics.mean(turns)], at_most=2)


def count_launches() -> Iterator[Result]:
    step = counts.MixedStep(LLAMA_3_8B, num_decodes=32, prompt_len=100)
    greedy = SamplingParams(temperature=0)
    title = "32 decodes with distinct adapters and a prompt of 100"
    outside = step.launches(greedy, has_graphs=True)
    print("Outside the graph:", *outside)
    yield Result(f"{title}, outside the graph", [len(outside)], at_most=20, unit="launches")
    sampled = step.launches(SamplingParams(top_p=0.9), has_graphs=True)
    yield Result(f"{title}, the same with top-p", [len(sampled)], unit="launches")
    eager = step.launches(greedy, has_graphs=False)
    yield Result(f"{title}, without graphs", [len(eager)], unit="launches")


PARTS: dict[str, Callable[[], Iterator[Result]]] = {
    "attention": count_turns,
    "launches": count_launches,
}


def main() -> int:
    parser = argument_parser(__doc__)
    parser.add_argument(
        "--parts", nargs="+", choices=PARTS, default=list(PARTS), help="the default is all"
    )
    options = parser.parse_args()
    report = Report(options.json)
    for name in options.parts:
        for result in PARTS[name]():
            report.add(result)
    return 0 if report.finish() else 1


if __name__ == "__main__":
    sys.exit(main())
