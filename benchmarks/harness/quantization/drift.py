"""How far each rounding moves the log-probabilities of a real text from float32's."""

import tempfile
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
from tokenizers import Tokenizer

from lora_serve import LLM, SamplingParams

from ..contenders.ggml_rounding import write_rounded_checkpoint
from ..inputs import base_model
from ..pairs import Result

PASSAGE_TOKENS = 512


def passages(model: str, num_passages: int) -> list[list[int]]:
    """Return the openings of the longest chapters of Python's language reference."""
    tokenizer = Tokenizer.from_file(str(base_model(model).folder(weights=False) / "tokenizer.json"))
    chapters = sorted(topics.values(), key=len, reverse=True)[:num_passages]
    return [tokenizer.encode(chapter).ids[:PASSAGE_TOKENS] for chapter in chapters]


def logprobs(model: str | Path, prompts: list[list[int]], **options: str) -> np.ndarray:
    """Return the log-probability of each token of the prompts, but their first ones."""
    params = SamplingParams(max_tokens=1, prompt_logprobs=0)
    with LLM(model, pool_memory="1GiB", max_model_len=1024, **options) as llm:
        completions = llm.generate(prompts, params)
    return np.array([token.logprob for each in completions for token in each.prompt_logprobs])


def drifts(model: str, num_passages: int) -> Iterator[Result]:
    """Yield the mean distance from float32, in thousandths of a nat.

    llama.cpp's formats run in our engine on their dequantised weights, which spares them the
    rounding of activations that llama.cpp adds.
    """
    prompts = passages(model, num_passages)
    exact = logprobs(model, prompts, dtype="float32")

    def result(label: str, rounded: np.ndarray) -> Result:
        return Result(f"Drift of {label}", [1000 * np.abs(rounded - exact).mean()], unit="mnat")

    for quantization in "int8", "int4", "nf4":
        yield result(quantization, logprobs(model, prompts, quantization=quantization))
    for ggml_type in "Q8_0", "Q4_0":
        with tempfile.TemporaryDirectory() as folder:
            write_rounded_checkpoint(model, ggml_type, Path(folder))
            yield result(ggml_type, logprobs(folder, prompts, dtype="float32"))
