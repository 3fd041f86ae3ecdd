"""Checks and measures the GPU path, and writes one report. It needs no Ray and downloads nothing.

1. The tests of tests/gpu that use the device.
2. The LoRA operator at width 4096 on Punica's four workloads, beside gather + bmm, a loop over adapters, and
   the time that its bytes and two empty kernels take.
3. Prefill and decode at Llama-3-8B shapes with random weights: 32 adapters of rank 16 beside the base.

It needs about 28 GB of GPU memory. With --smoke and TRITON_INTERPRET=1 it also runs on the CPU.
"""

import subprocess
import sys
from pathlib import Path

import torch
import triton
from harness import gpu_model, gpu_operator
from harness.gpu_timer import Timer
from harness.pairs import Result, ratios
from harness.script import Report, argument_parser

ROOT = Path(__file__).parents[1]
DEVICE_TESTS = ["tests/gpu/test_triton_kernels.py", "tests/gpu/test_generation.py"]
SMOKE_TESTS = ["tests/gpu/test_triton_kernels.py::test_a_view_is_refused"]


def run_tests(report: Report, tests: list[str]) -> None:
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", *tests]
    run = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    print(run.stdout)
    report.note(tests=run.stdout.splitlines())
    report.add(Result("GPU tests", [run.returncode], at_most=0, unit="(exit status)"))


def measure_operator(report: Report, device: torch.device, size: gpu_operator.Size) -> None:
    timer = Timer(device)
    report.note(bytes_per_second=timer.bytes_per_second, two_empty_kernels_us=timer.two_empty_kernels_us)
    print(*(f"{name:>13}" for name in gpu_operator.Row._fields))
    rows = []
    for row in gpu_operator.measure(timer, size):
        print(
            *(f"{value:>13.3g}" if isinstance(value, float) else f"{value:>13}" for value in row), flush=True
        )
        rows.append(row)
    report.note(operator=[row._asdict() for row in rows])

    over_floor = max(row.ours_us / (1.5 * row.floor_us + timer.two_empty_kernels_us) for row in rows)
    over_peers = max(row.ours_us / min(row.gather_bmm_us, row.loop_us) for row in rows)
    report.add(
        Result("Operator, worst error beside gather + bmm", [max(row.error for row in rows)], at_most=0.02)
    )
    report.add(Result("Operator, worst time over 1.5 floors and two empty kernels", [over_floor], at_most=1))
    report.add(Result("Operator, worst time over the faster peer's", [over_peers], at_most=1))


def measure_model(report: Report, device: torch.device, size: gpu_model.Size) -> None:
    model = gpu_model.Model(device, size)
    report.note(graphs=model.has_graphs)
    for phase, rate, target in ("Prefill", model.prefill_rate, None), ("Decode", model.decode_rate, 0.75):
        base, adapted = zip(*((rate(False), rate(True)) for _ in range(size.pairs)), strict=True)
        report.add(Result(f"{phase}, base", base, unit="tokens/s"))
        report.add(
            Result(f"{phase}, {size.batch} adapters over base", ratios(adapted, base), at_least=target)
        )


def main() -> int:
    parser = argument_parser(__doc__)
    parser.set_defaults(json=Path("gpu-report.json"))
    parser.add_argument("--smoke", action="store_true", help="a toy size, to check that everything runs")
    options = parser.parse_args()
    on_gpu = torch.cuda.is_available()
    if not on_gpu and not (options.smoke and triton.knobs.runtime.interpret):
        parser.error("no CUDA device was found; on the CPU, use --smoke with TRITON_INTERPRET=1")
    device = torch.device("cuda", torch.cuda.current_device()) if on_gpu else torch.device("cpu")

    report = Report(options.json)
    name = torch.cuda.get_device_name(device) if on_gpu else "none: Triton's interpreter"
    report.note(gpu=name, torch=torch.__version__, triton=triton.__version__, smoke=options.smoke)
    run_tests(report, SMOKE_TESTS if options.smoke else DEVICE_TESTS)
    # Torch ties state of its first capture to the mode that it ran in, and steps run in inference mode.
    with torch.inference_mode():
        measure_operator(report, device, gpu_operator.SMOKE if options.smoke else gpu_operator.FULL)
        measure_model(report, device, gpu_model.SMOKE if options.smoke else gpu_model.FULL)
    met = report.finish()
    print(f"\nThe report is in {options.json}.")
    return 0 if met or options.smoke else 1


if __name__ == "__main__":
    sys.exit(main())
