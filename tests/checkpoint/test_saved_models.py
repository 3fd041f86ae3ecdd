"""Model folders as trainers leave them: each gives transformers' result, or a clear refusal."""

import json

import pytest
import torch
from transformers import AutoModelForCausalLM

from lora_serve import LLM, SamplingParams
from lora_serve.checkpoint.locate import read_spec
from lora_serve.checkpoint.weights import Checkpoint
from lora_serve.errors import ConfigError
from tests import tiny

PROMPT = list(b"The tide turns at noon.")
INDEX = "model.safetensors.index.json"
LINEAR_ROPE = {"rope_type": "linear", "factor": 4.0, "rope_theta": 1e4}
LFS_POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 1182680\n"


def engine(folder, **options):
    return LLM(folder, dtype="float32", kernel_backend="portable", pool_memory="8MiB", **options)


def assert_matches_transformers(folder, **options):
    with engine(folder, **options) as llm:
        (scored,) = llm.generate([PROMPT], SamplingParams(max_tokens=0, prompt_logprobs=0))
    served = torch.tensor([token.logprob for token in scored.prompt_logprobs])
    expected = tiny.reference_logprobs(folder, None, PROMPT)[range(len(PROMPT) - 1), PROMPT[1:]]
    torch.testing.assert_close(served, expected, atol=1e-4, rtol=0)


def assert_refused(folder, reason):
    with pytest.raises(ConfigError, match=reason):
        Checkpoint(folder, read_spec(folder))


def update_json(path, **settings):
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))


def adding(*keys, shape=(3,)):
    return lambda saved: (
        saved | {key: torch.linspace(-1, 1, torch.Size(shape).numel()).view(shape) for key in keys}
    )


def prefixing(prefix):
    return lambda saved: {prefix + key: tensor for key, tensor in saved.items()}


def shard(folder, model_folder):
    tiny.reference_model(model_folder).save_pretrained(folder, max_shard_size="100KB")
    tiny.make_tokenizer().save_pretrained(folder)
    return sorted(folder.glob("model-*.safetensors"))


@pytest.mark.parametrize("keep_shards", [False, True])
def test_the_single_file_wins_over_a_left_over_index(saved, tmp_path, keep_shards):
    old_shards = {path: path.read_bytes() for path in shard(tmp_path, saved("llama"))}
    tiny.make_model(tmp_path, seed=1)
    assert (tmp_path / INDEX).exists()
    for path, data in old_shards.items() if keep_shards else ():
        path.write_bytes(data)
    assert_matches_transformers(tmp_path)


def test_the_config_can_name_the_weights(edited, tmp_path):
    folder = edited(transformers_weights="final.safetensors")
    (tiny.make_model(tmp_path / "newer", seed=1) / "model.safetensors").rename(
        folder / "final.safetensors"
    )
    assert_matches_transformers(folder)


@pytest.mark.parametrize(
    "change",
    [
        {"family": "qwen2", "attention_bias": True},
        {"family": "mistral", "attention_bias": True, "mlp_bias": True},
        {"family": "mistral", "layer_types": ["full_attention", "sliding_attention"]},
        {
            "family": "mixtral",
            "norm_topk_prob": False,
            "mlp_only_layers": [0],
            "moe_intermediate_size": 9,
        },
        {"family": "mixtral", "sliding_window": 5, "layer_types": ["full_attention"] * 2},
        {"hidden_act": "swish"},
        {"family": "gpt2", "activation_function": "gelu_fast"},
        {"tie_word_embeddings": True},
        {
            "tensors": adding(
                "v_head.summary.weight", "model.mtp_layers.0.norm.weight", "score.weight"
            )
        },
        {
            "tensors": adding(
                "model.rotary_emb.inv_freq", "model.layers.0.self_attn.rotary_emb.cos_cached"
            )
        },
        {"tensors": prefixing("model.")},
    ],
    ids=lambda change: ",".join(map(str, change)),
)
def test_it_gives_what_transformers_gives(edited, change):
    assert_matches_transformers(edited(**change))


def test_experts_can_be_switched_off(tmp_path):
    assert_matches_transformers(tiny.make_model(tmp_path, "qwen3_moe", num_experts=0))


def test_linear_rope_raises_the_limit_but_not_the_default(edited):
    folder = edited(rope_parameters=LINEAR_ROPE, max_position_embeddings=8)
    assert_matches_transformers(folder, max_model_len=32)
    assert read_spec(folder).max_position_embeddings == 8
    with pytest.raises(ConfigError, match="limit is 32"):
        engine(folder, max_model_len=33)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"is_causal": False}, "is_causal"),
        (
            {"family": "mistral", "per_layer_config": {"1": {"sliding_window": 3}}},
            "per_layer_config",
        ),
        (
            {"family": "qwen3", "layer_types": ["full_attention", "chunked_attention"]},
            "chunked_attention",
        ),
        ({"drop": ["model_type"]}, "no model_type"),
        ({"architectures": [None]}, "not a causal language model"),
        ({"quantization_config": "awq"}, "quantization_config .* must be a JSON object"),
        (
            {"family": "llama3", "tie_word_embeddings": False},
            "lacks lm_head.weight.*tie_word_embeddings",
        ),
        ({"tensors": prefixing("_orig_mod.")}, "it has _orig_mod.model.embed_tokens.weight"),
        (
            {"tensors": adding("lm_head.bias", shape=(259,))},
            "holds lm_head.bias.*correct the config",
        ),
        ({"transformers_weights": "../model.safetensors"}, "outside the folder"),
        ({"transformers_weights": "adapter_model.bin"}, "must be in safetensors"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_it_is_refused_with_the_cause(edited, change, reason):
    assert_refused(edited(**change), reason)


def test_a_model_saved_with_its_lora_layers(saved, tmp_path):
    adapter = tiny.make_adapter(tmp_path / "adapter", saved("llama"))
    tiny.reference_model(saved("llama"), adapter).get_base_model().save_pretrained(
        tmp_path / "unmerged"
    )
    assert_refused(tmp_path / "unmerged", "merge_and_unload")


def test_an_index_may_not_lead_out_of_the_folder(saved, tmp_path):
    first, *_ = shard(tmp_path / "model", saved("llama"))
    index = tmp_path / "model" / INDEX
    first.rename(tmp_path / first.name)
    index.write_text(index.read_text().replace(first.name, f"../{first.name}"))
    assert_refused(tmp_path / "model", "outside the folder")
    index.write_text("[]")
    assert_refused(tmp_path / "model", f"{INDEX} must hold a JSON object")


@pytest.mark.parametrize("name", ["model.safetensors", "config.json", "tokenizer.json"])
def test_files_that_were_not_copied_whole(edited, name):
    path = edited() / name
    path.write_text(LFS_POINTER)
    assert_refused(path.parent, f"{name} is a Git LFS pointer")
    path.unlink()
    path.symlink_to("../../blobs/1f0a")
    assert_refused(path.parent, f"{name} is a link to ../../blobs/1f0a")


def test_an_adapter_left_in_the_folder_is_logged(edited, caplog):
    folder = edited()
    tiny.make_adapter(folder, folder)
    Checkpoint(folder, read_spec(folder))
    assert "also holds an adapter" in caplog.text


def forced_reply(llm, token, adapter=None):
    (reply,) = llm.generate(
        [PROMPT], SamplingParams(max_tokens=3, logit_bias={token: 100}), adapter
    )
    return len(reply.token_ids), reply.finish_reason


def test_the_tokenizers_end_token_ends_a_reply(edited, tmp_path):
    folder = edited(eos_token_id=0)
    update_json(folder / "generation_config.json", eos_token_id=0)
    adapter = tiny.make_adapter(tmp_path / "adapter", folder)
    tiny.make_tokenizer().save_pretrained(adapter)
    with engine(folder) as llm:
        assert (
            forced_reply(llm, tiny.END_TOKEN)
            == forced_reply(llm, tiny.END_TOKEN, adapter)
            == (1, "stop")
        )
        assert forced_reply(llm, 0) == (1, "stop")


def test_the_config_classs_default_end_token_is_not_taken_for_text(edited, tmp_path):
    folder = edited(drop=["eos_token_id"])
    assert (
        AutoModelForCausalLM.from_pretrained(folder).generation_config.eos_token_id
        == tiny.END_TOKEN
    )
    adapter = tiny.make_adapter(tmp_path / "adapter", folder)
    (adapter / "generation_config.json").write_text('{"eos_token_id": 2}')
    with engine(folder) as llm:
        assert forced_reply(llm, 2) == (3, "length")
        assert forced_reply(llm, 2, adapter) == (1, "stop")


def test_the_default_end_token_stays_where_it_is_a_special_token(edited):
    folder = edited(drop=["eos_token_id"])
    tokenizer = tiny.make_tokenizer()
    tokenizer.add_tokens([tokenizer.convert_ids_to_tokens(2)], special_tokens=True)
    tokenizer.save_pretrained(folder)
    assert read_spec(folder).eos_token_ids == {2, tiny.END_TOKEN}


def test_a_folder_without_a_tokenizer_gains_no_end_token(edited):
    folder = edited("qwen2")
    for path in folder.glob("tokenizer*"):
        path.unlink()
    assert read_spec(folder).eos_token_ids == {tiny.END_TOKEN}
