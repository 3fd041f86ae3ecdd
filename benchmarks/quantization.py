"""Measures `--quantization`: its speed beside llama.cpp's, its drift from float32, and its memory.

Speed and drift are those of SmolLM2-360M-Instruct, the first over HTTP with rank-16 adapters on all
seven projections. Memory is that of SmolLM2-1.7B-Instruct.

The first run builds llama-server as compare.py does, and writes about 2 GB to ~/.cache/lora-serve.
"""

from harness.contenders import llama_build
from harness.contenders.ggml_rounding import quantized_gguf
from harness.inputs import MODEL, all_linear_adapters
from harness.quantization import drift, memory, speed
from harness.script import Report, add_comparison_arguments, argument_parser

SPEED_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
MEMORY_MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
NUM_PASSAGES = 8


def main() -> None:
    parser = argument_parser(__doc__)
    add_comparison_arguments(parser, [*speed.PEERS, "drift", "memory"])
    parser.add_argument("--prepare", action="store_true", help="only fill the cache")
    args = parser.parse_args()

    model = MODEL if args.smoke else SPEED_MODEL
    workloads = speed.SMOKE_WORKLOADS if args.smoke else speed.WORKLOADS
    adapters = all_linear_adapters(model, max(each.num_requests for each in workloads.values()))
    for quantization in {"int8", "int4"}.intersection(args.cases):
        quantized_gguf(model, speed.PEERS[quantization])
        llama_build.gguf_adapters(adapters)
        llama_build.server_binary()
    if args.prepare:
        return

    report = Report(args.json)
    for case in args.cases:
        if case == "drift":
            results = drift.drifts(model, 1 if args.smoke else NUM_PASSAGES)
        elif case == "memory":
            results = memory.footprints(MODEL if args.smoke else MEMORY_MODEL)
        else:
            results = speed.compare(case, adapters, workloads, args.pairs)
        for result in results:
            report.add(result)
    report.finish()


if __name__ == "__main__":
    main()
