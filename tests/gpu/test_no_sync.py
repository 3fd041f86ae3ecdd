"""A step never waits for the device before its one transfer back.

Real plans are run again on the meta device, whose tensors have no values: reading one raises, and
so does a shape that depends on one.
"""

from functools import partial
from unittest.mock import patch

import pytest
import torch

from lora_kernels.triton.jit import Kernel
from lora_serve import SamplingParams
from lora_serve.checkpoint.weights import Checkpoint
from lora_serve.config import EngineConfig
from lora_serve.model.distributed import SingleRank
from lora_serve.worker.sample.output import read_result
from lora_serve.worker.worker import Worker
from tests.classifiers import make_classifier
from tests.local import LocalLLM, greedy
from tests.tiny import VARIANTS, make_model

NAMES = [
    "dora",
    "larger_vocabulary_lora",
    "saved_head",
    "saved_norms",
    "medusa_v1",
    "medusa_with_lora",
]
SAMPLED = SamplingParams(
    max_tokens=3,
    min_tokens=2,
    logprobs=1,
    top_k=9,
    top_p=0.9,
    min_p=0.01,
    repetition_penalty=1.2,
    logit_bias={4: 1},
)


def launch_nothing(*args, **constants):
    assert all(argument.is_meta for argument in args if isinstance(argument, torch.Tensor))


@pytest.mark.parametrize(
    ("family", "more"),
    [
        ("qwen3_moe", "experts_split"),
        ("gpt2", "positions"),
        ("qwen3_5_moe_text", "plain"),
        ("gemma4_text", "plain"),
    ],
)
def test_steps_run_on_the_meta_device(tmp_path, monkeypatch, family, more):
    model = make_model(tmp_path / "model", family)
    adapters = [None, *(VARIANTS[name](tmp_path / name, model) for name in [*NAMES, more])]
    params = [SAMPLED, greedy(3, prompt_logprobs=2)] * (len(adapters) // 2)
    with LocalLLM(model, kernel_backend="portable", max_num_batched_tokens=24) as llm:
        with patch.object(llm.executor, "copy_adapter", wraps=llm.executor.copy_adapter) as copies:
            llm.generate([[5, 6, 7, 8]] * len(adapters), params, adapters)
            llm.classify([[5, 6, 7], [8]], make_classifier(tmp_path / "classifier", model, 3))

        monkeypatch.setattr(Kernel, "__getitem__", lambda kernel, grid: launch_nothing)
        mode = "processed_logprobs" if family == "gpt2" else "raw_logprobs"
        config = EngineConfig(
            model=str(model), dtype="float32", pool_memory="32MiB", logprobs_mode=mode
        )
        weights = partial(Checkpoint, model, llm._checkpoint.spec)
        worker = Worker(config, weights, llm._store, SingleRank(), torch.device("meta"))
        for copy in copies.call_args_list:
            worker.copy_adapter(*copy.args)

    assert any(plan.drafters for plan in llm.executor.plans)
    for plan in llm.executor.plans:
        packed = worker.runner.execute_model(plan)
    with pytest.raises(NotImplementedError, match="meta tensor"):
        read_result(plan, packed)
