"""Checks and measures the GPU path on every GPU that it finds. It needs no Ray and no download.

accuracy  The whole engine in 16 bits and on int4, at Llama-3-8B's widths with random weights,
          against transformers and PEFT, or against the formula in plain torch.
speed     The whole engine at Llama-3-8B's shapes, with as many of its layers as the card holds,
          against the three targets.
attention Attention alone: decode, one long context among short ones, and prompts.
quantized The quantised product alone, for each kind of weight, beside cuBLAS in 16 bits.
operator  The LoRA operator at width 4096 on Punica's workloads, beside gather + bmm and a loop.
delta_net The gated delta net at Qwen3.5-9B's shape, in decode and prefill, beside plain torch.
tests     The tests of tests/gpu that use the device.
sweep     Tries other tile sizes, and prints the fastest. It runs only if --parts names it.

With --smoke it runs at a toy size, which also works on the CPU with TRITON_INTERPRET=1.
"""

import os
import statistics
import subprocess
import sys
import time
import traceback
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple, TypeVar

import torch
import triton
from harness.gpu import accuracy, speed
from harness.gpu.kernels import attention, delta_net, operator, quantized, sweep
from harness.gpu.kernels.timer import Timer
from harness.gpu.reference import best_reference
from harness.pairs import Result
from harness.script import Report, argument_parser

from lora_serve.worker.graphs import GPU_MIXED_SIZES

ROOT = Path(__file__).parents[1]
DEVICE_TESTS = [
    "tests/gpu/test_triton_kernels.py",
    "tests/gpu/test_attention_plan.py",
    "tests/gpu/test_quantized_product.py",
    "tests/gpu/test_comparison.py",
    "tests/gpu/test_generation.py",
]
SMOKE_TESTS = ["tests/gpu/test_triton_kernels.py::test_a_view_is_refused"]
BYTES_PER_TEST_WORKER = 10 * 2**30
"""One test places pages beyond 8 GiB."""

Row = TypeVar("Row", bound=NamedTuple)


@dataclass(frozen=True)
class Bench:
    report: Report
    device: torch.device
    is_smoke: bool

    @property
    def on_gpu(self) -> bool:
        return self.device.type == "cuda"

    @property
    def tp_sizes(self) -> list[int]:
        return sorted({1, torch.cuda.device_count()}) if self.on_gpu else [2]

    @property
    def backend(self) -> str:
        """Triton's interpreter would take many minutes over a whole engine."""
        return "triton" if self.on_gpu else "portable"

    def add(self, heading: str, results: Iterable[Result]) -> None:
        for result in results:
            self.report.add(replace(result, title=f"{heading}, {result.title}"))


def check_accuracy(bench: Bench) -> None:
    size = accuracy.SMOKE if bench.is_smoke else accuracy.FULL
    reference = best_reference()
    bench.report.note(reference=reference.name)
    cases = [("bfloat16", "int4", bench.tp_sizes[-1])]
    if bench.on_gpu:
        cases += [("bfloat16", None, tp_size) for tp_size in bench.tp_sizes]
        cases.append(("float16", None, bench.tp_sizes[-1]))
    start_ups = {}
    for dtype, quantization, tp_size in cases:
        size = size._replace(quantization=quantization)
        run, started = accuracy.generate(size, dtype, tp_size, bench.backend)
        heading = f"Accuracy in {quantization or dtype}, tensor parallel {tp_size}"
        start_ups[heading] = started.notes
        bench.report.note(collective=started.collective, start_ups=start_ups)
        bench.add(heading, accuracy.judge(run.replies, size, dtype, reference, bench.device))

        mixed = [step for step in run.steps if step.is_mixed]
        num_small = sum(step.num_tokens <= GPU_MIXED_SIZES[-1] for step in mixed)
        results = [
            Result("mixed steps", [len(mixed)], at_least=1, unit=""),
            Result("mixed steps that fit a graph", [num_small], at_least=1, unit=""),
            Result("fallbacks", [len(started.fallbacks)], at_most=0, unit=""),
            Result("has graphs", [int(started.has_graphs)], at_least=int(bench.on_gpu), unit=""),
        ]
        bench.add(heading, results)


def measure_speed(bench: Bench) -> None:
    with torch.inference_mode():
        timer = Timer(bench.device)
    hardware = speed.Hardware(timer.bytes_per_second, timer.flops)
    bench.report.note(**hardware._asdict())
    del timer
    accuracy.release_memory()

    for tp_size in bench.tp_sizes:
        size = speed.SMOKE
        if not bench.is_smoke:
            free_bytes = torch.cuda.mem_get_info(bench.device)[0]
            size = speed.sized_to(speed.FULL, free_bytes, tp_size)
        heading = f"Speed with {size.model['num_hidden_layers']} layers, tensor parallel {tp_size}"
        bench.add(heading, speed.measure(size, tp_size, bench.backend, hardware))


# Torch ties state of its first capture to the mode that it ran in, and steps run in inference mode.
@torch.inference_mode()
def measure_attention(bench: Bench) -> None:
    size = attention.SMOKE if bench.is_smoke else attention.FULL
    rows = print_table(attention.measure(Timer(bench.device), size))
    bench.report.note(attention=[row._asdict() for row in rows])

    worst_error = max(row.error for row in rows)
    results = [Result("worst error beside the formula", [worst_error], at_most=0.01)]
    for row in rows:
        results.append(Result(f"{row.step}, time over the floor", [row.ours_us / row.floor_us]))
    bench.add("Attention", results)


@torch.inference_mode()
def measure_quantized(bench: Bench) -> None:
    size = quantized.SMOKE if bench.is_smoke else quantized.FULL
    rows = print_table(quantized.measure(Timer(bench.device), size))
    bench.report.note(quantized=[row._asdict() for row in rows])

    results = [Result("worst error beside cuBLAS", [max(row.error for row in rows)], at_most=0.02)]
    for row in rows:
        if row.rows == 1:
            title = f"{row.kind}, one row's time over the floor"
            results.append(Result(title, [row.ours_us / row.floor_us]))
    bench.add("Quantised product", results)


@torch.inference_mode()
def sweep_tilings(bench: Bench) -> None:
    rows = []
    targets = sweep.targets(bench.device, is_smoke=bench.is_smoke)
    for row in sweep.sweep(Timer(bench.device), targets):
        print(f"{row.name} = {row.best}")
        rows.append(row._asdict())
        bench.report.note(sweep=rows)
        bench.add("Sweep", [Result(f"{row.name}, the best over the present", [row.gain])])


@torch.inference_mode()
def measure_operator(bench: Bench) -> None:
    timer = Timer(bench.device)
    bench.report.note(
        bytes_per_second=timer.bytes_per_second, kernel_latency_us=timer.kernel_latency_us
    )
    rows = print_table(operator.measure(timer, operator.SMOKE if bench.is_smoke else operator.FULL))
    bench.report.note(operator=[row._asdict() for row in rows])

    over_floor = statistics.median(row.ours_us / row.floor_us for row in rows)
    over_peers = statistics.median(
        row.ours_us / min(row.gather_bmm_us, row.loop_us) for row in rows
    )
    results = [
        Result("worst error beside gather + bmm", [max(row.error for row in rows)], at_most=0.02),
        Result("median time over the floor", [over_floor]),
        Result("median time over the faster peer's", [over_peers]),
    ]
    bench.add("Operator", results)


@torch.inference_mode()
def measure_delta_net(bench: Bench) -> None:
    size = delta_net.SMOKE if bench.is_smoke else delta_net.FULL
    rows = print_table(delta_net.measure(Timer(bench.device), size))
    bench.report.note(delta_net=[row._asdict() for row in rows])

    results = [
        Result("worst error beside plain torch", [max(row.error for row in rows)], at_most=0.01)
    ]
    for row in rows:
        title = f"{row.sequences} x {row.tokens_each} tokens, time over the floor"
        results.append(Result(title, [row.ours_us / row.floor_us]))
    bench.add("Delta net", results)


def print_table(rows: Iterable[Row]) -> list[Row]:
    """Print each row as it comes, and return them all."""
    printed: list[Row] = []
    for row in rows:
        if not printed:
            print(*(f"{name:>13}" for name in row._fields))
        cells = (f"{value:>13.3g}" if isinstance(value, float) else f"{value:>13}" for value in row)
        print(*cells, flush=True)
        printed.append(row)
    return printed


def run_tests(bench: Bench) -> None:
    if missing := [name for name in ("pytest", "transformers", "peft") if not find_spec(name)]:
        print(f"The tests are left out: they need {', '.join(missing)}.")
        bench.report.note(tests=f"left out for want of {', '.join(missing)}")
        return
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider"]
    if bench.on_gpu and find_spec("xdist"):  # Most of their time goes to the compiler.
        num_that_fit = torch.cuda.mem_get_info(bench.device)[0] // BYTES_PER_TEST_WORKER
        command += ["-n", str(min(num_that_fit, len(os.sched_getaffinity(0))))]
    command += SMOKE_TESTS if bench.is_smoke else DEVICE_TESTS
    run = subprocess.run(
        command, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )
    print(run.stdout)
    bench.report.note(tests=run.stdout.splitlines())
    bench.report.add(Result("GPU tests", [run.returncode], at_most=0, unit="(exit status)"))


PARTS: dict[str, Callable[[Bench], None]] = {
    "accuracy": check_accuracy,
    "speed": measure_speed,
    "attention": measure_attention,
    "quantized": measure_quantized,
    "operator": measure_operator,
    "delta_net": measure_delta_net,
    "tests": run_tests,
    "sweep": sweep_tilings,
}


def run_parts(bench: Bench, names: list[str]) -> bool:
    """Say whether all ran to their end. One that breaks does not keep the others from running."""
    seconds = {}
    failures = {}
    for name in names:
        started = time.monotonic()
        try:
            PARTS[name](bench)
        except Exception:
            failures[name] = traceback.format_exc()
            print(failures[name], file=sys.stderr, flush=True)
            bench.report.add(Result(f"Failures in the part {name}", [1], at_most=0, unit=""))
        seconds[name] = round(time.monotonic() - started)
        bench.report.note(seconds=seconds, failures=failures)
        accuracy.release_memory()
    return not failures


def main() -> int:
    parser = argument_parser(__doc__)
    parser.set_defaults(json=Path("gpu-report.json"))
    parser.add_argument(
        "--parts",
        nargs="+",
        choices=PARTS,
        default=[name for name in PARTS if name != "sweep"],
        help="the default is all but sweep",
    )
    parser.add_argument(
        "--smoke", action="store_true", help="a toy size, to check that everything runs"
    )
    options = parser.parse_args()
    on_gpu = torch.cuda.is_available()
    if not on_gpu and not (options.smoke and triton.knobs.runtime.interpret):
        parser.error("torch finds no CUDA device; on the CPU, use --smoke with TRITON_INTERPRET=1")

    report = Report(options.json)
    gpus = [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]
    report.note(gpus=gpus, torch=torch.__version__, triton=triton.__version__, smoke=options.smoke)
    device = torch.device("cuda", 0) if on_gpu else torch.device("cpu")
    has_run = run_parts(Bench(report, device, options.smoke), options.parts)
    has_passed = report.finish()
    print(f"\nThe report is in {options.json}.")
    return 0 if has_run and (has_passed or options.smoke) else 1


if __name__ == "__main__":
    sys.exit(main())
