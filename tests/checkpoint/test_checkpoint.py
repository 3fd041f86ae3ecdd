import pickle

import pytest
import torch
from safetensors.torch import load_file

from lora_serve.checkpoint.fingerprint import take_fingerprint
from lora_serve.checkpoint.locate import ModelLocation, read_spec
from lora_serve.checkpoint.spec import Role, Site
from lora_serve.checkpoint.weights import Checkpoint
from lora_serve.errors import ConfigError
from tests import tiny

Q = "model.layers.0.self_attn.q_proj.weight"


def opened(folder):
    return Checkpoint(folder, read_spec(folder))


def assert_same_weights(folder, other_folder):
    first, second = opened(folder), opened(other_folder)
    assert first.spec.modules == second.spec.modules
    for module in first.spec.modules.values():
        assert all(torch.equal(first.stored(site), second.stored(site)) for site in module.sites)


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_the_spec_accounts_for_every_parameter_of_transformers(saved, family):
    checkpoint = opened(saved(family))
    tensors = list(map(checkpoint.constant, checkpoint.spec.constants))
    for module in checkpoint.spec.modules.values():
        for site in module.sites[:1] if module.is_repeated else module.sites:
            tensors += [
                t for t in (checkpoint.stored(site), checkpoint.bias(site)) if t is not None
            ]
    theirs = tiny.reference_model(saved(family)).state_dict().values()
    assert torch.equal(
        *(torch.cat([t.flatten() for t in side]).sort().values for side in (tensors, theirs))
    )
    assert pickle.loads(pickle.dumps(checkpoint.spec)) == checkpoint.spec


@pytest.mark.parametrize(
    ("family", "key"),
    [("qwen3_5_text", "linear_attn.A_log"), ("gemma4_text", "layer_scalar")],
)
def test_the_fingerprint_covers_constants(saved, edited, family, key):
    key = f"model.layers.0.{key}"
    other = edited(family, lambda tensors: tensors | {key: tensors[key] + 1})
    first, second = (take_fingerprint(path, read_spec(path)) for path in (saved(family), other))
    assert first.difference_from(second) == "other weights"


def test_keys_and_values_of_a_layer_that_shares_anothers_are_ignored(saved, edited):
    dead = {
        f"model.layers.3.self_attn.{name}.weight": torch.zeros(3)
        for name in ("k_proj", "v_proj", "k_norm")
    }
    assert_same_weights(edited("gemma4_text", lambda tensors: tensors | dead), saved("gemma4_text"))


@pytest.mark.parametrize("family", ["gemma3", "mistral3", "qwen2_vl"])
def test_a_vision_model_under_its_old_names_and_its_new(saved, tmp_path, family):
    tiny.reference_model(saved(family)).save_pretrained(tmp_path, save_original_format=False)
    old, new = (load_file(path / "model.safetensors").keys() for path in (saved(family), tmp_path))
    assert old != new
    assert_same_weights(tmp_path, saved(family))


def test_gpt2s_fused_and_transposed_projection(saved):
    checkpoint, x = opened(saved("gpt2")), torch.randn(3, 60)
    expected = tiny.reference_model(saved("gpt2")).transformer.h[1].attn.c_attn(x).chunk(3, dim=1)
    for role, part in zip((Role.Q, Role.K, Role.V), expected, strict=True):
        site = Site(role, 1)
        torch.testing.assert_close(x @ checkpoint.stored(site).t() + checkpoint.bias(site), part)


def test_a_sharded_checkpoint(saved, tmp_path):
    tiny.reference_model(saved("mixtral")).save_pretrained(tmp_path, max_shard_size="100KB")
    shards = sorted(tmp_path.glob("model-*.safetensors"))
    assert len(shards) > 2
    assert_same_weights(tmp_path, saved("mixtral"))
    shards[1].unlink()
    with pytest.raises(ConfigError, match=f"{shards[1].name} is missing"):
        opened(tmp_path)


@pytest.mark.parametrize("family", ["mixtral", "qwen3_moe"])
def test_experts_saved_fused(saved, tmp_path, family):
    tiny.reference_model(saved(family)).save_pretrained(tmp_path, save_original_format=False)
    assert "model.layers.0.mlp.experts.gate_up_proj" in load_file(tmp_path / "model.safetensors")
    assert_same_weights(tmp_path, saved(family))


def test_gpt2_as_first_published(saved, edited):
    def bare(tensors):
        mask = {"h.0.attn.bias": torch.ones(1, 1, 4, 4)}
        return {key.removeprefix("transformer."): tensor for key, tensor in tensors.items()} | mask

    assert_same_weights(edited("gpt2", bare), saved("gpt2"))


def test_a_tied_model_saved_under_the_name_of_its_head(saved, edited):
    folder = edited(
        "qwen2",
        lambda saved: {k.replace("model.embed_tokens", "lm_head"): v for k, v in saved.items()},
    )
    assert_same_weights(folder, saved("qwen2"))


def test_rope_settings_as_transformers_4_wrote_them(saved, edited):
    scaling = dict(tiny.FAMILIES["llama3"]["rope_parameters"])
    folder = edited(
        "llama3",
        drop=["rope_parameters"],
        rope_theta=scaling.pop("rope_theta"),
        rope_scaling=scaling,
    )
    assert read_spec(folder).layers == read_spec(saved("llama3")).layers
    rope = read_spec(folder).layers[0].mixer.rope
    assert (rope.kind, rope.theta) == ("llama3", 500)


@pytest.mark.parametrize(
    ("family", "settings", "windows"),
    [
        ("mistral", {}, (7, 7)),
        ("mistral", {"sliding_window": None}, (None, None)),
        ("qwen2", {"sliding_window": 9, "use_sliding_window": False}, (None, None)),
        (
            "qwen2",
            {"sliding_window": 9, "use_sliding_window": True, "max_window_layers": 1},
            (None, 9),
        ),
        ("qwen3_moe", {"sliding_window": 9, "use_sliding_window": False}, (None, None)),
    ],
)
def test_sliding_windows(edited, family, settings, windows):
    spec = read_spec(edited(family, drop=["layer_types"], **settings))
    assert tuple(layer.mixer.window for layer in spec.layers) == windows


def test_end_tokens_come_from_both_configs(edited):
    (folder := edited()).joinpath("generation_config.json").write_text('{"eos_token_id": [3, 4]}')
    assert ModelLocation.find(str(folder)).spec.eos_token_ids == {3, 4, tiny.END_TOKEN}


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"model_type": "olmo2"}, "'olmo2' is not supported.*llama"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ({"quantization_config": {"quant_method": "hqq"}}, "quantised.*'hqq'"),
        ({"quantization": {"bits": 4}, "quantization_config": {"bits": 4}}, "quantised"),
        (
            {"drop": ["rope_parameters"], "rope_scaling": {"type": "dynamic", "factor": 2.0}},
            "'dynamic'",
        ),
        ({"drop": ["rope_parameters"], "partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"hidden_act": "gelu"}, "hidden_act='gelu'"),
        (
            {"family": "gpt2", "scale_attn_by_inverse_layer_idx": True},
            "scale_attn_by_inverse_layer_idx",
        ),
        ({"hidden_size": "wide"}, "config.json is not valid"),
        ({"intermediate_size": 80}, "has shape .* but the config needs"),
        ({"num_hidden_layers": 1}, "holds model.layers.1"),
        ({"tensors": lambda saved: {k: v for k, v in saved.items() if k != Q}}, f"lacks {Q}"),
        (
            {"tensors": lambda saved: saved | {Q: saved[Q].to(torch.float8_e4m3fn)}},
            "float8.*quantised",
        ),
        ({"tensors": lambda saved: saved | {Q: saved[Q].to(torch.int8)}}, "int8.*quantised"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_it_is_refused_by_name(edited, change, reason):
    with pytest.raises(ConfigError, match=reason):
        opened(edited(**change))


def test_weights_that_cannot_be_read(edited):
    weights = edited() / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-1])
    with pytest.raises(ConfigError, match=r"cannot read .*model\.safetensors"):
        opened(weights.parent)
    weights.rename(weights.with_name("pytorch_model.bin"))
    with pytest.raises(ConfigError, match="must be in safetensors"):
        opened(weights.parent)


def test_an_adapter_given_as_the_model(tmp_path):
    (tmp_path / "adapter_config.json").write_text("{}")
    with pytest.raises(ConfigError, match="this is an adapter"):
        ModelLocation.find(str(tmp_path))
