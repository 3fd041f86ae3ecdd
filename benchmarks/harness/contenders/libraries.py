"""The contenders that have no server. Each gets its own process, to share no thread pools."""

import multiprocessing
import os
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import cache

from lora_serve.commands.bench.workloads import Call

from ..inputs import MODEL, AdapterSet

Generate = Callable[[Sequence[Call]], int]
"""Runs the calls as one batch and counts the tokens made."""
_Load = Callable[[dict[str, str]], Generate]
_Folders = tuple[tuple[str, str], ...]
"""Each adapter's name and folder, in a form that can be a cache's key."""


def peft(folders: dict[str, str]) -> Generate:
    """Load the adapters into PEFT, to run as one mixed batch in float32."""
    import torch
    from peft import PeftModel
    from transformers import AutoModelForCausalLM

    (first, first_folder), *others = folders.items()
    base = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    model = PeftModel.from_pretrained(base, first_folder, adapter_name=first)
    for name, folder in others:
        model.load_adapter(folder, adapter_name=name)

    def generate(calls: Sequence[Call]) -> int:
        prompts = torch.tensor([call.prompt for call in calls])
        output = model.generate(
            input_ids=prompts,
            attention_mask=torch.ones_like(prompts),
            adapter_names=[call.model for call in calls],
            min_new_tokens=calls[0].max_tokens,
            max_new_tokens=calls[0].max_tokens,
            do_sample=False,
        )
        return output.numel() - prompts.numel()

    return generate


def llm(folders: dict[str, str]) -> Generate:
    """Load `lora_serve.LLM`, which is the engine without Ray or HTTP."""
    from lora_serve import LLM, SamplingParams

    model = LLM(MODEL)

    def generate(calls: Sequence[Call]) -> int:
        prompts = [call.prompt for call in calls]
        params = [
            SamplingParams(max_tokens=call.max_tokens, temperature=0, ignore_eos=True)
            for call in calls
        ]
        adapters = [folders[call.model] for call in calls]
        completions = model.generate(prompts, params, adapters)
        return sum(len(completion.tokens) for completion in completions)

    return generate


class Library:
    """Runs `peft` or `llm` in a child process, and times its batches there."""

    def __init__(self, load: _Load, adapters: AdapterSet) -> None:
        self._load = load
        self._folders = tuple((name, str(adapters.folder / name)) for name in adapters.names)
        self._process = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        self.pid = self._process.submit(os.getpid).result()

    def tokens_per_second(self, calls: Sequence[Call]) -> float:
        return self._process.submit(_timed, self._load, self._folders, calls).result()

    def close(self) -> None:
        self._process.shutdown()


@cache
def _loaded(load: _Load, folders: _Folders) -> Generate:
    return load(dict(folders))


def _timed(load: _Load, folders: _Folders, calls: Sequence[Call]) -> float:
    generate = _loaded(load, folders)
    start = time.perf_counter()
    return generate(calls) / (time.perf_counter() - start)
