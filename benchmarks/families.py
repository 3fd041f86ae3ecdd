"""Measures how fast each family decodes a single request, beside a Llama of the same size.

The models have SmolLM2-135M's shapes and random weights, and run through lora_serve.LLM. A mixture
of experts reads as many weights for a token as the Llama does.
"""

import json
import shutil
import time
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import torch
from harness.cache import cached
from harness.inputs import base_model
from harness.pairs import Result, interleave, ratios
from harness.script import Report, add_comparison_arguments, argument_parser
from safetensors.torch import save_file

from lora_serve import LLM, SamplingParams
from lora_serve.checkpoint.locate import read_spec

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


def write_model(family: str, folder: Path) -> None:
    """Write a model of random weights, with SmolLM2's tokenizer."""
    source = base_model().folder(weights=True)
    for tokenizer_file in source.glob("tokenizer*"):
        shutil.copy(tokenizer_file, folder)
    config = json.loads((source / "config.json").read_text())
    config |= {"model_type": family, "architectures": None, **FAMILIES[family]}
    (folder / "config.json").write_text(json.dumps(config))

    spec = read_spec(folder)
    tensors = {}
    for path, module in spec.modules.items():
        if module.site.role.is_norm:
            weight = torch.ones(module.out_features)
        elif module.site.role.is_lookup:
            weight = 0.02 * torch.randn(module.in_features, module.out_features)
        else:
            weight = 0.02 * torch.randn(module.out_features, module.in_features)
        tensors[f"{path}.weight"] = weight.bfloat16()
    save_file(tensors, folder / "model.safetensors")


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
            folder = cached(f"families/{family}", partial(write_model, family))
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
