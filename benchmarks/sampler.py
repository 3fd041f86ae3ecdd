"""Measures what sampling settings add to a decode step, where the step is mostly host work.

The real engine and worker decode 128 sequences of 1,024 tokens, on a model of one narrow layer.
Each figure is the median time of a step with a setting, over that of a step without it.
"""

import random
import statistics
import time
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from harness.cache import cached
from harness.pairs import Result, interleave, ratios
from harness.script import Report, add_pairs_argument, argument_parser, positive
from transformers import LlamaConfig, LlamaForCausalLM

from lora_serve import SamplingParams
from lora_serve.checkpoint.locate import ModelLocation
from lora_serve.checkpoint.weights import Checkpoint
from lora_serve.config import EngineConfig
from lora_serve.engine.admission import ModelLimits, admit
from lora_serve.engine.core import EngineCore
from lora_serve.model.distributed import SingleRank
from lora_serve.worker.uniproc_executor import UniProcExecutor
from lora_serve.worker.worker import Worker

NUM_SEQS = 128
PROMPT_LEN = 1024
GREEDY = SamplingParams(max_tokens=48, temperature=0, ignore_eos=True, seed=0)
SAMPLED = replace(GREEDY, temperature=1)
REPETITION = replace(GREEDY, repetition_penalty=1.1)
EVERY_PENALTY = replace(
    REPETITION,
    frequency_penalty=0.1,
    presence_penalty=0.1,
    logit_bias=dict.fromkeys(range(100), 0.5),
)
PLAIN_RUNS = {"greedy": GREEDY, "sampled": SAMPLED}


class Case(NamedTuple):
    params: SamplingParams
    plain_run: str


CASES = {
    "A repetition penalty": Case(REPETITION, "greedy"),
    "All three penalties and 100 biases": Case(EVERY_PENALTY, "greedy"),
    "Top-p": Case(replace(SAMPLED, top_p=0.9), "sampled"),
    "Top-k and top-p": Case(replace(SAMPLED, top_k=50, top_p=0.9), "sampled"),
}


class Decoder:
    """An engine without threads, and the prompts that it continues again and again."""

    def __init__(self, model: Path) -> None:
        config = EngineConfig(model=str(model), max_num_seqs=NUM_SEQS, pool_memory="256MiB")
        spec = ModelLocation.find(config.model).spec
        open_weights = partial(Checkpoint, model, spec)
        worker = Worker(config, open_weights, None, SingleRank(), torch.device("cpu"))
        worker.warm_up()
        self._core = EngineCore(UniProcExecutor(worker), worker.capacity, None, None)
        self._limits = ModelLimits.of(spec, worker.capacity.max_model_len)
        choose = partial(random.Random(0).choices, range(spec.vocab_size), k=PROMPT_LEN)
        self._prompts = [choose() for _ in range(NUM_SEQS)]

    def step_milliseconds(self, params: SamplingParams) -> float:
        """Return the median time of the steps in which every sequence gets a token."""
        for prompt in self._prompts:
            self._core.add_request(admit(prompt, params, None, self._limits))
        times = []
        while self._core.scheduler.seqs:
            start = time.perf_counter()
            if len(self._core.step()) == NUM_SEQS:
                times.append(time.perf_counter() - start)
        return 1000 * statistics.median(times)


def write_tiny_model(vocab_size: int, folder: Path) -> None:
    config = LlamaConfig(
        vocab_size=vocab_size,
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=1,
        num_attention_heads=2,
        num_key_value_heads=1,
        initializer_range=0.5,  # The logits then spread about as a trained model's do.
    )
    torch.manual_seed(0)
    LlamaForCausalLM(config).save_pretrained(folder)


def main() -> None:
    parser = argument_parser(__doc__)
    add_pairs_argument(parser)
    parser.add_argument("--vocab-size", type=positive, default=1024, help="(default: 1024)")
    args = parser.parse_args()

    report = Report(args.json)
    model = cached(f"models/tiny-{args.vocab_size}", partial(write_tiny_model, args.vocab_size))
    decoder = Decoder(model)
    decoder.step_milliseconds(replace(GREEDY, max_tokens=400))  # It caches the prompts.
    all_params = PLAIN_RUNS | {title: case.params for title, case in CASES.items()}
    runs = {label: partial(decoder.step_milliseconds, own) for label, own in all_params.items()}
    times = interleave(runs, args.pairs)

    report.note(step_milliseconds=times)
    for title, (_, plain_run) in CASES.items():
        report.add(Result(f"{title}, against {plain_run}", ratios(times[title], times[plain_run])))


if __name__ == "__main__":
    main()
