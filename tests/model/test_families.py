"""Every family against transformers and PEFT, and the settings that each refuses by name."""

import json
import random

import pytest
import torch

from lora_serve.checkpoint.locate import read_spec
from lora_serve.config import EngineConfig
from lora_serve.errors import ConfigError
from lora_serve.worker.startup.settings import choose_dtypes
from tests.local import LocalLLM, assert_matches_peft, greedy
from tests.tiny import make_adapter, make_model
from tests.tiny_configs import FAMILIES, LONG_ROPE_LEN, WRAPPERS

PROMPTS = [random.Random(length).choices(range(256), k=length) for length in (37, 5, 20)]


@pytest.mark.parametrize("family", [*FAMILIES, "ministral3", "gemma4_unified_text"])
def test_a_mixed_batch_matches_peft_on_one_and_two_shards(tmp_path, family):
    model = make_model(tmp_path / "model", family)
    adapters = [
        make_adapter(tmp_path / "a", model, 1),
        None,
        make_adapter(tmp_path / "b", model, 2),
    ]
    for shards, backend in (1, "cpu"), (2, "cpu"), (1, "portable"):
        with LocalLLM(model, shards, kernel_backend=backend, max_num_batched_tokens=24) as llm:
            llm.generate([[1]] * len(adapters), greedy(1), adapters)
            completions = llm.generate(PROMPTS, greedy(6, prompt_logprobs=1), adapters)
            assert any(len(plan.adapters) == 2 for plan in llm.executor.plans[-6:])
        for adapter, completion in zip(adapters, completions, strict=True):
            assert_matches_peft(model, adapter, completion)


@pytest.mark.parametrize("family", WRAPPERS)
def test_a_vision_model_is_its_text_decoder(tmp_path, family):
    model = make_model(tmp_path, family)
    with LocalLLM(model) as llm:
        assert_matches_peft(model, None, llm.generate(PROMPTS[:1], greedy(prompt_logprobs=1))[0])


@pytest.mark.parametrize("family", ["qwen3_5_text", "gemma4_moe"])
def test_more_shards_than_key_heads(tmp_path, family):
    model = make_model(tmp_path / "model", family)
    adapter = make_adapter(tmp_path / "adapter", model)
    with LocalLLM(model, 4) as llm:
        assert_matches_peft(model, adapter, llm.generate(PROMPTS[:1], greedy(), adapter)[0])


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("phi3_longrope", {}),
        ("granitemoehybrid", {"position_embedding_type": "nope", "attention_bias": True}),
        ("granite", {"attention_bias": True, "mlp_bias": True}),
        ("qwen3_5_text", {"attention_bias": True, "linear_conv_kernel_dim": 3}),
        ("gemma4_moe", {"attention_bias": True, "use_bidirectional_attention": "vision"}),
        ("gemma2", {"attn_logit_softcapping": None, "final_logit_softcapping": None}),
        ("qwen2", {"rope_scaling": {"type": "yarn", "factor": 4.0}}),
        ("qwen3", {"rope_scaling": {"type": "yarn", "factor": 3.0, "truncate": False}}),
        ("llama", {"rope_scaling": {"type": "yarn", "factor": 2.0, "attention_factor": 1.4}}),
    ],
    ids=str,
)
def test_a_setting_is_applied(tmp_path, family, settings):
    model = make_model(tmp_path, family, **settings)
    prompts = [PROMPTS[0][: LONG_ROPE_LEN - 4], PROMPTS[0][: LONG_ROPE_LEN + 1]]
    with LocalLLM(model) as llm:
        for completion in llm.generate(prompts, greedy(4, prompt_logprobs=1)):
            assert_matches_peft(model, None, completion)


def spec_with(tmp_path, family, **settings):
    path = make_model(tmp_path, family) / "config.json"
    config = json.loads(path.read_text())
    config.get("text_config", config).update(settings)
    path.write_text(json.dumps(config))
    return read_spec(tmp_path)


@pytest.mark.parametrize(
    ("family", "setting", "value"),
    [
        ("granitemoehybrid", "layer_types", ["mamba", "attention"]),
        ("granitemoehybrid", "num_local_experts", 4),
        ("gemma", "hidden_act", "silu"),
        ("gemma2", "hidden_activation", "gelu"),
        ("gemma3", "use_bidirectional_attention", True),
        ("gemma4", "use_bidirectional_attention", "all"),
        ("gemma4", "num_kv_shared_layers", 3),
        ("gemma4", "vocab_size_per_layer_input", 100),
        ("gemma4", "per_layer_config", {"0": {"intermediate_size": 8}}),
        ("qwen3_5", "hidden_act", "relu"),
        ("qwen3_5", "layer_types", ["linear_attention"] * 3),
        ("qwen3_5", "per_layer_config", {"0": {"intermediate_size": 8}}),
    ],
)
def test_a_setting_is_refused_by_name(tmp_path, family, setting, value):
    with pytest.raises(ConfigError, match=f"the model's {setting}"):
        spec_with(tmp_path, family, **{setting: value})


def test_ministral3_ends_where_its_queries_would_grow(tmp_path):
    spec = spec_with(tmp_path, "ministral3")
    assert EngineConfig(model="any").context_length(spec) == 128
    with pytest.raises(ConfigError, match=r"limit is 128: .*llama_4_scaling_beta"):
        EngineConfig(model="any", max_model_len=129).context_length(spec)


def test_a_rope_stretches_the_limit_only_if_every_layer_has_it(tmp_path):
    yarn = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0}
    assert spec_with(tmp_path / "a", "qwen2", rope_parameters=yarn).length_limit == 4 * 512
    assert spec_with(tmp_path / "b", "gemma3_text").length_limit == 512


@pytest.mark.parametrize(
    ("family", "on_gpu"), [("gemma3", torch.bfloat16), ("llama", torch.float16)]
)
def test_auto_never_computes_gemma_in_float16(tmp_path, family, on_gpu):
    spec = read_spec(make_model(tmp_path, family, dtype=torch.float16))
    config = EngineConfig(model="any")
    assert choose_dtypes(config, spec, torch.device("cuda")).activations == on_gpu
    assert choose_dtypes(config, spec, torch.device("cpu")).activations == torch.float32
