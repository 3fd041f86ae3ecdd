"""Measures how fast each family decodes a single request, beside a Llama of the same size.

The models have SmolLM2-135M's shapes and random weights, and run through lora_serve.LLM. A mixture
of experts reads as many weights for a token as the Llama does.
"""

import time
from contextlib import ExitStack
from functools import partial

from harness.pairs import Result, interleave, ratios
from harness.random_models import random_model, smollm2_settings
from harness.script import Report, add_comparison_arguments, argument_parser

from lora_serve import LLM, SamplingParams

FAMILIES = {
    "llama": {},
    "mistral": {"sliding_window": 32},
    "qwen3": {"head_dim": 64},
    "qwen3_moe": {
        "head_dim": 64,
        "num_experts": 8,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 768,
    },
}
"""What each `model_type` changes in SmolLM2's config."""
NUM_TOKENS = 64


def milliseconds_per_token(llm: LLM, num_tokens: int) -> float:
    params = SamplingParams(max_tokens=num_tokens, temperature=0, ignore_eos=True)
    start = time.perf_counter()
    llm.generate([[1]], params)
    return 1000 * (time.perf_counter() - start) / num_tokens


def main() -> None:
    parser = argument_parser(__doc__)
    add_comparison_arguments(parser, list(FAMILIES)[1:], default_pairs=15)
    args = parser.parse_args()

    report = Report(args.json)
    num_tokens = 2 if args.smoke else NUM_TOKENS
    with ExitStack() as stack:
        runs = {}
        for family in ["llama", *args.cases]:
            settings = smollm2_settings() | {"model_type": family, **FAMILIES[family]}
            folder = random_model(f"smollm2-as-{family}", settings)
            llm = stack.enter_context(LLM(folder, pool_memory="512MiB", max_model_len=512))
            runs[family] = partial(milliseconds_per_token, llm, num_tokens)
            runs[family]()  # to capture its graph
        figures = interleave(runs, args.pairs)

    report.note(milliseconds_per_token=figures)
    for family in args.cases:
        title = f"A {family}'s time per token, against the llama's"
        report.add(Result(title, ratios(figures[family], figures["llama"])))
    report.finish()


if __name__ == "__main__":
    main()
