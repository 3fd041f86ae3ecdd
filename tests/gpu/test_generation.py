"""Tiny models generate through the triton backend and match PEFT.

In the interpreter, bounds are checked and free pages hold NaN. On a GPU, this is the whole path
with its start-up and real graphs, and several shards are processes that meet over NCCL.
"""

import re
import shutil
from unittest.mock import patch

import pytest
import torch
from safetensors.torch import load_file, save_file

from benchmarks.harness.gpu.shards import ProcessShards
from lora_serve import LLM
from lora_serve.adapters.storage.store import AdapterStore
from lora_serve.checkpoint.quantization.rounding import (
    quantize,
    round_to_int4,
    round_to_int8,
    round_to_nf4,
)
from lora_serve.worker.startup import settings
from tests.gpu.sources import SavedModel
from tests.interpreter import DEVICE
from tests.local import LocalLLM, error_against, greedy
from tests.tiny import FAMILIES, VARIANTS, VOCAB_SIZE, make_adapter, make_model, reference_logprobs

pytestmark = pytest.mark.slow

ON_GPU = DEVICE.type == "cuda"
UNLESS_ON_GPU = () if ON_GPU else pytest.mark.exhaustive
TOLERANCES = {"float32": 1e-3, "float16": 0.05, "bfloat16": 0.25}
"""Of log-probabilities, against PEFT in float32."""


class ProcessLLM(LLM):
    def __init__(self, model, shards, **options):
        self._size = shards
        with patch("lora_serve.llm.llm.AdapterStore", wraps=AdapterStore) as self._make_store:
            super().__init__(model, **options)

    def _start_shards(self, config):
        sources = SavedModel(
            self._folder, self._checkpoint.spec, self._make_store.call_args.args[0]
        )
        self.shards = ProcessShards(config, sources, self._size)
        return self.shards, self.shards.started.capacity

    def close(self):
        super().close()
        self.shards.close()


@pytest.fixture(autouse=True)
def activations_as_on_a_gpu(monkeypatch):
    """On the CPU they would be float32, whatever the weights are."""
    choose_dtypes = settings.choose_dtypes

    def choose_narrow_dtypes(*args):
        dtypes = choose_dtypes(*args)
        return dtypes._replace(activations=dtypes.weights)

    monkeypatch.setattr(settings, "choose_dtypes", choose_narrow_dtypes)


def open_llm(model, shards=1, **options):
    options = {"kernel_backend": "triton", "dtype": "float32", "pool_memory": "32MiB"} | options
    if not ON_GPU:
        return LocalLLM(model, shards, **options)
    if shards > torch.cuda.device_count():
        pytest.skip(f"it needs {shards} GPUs")
    if shards == 1:
        return LLM(model, max_num_seqs=8, **options)
    return ProcessLLM(model, shards, max_num_seqs=8, **options)


def check_against_peft(model, adapters, completions, tolerance=1e-3):
    """Each adapter must also differ from the base by more, or the comparison could not fail."""
    for adapter, completion in zip(adapters, completions, strict=True):
        tokens = [*completion.prompt_token_ids, *completion.token_ids]
        expected = reference_logprobs(model, adapter, tokens)
        assert error_against(expected, completion) < tolerance, adapter
        if adapter and "medusa_v" not in adapter.name and expected.shape[1] == VOCAB_SIZE:
            of_base = reference_logprobs(model, None, tokens)
            assert error_against(of_base, completion) > tolerance, adapter


def save_variants(folder, family, variants, **model_settings):
    """A model, its adapters and None for itself, and a prompt for each."""
    model = make_model(folder / "model", family, **model_settings)
    adapters = [
        VARIANTS[name](folder / name, model) for name in variants if VARIANTS[name].fits(model)
    ]
    adapters.append(None)
    prompts = [list(range(3 + i, 3 + i + (17 if i == 0 else 2))) for i in range(len(adapters))]
    return model, adapters, prompts


def generate_with_variants(folder, family, variants, shards=1, dtype="float32", **model_settings):
    # PEFT must get the rounded weights too: their rounding alone can use up the tolerance.
    model_settings["dtype"] = getattr(torch, dtype)
    model, adapters, prompts = save_variants(folder, family, variants, **model_settings)
    with open_llm(model, shards, dtype=dtype) as llm:
        completions = llm.generate(prompts, greedy(3), adapters)
    check_against_peft(model, adapters, completions, TOLERANCES[dtype])


BATCHES = {
    "mistral": (["patterns", "dora", "medusa_with_lora"], {}),
    "qwen3_moe": (["experts_split", "saved_norms"], {"num_hidden_layers": 1}),
    "gpt2": (["lora_bias", "larger_vocabulary_lora"], {"n_layer": 1}),
}


@pytest.mark.parametrize(
    ("family", "dtype"),
    [
        ("mistral", "float32"),
        ("qwen3_moe", "float32"),
        ("gpt2", "float32"),
        ("gpt2", "float16"),
        pytest.param("mistral", "bfloat16", marks=UNLESS_ON_GPU),
        pytest.param("qwen3_moe", "float16", marks=UNLESS_ON_GPU),
    ],
)
def test_a_mixed_batch_matches_peft(tmp_path, launches, family, dtype):
    variants, model_settings = BATCHES[family]
    if family == "qwen3_moe" and dtype != "float32":
        # Every token goes to every expert, or rounding could send it to another than PEFT's.
        model_settings = model_settings | {"num_experts_per_tok": 5}
    generate_with_variants(tmp_path, family, variants, dtype=dtype, **model_settings)
    assert {"shrink", "expand", "gain_and_bias", "attend_to_pages"} <= {
        launch.kernel for launch in launches
    }


SMALL_DELTA_NET = {
    "num_hidden_layers": 2,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
}
"""The interpreter takes each head through each token in turn."""


@pytest.mark.parametrize(
    ("family", "dtype", "model_settings"),
    [
        ("qwen3_5_moe_text", "float32", SMALL_DELTA_NET),
        ("gemma4_text", "float32", {"num_attention_heads": 2, "num_key_value_heads": 1}),
        pytest.param("qwen3_5_text", "float32", {}, marks=UNLESS_ON_GPU),
        pytest.param("qwen3_5_text", "float16", SMALL_DELTA_NET, marks=UNLESS_ON_GPU),
        pytest.param("gemma2", "bfloat16", {}, marks=UNLESS_ON_GPU),
        pytest.param("granite", "float16", {}, marks=UNLESS_ON_GPU),
        pytest.param("phi3", "float16", {}, marks=pytest.mark.exhaustive),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_other_families_match_peft(tmp_path, launches, family, dtype, model_settings):
    generate_with_variants(tmp_path, family, ["dora"], dtype=dtype, **model_settings)


@pytest.mark.parametrize(
    "dtype", [pytest.param(name, marks=UNLESS_ON_GPU) for name in ("float16", "bfloat16")]
)
def test_two_shards_match_peft(tmp_path, launches, dtype):
    generate_with_variants(
        tmp_path, "llama", ["plain", "dora", "medusa_with_lora"], shards=2, dtype=dtype
    )


@pytest.mark.parametrize(
    ("family", "quantization", "dtype", "shards"),
    [
        ("mixtral", "int4", "float32", 2),
        pytest.param("llama", "nf4", "float16", 1, marks=UNLESS_ON_GPU),
        pytest.param("llama", "int4", "bfloat16", 2, marks=UNLESS_ON_GPU),
        pytest.param("qwen2", "int8", "float16", 1, marks=UNLESS_ON_GPU),
    ],
)
def test_a_quantized_base_matches_peft_on_the_same_weights(
    tmp_path, launches, family, quantization, dtype, shards
):
    widths = {"hidden_size": 64, "intermediate_size": 96, "head_dim": 16}
    heads = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 2}
    model = make_model(tmp_path / "model", family, **widths, **heads)
    twin = save_dequantized(model, tmp_path / "twin", quantization)
    adapters = [VARIANTS["dora"](tmp_path / "dora", twin), None]
    with open_llm(model, shards, dtype=dtype, quantization=quantization) as llm:
        completions = llm.generate([[3, 4, 5], [6]], greedy(2), adapters)
    check_against_peft(twin, adapters, completions, TOLERANCES[dtype])
    assert ON_GPU or "quantized_product" in {launch.kernel for launch in launches}


def save_dequantized(model, folder, quantization):
    """Save a copy of a model, with the values that its weights are rounded to."""
    rounder = {"int8": round_to_int8, "int4": round_to_int4, "nf4": round_to_nf4}[quantization]
    shutil.copytree(model, folder)
    tensors = load_file(model / "model.safetensors")
    for key, weight in tensors.items():
        if re.search(r"(_proj|\.w\d)\.weight$", key):
            tensors[key] = quantize(weight, rounder).dequantize().contiguous()
        elif key == "lm_head.weight" and quantization != "nf4":
            tensors[key] = quantize(weight, round_to_int8).dequantize().contiguous()
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


@pytest.mark.exhaustive
@pytest.mark.skipif(ON_GPU, reason="there the test above uses processes")
def test_two_processes_match_peft(tmp_path):
    model, adapters, prompts = save_variants(
        tmp_path, "llama", ["plain", "dora", "medusa_with_lora"]
    )
    options = {"dtype": "float32", "pool_memory": "32MiB", "max_num_seqs": 8, "max_model_len": 32}
    with ProcessLLM(model, 2, kernel_backend="portable", **options) as llm:
        assert llm.shards.started.collective == "gloo"
        completions = llm.generate(prompts, greedy(3), adapters)
    check_against_peft(model, adapters, completions)


@pytest.mark.exhaustive
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("quarter", range(4))
def test_every_variant_matches_peft(tmp_path, launches, family, quarter):
    generate_with_variants(tmp_path, family, list(VARIANTS)[quarter::4], shards=1 + quarter % 2)


def test_forty_adapters_through_two_slots(tmp_path, launches):
    model = make_model(
        tmp_path / "model", num_hidden_layers=1, num_attention_heads=2, num_key_value_heads=1
    )
    targets = [["o_proj"], ["lm_head"], ["o_proj", "lm_head"]]
    adapters = [
        make_adapter(tmp_path / str(i), model, i, r=1 + i % 9, target_modules=targets[i % 3])
        for i in range(40)
    ]
    with open_llm(model, max_loras=2) as llm:
        completions = llm.generate([[i, i + 1] for i in range(40)], greedy(2), adapters)
    check_against_peft(model, adapters, completions)
