"""Measures lora-serve beside llama.cpp on other base models than compare.py's.

The workload is the standard one, with rank-16 adapters on every linear of the layers. Granite has
its real weights. The others have their published shapes and random weights.

The first run builds llama-server as compare.py does, and writes about 10 GB to ~/.cache/lora-serve.
"""

from functools import partial

from harness.comparison.runs import SMOKE, Size, warm_throughput
from harness.contenders import llama_build
from harness.contenders.servers import LlamaServer, LoraServe
from harness.contenders.stage import Stage
from harness.inputs import AdapterSet, all_linear_adapters
from harness.pairs import Result, interleave, ratios
from harness.random_models import SHAPES, random_model
from harness.script import Report, add_comparison_arguments, argument_parser

REAL_MODELS = {"granite-4.0-350m": "ibm-granite/granite-4.0-350m"}


def prepare(name: str, size: Size) -> AdapterSet:
    """Make a model and its adapters, in both servers' formats."""
    model = REAL_MODELS.get(name) or str(random_model(name, SHAPES[name]))
    adapters = all_linear_adapters(model, size.num_requests)
    llama_build.gguf_model(model)
    llama_build.gguf_adapters(adapters)
    return adapters


def measure(adapters: AdapterSet, size: Size, num_pairs: int) -> dict[str, list[float]]:
    """Return both servers' tokens per second, with many adapters and with one request."""
    context_len = size.prompt_tokens + size.output_tokens + 8
    servers = {
        "llama.cpp": partial(LlamaServer, adapters, size.num_requests, context_len),
        "lora-serve": partial(LoraServe, "--adapter-dir", adapters.folder, model=adapters.model),
    }
    with Stage() as stage:

        def throughput(server: str, models: list[str]) -> float:
            return warm_throughput(stage.use(servers[server]), size.traffic, models)

        many = adapters.names
        runs = {
            "llama.cpp, many adapters": partial(throughput, "llama.cpp", many),
            "lora-serve, many adapters": partial(throughput, "lora-serve", many),
            "lora-serve, one request": partial(throughput, "lora-serve", many[:1]),
            "llama.cpp, one request": partial(throughput, "llama.cpp", many[:1]),
        }
        return interleave(runs, num_pairs)


def main() -> None:
    parser = argument_parser(__doc__)
    add_comparison_arguments(parser, [*REAL_MODELS, *SHAPES])
    parser.add_argument("--prepare", action="store_true", help="only fill the cache")
    args = parser.parse_args()

    size = SMOKE if args.smoke else Size()
    llama_build.server_binary()
    adapters = {name: prepare(name, size) for name in args.cases}
    if args.prepare:
        return

    report = Report(args.json)
    for name in args.cases:
        figures = measure(adapters[name], size, args.pairs)
        report.note(**{name: figures})
        for case in "many adapters", "one request":
            samples = ratios(figures[f"lora-serve, {case}"], figures[f"llama.cpp, {case}"])
            report.add(Result(f"{name}, {case}, against llama.cpp", samples))
    report.finish()


if __name__ == "__main__":
    main()
